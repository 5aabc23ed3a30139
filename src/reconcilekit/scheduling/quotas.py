"""Limits on how many runs are under way, and on how fast they start."""

import math

import attrs

from reconcilekit.scheduling.checks import checked, optional, positive, whole
from reconcilekit.scheduling.lanes import default_seats

# A small int, which compares with a count faster than infinity does.
_NO_LIMIT = 2**30 - 1


@attrs.frozen(kw_only=True)
class Quota:
    """What one group may use. Work past a limit is deferred, never dropped."""

    weight: float = checked(positive, 1.0)
    """Its share of worker time, against the weights of the other groups that are waiting."""
    max_workers: int | None = checked(optional(whole(1)), None)
    """The most passes at once. From 4 up, some are kept as seats for the group's changes."""
    rate: float | None = checked(optional(positive), None)
    """The most passes started in a second."""
    burst: int = checked(whole(1), 1)
    """How many passes may start at once after a rest, in spite of `rate`."""


class Gate:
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
