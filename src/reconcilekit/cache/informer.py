"""A live copy of one kind, in some namespaces and under one selector."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

import msgspec
from anyio.abc import TaskGroup

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import Forbidden
from reconcilekit.api.rest import RestClient
from reconcilekit.cache.index import Index, indexer_of, values_of
from reconcilekit.cache.reflector import NO_VERSION, Listing, Reflector
from reconcilekit.cache.store import Entry, Shown, Store, parse
from reconcilekit.cache.writes import Delta, WriteTracker
from reconcilekit.concurrency import Notifier, paced
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.errors import DecodeError, as_exception, text_of
from reconcilekit.model.key import Key
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.selector import Selector
from reconcilekit.scheduling.policy import Cause
from reconcilekit.telemetry.logs import get_logger

ALL_NAMESPACES = ""


class ShardFilter(Protocol):
    """The objects that this replica stores, of all that the server sends."""

    def is_empty(self) -> bool: ...
    def has(self, entry: Entry) -> bool: ...
    def has_all_of(self, namespace: str) -> bool: ...


class SharedInformer:
    """Holds bytes, so every class of the kind can share it."""

    def __init__(
        self,
        client: RestClient,
        resource: ApiResource,
        selector: Selector,
        metadata_only: bool,
        progress: Notifier,
    ) -> None:
        self.client = client
        self.resource = resource
        self.api_version, self.kind = resource.api_version, resource.kind
        self.selector = selector
        self.metadata_only = metadata_only
        self.is_optional = False
        """Whether a kind that is not served counts as empty. Until then, `resource` is a guess."""
        self.store = Store()
        self.writes = WriteTracker(self._notify)
        self.indexes: list[Index[Any]] = []
        self.field_managers: set[str] = set()
        """Those whose `managedFields` are kept with each entry."""
        self.subscribers: list[Callable[[Delta], None]] = []
        self.reflectors: dict[str, Reflector] = {}
        self.shard_filter: ShardFilter | None = None
        """After it has grown, list again. After it has shrunk, `prune`."""
        self.last_change = "0"
        """A version by which a watch has told all the changes that this informer has seen."""
        self.lists = self.errors = 0
        self._following: tuple[Collection[str], TaskGroup] | None = None
        self._progress = progress
        self._log = get_logger(kind=resource.kind)

    def set_namespaces(self, namespaces: Collection[str], tasks: TaskGroup) -> None:
        """Sets the namespaces to copy. Objects of one that is left are reported as deleted."""
        self._following = namespaces, tasks
        wanted = set(namespaces) if self.resource.namespaced else {ALL_NAMESPACES}
        for namespace in self.reflectors.keys() - wanted:
            left = self.reflectors.pop(namespace)
            left.scope.cancel()
            self.writes.forget(lambda key, _: not self.watches_namespace(key.namespace))
            stored = {entry.key for entry in self.store.entries(namespace)}
            for key in stored | self.store.unsettled_keys(namespace) | left.unreported.keys():
                last = left.unreported.get(key, self.store.watched(key))
                self.store.drop(key)
                self._report(key, last, None, listed=True)
        for namespace in wanted - self.reflectors.keys():
            self.reflectors[namespace] = Reflector(self, namespace)
            tasks.start_soon(self.reflectors[namespace].run)

    def watches_namespace(self, namespace: str) -> bool:
        return self.reflector(namespace) is not None

    def has_synced(self, namespace: str) -> bool:
        reflector = self.reflector(namespace)
        return reflector is not None and reflector.has_synced

    def has_all_of(self, namespace: str) -> bool:
        """Whether an object that matches the selector, and is not stored, does not exist."""
        reflector = self.reflector(namespace)
        if reflector is None or not reflector.has_synced or reflector.is_absent:
            return False
        return self.shard_filter is None or (
            reflector.is_listed and self.shard_filter.has_all_of(namespace)
        )

    async def prune(self) -> None:
        """Drops, in silence, what is no longer in its portion."""
        async for entry in paced(self.store.entries() if self.shard_filter else ()):
            if self.store.get(entry.key) is entry and not self._is_here(entry):
                self.store.drop(entry.key)

    def has_started(self) -> bool:
        """Whether all that may be listed has been. Raises what waiting would not mend.

        A forbidden namespace is only waited for, unless all are forbidden.
        """
        waiting = [one for one in self.reflectors.values() if not one.has_synced]
        refusals = [one.error for one in waiting if one.error and one.is_refused]
        for error in refusals:
            if not isinstance(error, Forbidden) or len(refusals) == len(self.reflectors):
                raise error
        return len(waiting) == len(refusals)

    def reflector(self, namespace: str) -> Reflector | None:
        return self.reflectors.get(ALL_NAMESPACES) or self.reflectors.get(namespace)

    def parse(self, data: bytes | msgspec.Raw) -> Entry:
        return parse(data, self.api_version, self.kind, self.metadata_only, self.field_managers)

    def selected(self, body: bytes) -> Entry | None:
        """A live read as an entry, unless it is outside the selector."""
        entry = self.parse(body)
        return entry if self.selects(entry) else None

    def may_have_left_scope(self, key: Key) -> bool:
        """Whether an object that has gone from the store may still be in the cluster."""
        return bool(self.selector) or not self.watches_namespace(key.namespace)

    def is_in_scope(self, metadata: ObjectMeta) -> bool:
        return self.watches_namespace(metadata.namespace) and self.selector.matches(metadata.labels)

    def selects(self, entry: Entry) -> bool:
        matches = not self.selector or self.selector.matches(decode_metadata(entry.body).labels)
        return matches and self._is_here(entry)

    def _is_here(self, entry: Entry) -> bool:
        return self.shard_filter is None or self.shard_filter.has(entry)

    def add_index(self, index: Index[Any]) -> None:
        """Call before the first list. An index of another kind is ignored."""
        codec = indexer_of(index).codec
        is_of_kind = (codec.api_version, codec.kind) == (self.api_version, self.kind)
        if is_of_kind and index not in self.indexes:
            self.indexes.append(index)

    def keep_managed_fields(self, managers: Collection[str]) -> None:
        self.field_managers.update(managers)

    def set_shard_filter(self, shard_filter: ShardFilter | None) -> None:
        self.shard_filter = shard_filter

    def subscribe(self, subscriber: Callable[[Delta], None]) -> None:
        self.subscribers.append(subscriber)

    def subscribe_late(self, subscriber: Callable[[Delta], None]) -> None:
        """Adds a subscriber, and tells it of all that is there."""
        self.subscribers.append(subscriber)
        for entry in self.store.entries():
            self._tell(subscriber, Delta(Cause.INITIAL, entry.key, None, entry))

    # What the reflectors report.

    def served_as(self, resource: ApiResource) -> None:
        """A CRD that was installed anew may have other subresources, or another scope."""
        was_namespaced, self.resource = self.resource.namespaced, resource
        if self._following and resource.namespaced != was_namespaced:
            self.set_namespaces(*self._following)
            self.progressed()

    def stores_nothing(self) -> bool:
        return self.shard_filter is not None and self.shard_filter.is_empty()

    def begin_list(self) -> Listing:
        return Listing(began=self.store.moment())

    def read_listed(self, listing: Listing, data: msgspec.Raw) -> None:
        entry = self.parse(data)
        known = self.store.watched(entry.key)
        if not self._is_here(entry):
            if (had := known or self.store.get(entry.key)) and had.uid == entry.uid:
                listing.elsewhere.add(entry.key)
        elif known and _is_same(known, entry):
            # Sharing unchanged entries keeps a relist from doubling the memory.
            listing.entries[known.key] = known
        else:
            listing.entries[entry.key] = self.indexed(entry)

    async def commit_list(self, reflector: Reflector, listing: Listing) -> None:
        """Stores all that a whole list says, and only then reports it."""
        differing = await self._differing_keys(reflector.namespace, listing)
        await self._store_list(reflector, listing, differing)
        async for key in paced(list(reflector.unreported)):
            old, new = reflector.unreported.pop(key), listing.entries.get(key)
            if new and not (old or reflector.has_synced):
                self.writes.deliver(Delta(Cause.INITIAL, key, None, new), listed=True)
            elif key in listing.elsewhere:
                self.writes.deliver(Delta(Cause.DELETE, key, old, None, moved=True), listed=True)
            else:
                self._report(key, old, new, listed=True)
        reflector.unreported.clear()  # Only this gives its memory back.
        while reflector.skipped:
            skipped, reflector.skipped = reflector.skipped, {}
            async for key, ours, version, moment in paced(skipped.values()):
                if listing.is_older_than(version, moment):
                    self.store.apply_response(key, ours and self.indexed(ours), version)
                else:
                    self.report_overtaken(key, ours, moved=key in listing.elsewhere)

    async def _differing_keys(self, namespace: str, listing: Listing) -> list[Key]:
        """The vanished come last, so that a partly stored list never makes the cache look empty."""
        store, listed = self.store, listing.entries
        keys = [new.key async for new in paced(listed.values()) if store.get(new.key) is not new]
        keys += [old.key async for old in paced(store.entries(namespace)) if old.key not in listed]
        return keys

    async def _store_list(
        self, reflector: Reflector, listing: Listing, differing: list[Key]
    ) -> None:
        namespace, version = reflector.namespace, listing.resource_version
        self.writes.forget(
            lambda key, flight: (
                namespace in (ALL_NAMESPACES, key.namespace)
                and not listing.is_older_than(flight.resource_version or version, flight.answered)
            )
        )
        for flight in self.writes.under_way():
            flight.met_list |= namespace in (ALL_NAMESPACES, flight.key.namespace)
        reflector.arriving = version
        async for key in paced([*differing, *self.store.unsettled_keys(namespace)]):
            self._store_listed(reflector, listing, key)
        if reflector.last_resource_version:
            self.last_change = version
        self.lists += version != NO_VERSION
        reflector.last_resource_version, reflector.arriving = version, ""

    def _store_listed(self, reflector: Reflector, listing: Listing, key: Key) -> None:
        new = listing.entries.get(key)
        if new and not self._is_here(new):  # The portion has shrunk since it was read.
            new = None
            del listing.entries[key]
            listing.elsewhere.add(key)
        for shown in self.store.shown(key):
            if not listing.is_older_than(shown.resource_version, shown.moment):
                reflector.skip(shown)
        doubt = self.store.stale_keys.get(key)
        old = self.store.apply_listed(key, new, listing.resource_version, listing.began)
        if old is not new:
            reflector.unreported.setdefault(key, old)
        is_back = doubt and new and doubt.ends_with == new.uid and not new.deleting
        if is_back and key not in self.store.stale_keys:  # We deleted it, and etcd was restored.
            reflector.skip(Shown(key, None, NO_VERSION, listing.began))

    def report_overtaken(self, key: Key, ours: Entry | None, *, moved: bool = False) -> None:
        """Tells of the step from a state that no watch will show to the one that was last told.

        The watched states before and after it may be alike, and then nothing else wakes its pass.
        """
        new = self.store.watched(key)
        if ours and (not self._is_here(ours) or (new and _is_same(ours, new))):
            return
        if ours and moved and not new:
            self.writes.deliver(Delta(Cause.DELETE, key, ours, None, moved=True), listed=True)
        elif ours and new and ours.uid != new.uid:
            self.writes.deliver(Delta(Cause.DELETE, key, ours, None, superseded=True), listed=True)
        else:
            self._report(key, ours, new, listed=True)

    def apply_event(self, data: msgspec.Raw, kind: str) -> str:
        entry = self.parse(data)
        key, deleted, is_here = entry.key, kind == "DELETED", self._is_here(entry)
        self.last_change = entry.resource_version
        new = self.indexed(entry) if is_here and not deleted else None
        old = self.store.apply_event(key, new, entry.resource_version)
        if self.shard_filter is None or (old and (new or deleted)) or (new and kind == "ADDED"):
            self._report(key, old, new, listed=False)
        elif deleted:
            self.store.saw_deletion(entry)
        elif old or new:
            cause = Cause.UPDATE if new else Cause.DELETE
            self.writes.deliver(Delta(cause, key, old, new, moved=True))
        return entry.resource_version

    def catch_up(self, reflector: Reflector) -> None:
        self.store.catch_up(reflector.namespace, reflector.last_resource_version)

    def progressed(self) -> None:
        self._progress.fire()

    def _report(self, key: Key, old: Entry | None, new: Entry | None, *, listed: bool) -> None:
        if old and (new is None or new.uid != old.uid):
            self.store.saw_deletion(old)
            self.writes.deliver(Delta(Cause.DELETE, key, old, None), listed=listed)
            old = None
        if new:
            cause = Cause.UPDATE if old else Cause.CREATE
            self.writes.deliver(Delta(cause, key, old, new), listed=listed)

    def _notify(self, delta: Delta) -> None:
        # A copy, because a subscriber may add another.
        for subscriber in tuple(self.subscribers):
            self._tell(subscriber, delta)

    def _tell(self, subscriber: Callable[[Delta], None], delta: Delta) -> None:
        try:
            subscriber(delta)
        except BaseException as error:
            self._log.error("a subscriber failed", key=str(delta.key), exc_info=as_exception(error))

    def indexed(self, entry: Entry) -> Entry:
        for index in self.indexes:
            try:
                values = values_of(index, entry, self.metadata_only)
            except BaseException as error:
                self._log.error(
                    "cannot index",
                    index=repr(index),
                    key=str(entry.key),
                    error=text_of(as_exception(error)),
                    exc_info=not isinstance(error, DecodeError),
                )
            else:
                entry.indexed += tuple((index, value) for value in values)
        return entry


def _is_same(known: Entry, listed: Entry) -> bool:
    """After a restore one version can name two states. The order of fields may vary."""
    if known.resource_version != listed.resource_version:
        return False
    if known.body == listed.body:
        return True
    return bool(msgspec.json.decode(known.body) == msgspec.json.decode(listed.body))
