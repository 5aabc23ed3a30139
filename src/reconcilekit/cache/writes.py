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
    """The resourceVersion that it names. Any other version in its response is its own."""
    patch: dict[str, Any] | None = None
    """The fields that it sends, unless it is a JSON patch."""
    spares_status: bool = False
    """It cannot have changed a status that we can see."""
    before: Entry | None = None
    deletions_seen: tuple[str, ...] = ()
    """The UIDs that the watch reported gone while it was under way."""
    met_list: bool = False
    """A list was stored while it was under way, so the watch may have skipped its event."""
    # What to expect of its event. No version stands for a deletion.
    uid: str = ""
    resource_version: str | None = None
    event_is_to_come: bool = False
    answered: int = 0
    """The store's moment when its response came."""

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
    moved: bool = False
    """It was neither made nor deleted: it came from another replica's portion, or went to one."""
    superseded: bool = False
    """It went, and a successor by its name has been reported. Only its owner has yet to hear."""


class WriteTracker:
    """An event can come before its write's response, so it waits for the writes then under way."""

    def __init__(self, emit: Callable[[Delta], None]) -> None:
        self._emit = emit
        self._flying: dict[Key, list[PendingWrite]] = {}
        self._expected: dict[Key, list[PendingWrite]] = {}
        self._held: dict[Key, collections.deque[tuple[Delta, list[PendingWrite], bool]]] = {}

    def is_idle(self) -> bool:
        return not (self._flying or self._expected or self._held)

    def begin(self, flight: PendingWrite) -> None:
        self._flying.setdefault(flight.key, []).append(flight)

    def land(self, flight: PendingWrite, key: Key, *, event_is_to_come: bool) -> None:
        """Ends a write. `flight.uid` is set if it changed the object that `key` names."""
        self._flying[flight.key].remove(flight)
        if not self._flying[flight.key]:
            del self._flying[flight.key]
        flight.event_is_to_come = event_is_to_come
        if flight.uid:
            self._expected.setdefault(key, []).append(flight)
        for held_key in [key] if flight.key.name else {key, *self._held}:
            self._release(held_key, flight)

    def deliver(self, delta: Delta, *, listed: bool = False) -> None:
        """A delta from a list may span many writes, so it is nobody's echo."""
        if not (self._flying or self._held or self._expected):
            self._emit(delta)
            return
        key = delta.key
        awaited = list(self._flying.get(key, ()))
        if delta.old and delta.new is None:
            for flight in awaited:
                flight.deletions_seen += (delta.old.uid,)
        if delta.old is None and (unnamed := self._flying.get(Key(key.namespace, ""))):
            # The server shortens a long prefix.
            awaited += [one for one in unnamed if key.name.startswith(one.generate_name[:58])]
        if awaited or key in self._held:
            self._held.setdefault(key, collections.deque()).append((delta, awaited, listed))
        else:
            self._match(delta, listed)

    def under_way(self) -> list[PendingWrite]:
        return [flight for flights in self._flying.values() for flight in flights]

    def forget(self, drop: Callable[[Key, PendingWrite], bool]) -> None:
        """Stops expecting events that a list has made obsolete."""
        for key, flights in list(self._expected.items()):
            dropped = [flight for flight in flights if drop(key, flight)]
            self._keep_expecting(key, lambda flight: flight not in dropped)  # noqa: B023

    def _release(self, key: Key, landed: PendingWrite) -> None:
        held = self._held.get(key) or collections.deque()
        for _, awaited, _ in held:
            if landed in awaited:
                awaited.remove(landed)
        while held and not held[0][1]:
            delta, _, listed = held.popleft()
            self._match(delta, listed)
        if not held:
            self._held.pop(key, None)
            self._keep_expecting(key, lambda flight: flight.event_is_to_come)

    def _match(self, delta: Delta, listed: bool) -> None:
        if expected := self._expected.get(delta.key):
            if not listed:
                delta.echo_of = next((one for one in expected if _caused(one, delta)), None)
            self._keep_expecting(delta.key, lambda flight: _is_still_to_come(flight, delta))
        self._emit(delta)

    def _keep_expecting(self, key: Key, keep: Callable[[PendingWrite], bool]) -> None:
        if rest := [flight for flight in self._expected.pop(key, ()) if keep(flight)]:
            self._expected[key] = rest


def _caused(flight: PendingWrite, delta: Delta) -> bool:
    old, new = delta.old, delta.new
    if flight.resource_version is None:
        if old is None or old.uid != flight.uid:
            return False
        # Whoever removes a finalizer did not thereby ask for the deletion.
        return new is None or (
            new.deleting and not old.deleting and not flight.is_status_or_finalizer
        )
    if new is None or (new.uid, new.resource_version) != (flight.uid, flight.resource_version):
        return False
    if flight.lock or old is None:
        return bool(flight.lock) or not flight.is_status_or_finalizer
    # A write that changed nothing returns somebody else's version: see if this could be ours.
    before, after = _comparable(old), _comparable(new)
    if flight.is_status_or_finalizer:
        return _accounts_for(flight.patch or {"status": None}, before, after)
    before.pop("status", None)
    after.pop("status", None)
    return before != after or not flight.spares_status


def _comparable(entry: Entry) -> dict[str, Any]:
    document: dict[str, Any] = msgspec.json.decode(entry.body)
    del document["metadata"]["resourceVersion"]
    # Without a subresource, a status moves the generation. In bare metadata it is all that shows.
    if document.keys() - {"apiVersion", "kind", "metadata"}:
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


def _is_still_to_come(flight: PendingWrite, delta: Delta) -> bool:
    if delta.new is None:
        return delta.old is not None and delta.old.uid != flight.uid
    if flight.resource_version is None:
        return flight.is_status_or_finalizer or not (
            delta.new.deleting and delta.new.uid == flight.uid
        )
    return bool(is_newer(flight.resource_version, delta.new.resource_version))
