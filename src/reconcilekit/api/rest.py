"""Reads and writes objects as JSON bytes."""

import base64
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from typing import Any

import attrs

from reconcilekit.api.connection import Connection, Guard
from reconcilekit.api.discovery import ApiResource, Discovery
from reconcilekit.api.errors import ApiError, KindNotServed, NotFound
from reconcilekit.api.kubeconfig import Kubeconfig, load_config
from reconcilekit.api.listwatch import list_pages
from reconcilekit.api.openapi import SchemaCache
from reconcilekit.api.write import APPLY_PATCH, Write, shows_status
from reconcilekit.model.codec import Codec, codec_for, codec_of, metadata_of
from reconcilekit.model.encoding import to_json
from reconcilekit.model.errors import SetupError
from reconcilekit.model.field_selector import FieldSelector
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector
from reconcilekit.model.storable import Shape, has_nulls

_SET_BY_SERVER = frozenset(
    (
        "creationTimestamp",
        "deletionGracePeriodSeconds",
        "deletionTimestamp",
        "generation",
        "managedFields",
        "resourceVersion",
        "selfLink",
        "uid",
    )
)

write_listener: ContextVar[Callable[[Connection, Write, bytes], None] | None] = ContextVar(
    "write_listener", default=None
)
"""Is given each write that succeeds in this context, through any client, and its reply."""


@attrs.define(eq=False, repr=False, on_setattr=attrs.setters.NO_OP)
class RestClient:
    """The client that the library itself uses, and that `rk.Client` adds types to.

    All I/O on objects goes through `read`, `read_all` and `write`, so a subclass can add a cache.
    """

    connection: Connection
    discovery: Discovery
    schemas: SchemaCache
    field_manager: str
    namespace: str
    """The namespace for a call that names none."""
    guard: Guard | None = None
    """Called as each write is sent, and may raise to stop it."""

    async def read(self, resource: ApiResource, key: Key, *, live: bool) -> bytes:
        try:
            return await self.connection.request("GET", resource.path(key.namespace, key.name))
        except KindNotServed:
            self.discovery.forget(resource.api_version)
            raise

    def cached_parts(self, resource: ApiResource, key: Key) -> list[bytes]:
        """The cached states of an object that are less than the whole."""
        return []

    async def read_all(
        self,
        resource: ApiResource,
        namespace: str,
        selector: Selector,
        *,
        live: bool,
        fields: FieldSelector | None = None,
    ) -> list[bytes]:
        items: list[bytes] = []
        pages = list_pages(
            self.connection, resource, namespace=namespace, selector=selector, field_selector=fields
        )
        try:
            async for page in pages:
                if page.first:
                    items.clear()
                items += map(bytes, page.items)
        except KindNotServed:
            self.discovery.forget(resource.api_version)
            raise
        return items

    async def write(self, write: Write) -> bytes:
        params = {} if write.verb == "delete" else {"fieldManager": self.field_manager}
        if write.dry_run:
            params["dryRun"] = "All"
        body = write.encode()
        if write.verb in ("create", "apply") and b":null" in body and not write.subresource:
            write.body = await self.storable(write.resource, write.body)
            body = write.encode()
        try:
            reply = await self.connection.request(
                write.method,
                write.path,
                params={**params, **write.params},
                body=body,
                content_type=write.content_type,
                guard=self.guard,
                warnings=write.warnings,
            )
        except KindNotServed:
            self.discovery.forget(write.resource.api_version)
            raise
        if listener := write_listener.get():
            listener(self.connection, write, reply)
        return reply

    async def shape_of(self, resource: ApiResource) -> Shape | None:
        """The kind's schema, or None if the server does not publish it."""
        return await self.schemas.get(resource, self.connection)

    async def storable(self, resource: ApiResource, document: Any) -> Any:
        """`document` with only those nulls that the kind can store as values."""
        if not has_nulls(document):
            return document
        shape = await self.shape_of(resource)
        return shape.without_stray_nulls(document) if shape else to_json(document)

    async def write_status(self, write: Write, status: Any) -> bytes:
        """Sends a patch that sets `status`. Raises NotFound only if the object has gone.

        A CRD can gain or lose its status subresource at any time, and the server reports neither.
        It ignores a status that is sent to the object itself, or answers 404 as if the object had
        gone. On either sign, this asks discovery again and sends the patch to the right place.
        """
        resource = await self.discovery.resolve(write.resource.api_version, write.resource.kind)
        try:
            reply = await self.write(write.to_status_of(resource))
        except NotFound:
            if not resource.has_status:
                raise
            await self.read(resource, write.key, live=True)
            reply = b""
        if reply and (resource.has_status or shows_status(reply, status)):
            return reply
        self.discovery.forget(resource.api_version)
        current = await self.discovery.resolve(resource.api_version, resource.kind)
        if current.has_status != resource.has_status:
            return await self.write(write.to_status_of(current))
        # Pruning and defaults alter a status too, and are no sign that it was ignored.
        if reply and (write.warnings or shows_status(reply, status, loosely=True)):
            return reply
        raise ApiError(
            f"The API server did not take the status of {resource.kind} {write.key}. "
            "Its CRD may be changing. If this lasts, check the CRD's `subresources`.",
            status=503,
        )

    async def locate(
        self, target: Any, name: str | None, namespace: str | None
    ) -> tuple[Codec[Any], ApiResource, Key]:
        """The codec, resource and key of an object, or of a type and name."""
        if isinstance(target, type):
            codec: Codec[Any] = codec_for(target)
        elif name is None and namespace is None:
            codec, metadata = codec_of(target), metadata_of(target)
            name, namespace = metadata.name, metadata.namespace
        else:
            raise SetupError(
                f"A name or namespace goes with a class, not with a {type(target).__name__} "
                "object. Pass the object alone, or a class such as V1ConfigMap."
            )
        resource = await self.discovery.resolve(codec.api_version, codec.kind)
        return codec, resource, self._key(resource, namespace, _require_name(resource, name))

    def _key(self, resource: ApiResource, namespace: str | None, name: str) -> Key:
        return Key((namespace or self.namespace) if resource.namespaced else "", name)

    def apply_intent(
        self, resource: ApiResource, encoded: dict[str, Any]
    ) -> tuple[Key, dict[str, Any]]:
        """As `intent`, in the form that an apply sends."""
        key, body = self.intent(resource, encoded)
        _require_name(resource, key.name)
        body.pop("status", None)
        # An older server takes `labels: {}` for a change, so each apply would start another pass.
        body["metadata"] = {
            name: value for name, value in body["metadata"].items() if value not in ({}, [])
        }
        if (resource.api_version, resource.kind) == ("v1", "Secret"):
            _fold_string_data(body)
        return key, body

    def apply_write(
        self,
        resource: ApiResource,
        key: Key,
        body: dict[str, Any],
        field_manager: str | None = None,
        *,
        force: bool = True,
        dry_run: bool = False,
    ) -> Write:
        """Prepares the server-side apply of an encoded object."""
        params = {
            "fieldManager": field_manager or self.field_manager,
            "force": "true" if force else "false",
        }
        return Write(resource, key, "apply", body, APPLY_PATCH, params=params, dry_run=dry_run)

    def intent(self, resource: ApiResource, encoded: dict[str, Any]) -> tuple[Key, dict[str, Any]]:
        """A copy of an encoded object, placed in its namespace, less what the server sets."""
        given = encoded.get("metadata") or {}
        metadata = {field: value for field, value in given.items() if field not in _SET_BY_SERVER}
        key = self._key(resource, metadata.pop("namespace", None), metadata.get("name") or "")
        if key.namespace:
            metadata["namespace"] = key.namespace
        return key, {**encoded, "metadata": metadata}


