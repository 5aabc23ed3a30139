"""Keeps the objects of one kind as JSON bytes, as they were watched and as we have written them."""

import functools
import itertools
import sys
from collections.abc import Callable, Collection, Hashable, Set
from typing import Any, NamedTuple

import attrs
import msgspec

from reconcilekit.model.key import Key
from reconcilekit.model.owner_mark import ANNOTATION, Owner, marked_owner


class ManagedFields(NamedTuple):
    """The fields that one manager owns in an object, apart from its subresources."""

    manager: str
    operation: str
    api_version: str
    fields: bytes
    """The FieldsV1 text without the controller's UID, so that similar children share one copy."""


@attrs.define(init=False, eq=False, repr=False, weakref_slot=False)
class Entry:
    """One cached object: its JSON bytes, and the few fields that are needed without decoding."""

    key: Key
    uid: str
    resource_version: str
    generation: int
    observed_generation: int | None
    deleting: bool
    owner: Owner | None
    body: bytes
    managed: tuple[ManagedFields, ...]
    """The `managedFields` of the managers that the informer was asked to keep."""
    slot: int | None
    """Its shard slot, once that has been worked out."""
    indexed: tuple[tuple[Hashable, str], ...]
    """Each index that lists it, with the value that it is listed under."""
    matches_fields: bool
    """False for a response that is outside the informer's field selector."""

    def applied_by(self, manager: str) -> ManagedFields | None:
        for one in self.managed:
            if one.manager == manager and one.operation == "Apply":
                return one
        return None


def is_newer(version: str, other: str) -> bool | None:
    """Orders two resourceVersions of one kind. `None` if the server's versions have no order."""
    try:
        return int(version) > int(other)
    except ValueError:
        return False if version == other else None


_NOTHING = msgspec.Raw()
_OWNER_MARK = ANNOTATION.encode()
_MANAGED_FIELDS = b'"managedFields":'


class _Reference(msgspec.Struct, rename="camel", gc=False):
    """A `metav1.OwnerReference`."""

    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool | None = None


