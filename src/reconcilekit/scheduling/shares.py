"""Divides worker time: between lanes, and between the groups in a lane.

A run is charged an estimate when it starts, and corrected when it ends. Charged only afterwards, a
group with long runs would take every worker before the first of them had cost it anything.
"""

import math
from typing import Generic, TypeVar

import attrs

from reconcilekit.scheduling.key_queue import Heap, HeapNode
from reconcilekit.scheduling.policy import Lane, Quota

T = TypeVar("T")

# No run is free, or instant ones could starve the rest.
_LEAST_COST = 1e-6
# How far one run moves the estimate of the next.
_LEARNING = 0.25
# A small int, which compares with a count faster than infinity does.
_NO_LIMIT = 2**30 - 1

# A set of lanes is a bit mask. These tables give its most urgent lane, and its other lanes.
_MOST_URGENT = [next((lane for lane in Lane if mask >> lane & 1), Lane.CHANGE) for mask in range(8)]
_PASSED_OVER = [[lane for lane in Lane if mask >> lane & 1][1:] for mask in range(8)]
_NOT_PASSED_OVER = [[lane for lane in Lane if lane not in passed] for passed in _PASSED_OVER]


@attrs.define(eq=False, weakref_slot=False)
class LaneShares:
    """Picks a lane by strict priority, with a guaranteed share of time for each lower lane.

    As in deficit round robin, a lane earns credit while it is passed over, and goes first once that
    covers a run.
    """

    _lower_share: float
    estimates: list[float] = attrs.Factory(lambda: [_LEAST_COST] * 3)
    _earned: list[float] = attrs.Factory(lambda: [0.0] * 3)
    _waiting: int = 0

    def pick(self, waiting: int) -> Lane:
        """The lane to serve, of those in the bit mask `waiting`."""
        if waiting != self._waiting:
            self._waiting = waiting
            for lane in _NOT_PASSED_OVER[waiting]:
                self._earned[lane] = 0.0
        choice, most = _MOST_URGENT[waiting], 0.0
        for lane in _PASSED_OVER[waiting]:
            spare = self._earned[lane] - self.estimates[lane]
            if spare >= most:
                choice, most = lane, spare
        return choice

    def most_urgent(self) -> Lane:
        """The first of the lanes that were waiting at the last pick."""
        return _MOST_URGENT[self._waiting]

    def begin(self, lane: Lane) -> "Charge":
        """Charges a run in the lane that was just picked."""
        estimate = self.estimates[lane]
        if _PASSED_OVER[self._waiting]:
            self._charge(lane, self._waiting, estimate)
        return self, lane, self._waiting, estimate

    def end(self, charge: "Charge", seconds: float) -> None:
        _, lane, waiting, estimate = charge
        if _PASSED_OVER[waiting]:
            self._charge(lane, waiting & self._waiting, seconds - estimate)
        self.estimates[lane] += (seconds - self.estimates[lane]) * _LEARNING

    def _charge(self, served: Lane, waiting: int, seconds: float) -> None:
        for lane in _PASSED_OVER[waiting]:
            self._earned[lane] += seconds * (self._lower_share - (lane is served))


# What a run was charged at its start: by whom, its lane, the waiting lanes, and the estimate.
Charge = tuple[LaneShares, Lane, int, float]


@attrs.define(eq=False, weakref_slot=False)
class VirtualTime(HeapNode, Generic[T]):
    """The worker time that one group has used in one fair queue, divided by its weight."""

    owner: T
    fair_queue: "FairQueue[T]"
    weight: float = 1.0
    spent: float = 0.0
    estimate: float = 0.0
    """The expected seconds of its next run."""
    running: int = 0
    promised: float = 0.0
    """The sum of the estimates of its running jobs."""
    starts: float = 0.0
    """The sum of their start times."""

    def used(self, now: float) -> float:
        if not self.running:
            return self.spent
        return self.spent + max(self.promised, self.running * now - self.starts) / self.weight