@asynccontextmanager
async def connect(
    kubeconfig: Kubeconfig | None,
    context: str | None,
    *,
    field_manager: str = "reconcilekit",
    timeout: float = 30.0,
    max_reply_bytes: int | None = None,
) -> AsyncIterator[RestClient]:
    """Opens a client for one context of a kubeconfig."""
    config = load_config(kubeconfig, context=context)
    async with aclosing(Connection(config, timeout, max_reply_bytes)) as opened:
        yield RestClient(opened, Discovery(opened), SchemaCache(), field_manager, config.namespace)


def _fold_string_data(secret: dict[str, Any]) -> None:
    """The server copies `stringData` to `data` without an owner, so a dropped key would stay."""
    texts, data = secret.get("stringData"), secret.get("data") or {}
    # Whatever is not text is left for the server to refuse.
    if isinstance(texts, dict) and isinstance(data, dict):
        encoded = {
            k: base64.b64encode(v.encode()).decode() for k, v in texts.items() if isinstance(v, str)
        }
        del secret["stringData"]
        if encoded:
            secret["data"] = data | encoded
        if rest := {name: value for name, value in texts.items() if name not in encoded}:
            secret["stringData"] = rest


def _require_name(resource: ApiResource, name: object) -> str:
    # Without a name, the path would be that of the whole collection.
    if not (name and isinstance(name, str)):
        raise SetupError(f"This {resource.kind} has no name. Pass one, or set metadata.name.")
    return name
