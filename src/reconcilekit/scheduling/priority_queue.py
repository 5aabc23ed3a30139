"""Chooses the lane and the group whose key runs next, within the workers and the quotas."""

import collections
import math
import random
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic

import attrs
import msgspec

from reconcilekit.model.errors import SetupError
from reconcilekit.scheduling.key_queue import ActiveJob, Group, Heap, HeapNode, K, KeyQueue
from reconcilekit.scheduling.policy import (
    Backoff,
    Cause,
    Debounce,
    Lane,
    LanePolicy,
    Outcome,
    Quota,
)
from reconcilekit.scheduling.shares import Charge, FairQueue, LaneShares, Limiter, VirtualTime

# There is a fair queue for each lane, and this one for the seats.
SEATS = 3
SCOPE_END = "\x1f"
"""A group named `scope + SCOPE_END + name` is one of its own, with the quota given for `name`."""
# Reading an enum's attribute is slow enough to show in a dispatch.
_CHANGE = Lane.CHANGE


@attrs.define(eq=False, weakref_slot=False)
class GroupLimits(HeapNode):
    """One group's use of its quota, over all the queues that share an arbiter."""

    name: str
    quota: Quota = attrs.Factory(Quota)
    limiter: Limiter = attrs.Factory(Limiter)
    groups: list["GroupQueue"] = attrs.Factory(list)
    lanes: LaneShares | None = None
    # Whether its quota has taken it out of a fair queue.
    parked: bool = False

    def set_quota(self, quota: Quota, now: float) -> None:
        self.quota = quota
        self.limiter.set_quota(quota, now)
        for group in self.groups:
            for vtime in filter(None, group.vtimes):
                vtime.weight = quota.weight

    def unpark(self, now: float) -> None:
        """Puts the group back in its fair queues, since its quota may let it run again."""
        self.parked = False
        for group in self.groups:
            group.changed(now)

    def pick_lane(self, waiting: Iterable[Lane], policy: LanePolicy) -> Lane:
        """Which of the group's own lanes is next, when its quota lets only one of them start."""
        self.lanes = self.lanes or LaneShares(policy.lower_share)
        return self.lanes.pick(sum({1 << lane for lane in waiting}))

    def owes_its_start_to_a_lower_lane(self, policy: LanePolicy, now: float) -> bool:
        """Whether a change must leave the rate's next start to one of the group's lower lanes.

        Those cannot take a seat, so changes that do could use up the whole rate.
        """
        groups = (group for group in self.groups if group.queue.has_asked())
        waiting = (lane for group in groups for lane in Lane if group.ready[lane].size)
        return self.limiter.is_rate_scarce(now) and self.pick_lane(waiting, policy) is not _CHANGE


@attrs.define(eq=False, weakref_slot=False)
class GroupQueue(Group[Any]):
    """One group in one priority queue.

    It joins a lane's fair queue whenever it has ready keys. `PriorityQueue.offer` takes it out
    again if it cannot run.
    """

    queue: "PriorityQueue[Any]"
    limits: GroupLimits
    vtimes: list["VirtualTime[GroupQueue] | None"] = attrs.Factory(lambda: [None] * 4)

    def changed(self, now: float) -> None:
        change, catch_up, background = self.ready
        vtimes = self.vtimes
        if change.size:
            if not ((vtime := vtimes[0]) and vtime.heap_entry):
                self._join(0, now)
            if change.may_take_seat():
                self._join(SEATS, now)
        if catch_up.size:
            self._join(1, now)
        if background.size:
            self._join(2, now)

    def emptied(self, now: float) -> None:
        for vtime in filter(None, self.vtimes):
            vtime.fair_queue.retire(vtime)
        self.queue.arbiter.close_limits(self, now)
        if self.queue.spare_group:
            self.vtimes.clear()  # They refer back to it.
        else:
            self.queue.spare_group = self

    def _join(self, index: int, now: float) -> None:
        vtime = self.vtimes[index]
        if vtime is None:
            vtime = self.vtimes[index] = VirtualTime(self, self.queue.fair_queues[index])
        if vtime.heap_entry is None:
            vtime.weight = self.limits.quota.weight
            vtime.fair_queue.join(vtime, now)


