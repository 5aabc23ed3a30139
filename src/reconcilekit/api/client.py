"""Typed reads and writes."""

import base64
import builtins
import functools
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, Literal, Self, TypeVar, overload

from reconcilekit.api.connection import Connection, Guard
from reconcilekit.api.discovery import ApiResource, Discovery
from reconcilekit.api.errors import ApiError, KindNotServed, NotFound
from reconcilekit.api.kubeconfig import Kubeconfig, load_settings
from reconcilekit.api.listwatch import list_pages
from reconcilekit.api.openapi import Shapes
from reconcilekit.api.status import StatusWriter
from reconcilekit.api.write import APPLY_PATCH, JSON_PATCH, MERGE_PATCH, STRATEGIC_PATCH, Write
from reconcilekit.model.codec import Codec, codec_for, codec_of, metadata_of
from reconcilekit.model.encoding import to_json
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector, SelectorLike

T = TypeVar("T")
Patch = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Strategy = Literal["merge", "json", "strategic"]
Propagation = Literal["Background", "Foreground", "Orphan"]

_PATCH_TYPES = {"merge": MERGE_PATCH, "json": JSON_PATCH, "strategic": STRATEGIC_PATCH}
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


class Client:
    """Reads and writes the objects of one cluster. Open one with `Client.connect()`.

    Writes return the object as it was stored, and leave the one passed in unchanged.
    """

    def __init__(
        self,
        connection: Connection,
        discovery: Discovery,
        *,
        field_manager: str,
        namespace: str,
        guard: Guard | None = None,
    ) -> None:
        self._connection = connection
        self._discovery = discovery
        self._field_manager = field_manager
        self._namespace = namespace
        self._guard = guard

    @classmethod
    @asynccontextmanager
    async def connect(
        cls,
        *,
        kubeconfig: Kubeconfig | None = None,
        context: str | None = None,
        field_manager: str = "reconcilekit",
        timeout: float = 30.0,
        max_reply_bytes: int | None = None,
    ) -> AsyncIterator[Self]:
        """A client for a kubeconfig, given as a path or already parsed.

        The default is KUBECONFIG, else ~/.kube/config, else the pod's service account.
        `timeout` is the deadline of each request, in seconds. `max_reply_bytes` keeps a cluster
        that somebody else runs from filling this process's memory.
        """
        settings = load_settings(kubeconfig, context=context)
        async with Connection.open(
            settings, timeout=timeout, max_reply_bytes=max_reply_bytes
        ) as connection:
            yield cls(
                connection,
                Discovery(connection),
                field_manager=field_manager,
                namespace=connection.default_namespace,
            )

    def impersonate(self, *, user: str) -> "Client":
        """A client that acts as `user`, on this one's connections. It needs no closing.

        It never reads from a cache, so the server checks that user's permissions for every call.
        """
        return Client(
            self._connection.acting_as(user),
            self._discovery,
            field_manager=self._field_manager,
            namespace=self._namespace,
            guard=self._guard,
        )

    async def is_namespaced(self, *, api_version: str, kind: str) -> bool:
        """Whether objects of a kind live in namespaces. Raises KindNotServed."""
        return (await self._discovery.resolve(api_version, kind)).namespaced

    async def get(
        self, cls: type[T], name: str, /, *, namespace: str | None = None, live: bool = False
    ) -> T:
        """One object, or raises NotFound. `live` bypasses the cache, where there is one."""
        codec, resource, key = await self._locate(cls, name, namespace)
        obj: T = codec.decode(await self._read(resource, key, live=live))
        return obj

    async def get_or_none(
        self, cls: type[T], name: str, /, *, namespace: str | None = None, live: bool = False
    ) -> T | None:
        """One object, or None. A kind that the cluster lacks still raises KindNotServed."""
        try:
            return await self.get(cls, name, namespace=namespace, live=live)
        except KindNotServed:
            raise
        except NotFound:
            return None

    async def list(
        self,
        cls: type[T],
        /,
        *,
        namespace: str | None = None,
        selector: SelectorLike = None,
        live: bool = False,
    ) -> builtins.list[T]:
        """The objects whose labels match `selector`, in one namespace or else in all."""
        codec = codec_for(cls)
        parsed = Selector.parse(selector)
        resource = await self._discovery.resolve(codec.api_version, codec.kind)
        scope = (namespace or "") if resource.namespaced else ""
        items = await self._read_all(resource, scope, parsed, live=live)
        return [codec.decode(item) for item in items]

    async def create(self, obj: T, /) -> T:
        """Creates an object, or raises AlreadyExists if the name is taken."""
        codec = codec_of(obj)
        resource = await self._discovery.resolve(codec.api_version, codec.kind)
        key, body = self._intent(resource, codec.encode(obj))
        stored: T = codec.decode(await self._write(Write(resource, key, "create", body)))
        return stored

    async def apply(self, obj: T, /, *, field_manager: str | None = None, force: bool = True) -> T:
        """Creates or updates by server-side apply. The status is not sent.

        Pass all that you want to own: a field that you applied before and now omit is removed.
        Without `force`, a field that another manager set to another value raises Conflict.
        """
        codec = codec_of(obj)
        resource = await self._discovery.resolve(codec.api_version, codec.kind)
        write = self._apply_write(resource, codec.encode(obj), field_manager, force=force)
        stored: T = codec.decode(await self._write(write))
        return stored

    @overload
    async def patch(
        self,
        cls: type[T],
        name: str,
        patch: Patch,
        /,
        *,
        namespace: str | None = None,
        strategy: Strategy = "merge",
        subresource: str | None = None,
    ) -> T: ...

    @overload
    async def patch(
        self,
        obj: T,
        patch: Patch,
        /,
        *,
        strategy: Strategy = "merge",
        subresource: str | None = None,
    ) -> T: ...

    async def patch(
        self,
        target: Any,
        name_or_patch: Any,
        patch: Patch | None = None,
        /,
        *,
        namespace: str | None = None,
        strategy: Strategy = "merge",
        subresource: str | None = None,
    ) -> Any:
        """Patches an object, or a type and name. The keys in a patch are wire names."""
        name, patch = (None, name_or_patch) if patch is None else (name_or_patch, patch)
        codec, resource, key = await self._locate(target, name, namespace)
        body = _patch_json(patch)
        content_type = _patch_type(strategy, body)
        write = Write(resource, key, "patch", body, content_type, subresource or "")
        try:
            reply = await self._write(write)
        except ApiError as error:
            # Only the server knows: a group's name does not tell a CRD from an aggregated API.
            if strategy == "strategic" and error.status == HTTPStatus.UNSUPPORTED_MEDIA_TYPE:
                raise SetupError(
                    f"{resource.kind} is a custom resource, and those take no strategic merge "
                    "patch. Use strategy='merge' or 'json', or apply()."
                ) from None
            raise
        if subresource not in (None, "", "status"):
            # Others may answer with a kind of their own, such as a Scale.
            reply = await self._read(resource, key, live=True)
        return codec.decode(reply)

    async def patch_status(self, obj: T, status: Mapping[str, Any], /) -> T:
        """Merges `status` into the object's, whether or not its kind has a status subresource."""
        codec, resource, key = await self._locate(obj, None, None)
        body = _patch_json({"status": status})
        write = Write(resource, key, "patch", body, MERGE_PATCH)
        stored: T = codec.decode(await self._write_status(write, body["status"]))
        return stored

    @overload
    async def delete(
        self,
        cls: type[Any],
        name: str,
        /,
        *,
        namespace: str | None = None,
        propagation: Propagation = "Background",
        missing_ok: bool = False,
    ) -> None: ...

    @overload
    async def delete(
        self, obj: object, /, *, propagation: Propagation = "Background", missing_ok: bool = False
    ) -> None: ...

    async def delete(
        self,
        target: Any,
        name: str | None = None,
        /,
        *,
        namespace: str | None = None,
        propagation: Propagation = "Background",
        missing_ok: bool = False,
    ) -> None:
        """Asks for an object's deletion, which its finalizers may delay.

        Given an object with a UID, it raises Conflict rather than delete a successor of that name.
        """
        _, resource, key = await self._locate(target, name, namespace)
        options: dict[str, Any] = {"propagationPolicy": propagation}
        if name is None and (uid := metadata_of(target).uid):
            options["preconditions"] = {"uid": uid}
        try:
            await self._write(Write(resource, key, "delete", options))
        except NotFound as error:
            if not missing_ok or isinstance(error, KindNotServed):
                raise

    # All I/O on objects goes through the next three methods, so that a subclass can add a cache.

    async def _read(self, resource: ApiResource, key: Key, *, live: bool) -> bytes:
        try:
            return await self._connection.request("GET", resource.path(key.namespace, key.name))
        except KindNotServed:
            self._discovery.forget(resource.api_version)
            raise

    async def _read_all(
        self, resource: ApiResource, namespace: str, selector: Selector, *, live: bool
    ) -> builtins.list[bytes]:
        items: builtins.list[bytes] = []
        pages = list_pages(self._connection, resource, namespace=namespace, selector=selector)
        try:
            async for page in pages:
                if page.first:
                    items.clear()
                items += map(bytes, page.items)
        except KindNotServed:
            self._discovery.forget(resource.api_version)
            raise
        return items

    async def _write(self, write: Write) -> bytes:
        manager = {} if write.verb == "delete" else {"fieldManager": self._field_manager}
        body = write.encode()
        if write.verb in ("create", "apply") and b":null" in body:
            write.body = await self._shapes.storable(write.resource, write.body)
            body = write.encode()
        try:
            return await self._connection.request(
                write.method,
                write.path,
                params={**manager, **write.params},
                body=body,
                content_type=write.content_type,
                guard=self._guard,
                warnings=write.warnings,
            )
        except KindNotServed:
            self._discovery.forget(write.resource.api_version)
            raise

    @property
    def _shapes(self) -> Shapes:
        return Shapes(self._discovery, self._connection)

    async def _write_status(self, write: Write, status: Any) -> bytes:
        read = functools.partial(self._read, live=True)
        return await StatusWriter(self._discovery, self._write, read).write(write, status)

    async def _locate(
        self, target: Any, name: str | None, namespace: str | None
    ) -> tuple[Codec[Any], ApiResource, Key]:
        """Where to find an object, or a type and name."""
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
        resource = await self._discovery.resolve(codec.api_version, codec.kind)
        return codec, resource, self._key(resource, namespace, _require_name(resource, name))

    def _key(self, resource: ApiResource, namespace: str | None, name: str) -> Key:
        return Key((namespace or self._namespace) if resource.namespaced else "", name)

    def _apply_write(
        self,
        resource: ApiResource,
        encoded: dict[str, Any],
        field_manager: str | None = None,
        *,
        force: bool = True,
    ) -> Write:
        key, body = self._intent(resource, encoded)
        _require_name(resource, key.name)
        body.pop("status", None)
        # An older server takes `labels: {}` for a change, so each apply would start another pass.
        body["metadata"] = {
            name: value for name, value in body["metadata"].items() if value not in ({}, [])
        }
        if (resource.api_version, resource.kind) == ("v1", "Secret"):
            _fold_string_data(body)
        params = {
            "fieldManager": field_manager or self._field_manager,
            "force": "true" if force else "false",
        }
        return Write(resource, key, "apply", body, APPLY_PATCH, params=params)

    def _intent(self, resource: ApiResource, encoded: dict[str, Any]) -> tuple[Key, dict[str, Any]]:
        """A copy of an encoded object, placed in its namespace, less what the server sets."""
        given = encoded.get("metadata") or {}
        metadata = {field: value for field, value in given.items() if field not in _SET_BY_SERVER}
        key = self._key(resource, metadata.pop("namespace", None), metadata.get("name") or "")
        if key.namespace:
            metadata["namespace"] = key.namespace
        return key, {**encoded, "metadata": metadata}


