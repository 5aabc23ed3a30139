"""A live copy of one kind, in some namespaces and under one selector."""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import anyio.lowlevel
import msgspec
from anyio.abc import TaskGroup

from reconcilekit.api.client import Client
from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, Forbidden
from reconcilekit.cache.echoes import Delta, Echoes, Flight
from reconcilekit.cache.entry import Entry, is_newer, parse
from reconcilekit.cache.index import Index, values_of
from reconcilekit.cache.reflector import Reflector
from reconcilekit.cache.store import Store
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.errors import DecodeError
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector
from reconcilekit.scheduling.lanes import Cause
from reconcilekit.scheduling.signal import Signal
from reconcilekit.telemetry.logs import get_logger

ALL_NAMESPACES = ""


class Mirror:
    """Holds bytes, so every class of the kind can share it."""

    def __init__(
        self,
        client: Client,
        resource: ApiResource,
        selector: Selector,
        metadata_only: bool,
        progress: Signal,
    ) -> None:
        self.client = client
        self.resource = resource
        self.api_version, self.kind = resource.api_version, resource.kind
        self.selector = selector
        self.metadata_only = metadata_only
        self.store = Store()
        self.echoes = Echoes(self._notify)
        self.indexes: list[Index[Any]] = []
        self.subscribers: list[Callable[[Delta], None]] = []
        self.reflectors: dict[str, Reflector] = {}
        self._progress = progress
        self._log = get_logger(kind=resource.kind)

    def follow(self, namespaces: Collection[str], tasks: TaskGroup) -> None:
        """Sets the namespaces to copy. Objects of one that is left are dropped in silence."""
        wanted = set(namespaces) if self.resource.namespaced else {ALL_NAMESPACES}
        for namespace in self.reflectors.keys() - wanted:
            self.reflectors.pop(namespace).scope.cancel()
            for key in self._known_keys(namespace):
                self.store.drop(key)
        self.echoes.forget(lambda key: not self.follows(key.namespace))
        for namespace in wanted - self.reflectors.keys():
            self.reflectors[namespace] = Reflector(self, namespace)
            tasks.start_soon(self.reflectors[namespace].run)

    def follows(self, namespace: str) -> bool:
        return self._reflector(namespace) is not None

    def is_filled(self, namespace: str) -> bool:
        reflector = self._reflector(namespace)
        return reflector is not None and reflector.filled

    def has_started(self) -> bool:
        """Whether all that may be listed has been. Raises what waiting would not mend.

        A forbidden namespace is only waited for, unless all are forbidden.
        """
        waiting = [one for one in self.reflectors.values() if not one.filled]
        refusals = [one.error for one in waiting if one.error and _is_refusal(one.error)]
        for error in refusals:
            if not isinstance(error, Forbidden) or len(refusals) == len(self.reflectors):
                raise error
        return len(waiting) == len(refusals)

    def _reflector(self, namespace: str) -> Reflector | None:
        return self.reflectors.get(ALL_NAMESPACES) or self.reflectors.get(namespace)

    # What the reflectors report.

    def begin_list(self) -> int:
        return self.store.moment()

    def read_listed(self, data: msgspec.Raw) -> Entry | None:
        entry = self._parse(data)
        known = self.store.watched(entry.key)
        # Sharing unchanged entries keeps a relist from doubling the memory.
        if known and known.version == entry.version and _same_content(known, entry):
            return known
        return self._indexed(entry)

    async def commit_list(
        self, reflector: Reflector, listed: dict[Key, Entry], version: str, began: int
    ) -> None:
        initial = not reflector.position
        reflector.position = version
        namespace = reflector.namespace
        self.echoes.forget(lambda key: namespace in (ALL_NAMESPACES, key.namespace))
        vanished = [key for key in self._known_keys(namespace) if key not in listed]
        for count, key in enumerate(itertools.chain(vanished, listed), 1):
            new = listed.get(key)
            old = self.store.apply_listed(key, new, version, began)
            if initial and new:
                self.echoes.deliver(Delta(Cause.INITIAL, key, None, new), listed=True)
            elif old is not new:
                self._report(key, old, new, listed=True)
            if count % 1000 == 0:
                await anyio.lowlevel.checkpoint()

    def apply_event(self, data: msgspec.Raw, *, deleted: bool) -> str:
        entry = self._parse(data)
        key = entry.key
        new = None if deleted else self._indexed(entry)
        old = self.store.apply_event(key, new, entry.version)
        if deleted and self.store.get(key) is None:
            self.store.doubts.pop(key, None)
        self._report(key, old, new, listed=False)
        return entry.version

    def progressed(self) -> None:
        self._progress.fire()

    def _known_keys(self, namespace: str) -> set[Key]:
        keys = {entry.key for entry in self.store.entries(namespace)}
        return keys | {key for key in self.store.doubts if namespace in ("", key.namespace)}

    def _report(self, key: Key, old: Entry | None, new: Entry | None, *, listed: bool) -> None:
        if old and (new is None or new.uid != old.uid):
            self.echoes.deliver(Delta(Cause.DELETE, key, old, None), listed=listed)
            old = None
        if new:
            cause = Cause.UPDATE if old else Cause.CREATE
            self.echoes.deliver(Delta(cause, key, old, new), listed=listed)

    def _notify(self, delta: Delta) -> None:
        for subscriber in self.subscribers:
            try:
                subscriber(delta)
            except Exception:
                self._log.exception("a subscriber failed", key=str(delta.key))

    def _parse(self, data: bytes | msgspec.Raw) -> Entry:
        return parse(data, self.api_version, self.kind, self.metadata_only)

    def _indexed(self, entry: Entry) -> Entry:
        for index in self.indexes:
            try:
                values = values_of(index, entry, self.metadata_only)
            except Exception as error:
                self._log.error(
                    "cannot index",
                    index=repr(index),
                    key=str(entry.key),
                    error=str(error),
                    exc_info=not isinstance(error, DecodeError),
                )
            else:
                entry.indexed += tuple((index, value) for value in values)
        return entry

    # What the client reports.

    def begin_write(self, flight: Flight) -> None:
        flight.before = self.store.get(flight.key)
        self.echoes.begin(flight)

    def wrote(self, flight: Flight, response: bytes) -> None:
        entry = self._parse(response)
        before = flight.before
        if before and entry.version == before.version:
            self.echoes.land(flight, entry.key, event_is_to_come=False)
            return
        if before and is_newer(before.version, entry.version):
            self._rewound(entry.key)
        flight.uid, flight.version = entry.uid, entry.version
        self.echoes.land(flight, entry.key, event_is_to_come=self._learn(entry))

    def deleted(self, flight: Flight) -> None:
        before = flight.before
        if before and (flight.to_finalizers or not before.deleting):
            flight.uid = before.uid
        if not flight.saw_deletion and (before or not self.selector):
            self.store.doubt(flight.key)
        # If its event came first, that was held back, and is matched as this lands.
        newest = self.store.watched(flight.key)
        awaited = bool(newest and (flight.to_finalizers or not newest.deleting))
        self.echoes.land(flight, flight.key, event_is_to_come=awaited)

    def write_failed(self, flight: Flight, *, casts_doubt: bool) -> None:
        if casts_doubt:
            self.store.doubt(flight.key)
        self.echoes.land(flight, flight.key, event_is_to_come=False)

    def read_live(self, key: Key, body: bytes | None, began: int) -> None:
        """Ends the doubt about a key, unless the cache still shows what has gone."""
        if self.store.doubts.get(key, began) < began:
            if body is not None:
                del self.store.doubts[key]
                self._learn(self._parse(body))
            elif self.store.get(key) is None:
                del self.store.doubts[key]

    def selected(self, body: bytes) -> Entry | None:
        """A live read as an entry, unless it is outside the selector."""
        entry = self._parse(body)
        return entry if self._selects(entry) else None

    def _selects(self, entry: Entry) -> bool:
        return not self.selector or self.selector.matches(decode_metadata(entry.body).labels)

    def learn(self, body: bytes) -> None:
        self._learn(self._parse(body))

    def _learn(self, entry: Entry) -> bool:
        """Takes in a response, and says whether the watch is going to deliver it."""
        reflector = self._reflector(entry.key.namespace)
        if reflector is None:
            return False
        ahead = is_newer(entry.version, reflector.position or "0")
        if ahead is False:
            return False  # Late: the watch knows better, perhaps that the object has gone.
        selected = self._selects(entry)
        if ahead and selected:
            self.store.apply_response(self._indexed(entry))
            return True
        if selected or self.store.get(entry.key):
            self.store.doubt(entry.key)
        return False

    def _rewound(self, key: Key) -> None:
        self._log.warning("versions went backwards, as after a restore of etcd; listing again")
        self.store.doubt(key)
        if reflector := self._reflector(key.namespace):
            reflector.relist()


def _same_content(known: Entry, listed: Entry) -> bool:
    """After a restore one version can name two states. The order of fields may vary."""
    if known.body == listed.body:
        return True
    return bool(msgspec.json.decode(known.body) == msgspec.json.decode(listed.body))


def _is_refusal(error: ApiError) -> bool:
    return error.status < 500 and error.status not in (408, 410, 429)
