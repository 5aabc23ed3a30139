"""Tells the events that our own writes cause from those that others cause."""

import collections
from collections.abc import Callable
from typing import Any

import msgspec

from reconcilekit.cache.store import Entry, is_newer
from reconcilekit.model.key import Key
from reconcilekit.scheduling.key_queue import ActiveJob
from reconcilekit.scheduling.policy import Cause


class WriteSource(msgspec.Struct, frozen=True):
    """The pass that made a write."""

    controller: object
    job: ActiveJob[Any]


class PendingWrite(msgspec.Struct, eq=False):
    """One write, from when it is sent until its event has come."""

    key: Key
    origin: WriteSource | None
    generate_name: str = ""
    to_status: bool = False
    to_finalizers: bool = False
    lock: str = ""
    """The resourceVersion that it sent as a precondition. If set, a new version is surely ours."""
    patch: dict[str, Any] | None = None
    """The fields that it sends, unless it is a JSON patch."""
    spares_status: bool = False
    """It cannot have changed a status that we can see."""
    is_seen_whole: bool = True
    """False if the cache keeps only a part of the object, so that a change may not show."""
    before: Entry | None = None
    """The cached state when it was sent."""
    deletions_seen: tuple[str, ...] = ()
    """The UIDs that the watch reported gone while it was under way."""
    overlapped_list: bool = False
    """A list was stored while it was under way, so the watch may have skipped its event."""
    # What to expect of its event. No version stands for a deletion.
    uid: str = ""
    resource_version: str | None = None
    event_is_to_come: bool = False
    answered_at: int = 0
    """The store's sequence number when its response came."""

    @property
    def is_status_or_finalizer(self) -> bool:
        return self.to_status or self.to_finalizers


class Delta(msgspec.Struct, eq=False):
    """A step from one watched state of an object to the next."""

    cause: Cause
    key: Key
    old: Entry | None
    new: Entry | None
    echo_of: PendingWrite | None = None
    """The write of ours that caused it."""
    moved: bool = False
    """It was neither created nor deleted, but moved from or to another replica's slots."""
    superseded: bool = False
    """It was deleted, and a new object of its name is already reported. Only its owner is told."""


class WriteTracker:
    """Matches watch events to our own writes, like the expectations of Go controllers.

    Only a write's response tells which version it made, and the event can come first. So an event
    is held back until the writes to its key that were in flight have completed.
    """

    def __init__(self, emit: Callable[[Delta], None]) -> None:
        self._emit = emit
        self._in_flight: dict[Key, list[PendingWrite]] = {}
        self._expected: dict[Key, list[PendingWrite]] = {}
        self._held: dict[Key, collections.deque[tuple[Delta, list[PendingWrite], bool]]] = {}

    def is_idle(self) -> bool:
        return not (self._in_flight or self._expected or self._held)

    def begin(self, pending: PendingWrite) -> None:
        self._in_flight.setdefault(pending.key, []).append(pending)

    def complete(self, pending: PendingWrite, key: Key, *, event_is_to_come: bool) -> None:
        """Ends a write. `pending.uid` is set if it changed the object that `key` names."""
        self._in_flight[pending.key].remove(pending)
        if not self._in_flight[pending.key]:
            del self._in_flight[pending.key]
        pending.event_is_to_come = event_is_to_come
        if pending.uid:
            self._expected.setdefault(key, []).append(pending)
        for held_key in [key] if pending.key.name else {key, *self._held}:
            self._release(held_key, pending)

    def deliver(self, delta: Delta, *, listed: bool = False) -> None:
        """Emits a delta, now or once the writes in flight for its key have completed.

        One that is `listed` may span many writes, so it is never taken for an echo.
        """
        if not (self._in_flight or self._held or self._expected):
            self._emit(delta)
            return
        key = delta.key
        awaited = list(self._in_flight.get(key, ()))
        if delta.old and delta.new is None:
            for pending in awaited:
                pending.deletions_seen += (delta.old.uid,)
        if delta.old is None and (unnamed := self._in_flight.get(Key(key.namespace, ""))):
            # The server shortens a long prefix.
            awaited += [one for one in unnamed if key.name.startswith(one.generate_name[:58])]
        if awaited or key in self._held:
            self._held.setdefault(key, collections.deque()).append((delta, awaited, listed))
        else:
            self._match(delta, listed)

    def in_flight(self) -> list[PendingWrite]:
        return [pending for writes in self._in_flight.values() for pending in writes]

    def forget(self, drop: Callable[[Key, PendingWrite], bool]) -> None:
        """Stops expecting events that a list has made obsolete."""
        for key, writes in list(self._expected.items()):
            dropped = [pending for pending in writes if drop(key, pending)]
            self._keep_expecting(key, lambda pending: pending not in dropped)  # noqa: B023

    def _release(self, key: Key, completed: PendingWrite) -> None:
        """Emits the held deltas of a key that waited for no other write."""
        held = self._held.get(key) or collections.deque()
        for _, awaited, _ in held:
            if completed in awaited:
                awaited.remove(completed)
        while held and not held[0][1]:
            delta, _, listed = held.popleft()
            self._match(delta, listed)
        if not held:
            self._held.pop(key, None)
            self._keep_expecting(key, lambda pending: pending.event_is_to_come)

    def _match(self, delta: Delta, listed: bool) -> None:
        if expected := self._expected.get(delta.key):
            if not listed:
                delta.echo_of = next((one for one in expected if _caused(one, delta)), None)
            self._keep_expecting(delta.key, lambda pending: _is_still_to_come(pending, delta))
        self._emit(delta)

    def _keep_expecting(self, key: Key, keep: Callable[[PendingWrite], bool]) -> None:
        if rest := [pending for pending in self._expected.pop(key, ()) if keep(pending)]:
            self._expected[key] = rest


