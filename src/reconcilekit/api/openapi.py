"""Asks the API server for the schema of a kind, which alone tells where a null can be stored.

Nothing is asked until an object with a null is written.
"""

import collections
import math
from typing import Any, NamedTuple, TypedDict

import anyio
import msgspec

from reconcilekit.api.connection import Connection
from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import Forbidden, NotFound
from reconcilekit.api.responses import decode_reply
from reconcilekit.model.storable import Shape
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
        "required": list[str],
        "type": str,
        "x-kubernetes-group-version-kind": list[dict[str, str]],
        "x-kubernetes-int-or-string": bool,
        "x-kubernetes-list-map-keys": list[str],
        "x-kubernetes-list-type": str,
        "x-kubernetes-preserve-unknown-fields": bool,
    },
    total=False,
)


class _Components(msgspec.Struct):
    """The schemas of an OpenAPI document, by name."""

    schemas: dict[str, _Schema] = {}


class _Document(msgspec.Struct):
    """The OpenAPI document of one group version."""

    components: _Components = msgspec.field(default_factory=_Components)


class _Index(msgspec.Struct):
    """The list of OpenAPI documents. Each group version's entry has a hash of its document."""

    paths: dict[str, Any] = {}


class _CachedShape(NamedTuple):
    """A kind's shape, the entry of the index that it came from, and when that was last checked."""

    shape: Shape | None = None
    index_entry: object = None
    checked_at: float = -math.inf


class SchemaCache:
    """The schemas that have been fetched from one cluster. All of its clients share one."""

    def __init__(self) -> None:
        self._known: dict[ApiResource, _CachedShape] = {}
        self._locks: dict[ApiResource, anyio.Lock] = collections.defaultdict(anyio.Lock)

    async def get(self, resource: ApiResource, connection: Connection) -> Shape | None:
        """None if the server does not publish it. Callers that ask together share one request."""
        async with self._locks[resource]:
            known = self._known.get(resource)
            if known is None:
                self._known[resource] = await _wait_until_published(resource, connection)
            elif anyio.current_time() - known.checked_at >= _FRESH_SECONDS:
                self._known[resource] = await _fetch(resource, connection, known)
            return self._known[resource].shape


async def _wait_until_published(resource: ApiResource, connection: Connection) -> _CachedShape:
    deadline = anyio.current_time() + _PUBLISHING_SECONDS
    while not (known := await _fetch(resource, connection, _CachedShape())).shape:
        if anyio.current_time() >= deadline:
            get_logger().warning(
                "nulls are left out of writes, because the kind's schema is not published",
                kind=resource.kind,
                hint=f"Let this account get {_ROOT} and {_ROOT}/*.",
            )
            break
        await anyio.sleep(_POLL_SECONDS)
    return known


async def _fetch(
    resource: ApiResource, connection: Connection, known: _CachedShape
) -> _CachedShape:
    path, now = resource.path().rpartition("/")[0], anyio.current_time()
    try:
        index = decode_reply(await connection.request("GET", _ROOT), _Index, connection.server)
        index_entry = index.paths.get(path[1:])
        if index_entry is None or (known.shape and index_entry == known.index_entry):
            return known._replace(checked_at=now)
        body = await connection.request("GET", _ROOT + path)
    except (NotFound, Forbidden):
        return known._replace(checked_at=now)
    named = decode_reply(body, _Document, connection.server).components.schemas
    for schema in named.values():
        kinds = schema.get("x-kubernetes-group-version-kind", ())
        if any((k.get("group"), k.get("kind")) == (resource.group, resource.kind) for k in kinds):
            return _CachedShape(Shape(schema, named), index_entry, now)
    return _CachedShape(checked_at=now)
