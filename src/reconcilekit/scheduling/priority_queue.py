"""Chooses the lane and the group whose key runs next, within the workers and the quotas."""

import collections
import math
import random
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic

import msgspec

from reconcilekit.model.errors import SetupError
from reconcilekit.scheduling.key_queue import ActiveJob, Group, Heap, K, KeyQueue, Member
from reconcilekit.scheduling.policy import (
    Backoff,
    Cause,
    Debounce,
    Lane,
    LanePolicy,
    Outcome,
    Quota,
)
from reconcilekit.scheduling.shares import LEAST_COST, LaneShares, Limiter, Line, Share, Turn

# A group with more changes than this, waiting or running, is in a burst and gets no seat.
MOST_CHANGES_FOR_A_SEAT = 4
# There is a line for each lane, and one for the seats.
SEATS = 3


class Account(Member):
    """One group's use of its quota, over all the pools that share a arbiter."""

    __slots__ = ("gate", "lanes", "name", "parked", "tenants", "weight")

    def __init__(self, name: str) -> None:
        self.name = name
        self.slot = None
        self.gate = Limiter()
        self.weight = 1.0
        self.tenants: list[Tenant] = []
        self.lanes: LaneShares | None = None
        # Whether it was taken out of a line because of its quota.
        self.parked = False

    def set_quota(self, quota: Quota, now: float) -> None:
        self.gate.set_quota(quota, now)
        self.weight = quota.weight
        for tenant in self.tenants:
            for share in filter(None, tenant.shares):
                share.weight = quota.weight

    def unpark(self, now: float) -> None:
        self.parked = False
        for tenant in self.tenants:
            tenant.changed(now)

    def pick_lane(self, waiting: Iterable[Lane], policy: LanePolicy) -> Lane:
        """Which of the group's own lanes is next, when its quota lets only one of them start."""
        self.lanes = self.lanes or LaneShares(policy.lower_share)
        return self.lanes.pick(sum({1 << lane for lane in waiting}))

    def owes_its_start_to_a_lower_lane(self, policy: LanePolicy, now: float) -> bool:
        """Lower lanes cannot take a seat, so changes that do could use up the whole rate."""
        tenants = (tenant for tenant in self.tenants if tenant.pool.has_asked())
        waiting = (lane for tenant in tenants for lane in Lane if tenant.ready[lane].size)
        return self.gate.is_rate_scarce(now) and self.pick_lane(waiting, policy) is not Lane.CHANGE


class Tenant(Group[Any]):
    """One group in one queue. It joins lines eagerly, and `offer` weeds out what cannot run."""

    __slots__ = ("account", "pool", "shares")

    def __init__(self, name: str, pool: "PriorityQueue[Any]") -> None:
        super().__init__(name)
        self.pool = pool
        self.shares: list[Share[Tenant] | None] = [None, None, None, None]
        self.account = pool.arbiter.open_account(self)

    def may_take_seat(self) -> bool:
        waiting = self.ready[0].size
        return waiting > 0 and waiting + self.running_changes <= MOST_CHANGES_FOR_A_SEAT

    def changed(self, now: float) -> None:
        change, catch_up, background = self.ready
        if change.size:
            self._line_up(0, now)
            if change.size + self.running_changes <= MOST_CHANGES_FOR_A_SEAT:
                self._line_up(SEATS, now)
        if catch_up.size:
            self._line_up(1, now)
        if background.size:
            self._line_up(2, now)

    def emptied(self) -> None:
        for share in self.shares:
            if share:
                share.line.retire(share)
        self.shares.clear()
        self.pool.arbiter.close_account(self)

    def _line_up(self, line: int, now: float) -> None:
        share = self.shares[line]
        if share is None:
            share = self.shares[line] = Share(self, self.pool.lines[line], self.account.weight)
        if share.slot is None:
            share.line.join(share, now)


Offer = tuple[Share[Tenant], Lane]