Offer = tuple[VirtualTime[GroupQueue], Lane]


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
        if arbiter.queues and arbiter.clock != clock:
            raise SetupError("Schedulers that share a Fairness must be given the same clock.")
        self.arbiter = arbiter
        self.clock = arbiter.clock = clock
        self.policy = policy = lanes or LanePolicy()
        self.key_queue: KeyQueue[K] = KeyQueue(
            self._open_group, policy, backoff or Backoff(), debounce, rng or random.Random()
        )
        # One emptied group is kept for reuse, or a quiet queue would build one for every key.
        self.spare_group: GroupQueue | None = None
        self.limiter = Limiter()
        self.limiter.set_quota(Quota(max_workers=workers), 0.0, seats=policy.seats)
        self.lanes = LaneShares(policy.lower_share)
        self.fair_queues: list[FairQueue[GroupQueue]] = [FairQueue() for _ in range(SEATS + 1)]
        # Jobs that were started for this queue while another was asking.
        self.granted: collections.deque[ActiveJob[K]] = collections.deque()
        self.last_asked = -math.inf
        self.is_closed = False
        self.wake: Callable[[], None] = lambda: None
        """Called whenever `take` may have something new to give."""
        arbiter.queues.append(self)

    def add(
        self,
        key: K,
        cause: Cause,
        lane: Lane,
        group: str | None,
        after: float,
        is_fan_out: bool = False,
    ) -> None:
        if not self.is_closed:
            self.key_queue.add(key, cause, lane, group, after, self.clock(), is_fan_out)
            self.wake()

    def add_echo(
        self,
        key: K,
        cause: Cause,
        origin: ActiveJob[Any],
        group: str | None,
        is_fan_out: bool = False,
    ) -> None:
        if not self.is_closed:
            self.key_queue.add_echo(key, cause, origin, group, self.clock(), is_fan_out)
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
        self.arbiter.queues.remove(self)
        self.wake()

    def has_asked(self) -> bool:
        """Whether `take` was ever called. Before that, a job granted to it might never finish."""
        return self.last_asked > -math.inf

    def offer(self, now: float, seats_only: bool) -> Offer | None:
        """The group whose turn it is, and the lane. Nothing starts until the arbiter accepts."""
        if self.key_queue.timers.size:
            self.key_queue.release_due(now)
        fair_queues = self.fair_queues
        if seats_only or not self.limiter.admits(now, False):
            vtime = self._first(SEATS, now) if self.limiter.admits(now, True) else None
            return (vtime, _CHANGE) if vtime else None

        change = self._first(0, now) if fair_queues[0].size else None
        catch_up = self._first(1, now) if fair_queues[1].size else None
        background = self._first(2, now) if fair_queues[2].size else None
        waiting = (1 if change else 0) | (2 if catch_up else 0) | (4 if background else 0)
        lane = self.lanes.pick(waiting)
        vtime = (change, catch_up, background)[lane]
        return (vtime, lane) if vtime else None

    def urgency(self, offer: Offer) -> Lane:
        """The most urgent lane that waits for the offer just made to be taken up."""
        return _CHANGE if offer[1] is _CHANGE else self.lanes.most_urgent()

    def _open_group(self, name: str) -> GroupQueue:
        limits = self.arbiter.open_limits(name)
        group = self.spare_group or GroupQueue(name, self, limits)
        group.name, group.limits, self.spare_group = name, limits, None
        limits.groups.append(group)
        return group

    def _first(self, index: int, now: float) -> VirtualTime[GroupQueue] | None:
        """The first group in a fair queue that can run. Those that cannot are taken out."""
        fair_queue = self.fair_queues[index]
        while fair_queue.size:
            vtime = fair_queue.first(now)
            group = vtime.owner
            changes = group.ready[0]
            if changes.may_take_seat() if index == SEATS else group.ready[index].size:
                limits = group.limits
                if not limits.limiter.limited:
                    return vtime
                if not limits.limiter.admits(now, index in (0, SEATS) and changes.may_take_seat()):
                    self.arbiter.park(limits, now)
                elif index == SEATS and limits.owes_its_start_to_a_lower_lane(self.policy, now):
                    limits.parked = True
                else:
                    return vtime
            fair_queue.remove(vtime)
        return None


class _Run(msgspec.Struct):
    """What a running job holds and was charged."""

    group: GroupQueue
    vtime: VirtualTime[GroupQueue]
    started: float
    estimate: float
    charges: list[Charge]
    ordinary: tuple[bool, bool, bool]
    """Whether it has an ordinary worker, not a seat: in its queue, its group and the total."""