class _Metadata(msgspec.Struct, rename="camel", gc=False):
    """The part of `metav1.ObjectMeta` that an entry needs."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    deletion_timestamp: str | None = None
    owner_references: list[_Reference] | None = None
    managed_fields: msgspec.Raw = _NOTHING


class _Managed(msgspec.Struct, rename="camel", gc=False):
    """A `metav1.ManagedFieldsEntry`."""

    manager: str = ""
    operation: str = ""
    api_version: str = ""
    subresource: str = ""
    fields_v1: msgspec.Raw = _NOTHING


class _Object(msgspec.Struct, rename="camel", gc=False):
    """The top of any object, with its spec skipped and its status left undecoded."""

    metadata: _Metadata
    api_version: str | None = None
    kind: str | None = None
    status: msgspec.Raw = _NOTHING


class _Status(msgspec.Struct, rename="camel", gc=False):
    """The one field of a status that an entry needs."""

    observed_generation: int | None = None


_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_object = msgspec.json.Decoder(_Object).decode
_status = msgspec.json.Decoder(_Status).decode
_managed = msgspec.json.Decoder(list[_Managed] | None).decode
_encode_into = msgspec.json.Encoder().encode_into


def version_of(data: bytes | msgspec.Raw) -> str:
    return _object(data).metadata.resource_version


def parse(
    data: bytes | msgspec.Raw,
    api_version: str,
    kind: str,
    metadata_only: bool,
    field_managers: Set[str] = frozenset(),
) -> Entry:
    """Reads an object without building its spec or status."""
    head = _object(data)
    metadata = head.metadata
    entry = Entry()
    entry.key = Key(sys.intern(metadata.namespace), metadata.name)
    entry.uid = metadata.uid
    entry.resource_version = metadata.resource_version
    entry.generation = metadata.generation
    entry.observed_generation = None if metadata_only else _observed_generation(head.status)
    entry.deleting = metadata.deletion_timestamp is not None
    entry.owner = _controller(metadata.owner_references) if metadata.owner_references else None
    entry.indexed, entry.slot, entry.matches_fields = (), None, True
    entry.managed = _managed_by(field_managers, metadata, entry.owner) if field_managers else ()
    is_whole = not metadata_only and head.kind == kind and head.api_version == api_version
    body = _without_managed_fields(bytes(data), metadata.managed_fields) if is_whole else None
    entry.body = body or _rebuilt(data, api_version, kind, metadata_only)
    if field_managers and entry.owner is None and _OWNER_MARK in entry.body:
        entry.owner = marked_owner(entry.body)
    return entry


def _managed_by(
    managers: Set[str], metadata: _Metadata, owner: Owner | None
) -> tuple[ManagedFields, ...]:
    listed = _managed(metadata.managed_fields) if metadata.managed_fields else None
    end = b'\\"}'  # Of the key of an owner reference, which is JSON within JSON.
    uid = (owner.uid.encode() if owner else b"") + end
    return _shared(
        tuple(
            (one.manager, one.operation, one.api_version, bytes(one.fields_v1).replace(uid, end))
            for one in listed or ()
            if one.manager in managers and not one.subresource
        )
    )


@functools.lru_cache(maxsize=512)
def _shared(found: tuple[tuple[str, str, str, bytes], ...]) -> tuple[ManagedFields, ...]:
    return tuple(ManagedFields(*one) for one in found)


def _without_managed_fields(text: bytes, managed: msgspec.Raw) -> bytes | None:
    """Cuts them out of the text, which is far cheaper than `_rebuilt`. None if that is unsafe."""
    if not managed:
        return text
    parts = text.split(_MANAGED_FIELDS)
    # The name can also stand in a spec or a status.
    if len(parts) == 2 and parts[0].endswith(b",") and parts[1].startswith(managed):
        return parts[0][:-1] + parts[1][len(managed) :]
    return None


def _rebuilt(data: bytes | msgspec.Raw, api_version: str, kind: str, metadata_only: bool) -> bytes:
    fields: dict[str, Any] = _fields(data)
    metadata = _fields(fields["metadata"])
    metadata.pop("managedFields", None)
    if metadata_only:
        fields.clear()
    # A metadata-only object does not say what it is.
    fields.update(apiVersion=api_version, kind=kind, metadata=metadata)
    return compact_json(fields)


def compact_json(document: object) -> bytes:
    """Goes through a buffer, because what `encode` returns keeps its spare capacity."""
    buffer = bytearray()
    _encode_into(document, buffer)
    return bytes(buffer)


def _observed_generation(status: msgspec.Raw) -> int | None:
    try:
        return _status(status).observed_generation if status else None
    except msgspec.ValidationError:
        return None


def _controller(references: list[_Reference]) -> Owner | None:
    for reference in references:
        if reference.controller:
            group = reference.api_version.rpartition("/")[0]
            return Owner(
                sys.intern(group), sys.intern(reference.kind), reference.name, reference.uid
            )
    return None


class IndexTable:
    """The keys that each index lists under each value, like client-go's `Indices`."""

    def __init__(self) -> None:
        self._names: dict[tuple[Hashable, str], dict[str, set[str]]] = {}

    def add(self, entry: Entry) -> None:
        namespace, name = entry.key
        for index_value in entry.indexed:
            self._names.setdefault(index_value, {}).setdefault(namespace, set()).add(name)

    def remove(self, entry: Entry) -> None:
        namespace, name = entry.key
        for index_value in entry.indexed:
            namespaces = self._names[index_value]
            namespaces[namespace].remove(name)
            if not namespaces[namespace]:
                del namespaces[namespace]
            if not namespaces:
                del self._names[index_value]

    def keys(self, index: Hashable, value: str, namespace: str | None) -> list[Key]:
        found = self._names.get((index, value), {})
        namespaces = found if namespace is None else [namespace]
        return [Key(at, name) for at in namespaces for name in found.get(at, ())]


class Lookup:
    """An index that the library makes when it first needs one, by a label or by owner."""

    def __init__(self, value_of: Callable[[Entry], Hashable]) -> None:
        self._value_of = value_of
        # Most values have one key, and a set for each would take more memory than the rest.
        self._keys: dict[Hashable, Key | set[Key]] = {}

    def keys(self, value: Hashable) -> Collection[Key]:
        found = self._keys.get(value, set())
        return found if isinstance(found, set) else [found]

    def replace(self, old: Entry | None, new: Entry | None) -> None:
        before, after = old and self._value_of(old), new and self._value_of(new)
        if before == after:
            return
        if old and before is not None:
            found = self._keys[before]
            if isinstance(found, set) and len(found) > 1:
                found.remove(old.key)
            else:
                del self._keys[before]
        if new and after is not None:
            found = self._keys.setdefault(after, new.key)
            if isinstance(found, set):
                found.add(new.key)
            elif found != new.key:
                self._keys[after] = {found, new.key}


