"""What one replica knows of the Leases. It may be stale, but it never goes back."""

import collections
from collections.abc import Callable

from reconcilekit.coordination.leases import Create, Delete, Get, Lease, Miss, Steps, Swap, Wait

_DELETIONS_REMEMBERED = 1024


class View:
    def __init__(self, clock: Callable[[], float], on_change: Callable[[], None]) -> None:
        self.leases: dict[str, Lease] = {}
        self.is_void = False
        """The server went back, as when etcd is restored. Only a new view can follow it."""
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
        """Its own duration after we saw it change. Its holder's clock means nothing here."""
        return self._changed_at[lease.name] + lease.duration

    def restart_expiries(self) -> None:
        """After an outage, others get as long to come back as they would have had."""
        self._changed_at = dict.fromkeys(self._changed_at, self._clock())

    def read(self, name: str) -> Steps[Lease | Miss]:
        known, gone = self.leases.get(name), tuple(self._deleted)
        reply: Lease | Miss = yield Get(name)
        if isinstance(reply, Lease) and (
            reply.uid in gone or (known and reply.version < known.version)
        ):
            self.is_void = True
            self._on_change()
        elif isinstance(reply, Lease):
            self.observe(reply)
        elif reply is Miss.ABSENT and known:
            self.observe_deletion(known)
        return reply

    def write(self, request: Create | Swap | Delete) -> Steps[Lease | None]:
        """The Lease as written. Otherwise `None`, after reading it again to see what happened."""
        reply: Lease | Miss = yield request
        if isinstance(reply, Lease):
            self.observe(reply)
            return reply
        yield from self.read(request.name if isinstance(request, Create) else request.seen.name)
        return None

    def pause(self, seconds: float) -> Steps[None]:
        """Unlike a `Wait`, news does not end it."""
        until = self._clock() + seconds
        while self._clock() < until:
            yield Wait(until)
