"""A cached object: its JSON bytes, beside the few fields that routing needs."""

import functools
import sys
from collections.abc import Set
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from reconcilekit.model.key import Key

if TYPE_CHECKING:
    from reconcilekit.cache.index import Index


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
        "slot",
        "uid",
        "version",
    )

    key: Key
    uid: str
    version: str
    generation: int
    observed_generation: int | None
    deleting: bool
    owner: Owner | None
    body: bytes
    managed: tuple[ManagedFields, ...]
    """Only of the managers that were asked for."""
    slot: int | None
    """Its shard slot, once that has been worked out."""
    indexed: "tuple[tuple[Index[Any], str], ...]"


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
    entry.version = metadata.resource_version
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
