"""Keeps the objects of one kind as JSON bytes, as they were watched and as we have written them."""

import functools
import itertools
import sys
from collections.abc import Hashable, Set
from typing import Any, NamedTuple

import attrs
import msgspec

from reconcilekit.model.key import Key


class Owner(NamedTuple):
    group: str
    kind: str
    name: str


class ManagedFields(NamedTuple):
    """The fields that one manager owns in an object, apart from its subresources."""

    manager: str
    operation: str
    api_version: str
    fields: bytes
    """The FieldsV1 text, less the controlling owner's UID, so that like children share it."""


class Entry:
    __slots__ = (
        "body",
        "deleting",
        "generation",
        "indexed",
        "key",
        "managed",
        "observed_generation",
        "owner",
        "resource_version",
        "slot",
        "uid",
    )

    key: Key
    uid: str
    resource_version: str
    generation: int
    observed_generation: int | None
    deleting: bool
    owner: Owner | None
    body: bytes
    managed: tuple[ManagedFields, ...]
    """Only of the managers that were asked for."""
    slot: int | None
    """Its shard slot, once that has been worked out."""
    indexed: tuple[tuple[Hashable, str], ...]


def is_newer(version: str, other: str) -> bool | None:
    """Orders two resourceVersions of one kind. `None` if the server's versions have no order."""
    try:
        return int(version) > int(other)
    except ValueError:
        return False if version == other else None


_NOTHING = msgspec.Raw()
_MANAGED_FIELDS = b'"managedFields":'


class _Reference(msgspec.Struct, rename="camel", gc=False):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool | None = None


class _Metadata(msgspec.Struct, rename="camel", gc=False):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    deletion_timestamp: str | None = None
    owner_references: list[_Reference] | None = None
    managed_fields: msgspec.Raw = _NOTHING


class _Managed(msgspec.Struct, rename="camel", gc=False):
    manager: str = ""
    operation: str = ""
    api_version: str = ""
    subresource: str = ""
    fields_v1: msgspec.Raw = _NOTHING


class _Object(msgspec.Struct, rename="camel", gc=False):
    metadata: _Metadata
    api_version: str | None = None
    kind: str | None = None
    status: msgspec.Raw = _NOTHING


class _Status(msgspec.Struct, rename="camel", gc=False):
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
    entry.indexed, entry.slot = (), None
    entry.managed = _managed_by(field_managers, metadata) if field_managers else ()
    is_whole = not metadata_only and head.kind == kind and head.api_version == api_version
    body = _without_managed_fields(bytes(data), metadata.managed_fields) if is_whole else None
    entry.body = body or _rebuilt(data, api_version, kind, metadata_only)
    return entry


def _managed_by(managers: Set[str], metadata: _Metadata) -> tuple[ManagedFields, ...]:
    listed = _managed(metadata.managed_fields) if metadata.managed_fields else None
    uid = next((one.uid for one in metadata.owner_references or () if one.controller), "").encode()
    return _shared(
        tuple(
            (one.manager, one.operation, one.api_version, bytes(one.fields_v1).replace(uid, b""))
            for one in listed or ()
            if one.manager in managers and not one.subresource
        )
    )


@functools.lru_cache(maxsize=512)
def _shared(found: tuple[tuple[str, str, str, bytes], ...]) -> tuple[ManagedFields, ...]:
    return tuple(ManagedFields(*one) for one in found)


def _without_managed_fields(text: bytes, managed: msgspec.Raw) -> bytes | None:
    """Cuts them out of the text, which is far cheaper than `_rebuilt`, if their place is sure."""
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
    # Through a buffer, because what `encode` returns keeps its spare capacity.
    buffer = bytearray()
    _encode_into(fields, buffer)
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
            return Owner(sys.intern(group), sys.intern(reference.kind), reference.name)
    return None


class IndexTable:
    def __init__(self) -> None:
        self._names: dict[tuple[Hashable, str], dict[str, set[str]]] = {}

    def add(self, entry: Entry) -> None:
        namespace, name = entry.key
        for filing in entry.indexed:
            self._names.setdefault(filing, {}).setdefault(namespace, set()).add(name)

    def remove(self, entry: Entry) -> None:
        namespace, name = entry.key
        for filing in entry.indexed:
            namespaces = self._names[filing]
            namespaces[namespace].remove(name)
            if not namespaces[namespace]:
                del namespaces[namespace]
            if not namespaces:
                del self._names[filing]

    def keys(self, index: Hashable, value: str, namespace: str | None) -> list[Key]:
        found = self._names.get((index, value), {})
        namespaces = found if namespace is None else [namespace]
        return [Key(at, name) for at in namespaces for name in found.get(at, ())]


ANY_UID = "*"
_MOST_UNSEEN_DELETIONS = 1024


@attrs.frozen
class Doubt:
    """Why a key must be read live. A live read or a list that begins after `moment` ends it."""

    moment: int
    ends_with: str | None
    """The UID whose watched deletion ends it too, if there is one."""


class Shown(NamedTuple):
    """A state that a response showed, so that a pass may rely on it."""

    key: Key
    entry: Entry | None
    resource_version: str
    moment: int


@attrs.define
class _Lead:
    """A response has told us of `version`, while the watch is still at `watched`."""

    watched: Entry | None
    resource_version: str
    moment: int
    earlier: tuple[Shown, ...] = ()
    """What other responses showed on the way there."""

    def forget_until(self, version: str) -> None:
        self.earlier = tuple(one for one in self.earlier if is_newer(one.resource_version, version))


