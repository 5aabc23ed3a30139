"""Typed reads and writes."""

import builtins
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, Literal, Self, TypeVar, overload

from reconcilekit.api.errors import ApiError, KindNotServed, NotFound
from reconcilekit.api.kubeconfig import Kubeconfig
from reconcilekit.api.rest import RestClient, connect
from reconcilekit.api.write import JSON_PATCH, MERGE_PATCH, STRATEGIC_PATCH, Write
from reconcilekit.model.codec import codec_for, codec_of, metadata_of
from reconcilekit.model.encoding import to_json
from reconcilekit.model.errors import SetupError
from reconcilekit.model.selector import Selector, SelectorLike

T = TypeVar("T")
Patch = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Strategy = Literal["merge", "json", "strategic"]
Propagation = Literal["Background", "Foreground", "Orphan"]

_PATCH_TYPES = {"merge": MERGE_PATCH, "json": JSON_PATCH, "strategic": STRATEGIC_PATCH}


class Client:
    """Reads and writes the objects of one cluster. Open one with `Client.connect()`.

    Writes return the object as it was stored, and leave the one passed in unchanged.
    """

    def __init__(self, rest: RestClient) -> None:
        self._rest = rest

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
        async with connect(
            kubeconfig,
            context,
            field_manager=field_manager,
            timeout=timeout,
            max_reply_bytes=max_reply_bytes,
        ) as rest:
            yield cls(rest)

    def impersonate(self, *, user: str) -> "Client":
        """A client that acts as `user`, on this one's connections. It needs no closing.

        It never reads from a cache, so the server checks that user's permissions for every call.
        """
        rest = self._rest
        shared = rest.discovery, rest.schemas, rest.field_manager, rest.namespace, rest.guard
        return Client(RestClient(rest.connection.acting_as(user), *shared))

    async def is_namespaced(self, *, api_version: str, kind: str) -> bool:
        """Whether objects of a kind live in namespaces. Raises KindNotServed."""
        return (await self._rest.discovery.resolve(api_version, kind)).namespaced

    async def get(
        self, cls: type[T], name: str, /, *, namespace: str | None = None, live: bool = False
    ) -> T:
        """One object, or raises NotFound. `live` bypasses the cache, where there is one."""
        codec, resource, key = await self._rest.locate(cls, name, namespace)
        obj: T = codec.decode(await self._rest.read(resource, key, live=live))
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
        resource = await self._rest.discovery.resolve(codec.api_version, codec.kind)
        scope = (namespace or "") if resource.namespaced else ""
        items = await self._rest.read_all(resource, scope, parsed, live=live)
        return [codec.decode(item) for item in items]

    async def create(self, obj: T, /) -> T:
        """Creates an object, or raises AlreadyExists if the name is taken."""
        codec = codec_of(obj)
        resource = await self._rest.discovery.resolve(codec.api_version, codec.kind)
        key, body = self._rest.intent(resource, codec.encode(obj))
        return codec.decode(await self._rest.write(Write(resource, key, "create", body)))

    async def apply(self, obj: T, /, *, field_manager: str | None = None, force: bool = True) -> T:
        """Creates or updates by server-side apply. The status is not sent.

        Pass all that you want to own: a field that you applied before and now omit is removed.
        Without `force`, a field that another manager set to another value raises Conflict.
        """
        codec = codec_of(obj)
        resource = await self._rest.discovery.resolve(codec.api_version, codec.kind)
        key, body = self._rest.apply_intent(resource, codec.encode(obj))
        write = self._rest.apply_write(resource, key, body, field_manager, force=force)
        return codec.decode(await self._rest.write(write))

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
        codec, resource, key = await self._rest.locate(target, name, namespace)
        body = _patch_json(patch)
        content_type = _patch_type(strategy, body)
        write = Write(resource, key, "patch", body, content_type, subresource or "")
        try:
            reply = await self._rest.write(write)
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
            reply = await self._rest.read(resource, key, live=True)
        return codec.decode(reply)

    async def patch_status(self, obj: T, status: Mapping[str, Any], /) -> T:
        """Merges `status` into the object's, whether or not its kind has a status subresource."""
        codec, resource, key = await self._rest.locate(obj, None, None)
        body = _patch_json({"status": status})
        write = Write(resource, key, "patch", body, MERGE_PATCH)
        stored: T = codec.decode(await self._rest.write_status(write, body["status"]))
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
        _, resource, key = await self._rest.locate(target, name, namespace)
        options: dict[str, Any] = {"propagationPolicy": propagation}
        if name is None and (uid := metadata_of(target).uid):
            options["preconditions"] = {"uid": uid}
        try:
            await self._rest.write(Write(resource, key, "delete", options))
        except NotFound as error:
            if not missing_ok or isinstance(error, KindNotServed):
                raise


def rest_client_of(client: Client) -> RestClient:
    """The untyped client inside a public one, for the library's own use."""
    return client._rest  # noqa: SLF001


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
