"""Carries a protocol's requests to the API server."""

import math
import time
from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, Conflict, Forbidden, NotFound
from reconcilekit.api.listwatch import watch
from reconcilekit.api.responses import decode_reply
from reconcilekit.api.rest import RestClient
from reconcilekit.api.write import MERGE_PATCH
from reconcilekit.coordination.leases import (
    CompareAndSwap,
    Create,
    Delete,
    Edit,
    Failure,
    Get,
    Lease,
    LeaseCache,
    ListAll,
)
from reconcilekit.model.metadata import micro_time_now
from reconcilekit.model.selector import Selector

LEASES = ApiResource("coordination.k8s.io/v1", "Lease", "leases", True, False)
STATE_ANNOTATION = "reconcilekit/state"
GROUP_LABEL = "reconcilekit/shard-group"
_WATCH_SECONDS = 60
# How long a refused update is not tried again. The role may gain the verb while we run.
_PATCH_SECONDS = 600.0


class _Metadata(msgspec.Struct, rename="camel"):
    """A Lease's metadata on the wire."""

    name: str
    uid: str
    resource_version: Annotated[str, msgspec.Meta(pattern="^[0-9]{1,20}$")]
    creation_timestamp: str = ""
    annotations: dict[str, str] | None = None


class _Spec(msgspec.Struct, rename="camel"):
    """A Lease's spec on the wire."""

    holder_identity: str | None = None
    lease_duration_seconds: int | None = None
    lease_transitions: int | None = None


class _Lease(msgspec.Struct):
    """A Lease on the wire."""

    metadata: _Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)


class _ListMetadata(msgspec.Struct, rename="camel"):
    """A list's metadata on the wire."""

    resource_version: str


class _Leases(msgspec.Struct):
    """A list of Leases on the wire."""

    metadata: _ListMetadata
    items: list[msgspec.Raw] | None = None


class Transport:
    """Reads and writes the Leases of a shard group, or else the one Lease of an election."""

    def __init__(
        self, client: RestClient, namespace: str, *, name: str, is_group: bool, timeout: float
    ) -> None:
        self._connection = client.connection
        self._namespace = namespace
        self._labels = {GROUP_LABEL: name} if is_group else {}
        self._fields = "" if is_group else f"metadata.name={name}"
        self._timeout = timeout
        self._patch_until = -math.inf

    async def follow(self, cache: LeaseCache, on_news: Callable[[], None]) -> None:
        """Lists, and then feeds `cache` until the server ends the watch."""
        known = list(cache.leases.values())
        version, leases = await self._list()
        uids = {lease.uid for lease in leases}
        for lease in leases:
            cache.observe(lease)
        for lease in known:
            if lease.uid not in uids:
                cache.observe_deletion(lease)
        async with watch(
            self._connection,
            LEASES,
            resource_version=version,
            namespace=self._namespace,
            selector=Selector.parse(self._labels),
            field_selector=self._fields,
            timeout_seconds=_WATCH_SECONDS,
        ) as chunks:
            on_news()
            async for events in chunks:
                for event in (event for event in events if event.type != "BOOKMARK"):
                    lease = self._parse(bytes(event.object))
                    (cache.observe_deletion if event.type == "DELETED" else cache.observe)(lease)
                on_news()

    async def send(
        self, request: Get | ListAll | Create | CompareAndSwap | Delete
    ) -> Lease | list[Lease] | Failure:
        """Raises the ApiErrors that say nothing about the Lease."""
        if isinstance(request, ListAll):
            return (await self._list())[1]
        try:
            body = await self._send(request)
        except Conflict:
            return Failure.CONFLICT
        except NotFound as error:
            if isinstance(request, Create):
                raise ApiError(
                    f"There is no namespace {self._namespace} to keep Leases in. "
                    "Create it, or name another with --lease-namespace.",
                    status=error.status,
                ) from None
            return Failure.ABSENT
        return Failure.ABSENT if isinstance(request, Delete) else self._parse(body)

    async def _list(self) -> tuple[str, list[Lease]]:
        query = {"labelSelector": str(Selector.parse(self._labels)), "fieldSelector": self._fields}
        body = await self._request("GET", "", params=query)
        reply = decode_reply(body, _Leases, self._connection.server)
        leases = [self._parse(bytes(item)) for item in reply.items or ()]
        return reply.metadata.resource_version, leases

    def _parse(self, body: bytes) -> Lease:
        wire = decode_reply(body, _Lease, self._connection.server)
        return Lease(
            name=wire.metadata.name,
            uid=wire.metadata.uid,
            version=int(wire.metadata.resource_version),
            created=wire.metadata.creation_timestamp,
            holder=wire.spec.holder_identity or "",
            duration=wire.spec.lease_duration_seconds or 0,
            transitions=wire.spec.lease_transitions or 0,
            annotation=(wire.metadata.annotations or {}).get(STATE_ANNOTATION, ""),
            stored=body,
        )

    async def _send(self, request: Get | Create | CompareAndSwap | Delete) -> bytes:
        match request:
            case Get(name):
                return await self._request("GET", name)
            case Create(name, edit):
                return await self._request("POST", "", _body(edit, name=name, labels=self._labels))
            case CompareAndSwap(seen, edit):
                return await self._swap(seen, edit)
            case Delete(seen):
                lock = {"resourceVersion": str(seen.version), "uid": seen.uid}
                return await self._request("DELETE", seen.name, {"preconditions": lock})

    async def _swap(self, seen: Lease, edit: Edit) -> bytes:
        """By update, which the flow schemas for leader election cover; or else by patch."""
        # Without the UID, an update would bring a deleted Lease back.
        patch = _body(edit, resourceVersion=str(seen.version), uid=seen.uid)
        if time.monotonic() >= self._patch_until:
            try:
                return await self._request("PUT", seen.name, _patched(seen, patch))
            except Forbidden:
                self._patch_until = time.monotonic() + _PATCH_SECONDS
        try:
            return await self._request("PATCH", seen.name, patch)
        except Forbidden:
            self._patch_until = -math.inf  # So it was not the verb that was refused.
            raise

    async def _request(
        self, method: str, name: str, body: object = None, params: dict[str, str] | None = None
    ) -> bytes:
        return await self._connection.request(
            method,
            LEASES.path(self._namespace, name),
            params=params,
            body=None if body is None else msgspec.json.encode(body),
            content_type=MERGE_PATCH if method == "PATCH" else None,
            timeout=self._timeout,
            retry=False,
        )


def _patched(seen: Lease, patch: dict[str, Any]) -> dict[str, Any]:
    lease: dict[str, Any] = msgspec.json.decode(seen.stored)
    metadata = lease["metadata"] | patch["metadata"]
    if "annotations" in patch["metadata"]:
        theirs = lease["metadata"].get("annotations") or {}
        metadata["annotations"] = theirs | patch["metadata"]["annotations"]
    metadata.pop("managedFields", None)  # The server keeps its own.
    return lease | {"metadata": metadata, "spec": lease.get("spec", {}) | patch["spec"]}


def _body(edit: Edit, **metadata: Any) -> dict[str, Any]:
    now = micro_time_now()
    spec = {
        "holderIdentity": edit.holder,
        "leaseDurationSeconds": edit.duration,
        "leaseTransitions": edit.transitions,
        "acquireTime": now if edit.acquire else None,
        "renewTime": now if edit.renew else None,
    }
    if edit.annotation is not None:
        metadata["annotations"] = {STATE_ANNOTATION: edit.annotation}
    return {"metadata": metadata, "spec": {k: v for k, v in spec.items() if v is not None}}