def _fold_string_data(secret: dict[str, Any]) -> None:
    """The server copies `stringData` to `data` without an owner, so a dropped key would stay."""
    texts, data = secret.get("stringData"), secret.get("data") or {}
    # Whatever is not text is left for the server to refuse.
    if isinstance(texts, dict) and isinstance(data, dict):
        for name in [name for name, text in texts.items() if isinstance(text, str)]:
            data[name] = base64.b64encode(texts.pop(name).encode()).decode()
            secret["data"] = data
        if not texts:
            del secret["stringData"]


def _require_name(resource: ApiResource, name: object) -> str:
    # Without a name, the path would be that of the whole collection.
    if not (name and isinstance(name, str)):
        raise SetupError(f"This {resource.kind} has no name. Pass one, or set metadata.name.")
    return name


def _patch_type(strategy: str, body: object) -> str:
    if strategy not in _PATCH_TYPES:
        raise SetupError(f"There is no strategy {strategy!r}. Use 'merge', 'json' or 'strategic'.")
    if not isinstance(body, list if strategy == "json" else dict):
        raise SetupError(
            "A patch is a list of operations with strategy='json', and a dict otherwise. "
            f"This one is a {type(body).__name__} with strategy={strategy!r}."
        )
    return _PATCH_TYPES[strategy]


def _patch_json(value: object) -> Any:
    """Like `to_json`, but a None in a dict stays: in a patch it means "remove"."""
    if isinstance(value, Mapping):
        return {key: _patch_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_patch_json(item) for item in value]
    return to_json(value)
