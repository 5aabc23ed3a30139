"""Asks the API server for the schema of a kind, which alone tells where a null can be stored.

Nothing is asked until an object with a null is written.
"""

import math
from typing import Any, NamedTuple, TypedDict
from weakref import WeakKeyDictionary

import anyio
import msgspec

from reconcilekit.api.connection import Connection
from reconcilekit.api.discovery import ApiResource, Discovery
from reconcilekit.api.errors import Forbidden, NotFound
from reconcilekit.api.replies import decode_reply
from reconcilekit.model.encoding import to_json
from reconcilekit.model.storable import Shape, has_nulls
from reconcilekit.telemetry.logs import get_logger

_ROOT = "/openapi/v3"
_FRESH_SECONDS = 5.0
# A CRD is served a little before its schema is.
_PUBLISHING_SECONDS = 5.0
_POLL_SECONDS = 0.2

# Only these keywords are kept: the descriptions of one group can take megabytes.
_Schema = TypedDict(
    "_Schema",
    {
        "$ref": str,
        "additionalProperties": "_Schema | bool",
        "allOf": "list[_Schema]",
        "enum": list[Any],
        "items": "_Schema",
        "nullable": bool,
        "pattern": str,
        "properties": "dict[str, _Schema]",
        "type": str,
        "x-kubernetes-group-version-kind": list[dict[str, str]],
        "x-kubernetes-int-or-string": bool,
        "x-kubernetes-preserve-unknown-fields": bool,
    },
    total=False,
)


class _Components(msgspec.Struct):
    schemas: dict[str, _Schema] = {}


class _Document(msgspec.Struct):
    components: _Components = msgspec.field(default_factory=_Components)


class _Index(msgspec.Struct):
    """Each group version's entry has a hash of its document."""

    paths: dict[str, Any] = {}


class _Known(NamedTuple):
    """A kind's shape, the entry of the index that it came from, and when that was last seen."""

    shape: Shape | None = None
    edition: object = None
    checked_at: float = -math.inf


class _Slot:
    """What is known of one kind. Its lock makes passes that ask together share one request."""

    def __init__(self) -> None:
        self.known: _Known | None = None
        self.lock = anyio.Lock()


# The clients of one cluster share a Discovery, so these last as long as it does.
_slots: WeakKeyDictionary[Discovery, dict[ApiResource, _Slot]] = WeakKeyDictionary()


class Shapes:
    """The schemas of the kinds of one cluster."""

    def __init__(self, discovery: Discovery, connection: Connection) -> None:
        self._slots = _slots.setdefault(discovery, {})
        self._connection = connection

    async def storable(self, resource: ApiResource, document: Any) -> Any:
        """`document` with only those nulls that the kind can store as values."""
        if not has_nulls(document):
            return document
        shape = await self.of(resource)
        return shape.without_stray_nulls(document) if shape else to_json(document)

    async def of(self, resource: ApiResource) -> Shape | None:
        """None if the server does not publish it."""
        slot = self._slots.setdefault(resource, _Slot())
        async with slot.lock:
            if slot.known is None:
                slot.known = await self._wait_for(resource)
            elif anyio.current_time() - slot.known.checked_at >= _FRESH_SECONDS:
                slot.known = await _fetch(resource, self._connection, slot.known)
            return slot.known.shape

    async def _wait_for(self, resource: ApiResource) -> _Known:
        deadline = anyio.current_time() + _PUBLISHING_SECONDS
        while not (known := await _fetch(resource, self._connection, _Known())).shape:
            if anyio.current_time() >= deadline:
                get_logger().warning(
                    "nulls are left out of writes, because the kind's schema is not published",
                    kind=resource.kind,
                    hint=f"Let this account get {_ROOT} and {_ROOT}/*.",
                )
                break
            await anyio.sleep(_POLL_SECONDS)
        return known


async def _fetch(resource: ApiResource, connection: Connection, known: _Known) -> _Known:
    path, now = resource.path().rpartition("/")[0], anyio.current_time()
    try:
        index = decode_reply(await connection.request("GET", _ROOT), _Index, connection.server)
        edition = index.paths.get(path[1:])
        if edition is None or (known.shape and edition == known.edition):
            return known._replace(checked_at=now)
        body = await connection.request("GET", _ROOT + path)
    except (NotFound, Forbidden):
        return known._replace(checked_at=now)
    named = decode_reply(body, _Document, connection.server).components.schemas
    for schema in named.values():
        kinds = schema.get("x-kubernetes-group-version-kind", ())
        if any((k.get("group"), k.get("kind")) == (resource.group, resource.kind) for k in kinds):
            return _Known(Shape(schema, named), edition, now)
    return _Known(checked_at=now)