class PriorityQueue(Generic[K]):
    """One controller's queue and workers. Its owner adds keys, takes jobs and finishes them.

    `rk.Scheduler` is this with its arguments checked, and documents the methods.
    """

    def __init__(
        self,
        arbiter: "Arbiter",
        *,
        workers: int,
        lanes: LanePolicy | None = None,
        backoff: Backoff | None = None,
        debounce: Debounce | None = None,
        clock: Callable[[], float] = time.monotonic,
        rng: random.Random | None = None,
    ) -> None:
        if arbiter.pools and arbiter.clock != clock:
            raise SetupError("Schedulers that share a Fairness must be given the same clock.")
        self.arbiter = arbiter
        self.clock = arbiter.clock = clock
        self.policy = policy = lanes or LanePolicy()
        self.key_queue: KeyQueue[K] = KeyQueue(
            lambda name: Tenant(name, self),
            policy,
            backoff or Backoff(),
            debounce,
            rng or random.Random(),
        )
        self.gate = Limiter()
        self.gate.set_quota(Quota(max_workers=workers), 0.0, seats=policy.seats)
        self.lanes = LaneShares(policy.lower_share)
        self.lines: tuple[Line[Tenant], ...] = (Line(), Line(), Line(), Line())
        # Jobs that were started for this queue while another was asking.
        self.granted: collections.deque[ActiveJob[K]] = collections.deque()
        self.last_asked = -math.inf
        self.is_closed = False
        self.wake: Callable[[], None] = lambda: None
        """Called whenever `take` may have something new to give."""
        arbiter.pools.append(self)

    def add(self, key: K, cause: Cause, lane: Lane, group: str | None, after: float) -> None:
        if not self.is_closed:
            self.key_queue.add(key, cause, lane, group, after, self.clock())
            self.wake()

    def add_echo(self, key: K, cause: Cause, origin: ActiveJob[Any], group: str | None) -> None:
        if not self.is_closed:
            self.key_queue.add_echo(key, cause, origin, group, self.clock())
            self.wake()

    def regroup(self, key: K, group: str) -> None:
        self.key_queue.regroup(key, group, self.clock())
        self.wake()

    def take(self) -> ActiveJob[K] | None:
        return None if self.is_closed else self.arbiter.take(self, self.clock())

    def finish(self, job: ActiveJob[K], outcome: Outcome = None) -> None:
        self.arbiter.finish(job, outcome, self.clock())

    def forget(self, key: K) -> None:
        self.key_queue.forget(key, self.clock())
        for job in [job for job in self.granted if job.key == key]:
            self.granted.remove(job)
            self.finish(job)
        self.wake()

    def next_due(self) -> float | None:
        due = min(self.key_queue.next_due(), self.arbiter.next_due(self))
        return None if due == math.inf else due

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        for key in list(self.key_queue.items):
            self.forget(key)
        self.arbiter.pools.remove(self)
        self.wake()

    def has_asked(self) -> bool:
        """Until it has, it is granted nothing: jobs that nobody takes would hold the arbiter."""
        return self.last_asked > -math.inf

    def offer(self, now: float, *, seats_only: bool) -> Offer | None:
        """Whose turn it is, and in which lane."""
        if self.key_queue.timers.size:
            self.key_queue.release_due(now)
        lines = self.lines
        if seats_only or not self.gate.admits(now, False):
            share = self._first(SEATS, now) if self.gate.admits(now, True) else None
            return (share, Lane.CHANGE) if share else None

        change = self._first(0, now) if lines[0].size else None
        catch_up = self._first(1, now) if lines[1].size else None
        background = self._first(2, now) if lines[2].size else None
        waiting = (1 if change else 0) | (2 if catch_up else 0) | (4 if background else 0)
        lane = self.lanes.pick(waiting)
        share = (change, catch_up, background)[lane]
        return (share, lane) if share else None

    def urgency(self, offer: Offer) -> Lane:
        """The most urgent lane that waits for the offer just made to be taken up."""
        return Lane.CHANGE if offer[1] is Lane.CHANGE else self.lanes.most_urgent()

    def _first(self, index: int, now: float) -> Share[Tenant] | None:
        """The first group in a line that can run. Those that cannot leave the line."""
        line = self.lines[index]
        while line.size:
            share = line.first(now)
            tenant = share.owner
            if tenant.may_take_seat() if index == SEATS else tenant.ready[index].size:
                account = tenant.account
                if not account.gate.limited:
                    return share
                if not account.gate.admits(now, index in (0, SEATS) and tenant.may_take_seat()):
                    self.arbiter.park(account, now)
                elif index == SEATS and account.owes_its_start_to_a_lower_lane(self.policy, now):
                    account.parked = True
                else:
                    return share
            line.remove(share)
        return None