@attrs.define(eq=False, weakref_slot=False)
class FairQueue(Heap[VirtualTime[T]]):
    """Weighted fair queuing of groups: the one with the least virtual time goes first.

    A running group's virtual time grows with the clock, so its rank is corrected lazily, when it
    comes to the top.
    """

    # Where a group that was idle starts, so that idle time earns no credit.
    _min_vtime: float = 0.0
    # What the minimum would be had each run been spread evenly over the waiting groups.
    _mean_vtime: float = 0.0
    # The highest virtual time of a group that has gone.
    _max_retired_vtime: float = 0.0

    def join(self, vtime: VirtualTime[T], now: float) -> None:
        used = vtime.used(now) if vtime.running else vtime.spent
        if used < self._min_vtime:
            vtime.spent += self._min_vtime - used
            used = vtime.used(now) if vtime.running else vtime.spent
        self.push(used, vtime)

    def first(self, now: float) -> VirtualTime[T]:
        while True:
            entry = self._entries[0]
            vtime: VirtualTime[T] = entry[2]
            if entry is not vtime.heap_entry:
                self.top()  # It drops the entries that were removed.
            elif vtime.running and (used := vtime.used(now)) > entry[0]:
                self.rerank(used, vtime)
            else:
                return vtime

    def begin(self, vtime: VirtualTime[T], usual_cost: float, now: float) -> float:
        """Charges a run to the first group, and returns the estimate charged."""
        assert vtime.heap_entry is not None
        if vtime.heap_entry[0] > self._min_vtime:
            self._min_vtime = vtime.heap_entry[0]
        estimate = vtime.estimate or usual_cost
        vtime.running += 1
        vtime.starts += now
        vtime.promised += estimate
        return estimate

    def end(self, vtime: VirtualTime[T], started: float, estimate: float, now: float) -> float:
        """Replaces a run's estimate with the seconds that it took, and returns those."""
        seconds = now - started if now - started > _LEAST_COST else _LEAST_COST
        use = seconds / vtime.weight
        vtime.spent += use
        # Never more than one run above the minimum, so errors cannot pile up against newcomers.
        lead = self._mean_vtime - self._min_vtime if self._mean_vtime > self._min_vtime else 0.0
        if lead < use:
            lead += use / (self.size + (vtime.heap_entry is None))
            self._mean_vtime = self._min_vtime + (lead if lead < use else use)
        if self._max_retired_vtime > self._min_vtime:
            self._raise_min_vtime()
        vtime.estimate += (seconds - vtime.estimate) * (_LEARNING if vtime.estimate else 1)
        vtime.running -= 1
        if vtime.running:
            vtime.starts -= started
            vtime.promised -= estimate
        else:
            vtime.starts = vtime.promised = 0.0
        if vtime.heap_entry is not None:
            self.rerank(vtime.used(now) if vtime.running else vtime.spent, vtime)
        return seconds

    def retire(self, vtime: VirtualTime[T]) -> None:
        """Takes out a group that has no keys left, and zeroes its record for reuse."""
        if vtime.heap_entry is not None:
            self.remove(vtime)
        if vtime.spent > self._max_retired_vtime:
            self._max_retired_vtime = vtime.spent
            if self._max_retired_vtime > self._min_vtime:
                self._raise_min_vtime()
        vtime.spent = vtime.estimate = 0.0

    def _raise_min_vtime(self) -> None:
        """Advances the minimum with every run, until it has passed the groups that have gone.

        Otherwise a stream of short-lived groups, each starting at the minimum and taking its use
        away with it, would crowd out a lasting group that stands above.
        """
        if self._mean_vtime > self._min_vtime:
            self._min_vtime = min(self._mean_vtime, self._max_retired_vtime)


@attrs.define(eq=False, weakref_slot=False)
class Limiter:
    """A limit on concurrent runs, with seats, and on their rate (a token bucket, kept as GCRA)."""

    running: int = 0
    ordinary: int = 0
    """How many of those that are running are not on a seat."""
    limited: bool = False
    # When all of the burst is available again.
    rested_at: float = -math.inf
    _limit: int = _NO_LIMIT
    _ordinary_limit: int = _NO_LIMIT
    _interval: float = 0.0
    _slack: float = 0.0

    def set_quota(self, quota: Quota, now: float, *, seats: int | None = None) -> None:
        self.limited = quota.max_workers is not None or quota.rate is not None
        self._limit = self._ordinary_limit = quota.max_workers or _NO_LIMIT
        if workers := quota.max_workers:
            usual_seats = 0 if workers < 4 else max(1, workers // 16)
            self._ordinary_limit -= usual_seats if seats is None else seats
        interval = 1 / quota.rate if quota.rate else 0.0
        if self.rested_at > now:
            # What was used stays used, but is paid off at the new rate.
            self.rested_at = now + (self.rested_at - now) * interval / self._interval
        self._interval, self._slack = interval, interval * (quota.burst - 1)

    def opens_at(self) -> float:
        """When the rate next allows a start."""
        return self.rested_at - self._slack

    def admits(self, now: float, may_take_seat: bool) -> bool:
        return (
            self.running < self._limit
            and (may_take_seat or self.ordinary < self._ordinary_limit)
            and self.rested_at - self._slack <= now
        )

    def refusal(self, now: float, may_take_seat: bool) -> str | None:
        """The limit that keeps a run out, if one does."""
        if self.admits(now, may_take_seat):
            return None
        if self.opens_at() > now:
            return f"rate={1 / self._interval:g}"
        return f"max_workers={self._limit}"

    def is_scarce(self, now: float) -> bool:
        """Whether one more start would reach a limit."""
        return self.ordinary + 1 >= self._ordinary_limit or self.is_rate_scarce(now)

    def is_rate_scarce(self, now: float) -> bool:
        """Whether one more start would use up what the rate allows."""
        return max(self.rested_at, now) + self._interval - self._slack > now

    def enter(self, now: float) -> bool:
        """Starts a run, and says whether it took an ordinary worker rather than a seat."""
        self.running += 1
        if self._interval:
            self.rested_at = max(self.rested_at, now) + self._interval
        if self.ordinary < self._ordinary_limit:
            self.ordinary += 1
            return True
        return False

    def leave(self, ordinary: bool) -> None:
        self.running -= 1
        if ordinary:
            self.ordinary -= 1
