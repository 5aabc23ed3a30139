"""What a protocol and the replica's workers tell each other."""

import math
from collections.abc import Hashable, Mapping
from typing import Protocol

import attrs

from reconcilekit.coordination.leases import Steps
from reconcilekit.coordination.view import View

Marks = Mapping[str, int]
"""For each watch, a version that it must reach to have seen the writes of earlier holders."""


@attrs.frozen
class Timings:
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
        """Of a Lease whose holder has missed two renewals."""
        return self.duration - 2 * self.renew_every

    @property
    def valid_for(self) -> float:
        """The last third is for cancelling passes, and for clocks that run at different speeds."""
        return self.duration * 2 / 3


@attrs.frozen(kw_only=True)
class Assignment:
    incarnation: str = ""
    valid_until: float = -math.inf
    """No slot may be served from then on. Counted from when the last renewal was sent."""
    in_touch_until: float = -math.inf
    serve: frozenset[int] = frozenset()
    drain: frozenset[int] = frozenset()
    """Still held. Report each with `drained` once its last pass has ended."""
    keep: frozenset[int] = frozenset()
    """Held, wanted or an overdue holder's. Report `epoch` once their objects are in the cache."""
    epoch: Hashable = None
    takeover: Hashable = None
    """Changes when a holder went and left no marks. The cache must then reach the present."""
    marks: Marks = attrs.Factory(dict)
    holders: tuple[str, ...] = ()
    """Who holds each slot, or "". For people to read, never to act on."""
    identities: Mapping[str, str] = attrs.Factory(dict)


class Participant(Protocol):
    """One incarnation of a replica, in a shard group or an election. Does no I/O."""

    view: View
    has_ended: bool

    def tasks(self) -> list[Steps[None]]:
        """To be run side by side, until `has_ended`. They raise SetupError if it cannot work."""

    def assignment(self) -> Assignment: ...

    def loaded(self, epoch: Hashable) -> None: ...

    def drained(self, slots: frozenset[int], marks: Marks | None) -> None: ...

    def measured(self, loads: Mapping[int, float]) -> None: ...

    def leave(self, *, patience: float) -> None:
        """Gives everything up and ends. Slots are served meanwhile for up to `patience` seconds."""
