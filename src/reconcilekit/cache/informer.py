"""A live copy of one kind, in some namespaces and under one selector."""

import functools
from collections.abc import AsyncIterator, Callable, Collection
from typing import Any, Protocol

import msgspec
from anyio.abc import TaskGroup

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.listwatch import Page
from reconcilekit.cache.index import Index, is_of_kind, values_of
from reconcilekit.cache.namespaces import ALL_NAMESPACES as ALL_NAMESPACES
from reconcilekit.cache.namespaces import NamespaceScope
from reconcilekit.cache.reflector import Event, ListWatch, Marker, Reflector
from reconcilekit.cache.relist import NO_VERSION, Listing, Relister
from reconcilekit.cache.store import Entry, Store, parse, version_of
from reconcilekit.cache.writes import Delta, WriteTracker
from reconcilekit.concurrency import Notifier, paced
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.errors import DecodeError, as_exception, text_of
from reconcilekit.model.key import Key
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.scheduling.policy import Cause
from reconcilekit.telemetry.logs import get_logger


class ShardFilter(Protocol):
    """Picks the objects that this replica stores, out of all that the server sends."""

    def is_empty(self) -> bool: ...
    def has(self, entry: Entry) -> bool: ...
    def has_all_of(self, namespace: str) -> bool: ...


