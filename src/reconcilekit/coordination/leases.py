"""Leases as the protocols see them: the requests that they make, and a cache of the replies.

A protocol (leader election or a shard group) is a set of generators. Each yields a request and is
sent the reply, so the same code runs against the API server and in a simulation.
"""

import collections
import enum
import functools
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

import attrs

from reconcilekit.coordination.formats import Heartbeat, Table, decode, encode_table

T = TypeVar("T")
_DELETIONS_REMEMBERED = 1024


@attrs.frozen(kw_only=True)
class Lease:
    """The fields of a coordination.k8s.io Lease that the protocols use."""

    name: str
    uid: str
    version: int
    created: str
    """By the server's clock. It orders Leases, and is never compared with ours."""
    holder: str = ""
    duration: int = 0
    transitions: int = 0
    annotation: str = ""
    """The value of our own annotation: one of the JSON formats in formats.py."""
    stored: bytes = attrs.field(default=b"", eq=False, repr=False)
    """The whole object as JSON, because an update must send back what others wrote."""

    @functools.cached_property
    def heartbeat(self) -> Heartbeat | None:
        return decode(self.annotation, Heartbeat)


@attrs.frozen(kw_only=True)
class Edit:
    """The fields to write to a Lease. `None` leaves a field as it is."""

    holder: str | None = None
    duration: int | None = None
    transitions: int | None = None
    annotation: str | None = None
    acquire: bool = False
    renew: bool = False


@attrs.frozen
class Get:
    """A request for one Lease."""

    name: str


@attrs.frozen
class ListAll:
    """A request for every Lease of the group, as of a moment after it is sent."""


@attrs.frozen
class Create:
    """A request to create a Lease."""

    name: str
    edit: Edit


@attrs.frozen
class CompareAndSwap:
    """A request to edit a Lease, if it is still as it was seen. It never creates one.

    One that was deleted gives `CONFLICT` or `ABSENT`, so only a read tells which it is.
    """

    seen: Lease
    edit: Edit


@attrs.frozen
class Delete:
    """A request to delete a Lease, if it is still as it was seen."""

    seen: Lease


@attrs.frozen
class Wait:
    """A request to sleep until the clock reads `until`, or until the protocol learns something."""

    until: float


class Failure(enum.Enum):
    """The reply to a request that gave no Lease."""

    CONFLICT = enum.auto()
    ABSENT = enum.auto()
    """There is no such Lease. Also the reply to a `Delete` that worked."""
    LOST = enum.auto()
    """No reply. A write may have landed, or may yet land."""


LeaseRequest: TypeAlias = Get | ListAll | Create | CompareAndSwap | Delete | Wait
Steps: TypeAlias = Generator[LeaseRequest, Any, T]


class LeaseCache:
    """The newest version seen of each Lease. It may be stale, but it never goes back."""

    def __init__(self, clock: Callable[[], float], on_change: Callable[[], None]) -> None:
        self.leases: dict[str, Lease] = {}
        self.needs_reset = False
        """The server went back, as when etcd is restored. Only a new cache can follow it."""
        self._clock = clock
        self._on_change = on_change
        self._changed_at: dict[str, float] = {}
        self._deleted: collections.deque[str] = collections.deque(maxlen=_DELETIONS_REMEMBERED)

    def observe(self, lease: Lease) -> None:
        known = self.leases.get(lease.name)
        if known and known.version >= lease.version:
            return
        if (known and known.uid == lease.uid) or lease.uid not in self._deleted:
            if known and known.uid != lease.uid:
                self._deleted.append(known.uid)
            self.leases[lease.name] = lease
            self._changed_at[lease.name] = self._clock()
            self._on_change()

    def observe_deletion(self, lease: Lease) -> None:
        self._deleted.append(lease.uid)
        known = self.leases.get(lease.name)
        if known and (known.uid == lease.uid or known.version < lease.version):
            del self.leases[lease.name], self._changed_at[lease.name]
            self._on_change()

    def expires_at(self, lease: Lease) -> float:
        """The Lease's duration after we saw it change. Its holder's clock is never trusted."""
        return self._changed_at[lease.name] + lease.duration

    def restart_expiries(self) -> None:
        """After an outage, others get as long to come back as they would have had."""
        self._changed_at = dict.fromkeys(self._changed_at, self._clock())

    def read(self, name: str) -> Steps[Lease | Failure]:
        known, gone = self.leases.get(name), tuple(self._deleted)
        reply: Lease | Failure = yield Get(name)
        if isinstance(reply, Lease) and (
            reply.uid in gone or (known and reply.version < known.version)
        ):
            self.needs_reset = True
            self._on_change()
        elif isinstance(reply, Lease):
            self.observe(reply)
        elif reply is Failure.ABSENT and known:
            self.observe_deletion(known)
        return reply

    def create(self, name: str, edit: Edit) -> Steps[Lease | None]:
        return self._write(name, Create(name, edit))

    def swap(self, seen: Lease, edit: Edit) -> Steps[Lease | None]:
        return self._write(seen.name, CompareAndSwap(seen, edit))

    def delete(self, seen: Lease) -> Steps[Lease | None]:
        return self._write(seen.name, Delete(seen))

    def swap_table(self, seen: Lease, table: Table) -> Steps[Lease | None]:
        return self.swap(seen, Edit(annotation=encode_table(table)))

    def pause(self, seconds: float) -> Steps[None]:
        """Sleeps for the whole time, whereas a `Wait` ends when a Lease changes."""
        until = self._clock() + seconds
        while self._clock() < until:
            yield Wait(until)

    def _write(self, name: str, request: LeaseRequest) -> Steps[Lease | None]:
        """The Lease as written. Otherwise `None`, after reading it again to see what happened."""
        reply: Lease | Failure = yield request
        if isinstance(reply, Lease):
            self.observe(reply)
            return reply
        yield from self.read(name)
        return None
