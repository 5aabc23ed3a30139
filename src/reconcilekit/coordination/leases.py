"""Leases as the protocols see them, and the requests that the protocols make.

A protocol is a set of generators. Each yields a request and is sent the reply, so the same code
runs against the API server and in a simulation.
"""

import enum
import functools
from collections.abc import Generator
from typing import Any, TypeAlias, TypeVar

import attrs

from reconcilekit.coordination.formats import Heartbeat, decode_heartbeat

T = TypeVar("T")


@attrs.frozen(kw_only=True)
class Lease:
    name: str
    uid: str
    version: int
    created: str
    """By the server's clock. It orders Leases, and is never compared with ours."""
    holder: str = ""
    duration: int = 0
    transitions: int = 0
    note: str = ""
    """Our annotation."""
    stored: bytes = attrs.field(default=b"", eq=False, repr=False)
    """The whole object as JSON, because an update must send back what others wrote."""

    @functools.cached_property
    def heartbeat(self) -> Heartbeat | None:
        return decode_heartbeat(self.note)


@attrs.frozen(kw_only=True)
class Edit:
    """`None` leaves a field as it is."""

    holder: str | None = None
    duration: int | None = None
    transitions: int | None = None
    note: str | None = None
    acquire: bool = False
    renew: bool = False


@attrs.frozen
class Get:
    name: str


@attrs.frozen
class ListAll:
    """Every Lease of the group, as of a moment after it is sent."""


@attrs.frozen
class Create:
    name: str
    edit: Edit


@attrs.frozen
class Swap:
    """Edits a Lease if it is still as it was seen. It never creates one.

    One that was deleted gives `CONFLICT` or `ABSENT`, so only a read tells which it is.
    """

    seen: Lease
    edit: Edit


@attrs.frozen
class Delete:
    seen: Lease


@attrs.frozen
class Wait:
    """Until the clock reads `until`. It ends early whenever the protocol learns something."""

    until: float


class Miss(enum.Enum):
    CONFLICT = enum.auto()
    ABSENT = enum.auto()
    """There is no such Lease. Also the reply to a `Delete` that worked."""
    LOST = enum.auto()
    """No reply. A write may have landed, or may yet land."""


Request: TypeAlias = Get | ListAll | Create | Swap | Delete | Wait
Steps: TypeAlias = Generator[Request, Any, T]
