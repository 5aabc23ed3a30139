"""What leader election and shard groups have in common, and what they tell the runtime."""

import abc
import math
import random
from collections.abc import Callable, Hashable, Mapping

import attrs

from reconcilekit.coordination.leases import LeaseCache, Steps

Watermarks = Mapping[str, int]
"""For each watch, the resource version by which it has seen the writes of earlier holders."""


@attrs.frozen
class Timings:
    """The intervals of the protocols, in seconds, which all follow from a Lease's duration."""

    duration: int

    @property
    def renew_every(self) -> float:
        return self.duration / 5

    @property
    def retry_after(self) -> float:
        return self.duration / 30

    @property
    def request_timeout(self) -> float:
        """A renewal that hangs leaves time for another."""
        return self.duration / 5

    @property
    def left_when_overdue(self) -> float:
        """The time left on a Lease whose holder has missed two renewals."""
        return self.duration - 2 * self.renew_every

    @property
    def valid_for(self) -> float:
        """The last third is for cancelling passes, and for clocks that run at different speeds."""
        return self.duration * 2 / 3


@attrs.frozen(kw_only=True)
class Assignment:
    """The slots that this replica may serve, must give up and should keep in its cache."""

    incarnation: str = ""
    valid_until: float = -math.inf
    """No slot may be served from then on. Counted from when the last renewal was sent."""
    in_touch_until: float = -math.inf
    serve: frozenset[int] = frozenset()
    drain: frozenset[int] = frozenset()
    """Still held. Report each with `drained` once its last pass has ended."""
    keep: frozenset[int] = frozenset()
    """Slots to cache: held, wanted, or held by an overdue member. Report `epoch` with `loaded`."""
    epoch: Hashable = None
    takeover: Hashable = None
    """Changes when a holder left no watermarks. The cache must then catch up with the server."""
    watermarks: Watermarks = attrs.Factory(dict)
    holders: tuple[str, ...] = ()
    """Who holds each slot, or "". For people to read, never to act on."""
    identities: Mapping[str, str] = attrs.Factory(dict)


@attrs.define
class RenewDeadline:
    """How long a replica may act after its last renewal, like client-go's RenewDeadline."""

    _timings: Timings
    _cache: LeaseCache
    _clock: Callable[[], float]
    until: float = -math.inf
    renew_at: float = -math.inf

    @property
    def is_valid(self) -> bool:
        return self._clock() < self.until

    def renewed(self, *, sent_at: float) -> None:
        """Extends the deadline, even one that has passed: a renewal proves we were not fenced."""
        if self.until > -math.inf and not self.is_valid:
            self._cache.restart_expiries()
        # From the send, so that a slow reply cannot extend the term.
        self.until = sent_at + self._timings.valid_for
        self.renew_at = sent_at + self._timings.renew_every


class Participant(abc.ABC):
    """One incarnation of a replica, in a shard group or an election. It does no I/O.

    An incarnation lasts until the replica loses its Lease. It then joins again as a new one.
    """

    def __init__(
        self, incarnation: str, timings: Timings, clock: Callable[[], float], rng: random.Random
    ) -> None:
        self.cache = LeaseCache(clock, self._on_leases_changed)
        self.has_ended = False
        self._incarnation = incarnation
        self._timings = timings
        self._clock = clock
        self._rng = rng
        self._deadline = RenewDeadline(timings, self.cache, clock)

    @abc.abstractmethod
    def tasks(self) -> list[Steps[None]]:
        """To be run side by side, until `has_ended`. They raise SetupError if it cannot work."""

    @abc.abstractmethod
    def assignment(self) -> Assignment:
        """What the replica may do at present."""

    def loaded(self, epoch: Hashable) -> None:  # noqa: B027
        """Reports that the cache has the objects of `keep`. Only a shard group needs to know."""

    def measured(self, loads: Mapping[int, float]) -> None:  # noqa: B027
        """Reports the workers busy on each slot. Only a shard group needs to know."""

    @abc.abstractmethod
    def drained(self, slots: frozenset[int], watermarks: Watermarks | None) -> None:
        """Reports that no pass runs in these slots, and how far their writes went, if known."""

    @abc.abstractmethod
    def leave(self, *, patience: float) -> None:
        """Gives everything up and ends. Slots are served meanwhile for up to `patience` seconds."""

    @abc.abstractmethod
    def _on_leases_changed(self) -> None:
        """Draws the consequences of what is known of the Leases."""

    def _back_off(self) -> Steps[None]:
        return self.cache.pause(self._timings.retry_after * self._rng.uniform(0.5, 1))
