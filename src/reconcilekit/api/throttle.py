"""Decides what may be sent while the API server refuses requests. No I/O.

A refused request is held for its Retry-After. Several refusals in a row hold its whole scope, until
then or until the server takes something. Overload also limits how many requests run at once.
It is taken to concern one kind until a second is refused, since a FlowSchema or an aggregated API
may refuse just that one.
"""

import enum
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import attrs

LONGEST_HOLD = 120.0
# Priority and fairness refuses a share of requests, so one refusal says little about the next.
REFUSALS_THAT_HOLD = 3
GROWTH_SECONDS = 0.5
# How long past the last Retry-After a limit or a run of refusals is remembered.
MEMORY_SECONDS = 20.0
# One request may pass the limit this often, so that slow requests cannot stop all others.
CHANGE_PATIENCE, PATIENCE = 0.25, 1.0


class Priority(enum.IntEnum):
    """The lanes, with a place for lists and watches, without which no change is seen."""

    CHANGE = 0
    CACHE = 1
    CATCH_UP = 2
    BACKGROUND = 3


class Target(NamedTuple):
    """What a request shares with others, as far as refusals go."""

    user: str
    priority: Priority
    kind: Hashable
    collection: Hashable | None
    """None if its refusal says nothing about its neighbours."""
    request: Hashable | None
    """Equal for a request and its retries. None if the caller does the waiting."""


@attrs.define
class _Hold:
    """Refusals in a row and the end of their wait, for each priority."""

    refusals: list[int] = attrs.Factory(lambda: [0] * len(Priority))
    until: list[float] = attrs.Factory(lambda: [-math.inf] * len(Priority))

    def add(self, priority: int, until: float, refusals: int) -> None:
        # A refusal never holds what is more urgent.
        for each in range(priority, len(Priority)):
            self.refusals[each] += refusals
            self.until[each] = max(self.until[each], until)


@attrs.define
class _Limit:
    """How many requests one user may have under way."""

    seats: int
    refused_until: float
    grows_at: float
    last_sent: float
    kinds: set[Hashable] = attrs.Factory(set)
    """Those that were refused. With more than one, the limit is on every kind."""
    changes: int = 0
    """How many of the requests that began under this limit are changes'."""


class Throttle:
    """What one API server has refused, and what follows from that."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.is_active = False
        """While it is false, everything may be sent, and only `in_flight` needs keeping."""
        self.in_flight: dict[str, int] = {}
        self._clock = clock
        self._holds: dict[Hashable, _Hold] = {}
        self._limits: dict[str, _Limit] = {}
        self._sweep_at = -math.inf

    def seats(self, user: str) -> float:
        limit = self._limit_of(user)
        return limit.seats if limit else math.inf

    def held_for(self, target: Target) -> float:
        """The seconds until the server wants to see this request."""
        return max(self._held_for(scope, target.priority) for scope in _scopes(target))

    def is_all_held(self, target: Target) -> bool:
        """Whether every request of this user and priority is held."""
        return self._held_for(target.user, target.priority) > 0

    def is_limited(self, target: Target) -> bool:
        limit = self._limit_of(target.user)
        return limit is not None and (len(limit.kinds) > 1 or target.kind in limit.kinds)

    def seat_in(self, target: Target) -> float:
        """The seconds until it has a seat, if no request ends first."""
        if not (self.is_limited(target) and (limit := self._limits.get(target.user))):
            return 0.0
        is_change = target.priority is Priority.CHANGE
        # The limit is found by running into it. A change must not be the one that does.
        seats = math.ceil(limit.seats / 2) if is_change or limit.changes else limit.seats
        if self.in_flight.get(target.user, 0) < seats:
            return 0.0
        patience = CHANGE_PATIENCE if is_change else PATIENCE
        return max(0.0, limit.last_sent + patience - self._clock())

    def begin(self, user: str, priority: Priority | None = None) -> None:
        self.in_flight[user] = self.in_flight.get(user, 0) + 1
        if priority is not None and (limit := self._limits.get(user)):
            limit.last_sent = self._clock()
            limit.changes += priority is Priority.CHANGE

    def end(self, user: str, priority: Priority | None = None) -> None:
        """Takes what `begin` was given."""
        if left := self.in_flight.pop(user) - 1:
            self.in_flight[user] = left
        if priority is Priority.CHANGE and (limit := self._limits.get(user)):
            limit.changes = max(0, limit.changes - 1)

    def accepted(self, target: Target) -> None:
        """The server took a request, whatever it then made of it."""
        now = self._clock()
        *shared, _ = _scopes(target)
        for scope in shared:
            self._holds.pop(scope, None)
        if (limit := self._limits.get(target.user)) and now >= limit.grows_at:
            limit.seats += max(1, limit.seats // 4)
            limit.grows_at = now + GROWTH_SECONDS
        self._sweep(now)

    def refused(self, target: Target, retry_after: float, *, is_overload: bool) -> None:
        """Call it before `end`. Overload is about the user's requests, whatever their objects."""
        now = self._clock()
        self._sweep(now)
        self.is_active = True
        until = now + min(retry_after, LONGEST_HOLD)
        user, kind, collection, request = _scopes(target)
        if target.request is not None:
            # A retry may come in any lane. Only a new change is worth asking again for.
            first = min(target.priority, Priority.CACHE)
            self._holds.setdefault(request, _Hold()).add(first, until, REFUSALS_THAT_HOLD)
        scope = collection
        if is_overload:
            others = max(1, self.in_flight.get(target.user, 0) - 1)
            limit = self._limit_of(target.user) or _Limit(others, until, until, now)
            limit.seats = min(limit.seats, others)
            limit.grows_at = limit.refused_until = max(limit.refused_until, until)
            limit.kinds.add(target.kind)
            self._limits[target.user] = limit
            scope = user if len(limit.kinds) > 1 else kind
        if is_overload or target.collection is not None:
            self._holds.setdefault(scope, _Hold()).add(target.priority, until, 1)

    def _held_for(self, scope: Hashable, priority: Priority) -> float:
        hold = self._holds.get(scope)
        if hold is None or hold.refusals[priority] < REFUSALS_THAT_HOLD:
            return 0.0
        return max(0.0, hold.until[priority] - self._clock())

    def _limit_of(self, user: str) -> _Limit | None:
        limit = self._limits.get(user)
        return limit if limit and self._clock() < limit.refused_until + MEMORY_SECONDS else None

    def _sweep(self, now: float) -> None:
        if now >= self._sweep_at:
            self._sweep_at, stale = now + MEMORY_SECONDS / 4, now - MEMORY_SECONDS
            self._holds = {k: hold for k, hold in self._holds.items() if hold.until[-1] > stale}
            self._limits = {k: one for k, one in self._limits.items() if one.refused_until > stale}
            self.is_active = bool(self._holds or self._limits)


def _scopes(target: Target) -> tuple[Hashable, Hashable, Hashable, Hashable]:
    """From the widest to the narrowest."""
    user, _, kind, collection, request = target
    return user, (user, "kind", kind), (user, "collection", collection), (user, "request", request)
