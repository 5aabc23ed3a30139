"""Typed reads and writes."""

import builtins
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

from reconcilekit.api import collection, subresources
from reconcilekit.api.errors import ApiError, KindNotServed, NotFound
from reconcilekit.api.kubeconfig import Kubeconfig
from reconcilekit.api.replace import replacement
from reconcilekit.api.rest import RestClient, connect
from reconcilekit.api.write import JSON_PATCH, MERGE_PATCH, STRATEGIC_PATCH, Write
from reconcilekit.model.codec import codec_for, codec_of, metadata_of
from reconcilekit.model.encoding import to_json
from reconcilekit.model.errors import SetupError
from reconcilekit.model.field_selector import FieldSelector, FieldSelectorLike
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector, SelectorLike

if TYPE_CHECKING:
    from kubernetes_asyncio.client import ApiClient

T = TypeVar("T")
Patch = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Strategy = Literal["merge", "json", "strategic"]
Propagation = Literal["Background", "Foreground", "Orphan"]

_PATCH_TYPES = {"merge": MERGE_PATCH, "json": JSON_PATCH, "strategic": STRATEGIC_PATCH}


class Client:
    """Reads and writes the objects of one cluster. Open one with `Client.connect()`.

    Writes return the object as it was stored, and leave the one passed in unchanged. With
    `dry_run`, the server checks a write and answers as usual, but stores nothing.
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

    def api_client(self, *, websocket: bool = False) -> AbstractAsyncContextManager["ApiClient"]:
        """A kubernetes-asyncio client that acts as this one does, for an `async with` block.

        With `websocket` it is a `WsApiClient`, for exec, attach and port forwarding.
        """
        from reconcilekit.api.generated_client import open_api_client

        return open_api_client(self._rest.connection, self._rest.guard, websocket=websocket)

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
        field_selector: FieldSelectorLike = None,
        live: bool = False,
    ) -> builtins.list[T]:
        """The objects whose labels match `selector`, in one namespace or else in all.

        With a `field_selector`, such as `{"spec.nodeName": node}`, it always asks the server.
        """
        codec = codec_for(cls)
        labels, fields = Selector.parse(selector), FieldSelector.parse(field_selector)
        resource = await self._rest.discovery.resolve(codec.api_version, codec.kind)
        scope = (namespace or "") if resource.namespaced else ""
        items = await self._rest.read_all(resource, scope, labels, live=live, fields=fields)
        return [codec.decode(item) for item in items]

    async def create(self, obj: T, /, *, dry_run: bool = False) -> T:
        """Creates an object, or raises AlreadyExists if the name is taken."""
        codec = codec_of(obj)
        resource = await self._rest.discovery.resolve(codec.api_version, codec.kind)
        key, body = self._rest.intent(resource, codec.encode(obj))
        write = Write(resource, key, "create", body, dry_run=dry_run)
        return codec.decode(await self._rest.write(write))

    async def apply(
        self,
        obj: T,
        /,
        *,
        field_manager: str | None = None,
        force: bool = True,
        dry_run: bool = False,
    ) -> T:
        """Creates or updates by server-side apply. The status is not sent.

        Pass all that you want to own: a field that you applied before and now omit is removed.
        Without `force`, a field that another manager set to another value raises Conflict.
        """
        codec = codec_of(obj)
        resource = await self._rest.discovery.resolve(codec.api_version, codec.kind)
        key, body = self._rest.apply_intent(resource, codec.encode(obj))
        write = self._rest.apply_write(
            resource, key, body, field_manager, force=force, dry_run=dry_run
        )
        return codec.decode(await self._rest.write(write))

    async def replace(self, obj: T, /, *, dry_run: bool = False) -> T:
        """Stores an object that you read and changed, like client-go's `Update`.

        It raises Conflict if the object has changed since. Fields that its class does not declare
        are kept. A status is not sent where the kind has a status subresource.
        """
        write = await replacement(self._rest, obj, dry_run=dry_run)
        return codec_of(obj).decode(await self._rest.write(write))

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
        dry_run: bool = False,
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
        dry_run: bool = False,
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
        dry_run: bool = False,
    ) -> Any:
        """Patches an object, or a type and name. The keys in a patch are wire names."""
        name, patch = (None, name_or_patch) if patch is None else (name_or_patch, patch)
        codec, resource, key = await self._rest.locate(target, name, namespace)
        body = _patch_json(patch)
        content_type = _patch_type(strategy, body)
        write = Write(
            resource, key, "patch", body, content_type, subresource or "", dry_run=dry_run
        )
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
        is_the_object = dry_run and subresources.is_of_kind(reply, resource)
        if subresource not in (None, "", "status") and not is_the_object:
            # Others may answer with a kind of their own, such as a Scale.
            reply = await self._rest.read(resource, key, live=True)
        return codec.decode(reply)

    async def patch_status(
        self, obj: T, status: Mapping[str, Any], /, *, dry_run: bool = False
    ) -> T:
        """Merges `status` into the object's, whether or not its kind has a status subresource."""
        codec, resource, key = await self._rest.locate(obj, None, None)
        body = _patch_json({"status": status})
        write = Write(resource, key, "patch", body, MERGE_PATCH, dry_run=dry_run)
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
        dry_run: bool = False,
    ) -> None: ...

    @overload
    async def delete(
        self,
        obj: object,
        /,
        *,
        propagation: Propagation = "Background",
        missing_ok: bool = False,
        dry_run: bool = False,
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
        dry_run: bool = False,
    ) -> None:
        """Asks for an object's deletion, which its finalizers may delay.

        Given an object with a UID, it raises Conflict rather than delete a successor of that name.
        """
        _, resource, key = await self._rest.locate(target, name, namespace)
        options: dict[str, Any] = {"propagationPolicy": propagation}
        if name is None and (uid := metadata_of(target).uid):
            options["preconditions"] = {"uid": uid}
        try:
            await self._rest.write(Write(resource, key, "delete", options, dry_run=dry_run))
        except NotFound as error:
            if not missing_ok or isinstance(error, KindNotServed):
                raise

    async def delete_collection(
        self,
        cls: type[Any],
        /,
        *,
        namespace: str | None = None,
        selector: SelectorLike = None,
        field_selector: FieldSelectorLike = None,
        everything: bool = False,
        propagation: Propagation = "Background",
        dry_run: bool = False,
    ) -> builtins.list[Key]:
        """Asks for the deletion of the matching objects in one namespace, and returns their keys.

        Selectors that are missing or empty are refused, unless `everything` is True.
        """
        codec = codec_for(cls)
        labels, fields = Selector.parse(selector), FieldSelector.parse(field_selector)
        if not (labels or fields or everything is True):
            raise SetupError(
                f"delete_collection({codec.kind}) has nothing to select by, and would delete "
                "them all. Give a selector that is not empty, or pass everything=True."
            )
        resource = await self._rest.discovery.resolve(codec.api_version, codec.kind)
        key = collection.scope_of(resource, namespace, default=self._rest.namespace)
        options, params = {"propagationPolicy": propagation}, collection.query_of(labels, fields)
        write = Write(resource, key, "delete", options, params=params, dry_run=dry_run)
        return [one.key for one in collection.deleted_in(await self._rest.write(write)) or ()]

    async def get_subresource(
        self,
        target: object,
        name: str | None = None,
        /,
        *,
        subresource: str,
        namespace: str | None = None,
    ) -> dict[str, Any]:
        """A subresource of an object, or of a type and name, in wire form. One is `"scale"`."""
        _, resource, key = await self._rest.locate(target, name, namespace)
        return await subresources.get(self._rest, resource, key, subresource)

    async def create_subresource(
        self,
        target: object,
        name: str | None = None,
        /,
        *,
        subresource: str,
        body: object,
        namespace: str | None = None,
        dry_run: bool = False,
    ) -> dict[str, Any]:
        """Posts a model or a dict to a subresource, such as a service account's `"token"`.

        Returns the reply in wire form.
        """
        _, resource, key = await self._rest.locate(target, name, namespace)
        return await subresources.create(
            self._rest, resource, key, subresource, body, dry_run=dry_run
        )

    async def evict(
        self, pod: object, /, *, namespace: str | None = None, dry_run: bool = False
    ) -> None:
        """Deletes a pod, or the pod of that name, if its disruption budgets allow it.

        If they do not, it raises an ApiError with status 429. A UID is checked, as in `delete`.
        """
        resource, key = await subresources.locate_pod(self._rest, pod, namespace)
        uid = "" if isinstance(pod, str) else metadata_of(pod).uid
        body = {"deleteOptions": {"preconditions": {"uid": uid}}} if uid else {}
        await subresources.create(self._rest, resource, key, "eviction", body, dry_run=dry_run)

    async def logs(
        self,
        pod: object,
        /,
        *,
        namespace: str | None = None,
        container: str | None = None,
        previous: bool = False,
        tail_lines: int | None = None,
        since_seconds: int | None = None,
        limit_bytes: int | None = None,
        timestamps: bool = False,
    ) -> str:
        """What a pod, or the pod of that name, has logged so far."""
        resource, key = await subresources.locate_pod(self._rest, pod, namespace)
        options = {
            "container": container,
            "previous": "true" if previous else None,
            "tailLines": tail_lines,
            "sinceSeconds": since_seconds,
            "limitBytes": limit_bytes,
            "timestamps": "true" if timestamps else None,
        }
        return await subresources.log_of(self._rest, resource, key, options)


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