class SharedInformer:
    """Keeps a store current from the reflectors of its namespaces, and tells subscribers.

    It holds JSON bytes, so every class of the kind and every controller can share it.
    """

    def __init__(self, list_watch: ListWatch, resource: ApiResource, progress: Notifier) -> None:
        self.list_watch = list_watch
        self.client, self.selector = list_watch.client, list_watch.selector
        self.metadata_only = list_watch.metadata_only
        self.narrowing = list_watch.narrowing
        self.is_whole = not (self.metadata_only or self.narrowing.transform)
        """Whether what it stores of an object is that object."""
        self.is_filtered = bool(self.selector) or self.narrowing.leaves_objects_out
        self.api_version, self.kind = resource.api_version, resource.kind
        self.resource = resource
        """Only a guess while an optional kind is not served."""
        self.store = Store()
        self.writes = WriteTracker(self._notify)
        self.indexes: list[Index[Any]] = []
        self.field_managers: set[str] = set()
        """The managers whose `managedFields` are kept with each entry."""
        self.subscribers: list[Callable[[Delta], None]] = []
        self.scope = NamespaceScope(self._new_relister, self._start, self._drop, progress)
        self.reflectors = self.scope.reflectors
        self.shard_filter: ShardFilter | None = None
        """After it has grown, list again. After it has shrunk, `prune`."""
        self.last_change = "0"
        """Another informer that reaches this version has seen every change that this one has."""
        self.lists = 0
        self._relisters = self.scope.relisters
        self._wanted: set[str] = set()
        self._is_wanted_widely = False
        self._progress = progress
        self._log = get_logger(kind=resource.kind)

    @property
    def is_optional(self) -> bool:
        """Whether the kind counts as empty while the cluster does not serve it."""
        return self.list_watch.is_optional

    def require(self) -> None:
        """For a user of this informer that cannot do without the kind."""
        self.list_watch.is_optional = False

    def change_namespaces(
        self,
        entering: Collection[str],
        leaving: Collection[str],
        tasks: TaskGroup,
        *,
        widely: bool = False,
    ) -> None:
        """Objects of a namespace that is left are reported as deleted.

        With `widely`, they share one watch of the whole cluster from now on, if that is allowed.
        """
        self._wanted.difference_update(leaving)
        self._wanted.update(entering)
        self._tasks, self._is_wanted_widely = tasks, widely or self._is_wanted_widely
        if self.resource.namespaced:
            self.scope.change(entering, leaving, tasks, widely=self._is_wanted_widely)
        else:
            self.scope.change([ALL_NAMESPACES], (), tasks, widely=False)

    def _new_relister(self, namespace: str) -> Relister:
        reflector = Reflector(self.list_watch, namespace, self._needs_items)
        report = functools.partial(self._report, listed=True)
        return Relister(reflector, self.store, self.writes, self._is_in_shard, self.indexed, report)

    def _start(self, relister: Relister, tasks: TaskGroup) -> None:
        tasks.start_soon(relister.reflector.run, functools.partial(self._consume, relister))

    def _drop(self, namespace: str, relister: Relister) -> None:
        unreported = relister.take_unreported(namespace)
        self.writes.forget(lambda key, _: not self.watches_namespace(key.namespace))
        stored = {entry.key for entry in self.store.entries(namespace)}
        for key in stored | self.store.unsettled_keys(namespace) | unreported.keys():
            last = unreported.get(key, self.store.watched(key))
            self.store.drop(key)
            self._report(key, last, None, listed=True)

    def watches_namespace(self, namespace: str) -> bool:
        return self.relister(namespace) is not None

    def has_synced(self, namespace: str) -> bool:
        relister = self.relister(namespace)
        return bool(
            relister and relister.reflector.has_synced and namespace not in relister.filling
        )

    def has_all_of(self, namespace: str) -> bool:
        """Whether an object that matches the labels, and is not stored, does not exist."""
        reflector = self.reflector(namespace)
        if reflector is None or not self.has_synced(namespace) or reflector.is_absent:
            return False
        if self.is_filtered and self.narrowing.leaves_objects_out:
            return False
        return self.shard_filter is None or (
            reflector.is_listed and self.shard_filter.has_all_of(namespace)
        )

    async def prune(self) -> None:
        """Drops what the shard filter no longer takes, and tells no subscriber."""
        async for entry in paced(self.store.entries() if self.shard_filter else ()):
            if self.store.get(entry.key) is entry and not self._is_in_shard(entry):
                self.store.drop(entry.key)

    def reflector(self, namespace: str) -> Reflector | None:
        relister = self.relister(namespace)
        return relister.reflector if relister else None

    def relister(self, namespace: str) -> Relister | None:
        return self._relisters.get(ALL_NAMESPACES) or self._relisters.get(namespace)

    def parse(self, data: bytes | msgspec.Raw) -> Entry:
        """Reads a response, to which the server has applied no selector."""
        entry = self._parse(data)
        if self.narrowing.fields:
            entry.matches_fields = self.narrowing.fields.matches(msgspec.json.decode(data))
        if self.narrowing.transform and self.selects(entry):
            self.narrowing.apply_transform(entry)
        return entry

    def _parse(self, data: bytes | msgspec.Raw) -> Entry:
        return parse(data, self.api_version, self.kind, self.metadata_only, self.field_managers)

    def _transformed(self, entry: Entry) -> Entry:
        if self.narrowing.transform:
            self.narrowing.apply_transform(entry)
        return entry

    def _keeps(self, entry: Entry) -> bool:
        return self.narrowing.children_of is None or self.narrowing.keeps(entry)

    def selected(self, body: bytes) -> Entry | None:
        """A live read as an entry, unless it is outside the selector."""
        entry = self.parse(body)
        return entry if self.selects(entry) else None

    def may_have_left_scope(self, key: Key) -> bool:
        """Whether an object that has gone from the store may still be in the cluster."""
        return self.is_filtered or not self.watches_namespace(key.namespace)

    def is_in_scope(self, metadata: ObjectMeta) -> bool:
        return self.watches_namespace(metadata.namespace) and self.selector.matches(metadata.labels)

    def selects(self, entry: Entry) -> bool:
        """Whether an object matches the selectors and the shard filter."""
        matches = not self.selector or self.selector.matches(decode_metadata(entry.body).labels)
        return matches and entry.matches_fields and self._keeps(entry) and self._is_in_shard(entry)

    def _needs_items(self) -> bool:
        return self.shard_filter is None or not self.shard_filter.is_empty()

    def _is_in_shard(self, entry: Entry) -> bool:
        return self.shard_filter is None or self.shard_filter.has(entry)

    def add_index(self, index: Index[Any]) -> None:
        """Call before the first list. An index of another kind is ignored."""
        if is_of_kind(index, self.api_version, self.kind) and index not in self.indexes:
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

    async def _consume(self, relister: Relister, events: AsyncIterator[Event]) -> None:
        """Stores the events of one discovery, list or watch."""
        reflector = relister.reflector
        try:
            async for event in events:
                if isinstance(event, list):
                    for one in event:
                        if one.type == "BOOKMARK":
                            reflector.advance_to(version_of(one.object))
                            self.catch_up(reflector)
                        else:
                            reflector.advance_to(
                                self.apply_event(one.object, one.type, relister.namespaces)
                            )
                elif isinstance(event, ApiResource):
                    self._set_resource(event)
                elif event is Marker.LIST_STARTED:
                    listing = self.begin_list(relister)
                elif isinstance(event, Page):
                    if event.first:
                        listing = Listing(listing.began, event.resource_version, listing.joining)
                    async for item in paced(event.items):
                        self.add_listed(relister, listing, item)
                elif event is Marker.LIST_DONE:
                    await self.commit_list(relister, listing)
        finally:
            if reflector.last_resource_version:
                self.catch_up(reflector)

    def _set_resource(self, resource: ApiResource) -> None:
        """A CRD that was installed anew may have other subresources, or another scope."""
        was_namespaced, self.resource = self.resource.namespaced, resource
        if resource.namespaced != was_namespaced and self._wanted != {ALL_NAMESPACES}:
            self.scope.clear()
            self.change_namespaces(list(self._wanted), (), self._tasks)
            self._progress.fire()

    def begin_list(self, relister: Relister) -> Listing:
        joining = dict(self.scope.parked) if relister is self.scope.wide else {}
        return Listing(self.store.next_sequence(), joining=joining)

    def add_listed(self, relister: Relister, listing: Listing, item: msgspec.Raw) -> None:
        entry = self._parse(item)
        namespace = entry.key.namespace
        if (relister.covers(namespace) or namespace in listing.joining) and self._keeps(entry):
            relister.add(listing, self._transformed(entry))

    async def commit_list(self, relister: Relister, listing: Listing) -> None:
        """Stores all that a whole list says, and only then reports it."""
        is_first = not relister.reflector.last_resource_version
        differences = await relister.differences(listing)
        self.scope.adopt(listing.joining)
        await relister.store(listing, differences)
        if not is_first:
            self.last_change = listing.resource_version
        self.lists += listing.resource_version != NO_VERSION
        await relister.report(listing)

    def apply_event(
        self, data: msgspec.Raw, event_type: str, namespaces: Collection[str] | None = None
    ) -> str:
        """Stores one watch event, unless it is outside `namespaces`. Returns its version."""
        entry = self._parse(data)
        if namespaces is not None and entry.key.namespace not in namespaces:
            return entry.resource_version
        key, deleted, is_ours = entry.key, event_type == "DELETED", self._is_in_shard(entry)
        self.last_change = entry.resource_version
        # One that is no longer kept has left, as if the server had applied a selector.
        has_left = deleted or not self._keeps(entry)
        new = self.indexed(self._transformed(entry)) if is_ours and not has_left else None
        old = self.store.apply_event(key, new, entry.resource_version)
        if deleted and not old and (self.shard_filter or self.narrowing.children_of):
            self.store.saw_deletion(entry)
        elif (
            self.shard_filter is None
            or (old and (new or has_left))
            or (new and event_type == "ADDED")
        ):
            self._report(key, old, new, listed=False)
        elif old or new:
            cause = Cause.UPDATE if new else Cause.DELETE
            self.writes.deliver(Delta(cause, key, old, new, moved=True))
        return entry.resource_version

    def catch_up(self, reflector: Reflector) -> None:
        self.store.catch_up(
            lambda namespace: self.reflector(namespace) is reflector,
            reflector.last_resource_version,
        )

    def _report(self, key: Key, old: Entry | None, new: Entry | None, *, listed: bool) -> None:
        """Emits the step from `old` to `new`. A change of UID is a deletion and a creation."""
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
        """Works out an entry's index values. An index that raises is logged, and leaves it out."""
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
