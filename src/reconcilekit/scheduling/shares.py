"""Divides worker time: between lanes, and between the groups in a lane.

A run is charged an estimate when it starts, and corrected when it ends. Charged only afterwards, a
group with long runs would take every worker before the first of them had cost it anything.
"""

import math
from typing import Generic, TypeVar

from reconcilekit.scheduling.key_queue import Heap, Member
from reconcilekit.scheduling.policy import Lane, Quota, default_seats

T = TypeVar("T")

# No run is free, or instant ones could starve the rest.
LEAST_COST = 1e-6
# How far one run moves the estimate of the next.
_LEARNING = 0.25

# A set of lanes is a bit mask. Each maps to its most urgent lane, and to the others.
_MOST_URGENT = [next((lane for lane in Lane if mask >> lane & 1), Lane.CHANGE) for mask in range(8)]
_PASSED_OVER = [[lane for lane in Lane if mask >> lane & 1][1:] for mask in range(8)]
_NOT_PASSED_OVER = [[lane for lane in Lane if lane not in passed] for passed in _PASSED_OVER]


class LaneShares:
    """The most urgent lane goes first, until a lower one has earned a run by waiting."""

    __slots__ = ("_earned", "_share", "_waiting", "estimates")

    def __init__(self, share: float) -> None:
        self._share = share
        self._earned = [0.0, 0.0, 0.0]
        self._waiting = 0
        self.estimates = [LEAST_COST] * 3

    def pick(self, waiting: int) -> Lane:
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

    def begin(self, lane: Lane) -> "Turn":
        """Charges a run in the lane that was just picked."""
        estimate = self.estimates[lane]
        if _PASSED_OVER[self._waiting]:
            self._charge(lane, self._waiting, estimate)
        return self, lane, self._waiting, estimate

    def end(self, turn: "Turn", seconds: float) -> None:
        _, lane, waiting, estimate = turn
        if _PASSED_OVER[waiting]:
            self._charge(lane, waiting & self._waiting, seconds - estimate)
        self.estimates[lane] += (seconds - self.estimates[lane]) * _LEARNING

    def _charge(self, served: Lane, waiting: int, seconds: float) -> None:
        for lane in _PASSED_OVER[waiting]:
            self._earned[lane] += seconds * (self._share - (lane is served))


Turn = tuple[LaneShares, Lane, int, float]


class Share(Member, Generic[T]):
    """The worker time that one group has used in one line, divided by its weight."""

    __slots__ = ("estimate", "line", "owner", "promised", "running", "spent", "starts", "weight")

    def __init__(self, owner: T, line: "Line[T]", weight: float) -> None:
        self.owner = owner
        self.line = line
        self.weight = weight
        self.slot = None
        self.spent = self.promised = self.starts = self.estimate = 0.0
        self.running = 0

    def used(self, now: float) -> float:
        if not self.running:
            return self.spent
        return self.spent + max(self.promised, self.running * now - self.starts) / self.weight


class Line(Heap[Share[T]]):
    """Groups in order of least use. Use only grows as time passes, so ranks are mended lazily."""

    __slots__ = ("_even", "_floor", "_forgotten")

    def __init__(self) -> None:
        super().__init__()
        # Where a group that was idle starts, so that idle time earns no credit.
        self._floor = 0.0
        # Where the floor would be had each run been spread evenly over the line.
        self._even = 0.0
        # The highest use of a group that has gone.
        self._forgotten = 0.0

    def join(self, share: Share[T], now: float) -> None:
        used = share.used(now) if share.running else share.spent
        if used < self._floor:
            share.spent += self._floor - used
            used = share.used(now) if share.running else share.spent
        self.push(used, share)

    def first(self, now: float) -> Share[T]:
        while True:
            share = self.top()
            assert share.slot is not None
            if not share.running or (used := share.used(now)) <= share.slot[0]:
                return share
            self.rerank(used, share)

    def begin(self, share: Share[T], usual_cost: float, now: float) -> float:
        """Charges a run to the first group in line, and returns the estimate charged."""
        assert share.slot is not None
        if share.slot[0] > self._floor:
            self._floor = share.slot[0]
        estimate = share.estimate or usual_cost
        share.running += 1
        share.starts += now
        share.promised += estimate
        return estimate

    def end(
        self, share: Share[T], started: float, seconds: float, estimate: float, now: float
    ) -> None:
        use = seconds / share.weight
        share.spent += use
        self._spread(use, groups=self.size + (share.slot is None))
        share.estimate += (seconds - share.estimate) * (_LEARNING if share.estimate else 1)
        share.running -= 1
        if share.running:
            share.starts -= started
            share.promised -= estimate
        else:
            share.starts = share.promised = 0.0
        if share.slot is not None:
            self.rerank(share.used(now), share)

    def retire(self, share: Share[T]) -> None:
        if share.slot is not None:
            self.remove(share)
        if share.spent > self._forgotten:
            self._forgotten = share.spent
        if self._forgotten > self._floor:
            self._raise_floor()

    def _spread(self, use: float, groups: int) -> None:
        # Never more than one run above the floor, so that errors cannot pile up against newcomers.
        lead = self._even - self._floor if self._even > self._floor else 0.0
        if lead < use:
            lead += use / groups
            self._even = self._floor + (lead if lead < use else use)
        if self._forgotten > self._floor:
            self._raise_floor()

    def _raise_floor(self) -> None:
        """Keeps the floor in step with every run, until it has passed the groups that have gone.

        Otherwise a stream of short-lived groups, each starting at the floor and taking its use
        away with it, would crowd out a lasting group that stands above.
        """
        if self._even > self._floor:
            self._floor = self._even if self._even < self._forgotten else self._forgotten


# A small int, which compares with a count faster than infinity does.
_NO_LIMIT = 2**30 - 1


class Limiter:
    """Counts runs against a limit, with seats, and against a rate."""

    __slots__ = (
        "_interval",
        "_limit",
        "_ordinary_limit",
        "_slack",
        "limited",
        "ordinary",
        "rested_at",
        "running",
    )

    def __init__(self) -> None:
        self.running = 0
        self.ordinary = 0
        self.limited = False
        # When all of the burst is available again.
        self.rested_at = -math.inf
        self._limit = self._ordinary_limit = _NO_LIMIT
        self._interval = self._slack = 0.0

    def set_quota(self, quota: Quota, now: float, *, seats: int | None = None) -> None:
        self.limited = quota.max_workers is not None or quota.rate is not None
        self._limit = self._ordinary_limit = quota.max_workers or _NO_LIMIT
        if quota.max_workers:
            self._ordinary_limit -= default_seats(quota.max_workers) if seats is None else seats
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
        """Whether one more start would close the gate."""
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