ANY_UID = "*"
# Selectors can come from users' objects, and each lookup costs a little on every event.
_MOST_LOOKUPS = 16
_MOST_UNSEEN_DELETIONS = 1024


@attrs.frozen
class Invalidation:
    """Marks a key whose cached state may be wrong, as after a write that got no response.

    The key is read from the server until a live read or a list that began after `sequence` is in.
    """

    sequence: int
    ends_with: str | None
    """A UID, or `ANY_UID`. A watch event that deletes that object clears it too."""


class AssumedState(NamedTuple):
    """A state of an object that a response showed, and that a pass may have relied on."""

    key: Key
    entry: Entry | None
    resource_version: str
    sequence: int


@attrs.define
class _AssumedEntry:
    """Says that a key's entry came from a response, while the watch is still at `watched`."""

    watched: Entry | None
    resource_version: str
    sequence: int
    earlier: tuple[AssumedState, ...] = ()
    """The older states that other responses showed, which the watch has not reached either."""

    def forget_until(self, version: str) -> None:
        self.earlier = tuple(one for one in self.earlier if is_newer(one.resource_version, version))


class Store:
    """The cached objects of one informer, like kube-scheduler's assume cache.

    The response to a write is stored at once, as an assumed state, so a pass reads its own writes.
    What the watch last said is kept beside it until the watch catches up, because subscribers are
    told of the steps between watched states only.
    """

    def __init__(self) -> None:
        self.indexes = IndexTable()
        self.stale_keys: dict[Key, Invalidation] = {}
        self._newest: dict[str, dict[str, Entry]] = {}
        self._assumed: dict[Key, _AssumedEntry] = {}
        self._unseen_deletions: dict[str, None] = {}
        self._lookups: dict[Hashable, Lookup] = {}
        self._sequence = 0

    def __len__(self) -> int:
        return sum(map(len, self._newest.values()))

    def next_sequence(self) -> int:
        """A local counter that orders what we learn, even if the server's versions go back."""
        self._sequence += 1
        return self._sequence

    def get(self, key: Key) -> Entry | None:
        """The newest state, whether it was watched or assumed."""
        names = self._newest.get(key[0])
        return names.get(key[1]) if names else None

    def watched(self, key: Key) -> Entry | None:
        """The state that a list or a watch event last gave."""
        return self._assumed[key].watched if key in self._assumed else self.get(key)

    def entries(self, namespace: str = "") -> list[Entry]:
        """The newest states in one namespace, or in all."""
        if namespace:
            return list(self._newest.get(namespace, {}).values())
        return list(itertools.chain.from_iterable(map(dict.values, self._newest.values())))

    def lookup(self, name: Hashable, value_of: Callable[[Entry], Hashable]) -> Lookup:
        """The first call with a name reads every entry. The least recently used are dropped."""
        lookup = self._lookups.pop(name, None)
        if lookup is None:
            lookup = Lookup(value_of)
            for entry in self.entries():
                lookup.replace(None, entry)
        self._lookups[name] = lookup
        if len(self._lookups) > _MOST_LOOKUPS:
            del self._lookups[next(iter(self._lookups))]
        return lookup

    def unsettled_keys(self, namespace: str) -> set[Key]:
        """The keys that are stale or have an assumed state, in one namespace or in all."""
        return {
            key for key in (*self.stale_keys, *self._assumed) if namespace in ("", key.namespace)
        }

    def versions_ahead(self) -> list[str]:
        """The versions of the assumed states, which the watch has yet to reach."""
        return [assumed.resource_version for assumed in self._assumed.values()]

    def assumed_states(self, key: Key) -> tuple[AssumedState, ...]:
        """Every state of a key that a response has shown and the watch has not."""
        assumed = self._assumed.get(key)
        if assumed is None:
            return ()
        newest = AssumedState(key, self.get(key), assumed.resource_version, assumed.sequence)
        return (*assumed.earlier, newest)

    def apply_event(self, key: Key, entry: Entry | None, version: str) -> Entry | None:
        """Stores a watched state, and returns the one before. A newer assumed state stays."""
        old = self.watched(key)
        assumed = self._assumed.get(key)
        if assumed and is_newer(assumed.resource_version, version):
            assumed.watched = entry
            assumed.forget_until(version)
        else:
            self._settle(key, entry)
        return old

    def apply_listed(
        self, key: Key, entry: Entry | None, list_version: str, began: int
    ) -> Entry | None:
        """As `apply_event`, but a list overrides all that was known before it `began`."""
        self.revalidate(key, began)
        assumed = self._assumed.get(key)
        if assumed and assumed.sequence > began:
            return self.apply_event(key, entry, list_version)
        old = self.watched(key)
        self._settle(key, entry)
        return old

    def apply_response(self, key: Key, entry: Entry | None, version: str) -> None:
        """Assumes a state that the watch has yet to reach. No entry means gone or out of scope."""
        assumed = self._assumed.get(key)
        if assumed is None:
            self._assumed[key] = _AssumedEntry(self.get(key), version, self.next_sequence())
            self._replace(key, entry)
        elif is_newer(version, assumed.resource_version):
            self._assumed[key] = _AssumedEntry(
                assumed.watched, version, self.next_sequence(), self.assumed_states(key)
            )
            self._replace(key, entry)
        elif version != assumed.resource_version:
            assumed.earlier += (AssumedState(key, entry, version, self.next_sequence()),)

    def catch_up(self, covers: Callable[[str], bool], version: str) -> None:
        """Drops the assumed states up to `version`. An assumed absence may never get an event."""
        for key, assumed in list(self._assumed.items()):
            if covers(key.namespace):
                assumed.forget_until(version)
                if not is_newer(assumed.resource_version, version):
                    self._settle(key, assumed.watched)

    def invalidate(self, key: Key, *, ends_with: str | None = None) -> None:
        """Marks a key as stale. If it already is, the mark that is harder to clear stays."""
        if (earlier := self.stale_keys.get(key)) and earlier.ends_with not in (ANY_UID, ends_with):
            ends_with = earlier.ends_with if ends_with == ANY_UID else None
        self.stale_keys[key] = Invalidation(self.next_sequence(), ends_with)

    def invalidate_if_seen(self, uid: str) -> None:
        """Notes that we deleted an object which seems to be outside the selector.

        No event would confirm that, so its key is not marked stale. If the object turns up after
        all, the watch was behind, and the key is marked then.
        """
        self._unseen_deletions[uid] = None
        if len(self._unseen_deletions) > _MOST_UNSEEN_DELETIONS:
            del self._unseen_deletions[next(iter(self._unseen_deletions))]

    def revalidate(self, key: Key, read_began: int) -> None:
        """Clears a key's stale mark, if the read or list began after the mark was made."""
        if (stale := self.stale_keys.get(key)) and stale.sequence < read_began:
            del self.stale_keys[key]

    def saw_deletion(self, entry: Entry) -> None:
        """Clears a stale mark that was waiting for this deletion."""
        if (stale := self.stale_keys.get(entry.key)) and stale.ends_with in (ANY_UID, entry.uid):
            del self.stale_keys[entry.key]

    def drop(self, key: Key) -> None:
        self.stale_keys.pop(key, None)
        self._settle(key, None)

    def _settle(self, key: Key, entry: Entry | None) -> None:
        self._assumed.pop(key, None)
        self._replace(key, entry)

    def _replace(self, key: Key, entry: Entry | None) -> None:
        namespace, name = key
        old = self.get(key)
        if old is entry:
            return
        for lookup in self._lookups.values():
            lookup.replace(old, entry)
        if old and old.indexed:
            self.indexes.remove(old)
        if entry:
            self._newest.setdefault(namespace, {})[name] = entry
            if entry.uid in self._unseen_deletions and not entry.deleting:
                del self._unseen_deletions[entry.uid]
                self.invalidate(key, ends_with=entry.uid)
            if entry.indexed:
                self.indexes.add(entry)
        elif old:
            del self._newest[namespace][name]
            if not self._newest[namespace]:
                del self._newest[namespace]
