"""Reads kinds from a cluster: from its CRDs where it can, and else from its OpenAPI."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from reconcilekit.api.client import Client, rest_client_of
from reconcilekit.api.connection import Connection
from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, Forbidden, NotFound
from reconcilekit.api.responses import decode_reply
from reconcilekit.cli.importer.kinds import Kind, Schema, kinds_of
from reconcilekit.model.errors import SetupError

T = TypeVar("T")

_CRDS = ApiResource(
    "apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions", False, True
)


class _Components(msgspec.Struct):
    """The schemas of an OpenAPI document, by name."""

    schemas: dict[str, Schema]


class _Document(msgspec.Struct):
    """The OpenAPI document of one group version."""

    components: _Components


class _Served(NamedTuple):
    """A kind in one version, and the names that kubectl takes for it."""

    resource: ApiResource
    names: set[str]


async def kinds_in_cluster(
    names: Sequence[str], kubeconfig: str | None, context: str | None
) -> list[Kind]:
    async with Client.connect(kubeconfig=kubeconfig, context=context) as client:
        cluster = _Cluster(rest_client_of(client).connection)
        try:
            return [kind for name in names for kind in await cluster.kinds_named(name)]
        except ApiError as error:
            failure = error
    raise SetupError(f"Cannot read the cluster's kinds: {failure}")


class _Cluster:
    """Asks one cluster, and for each path only once."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._replies: dict[str, Any] = {}

    async def kinds_named(self, name: str) -> list[Kind]:
        """`name` is a kind, plural or short name, perhaps with `.group` or `.version.group`."""
        word, dot, group = name.lower().partition(".")
        found = await self._named(word, group if dot else None)
        if not found and "." in group:
            # As for kubectl. All served versions are imported, whichever is named.
            version, _, group = group.partition(".")
            found = await self._named(word, group)
            if not any(one.api_version.rpartition("/")[2] == version for one in found):
                found = []
        # As for kubectl, `events` are those of the core group.
        found = [one for one in found if not one.group] or found
        if not found:
            raise SetupError(
                f"The cluster at {self._connection.server} serves no kind named {name!r}. "
                "`kubectl api-resources` lists those that it does."
            )
        if len(full := sorted({f"{one.plural}.{one.group}" for one in found})) > 1:
            raise SetupError(f"{name!r} can mean {' or '.join(full)}. Name one of those.")
        try:
            crd = await self._get(_CRDS.path(name=full[0]), dict)
        except (NotFound, Forbidden):
            return [await self._from_openapi(one, is_main=one is found[0]) for one in found]
        return kinds_of(crd, self._connection.server)

    async def _named(self, word: str, only_group: str | None) -> list[ApiResource]:
        return [one.resource for one in await self._served(only_group) if word in one.names]

    async def _served(self, only_group: str | None) -> list[_Served]:
        """A group's versions come in the order of the server's preference."""
        groups = (await self._get("/apis", dict))["groups"]
        versions = ["v1", *(one["groupVersion"] for group in groups for one in group["versions"])]
        served = []
        for version in versions:
            group = version.rpartition("/")[0]
            if only_group not in (None, group):
                continue
            try:
                listed = await self._get(f"/apis/{version}" if group else "/api/v1", dict)
            except ApiError:
                if only_group is None and group:
                    continue  # An aggregated API that is down must not hide the others.
                raise
            for one in listed.get("resources") or ():
                if "/" not in (plural := one["name"]):
                    resource = ApiResource(version, one["kind"], plural, one["namespaced"], False)
                    names = {plural, one["kind"].lower(), *(one.get("shortNames") or ())}
                    served.append(_Served(resource, names))
        return served

    async def _from_openapi(self, resource: ApiResource, *, is_main: bool) -> Kind:
        path = "/openapi/v3" + resource.path().rpartition("/")[0]
        named = (await self._get(path, _Document)).components.schemas
        version = resource.api_version.rpartition("/")[2]
        header = {"group": resource.group, "version": version, "kind": resource.kind}
        for schema in named.values():
            if header in schema.kinds:
                return Kind(
                    **header,
                    plural=resource.plural,
                    namespaced=resource.namespaced,
                    is_main=is_main,
                    schema=schema,
                    named=named,
                    source=self._connection.server,
                )
        raise SetupError(
            f"The cluster publishes no schema for {resource.kind} ({resource.api_version}). "
            "Import the file of its CRD, or use rk.Untyped."
        )

    async def _get(self, path: str, cls: type[T]) -> T:
        if path not in self._replies:
            body = await self._connection.request("GET", path)
            self._replies[path] = decode_reply(body, cls, self._connection.server)
        reply: T = self._replies[path]
        return reply