class _Run(msgspec.Struct):
    """What a running job holds and was charged."""

    tenant: Tenant
    share: Share[Tenant]
    started: float
    estimate: float
    turns: list[Turn]
    ordinary_in_pool: bool
    ordinary_in_account: bool
    ordinary_in_total: bool


class Arbiter:
    def __init__(self) -> None:
        self.clock: Callable[[], float] = time.monotonic
        self.default = Quota()
        self.quotas: dict[str, Quota] = {}
        self.pools: list[PriorityQueue[Any]] = []
        self.accounts: dict[str, Account] = {}
        self.runs: dict[ActiveJob[Any], _Run] = {}
        self._total = Limiter()
        self._total_lanes: LaneShares | None = None
        # Accounts that wait for their rate: to run again, or to be dropped.
        self._timers: Heap[Account] = Heap()

    def update(
        self, default: Quota | None, quotas: Mapping[str, Quota | None], total: Quota | None
    ) -> None:
        now = self.clock()
        self.default = default or self.default
        for name, quota in quotas.items():
            if quota:
                self.quotas[name] = quota
            else:
                self.quotas.pop(name, None)
        if total:
            self._total.set_quota(total, now)
        for name in list(self.accounts if default else quotas):
            if account := self.accounts.get(name):
                account.set_quota(self.quotas.get(name, self.default), now)
                self._review(account, now)
        for pool in self.pools:
            pool.wake()

    def open_account(self, tenant: Tenant) -> Account:
        account = self.accounts.get(tenant.name)
        if account is None:
            account = self.accounts[tenant.name] = Account(tenant.name)
            account.set_quota(self.quotas.get(tenant.name, self.default), self.clock())
        account.tenants.append(tenant)
        return account

    def close_account(self, tenant: Tenant) -> None:
        tenant.account.tenants.remove(tenant)
        if not tenant.account.tenants:
            self._review(tenant.account, self.clock())

    def park(self, account: Account, now: float) -> None:
        account.parked = True
        opens_at = account.gate.opens_at()
        if opens_at > now:
            if account.slot:
                self._timers.remove(account)
            self._timers.push(opens_at, account)

    def next_due(self, asker: PriorityQueue[Any]) -> float:
        """When a rate will next let something through. That may be since the pool last asked."""
        total = self._total.opens_at()
        first = self._timers.top().slot if self._timers.size else None
        return min(total if total > asker.last_asked else math.inf, first[0] if first else math.inf)

    def limit_on(self, group: str, now: float, *, may_take_seat: bool) -> str | None:
        account = self.accounts.get(group)
        if own := account and account.gate.refusal(now, may_take_seat):
            return f"its group's {own}"
        total = self._total.refusal(now, may_take_seat)
        return total and f"the total's {total}"

    def take(self, asker: PriorityQueue[Any], now: float) -> ActiveJob[Any] | None:
        asker.last_asked = now
        while self._timers.size and (slot := self._timers.top().slot) and slot[0] <= now:
            self._review(slot[2], now)
        while not asker.granted:
            turns: list[Turn] = []
            offer = self._best_offer(asker, turns, now)
            if offer is None:
                return None
            pool, job = self._start(offer, turns, now)
            if pool is asker:
                return job
            pool.granted.append(job)
            pool.wake()
        return asker.granted.popleft()

    def finish(self, job: ActiveJob[Any], outcome: Outcome, now: float) -> None:
        run = self.runs.pop(job)
        tenant, share, account = run.tenant, run.share, run.tenant.account
        seconds = now - run.started
        if seconds < LEAST_COST:
            seconds = LEAST_COST
        share.line.end(share, run.started, seconds, run.estimate, now)
        for turn in run.turns:
            turn[0].end(turn, seconds)
        tenant.pool.gate.leave(run.ordinary_in_pool)
        account.gate.leave(run.ordinary_in_account)
        self._total.leave(run.ordinary_in_total)
        if account.parked:
            account.unpark(now)
        tenant.pool.key_queue.finish(job, outcome, now)
        if share.owner is not tenant:
            share.owner.pool.key_queue.leave(share.owner, now)
        for pool in self.pools:
            if pool.key_queue.items:
                pool.wake()

    def _review(self, account: Account, now: float) -> None:
        if account.slot:
            self._timers.remove(account)
        if account.tenants:
            account.unpark(now)
        elif account.gate.rested_at > now:
            # Dropped now, a group could beat its rate by emptying between runs.
            self._timers.push(account.gate.rested_at, account)
        else:
            del self.accounts[account.name]

    def _best_offer(self, asker: PriorityQueue[Any], turns: list[Turn], now: float) -> Offer | None:
        total = self._total
        if total.limited and not total.admits(now, True):
            for pool in self.pools:
                pool.key_queue.release_due(now)
            return None
        seats_only = total.limited and not total.admits(now, False)
        if len(self.pools) == 1:
            return asker.offer(now, seats_only=seats_only)

        # Pools compete by urgency, not by the lane that they offer. Otherwise a pool that owes
        # its background a turn would have its changes wait behind that turn.
        offers: dict[Lane, Offer] = {}
        for pool in self.pools:
            if pool.has_asked() and (offer := pool.offer(now, seats_only=seats_only)):
                offers.setdefault(pool.urgency(offer), offer)
        if not offers:
            return None
        lane = Lane.CHANGE
        if not seats_only:
            self._total_lanes = self._total_lanes or LaneShares(asker.policy.lower_share)
            lane = self._total_lanes.pick(sum(1 << lane for lane in offers))
            turns.append(self._total_lanes.begin(lane))
        offer = offers[lane]
        _send_to_back(self.pools, offer[0].owner.pool)
        return offer

    def _start(
        self, offer: Offer, turns: list[Turn], now: float
    ) -> tuple[PriorityQueue[Any], ActiveJob[Any]]:
        share, lane = offer
        tenant = share.owner
        pool, account = tenant.pool, tenant.account
        usual_cost = pool.lanes.estimates[lane]
        # A run counts where it started: one on a seat is outside the lanes' shares.
        on_seat = share.line is pool.lines[SEATS]
        if not on_seat:
            turns.append(pool.lanes.begin(lane))
        estimate = share.line.begin(share, usual_cost, now)
        gate = account.gate
        if on_seat:
            if account.lanes and gate.is_rate_scarce(now):
                turns.append(account.lanes.begin(lane))
        elif gate.limited and gate.admits(now, False) and gate.is_scarce(now):
            tenant, lane = self._groups_own_choice(tenant, turns, now)
            if tenant is not share.owner:
                share.owner.keys += 1  # The share that was charged must outlive the run.
                pool = tenant.pool
        job = pool.key_queue.start(tenant, lane)
        self.runs[job] = _Run(
            tenant,
            share,
            now,
            estimate,
            turns,
            pool.gate.enter(now),
            gate.enter(now),
            self._total.enter(now),
        )
        if account.parked:
            account.unpark(now)  # This may be the start for which its changes gave up a seat.
        return pool, job

    def _groups_own_choice(
        self, turn_holder: Tenant, turns: list[Turn], now: float
    ) -> tuple[Tenant, Lane]:
        """At its limit, a group spends its turn by its own lanes' shares.

        Otherwise other groups' work would decide whether its changes or its polls ever run.
        """
        account = turn_holder.account
        choices = [
            (tenant, lane)
            for tenant in account.tenants
            for lane in Lane
            if tenant.ready[lane].size and self._could_start(tenant, lane, now)
        ]
        lane = account.pick_lane((lane for _, lane in choices), turn_holder.pool.policy)
        assert account.lanes
        turns.append(account.lanes.begin(lane))
        choice = next(choice for choice in choices if choice[1] is lane)
        _send_to_back(account.tenants, choice[0])
        return choice

    def _could_start(self, tenant: Tenant, lane: Lane, now: float) -> bool:
        seat = lane is Lane.CHANGE and tenant.may_take_seat()
        gates = (tenant.pool.gate, tenant.account.gate, self._total)
        return tenant.pool.has_asked() and all(gate.admits(now, seat) for gate in gates)


def _send_to_back(line: list[Any], member: object) -> None:
    line.remove(member)
    line.append(member)