def _caused(pending: PendingWrite, delta: Delta) -> bool:
    """Whether a delta is the event of this write."""
    old, new = delta.old, delta.new
    if pending.resource_version is None:
        if old is None or old.uid != pending.uid:
            return False
        # Removing a finalizer is not what set the deletionTimestamp.
        return new is None or (
            new.deleting and not old.deleting and not pending.is_status_or_finalizer
        )
    if new is None or (new.uid, new.resource_version) != (pending.uid, pending.resource_version):
        return False
    if pending.lock or old is None:
        return bool(pending.lock) or not pending.is_status_or_finalizer
    # A write that changed nothing returns somebody else's version: see if this could be ours.
    before, after = (_comparable(one, is_whole=pending.is_seen_whole) for one in (old, new))
    if pending.to_finalizers and before == after:
        return False
    if pending.is_status_or_finalizer:
        return _accounts_for(pending.patch or {"status": None}, before, after)
    before.pop("status", None)
    after.pop("status", None)
    return before != after or not pending.spares_status


def _comparable(entry: Entry, *, is_whole: bool) -> dict[str, Any]:
    document: dict[str, Any] = msgspec.json.decode(entry.body)
    del document["metadata"]["resourceVersion"]
    # Without a subresource, a status moves the generation. In a part, it may be all that shows.
    if is_whole:
        document["metadata"].pop("generation", None)
    return document


def _accounts_for(patch: object, before: object, after: object) -> bool:
    """Whether the two differ only in fields that the patch names."""
    if not (isinstance(patch, dict) and isinstance(after, dict)):
        return True
    before = before if isinstance(before, dict) else {}
    return all(
        name in patch and _accounts_for(patch[name], before.get(name), after.get(name))
        for name in before.keys() | after.keys()
        if before.get(name) != after.get(name)
    )


def _is_still_to_come(pending: PendingWrite, delta: Delta) -> bool:
    """Whether the write's event can still come after this delta."""
    if delta.new is None:
        return delta.old is not None and delta.old.uid != pending.uid
    if pending.resource_version is None:
        return pending.is_status_or_finalizer or not (
            delta.new.deleting and delta.new.uid == pending.uid
        )
    return bool(is_newer(pending.resource_version, delta.new.resource_version))
