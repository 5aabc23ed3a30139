"""Leases under compare-and-swap, with a log of the changes for watches to follow."""

from reconcilekit.coordination.leases import (
    CompareAndSwap,
    Create,
    Delete,
    Failure,
    Get,
    Lease,
    ListAll,
)


class Store:
    def __init__(self, clock, on_change):
        self.leases = {}
        self.log = []
        """(lease, whether it was deleted), oldest first."""
        self.version = 0
        self._clock = clock
        self._on_change = on_change

    def handle(self, request):
        match request:
            case CompareAndSwap(seen) | Delete(seen):
                lease = self.leases.get(seen.name)
                if lease is None:
                    return Failure.ABSENT
                if not self.is_unchanged(lease, seen):
                    return Failure.CONFLICT
                if isinstance(request, CompareAndSwap):
                    return self._write(lease, request.edit)
                self.delete(lease.name)
                return Failure.ABSENT
            case Get(name):
                return self.leases.get(name, Failure.ABSENT)
            case ListAll():
                return list(self.leases.values())
            case Create(name, edit):
                if name in self.leases:
                    return Failure.CONFLICT
                # Like the API server's timestamps, to the second.
                created = f"{int(self._clock()):09}"
                blank = Lease(name=name, uid=f"uid-{len(self.log)}", version=0, created=created)
                return self._write(blank, edit)

    def is_unchanged(self, lease, seen):
        return (lease.uid, lease.version) == (seen.uid, seen.version)

    def delete(self, name):
        if lease := self.leases.pop(name, None):
            self._record(self._next_version(lease), is_deleted=True)

    def _write(self, lease, edit):
        self.leases[lease.name] = written = self._next_version(
            lease, edit.holder, edit.duration, edit.transitions, edit.annotation
        )
        self._record(written, is_deleted=False)
        return written

    def _next_version(self, lease, holder=None, duration=None, transitions=None, annotation=None):
        self.version += 1
        return Lease(
            name=lease.name,
            uid=lease.uid,
            version=self.version,
            created=lease.created,
            holder=lease.holder if holder is None else holder,
            duration=lease.duration if duration is None else duration,
            transitions=lease.transitions if transitions is None else transitions,
            annotation=lease.annotation if annotation is None else annotation,
        )

    def _record(self, lease, *, is_deleted):
        self.log.append((lease, is_deleted))
        self._on_change()