class Arbiter:
    """Starts and finishes the jobs of all queues that share a `Fairness`, within its quotas."""

    def __init__(self) -> None:
        self.clock: Callable[[], float] = time.monotonic
        self.default = Quota()
        self.quotas: dict[str, Quota] = {}
        self.queues: list[PriorityQueue[Any]] = []
        self.group_limits: dict[str, GroupLimits] = {}
        self.runs: dict[ActiveJob[Any], _Run] = {}
        self._total = Limiter()
        self._total_lanes: LaneShares | None = None
        # Groups that wait for their rate: to run again, or to be dropped.
        self._timers: Heap[GroupLimits] = Heap()
        self._spare: GroupLimits | None = None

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
        for name, limits in list(self.group_limits.items()):
            if default or name in quotas or name.partition(SCOPE_END)[2] in quotas:
                limits.set_quota(self._quota_of(name), now)
                self._review(limits, now)
        for queue in self.queues:
            queue.wake()

    def open_limits(self, name: str) -> GroupLimits:
        limits = self.group_limits.get(name)
        if limits is None:
            limits = self.group_limits[name] = self._spare or GroupLimits(name)
            limits.name, self._spare = name, None
            if (quota := self._quota_of(name) if self.quotas else self.default) is not limits.quota:
                limits.set_quota(quota, self.clock())
        return limits

    def close_limits(self, group: GroupQueue, now: float) -> None:
        group.limits.groups.remove(group)
        if not group.limits.groups:
            self._review(group.limits, now)

    def park(self, limits: GroupLimits, now: float) -> None:
        """Notes that a group is at its quota. A finished job or its rate's timer brings it back."""
        limits.parked = True
        opens_at = limits.limiter.opens_at()
        if opens_at > now:
            if limits.heap_entry:
                self._timers.remove(limits)
            self._timers.push(opens_at, limits)

    def next_due(self, asker: PriorityQueue[Any]) -> float:
        """When a rate will next let something through. That may be since the queue last asked."""
        total = self._total.opens_at()
        first = self._timers.top().heap_entry if self._timers.size else None
        return min(total if total > asker.last_asked else math.inf, first[0] if first else math.inf)

    def limit_on(self, name: str, now: float, *, may_take_seat: bool) -> str | None:
        limits = self.group_limits.get(name)
        if own := limits and limits.limiter.refusal(now, may_take_seat):
            return f"its group's {own}"
        total = self._total.refusal(now, may_take_seat)
        return total and f"the total's {total}"

    def take(self, asker: PriorityQueue[Any], now: float) -> ActiveJob[Any] | None:
        asker.last_asked = now
        while self._timers.size and (entry := self._timers.top().heap_entry) and entry[0] <= now:
            self._review(entry[2], now)
        while not asker.granted:
            charges: list[Charge] = []
            if len(self.queues) == 1 and not self._total.limited:
                offer = asker.offer(now, False)
            else:
                offer = self._best_offer(asker, charges, now)
            if offer is None:
                return None
            queue, job = self._start(offer, charges, now)
            if queue is asker:
                return job
            queue.granted.append(job)
            queue.wake()
        return asker.granted.popleft()

    def finish(self, job: ActiveJob[Any], outcome: Outcome, now: float) -> None:
        run = self.runs.pop(job)
        group, vtime, limits = run.group, run.vtime, run.group.limits
        seconds = vtime.fair_queue.end(vtime, run.started, run.estimate, now)
        for charge in run.charges:
            charge[0].end(charge, seconds)
        in_queue, in_group, in_total = run.ordinary
        group.queue.limiter.leave(in_queue)
        limits.limiter.leave(in_group)
        self._total.leave(in_total)
        if limits.parked:
            limits.unpark(now)
        group.queue.key_queue.finish(job, outcome, now)
        if vtime.owner is not group:
            vtime.owner.queue.key_queue.leave(vtime.owner, now)
        for queue in self.queues:
            if queue.key_queue.items:
                queue.wake()

    def _quota_of(self, name: str) -> Quota:
        _, is_scoped, own = name.partition(SCOPE_END)
        return self.quotas.get(name) or self.quotas.get(own if is_scoped else name, self.default)

    def _review(self, limits: GroupLimits, now: float) -> None:
        """Lets a group compete again or, if it has no keys, drops its record when that is safe."""
        if limits.heap_entry:
            self._timers.remove(limits)
        if limits.groups:
            limits.unpark(now)
        elif limits.limiter.rested_at > now:
            # Dropped now, a group could beat its rate by emptying between runs.
            self._timers.push(limits.limiter.rested_at, limits)
        else:
            self._spare = self.group_limits.pop(limits.name)
            limits.lanes, limits.parked, limits.limiter.rested_at = None, False, -math.inf

    def _best_offer(
        self, asker: PriorityQueue[Any], charges: list[Charge], now: float
    ) -> Offer | None:
        total = self._total
        if total.limited and not total.admits(now, True):
            for queue in self.queues:
                queue.key_queue.release_due(now)
            return None
        seats_only = total.limited and not total.admits(now, False)
        if len(self.queues) == 1:
            return asker.offer(now, seats_only)

        # Queues compete by urgency, not by the lane that they offer. Otherwise a queue that owes
        # its background a turn would have its changes wait behind that turn.
        offers: dict[Lane, Offer] = {}
        for queue in self.queues:
            if queue.has_asked() and (offer := queue.offer(now, seats_only)):
                offers.setdefault(queue.urgency(offer), offer)
        if not offers:
            return None
        lane = _CHANGE
        if not seats_only:
            self._total_lanes = self._total_lanes or LaneShares(asker.policy.lower_share)
            lane = self._total_lanes.pick(sum(1 << lane for lane in offers))
            charges.append(self._total_lanes.begin(lane))
        offer = offers[lane]
        _send_to_back(self.queues, offer[0].owner.queue)
        return offer

    def _start(
        self, offer: Offer, charges: list[Charge], now: float
    ) -> tuple[PriorityQueue[Any], ActiveJob[Any]]:
        vtime, lane = offer
        group = vtime.owner
        queue, limits = group.queue, group.limits
        usual_cost = queue.lanes.estimates[lane]
        # A run counts where it started: one on a seat is outside the lanes' shares.
        on_seat = vtime.fair_queue is queue.fair_queues[SEATS]
        if not on_seat:
            charges.append(queue.lanes.begin(lane))
        estimate = vtime.fair_queue.begin(vtime, usual_cost, now)
        limiter = limits.limiter
        if on_seat:
            if limits.lanes and limiter.is_rate_scarce(now):
                charges.append(limits.lanes.begin(lane))
        elif limiter.limited and limiter.admits(now, False) and limiter.is_scarce(now):
            group, lane = self._groups_own_choice(group, charges, now)
            if group is not vtime.owner:
                vtime.owner.keys += 1  # The group that was charged must outlive the run.
                queue = group.queue
        job = queue.key_queue.start(group, lane)
        ordinary = queue.limiter.enter(now), limiter.enter(now), self._total.enter(now)
        self.runs[job] = _Run(group, vtime, now, estimate, charges, ordinary)
        if limits.parked:
            limits.unpark(now)  # This may be the start for which its changes gave up a seat.
        return queue, job

    def _groups_own_choice(
        self, turn_holder: GroupQueue, charges: list[Charge], now: float
    ) -> tuple[GroupQueue, Lane]:
        """At its limit, a group spends its turn by its own lanes' shares.

        Otherwise other groups' work would decide whether its changes or its polls ever run.
        """
        limits = turn_holder.limits
        choices = [
            (group, lane)
            for group in limits.groups
            for lane in Lane
            if group.ready[lane].size and self._could_start(group, lane, now)
        ]
        lane = limits.pick_lane((lane for _, lane in choices), turn_holder.queue.policy)
        assert limits.lanes
        charges.append(limits.lanes.begin(lane))
        choice = next(choice for choice in choices if choice[1] is lane)
        _send_to_back(limits.groups, choice[0])
        return choice

    def _could_start(self, group: GroupQueue, lane: Lane, now: float) -> bool:
        seat = lane is _CHANGE and group.ready[0].may_take_seat()
        limiters = (group.queue.limiter, group.limits.limiter, self._total)
        return group.queue.has_asked() and all(limiter.admits(now, seat) for limiter in limiters)


def _send_to_back(rotation: list[Any], served: object) -> None:
    rotation.remove(served)
    rotation.append(served)
