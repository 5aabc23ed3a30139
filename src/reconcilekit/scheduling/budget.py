"""Starts jobs for all the pools that draw on the same quotas.

One place decides, so that when a limit has room for one more run, the most urgent work of any pool
gets it, and not the work of whichever pool asked first.
"""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from reconcilekit.scheduling.agenda import Job
from reconcilekit.scheduling.heap import Heap
from reconcilekit.scheduling.lanes import Lane
from reconcilekit.scheduling.pool import SEATS, Account, Offer, Pool, Tenant
from reconcilekit.scheduling.quotas import Gate, Quota
from reconcilekit.scheduling.results import Outcome
from reconcilekit.scheduling.shares import LEAST_COST, LaneShares, Share, Turn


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


class Budget:
    def __init__(self) -> None:
        self.clock: Callable[[], float] = time.monotonic
        self.default = Quota()
        self.quotas: dict[str, Quota] = {}
        self.pools: list[Pool] = []
        self.accounts: dict[str, Account] = {}
        self.runs: dict[Job[Any], _Run] = {}
        self._total = Gate()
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

    def next_due(self, asker: Pool) -> float:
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

    def take(self, asker: Pool, now: float) -> Job[Any] | None:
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

    def finish(self, job: Job[Any], outcome: Outcome, now: float) -> None:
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
        tenant.pool.agenda.finish(job, outcome, now)
        if share.owner is not tenant:
            share.owner.pool.agenda.leave(share.owner, now)
        for pool in self.pools:
            if pool.agenda.items:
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

    def _best_offer(self, asker: Pool, turns: list[Turn], now: float) -> Offer | None:
        total = self._total
        if total.limited and not total.admits(now, True):
            for pool in self.pools:
                pool.agenda.release_due(now)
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

    def _start(self, offer: Offer, turns: list[Turn], now: float) -> tuple[Pool, Job[Any]]:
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
        job = pool.agenda.start(tenant, lane)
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
