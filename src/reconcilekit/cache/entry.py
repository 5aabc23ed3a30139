"""A cached object: its JSON bytes, beside the few fields that routing needs."""

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from reconcilekit.model.key import Key

if TYPE_CHECKING:
    from reconcilekit.cache.index import Index


class Owner(NamedTuple):
    group: str
    kind: str
    name: str


class Entry:
    __slots__ = (
        "body",
        "deleting",
        "generation",
        "indexed",
        "key",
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
    slot: int | None
    """Its shard slot, once that has been worked out."""
    indexed: "tuple[tuple[Index[Any], str], ...]"


def is_newer(version: str, other: str) -> bool | None:
    """Orders two resourceVersions of one kind. `None` if the server's versions have no order."""
    try:
        return int(version) > int(other)
    except ValueError:
        return False if version == other else None


class _Reference(msgspec.Struct, rename="camel", gc=False):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    controller: bool | None = None


class _Metadata(msgspec.Struct, rename="camel", gc=False):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    deletion_timestamp: str | None = None
    owner_references: list[_Reference] | None = None


class _Status(msgspec.Struct, rename="camel", gc=False):
    observed_generation: int | None = None


_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_metadata = msgspec.json.Decoder(_Metadata).decode
_status = msgspec.json.Decoder(_Status).decode
_encode_into = msgspec.json.Encoder().encode_into


def version_of(data: bytes | msgspec.Raw) -> str:
    return _metadata(_raw_metadata(_fields(data))).resource_version


def parse(data: bytes | msgspec.Raw, api_version: str, kind: str, metadata_only: bool) -> Entry:
    """Reads an object without building its spec or status."""
    fields: dict[str, Any] = _fields(data)
    metadata = _metadata(_raw_metadata(fields))
    kept_metadata = _fields(fields["metadata"])
    kept_metadata.pop("managedFields", None)
    if metadata_only:
        fields.clear()
    # Items of a built-in list, and metadata-only objects, do not say what they are.
    fields.update(apiVersion=api_version, kind=kind, metadata=kept_metadata)

    entry = Entry()
    entry.key = Key(sys.intern(metadata.namespace), metadata.name)
    entry.uid = metadata.uid
    entry.version = metadata.resource_version
    entry.generation = metadata.generation
    entry.observed_generation = _observed_generation(fields.get("status"))
    entry.deleting = metadata.deletion_timestamp is not None
    entry.owner = _controller(metadata.owner_references) if metadata.owner_references else None
    entry.indexed, entry.slot = (), None
    # Through a buffer, because what `encode` returns keeps its spare capacity.
    buffer = bytearray()
    _encode_into(fields, buffer)
    entry.body = bytes(buffer)
    return entry


def _raw_metadata(fields: dict[str, msgspec.Raw]) -> msgspec.Raw:
    if "metadata" not in fields:
        raise msgspec.ValidationError("an object has no metadata")
    return fields["metadata"]


def _observed_generation(status: msgspec.Raw | None) -> int | None:
    try:
        return None if status is None else _status(status).observed_generation
    except msgspec.ValidationError:
        return None


def _controller(references: list[_Reference]) -> Owner | None:
    for reference in references:
        if reference.controller:
            group = reference.api_version.rpartition("/")[0]
            return Owner(sys.intern(group), sys.intern(reference.kind), reference.name)
    return None
