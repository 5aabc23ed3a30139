"""Tells the events that our own writes cause from those that others cause."""

import collections
from collections.abc import Callable
from typing import Any

import attrs
import msgspec

from reconcilekit.cache.entry import Entry, is_newer
from reconcilekit.model.key import Key
from reconcilekit.scheduling.agenda import Job
from reconcilekit.scheduling.lanes import Cause


@attrs.frozen
class Origin:
    """The pass that made a write."""

    controller: object
    job: Job[Any]


@attrs.define(eq=False)
class Flight:
    """One write, from when it is sent until its event has come."""

    key: Key
    origin: Origin | None
    generate_name: str = ""
    to_status: bool = False
    to_finalizers: bool = False
    locked: bool = False
    """It names a resourceVersion, so a new version in its response is its own."""
    spares_status: bool = False
    """It cannot have changed a status that we can see."""
    before: Entry | None = None
    saw_deletion: bool = False
    # What to expect of its event. No version stands for a deletion.
    uid: str = ""
    version: str | None = None

    @property
    def is_bookkeeping(self) -> bool:
        return self.to_status or self.to_finalizers


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class Delta:
    """A step from one watched state of an object to the next."""

    cause: Cause
    key: Key
    old: Entry | None
    new: Entry | None
    echo_of: Flight | None = None


class Echoes:
    """An event can come before its write's response, so it waits for the writes then under way."""

    def __init__(self, emit: Callable[[Delta], None]) -> None:
        self._emit = emit
        self._flying: dict[Key, list[Flight]] = {}
        self._expected: dict[Key, list[Flight]] = {}
        self._held: dict[Key, collections.deque[tuple[Delta, list[Flight], bool]]] = {}

    def is_idle(self) -> bool:
        return not (self._flying or self._expected or self._held)

    def begin(self, flight: Flight) -> None:
        self._flying.setdefault(flight.key, []).append(flight)

    def land(self, flight: Flight, key: Key, *, event_is_to_come: bool) -> None:
        """Ends a write. `flight.uid` is set if it changed the object that `key` names."""
        self._flying[flight.key].remove(flight)
        if not self._flying[flight.key]:
            del self._flying[flight.key]
        if flight.uid:
            self._expected.setdefault(key, []).append(flight)
        for held_key in [key] if flight.key.name else list(self._held):
            self._release(held_key, flight)
        if flight.uid and not event_is_to_come and key not in self._held:
            self._keep_expecting(key, lambda other: other is not flight)

    def deliver(self, delta: Delta, *, listed: bool = False) -> None:
        """A delta from a list may span many writes, so it is nobody's echo."""
        key = delta.key
        awaited = list(self._flying.get(key, ()))
        if delta.new is None:
            for flight in awaited:
                flight.saw_deletion = True
        if delta.old is None and (unnamed := self._flying.get(Key(key.namespace, ""))):
            # The server shortens a long prefix.
            awaited += [one for one in unnamed if key.name.startswith(one.generate_name[:58])]
        if awaited or key in self._held:
            self._held.setdefault(key, collections.deque()).append((delta, awaited, listed))
        else:
            self._match(delta, listed)

    def forget(self, drop: Callable[[Key], bool]) -> None:
        """Stops expecting events that a list has made obsolete."""
        for key in [key for key in self._expected if drop(key)]:
            del self._expected[key]

    def _release(self, key: Key, landed: Flight) -> None:
        held = self._held.get(key)
        if held is None:
            return
        for _, awaited, _ in held:
            if landed in awaited:
                awaited.remove(landed)
        while held and not held[0][1]:
            delta, _, listed = held.popleft()
            self._match(delta, listed)
        if not held:
            del self._held[key]

    def _match(self, delta: Delta, listed: bool) -> None:
        if expected := self._expected.get(delta.key):
            if not listed:
                delta.echo_of = next((one for one in expected if _caused(one, delta)), None)
            self._keep_expecting(delta.key, lambda flight: _is_still_to_come(flight, delta))
        self._emit(delta)

    def _keep_expecting(self, key: Key, keep: Callable[[Flight], bool]) -> None:
        if rest := [flight for flight in self._expected.pop(key, ()) if keep(flight)]:
            self._expected[key] = rest


def _caused(flight: Flight, delta: Delta) -> bool:
    old, new = delta.old, delta.new
    if flight.version is None:
        return old is not None and old.uid == flight.uid and _is_deletion(delta)
    if new is None or (new.uid, new.version) != (flight.uid, flight.version):
        return False
    if flight.locked or old is None:
        return flight.locked or not flight.is_bookkeeping
    # A write that changed nothing returns somebody else's version: see if this could be ours.
    before, after = _comparable(old), _comparable(new)
    before.pop("status", None)
    after.pop("status", None)
    if flight.to_finalizers:
        before["metadata"].pop("finalizers", None)
        after["metadata"].pop("finalizers", None)
    if flight.is_bookkeeping:
        return before == after
    return before != after or not flight.spares_status


def _comparable(entry: Entry) -> dict[str, Any]:
    document: dict[str, Any] = msgspec.json.decode(entry.body)
    del document["metadata"]["resourceVersion"]
    return document


def _is_deletion(delta: Delta) -> bool:
    return delta.new is None or (delta.new.deleting and not (delta.old and delta.old.deleting))


def _is_still_to_come(flight: Flight, delta: Delta) -> bool:
    if flight.version is None:
        return not _caused(flight, delta)
    if delta.new is None:
        return delta.old is not None and delta.old.uid != flight.uid
    return bool(is_newer(flight.version, delta.new.version))