class Store:
    """Readers see the newest state. Triggers compare watched states, never responses."""

    def __init__(self) -> None:
        self.indexes = IndexTable()
        self.stale_keys: dict[Key, Doubt] = {}
        self._newest: dict[str, dict[str, Entry]] = {}
        self._leads: dict[Key, _Lead] = {}
        self._unseen_deletions: dict[str, None] = {}
        self._moment = 0

    def __len__(self) -> int:
        return sum(map(len, self._newest.values()))

    def moment(self) -> int:
        """Orders what we learned, whatever the server's versions do."""
        self._moment += 1
        return self._moment

    def get(self, key: Key) -> Entry | None:
        names = self._newest.get(key[0])
        return names.get(key[1]) if names else None

    def watched(self, key: Key) -> Entry | None:
        return self._leads[key].watched if key in self._leads else self.get(key)

    def entries(self, namespace: str = "") -> list[Entry]:
        """Those in one namespace, or all."""
        if namespace:
            return list(self._newest.get(namespace, {}).values())
        return list(itertools.chain.from_iterable(map(dict.values, self._newest.values())))

    def unsettled_keys(self, namespace: str) -> set[Key]:
        """Those in doubt or ahead of the watch, in one namespace or in all."""
        return {key for key in (*self.stale_keys, *self._leads) if namespace in ("", key.namespace)}

    def versions_ahead(self) -> list[str]:
        """Those that responses have told of, and the watch has yet to reach."""
        return [lead.resource_version for lead in self._leads.values()]

    def shown(self, key: Key) -> tuple[Shown, ...]:
        """All that responses have shown ahead of the watch."""
        lead = self._leads.get(key)
        return (
            (*lead.earlier, Shown(key, self.get(key), lead.resource_version, lead.moment))
            if lead
            else ()
        )

    def apply_event(self, key: Key, entry: Entry | None, version: str) -> Entry | None:
        """Takes in what the watch said, and returns what it had said before."""
        old = self.watched(key)
        lead = self._leads.get(key)
        if lead and is_newer(lead.resource_version, version):
            lead.watched = entry
            lead.forget_until(version)
        else:
            self._settle(key, entry)
        return old

    def apply_listed(
        self, key: Key, entry: Entry | None, list_version: str, began: int
    ) -> Entry | None:
        """As `apply_event`. A list outranks all that was known before it `began`."""
        self.end_doubt(key, began)
        lead = self._leads.get(key)
        if lead and lead.moment > began:
            return self.apply_event(key, entry, list_version)
        old = self.watched(key)
        self._settle(key, entry)
        return old

    def apply_response(self, key: Key, entry: Entry | None, version: str) -> None:
        """Takes in a state that the watch has yet to reach. No entry: gone, or out of scope."""
        lead = self._leads.get(key)
        if lead is None:
            self._leads[key] = _Lead(self.get(key), version, self.moment())
            self._replace(key, entry)
        elif is_newer(version, lead.resource_version):
            self._leads[key] = _Lead(lead.watched, version, self.moment(), self.shown(key))
            self._replace(key, entry)
        elif version != lead.resource_version:
            lead.earlier += (Shown(key, entry, version, self.moment()),)

    def catch_up(self, namespace: str, position: str) -> None:
        """Forgets the responses that the watch has passed. An absence may have no event."""
        for key, lead in list(self._leads.items()):
            if namespace in ("", key.namespace):
                lead.forget_until(position)
                if not is_newer(lead.resource_version, position):
                    self._settle(key, lead.watched)

    def doubt(self, key: Key, *, ends_with: str | None = None) -> None:
        """Of two reasons for doubt, the one that is harder to end counts."""
        if (earlier := self.stale_keys.get(key)) and earlier.ends_with not in (ANY_UID, ends_with):
            ends_with = earlier.ends_with if ends_with == ANY_UID else None
        self.stale_keys[key] = Doubt(self.moment(), ends_with)

    def doubt_if_seen(self, uid: str) -> None:
        """For a deletion outside the selector, as far as we know, which no event would confirm.

        If the object turns up after all, the watch was behind, and only then is it in doubt.
        """
        self._unseen_deletions[uid] = None
        if len(self._unseen_deletions) > _MOST_UNSEEN_DELETIONS:
            del self._unseen_deletions[next(iter(self._unseen_deletions))]

    def end_doubt(self, key: Key, read_began: int) -> None:
        if (doubt := self.stale_keys.get(key)) and doubt.moment < read_began:
            del self.stale_keys[key]

    def saw_deletion(self, entry: Entry) -> None:
        if (doubt := self.stale_keys.get(entry.key)) and doubt.ends_with in (ANY_UID, entry.uid):
            del self.stale_keys[entry.key]

    def drop(self, key: Key) -> None:
        self.stale_keys.pop(key, None)
        self._settle(key, None)

    def _settle(self, key: Key, entry: Entry | None) -> None:
        self._leads.pop(key, None)
        self._replace(key, entry)

    def _replace(self, key: Key, entry: Entry | None) -> None:
        namespace, name = key
        old = self.get(key)
        if old is entry:
            return
        if old and old.indexed:
            self.indexes.remove(old)
        if entry:
            self._newest.setdefault(namespace, {})[name] = entry
            if entry.uid in self._unseen_deletions and not entry.deleting:
                del self._unseen_deletions[entry.uid]
                self.doubt(key, ends_with=entry.uid)
            if entry.indexed:
                self.indexes.add(entry)
        elif old:
            del self._newest[namespace][name]
            if not self._newest[namespace]:
                del self._newest[namespace]
