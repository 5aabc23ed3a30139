"""Finds out where a cluster serves a kind."""

import re
from urllib.parse import quote
from weakref import WeakValueDictionary

import anyio
import attrs
import msgspec

from reconcilekit.api.connection import Connection
from reconcilekit.api.errors import KindNotServed, NotFound
from reconcilekit.api.responses import decode_reply
from reconcilekit.model.errors import SetupError

_is_usual_name = re.compile("[a-z0-9][a-z0-9.-]*").fullmatch


@attrs.frozen(cache_hash=True)
class ApiResource:
    """A kind as one cluster serves it."""

    api_version: str
    kind: str
    plural: str
    namespaced: bool
    has_status: bool
    _root: str = attrs.field(init=False, repr=False, eq=False)

    @_root.default
    def _default_root(self) -> str:
        return _root_path(self.api_version)

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        """The URL path of a collection, object or subresource. Cluster scope ignores namespaces."""
        path = self._root
        if self.namespaced and namespace:
            path += f"/namespaces/{_segment(namespace, 'namespace')}"
        path += f"/{self.plural}"
        if name:
            path += f"/{_segment(name, 'name')}"
            if subresource:
                path += f"/{_segment(subresource, 'subresource')}"
        return path


class _Listed(msgspec.Struct):
    """A `metav1.APIResource`."""

    name: str
    kind: str
    namespaced: bool = False


class _ResourceList(msgspec.Struct):
    """A `metav1.APIResourceList`."""

    resources: list[_Listed] | None = None


class Discovery:
    """Maps kinds to resources, like client-go's RESTMapper.

    It asks about one group version at a time, so a broken API elsewhere does no harm.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._known: dict[str, dict[str, ApiResource]] = {}
        # Nothing is kept for what is not served: the names may come from anybody's manifests.
        self._locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    async def resolve(self, api_version: str, kind: str) -> ApiResource:
        """Raises KindNotServed. That is not remembered: the CRD may be installed later."""
        if resource := self._known.get(api_version, {}).get(kind):
            return resource
        async with self._locks.setdefault(api_version, anyio.Lock()):
            served = self._known.get(api_version, {})
            if kind not in served:
                served = self._known[api_version] = await self._fetch(api_version)
            if not served:
                self.forget(api_version)
        if kind in served:
            return served[kind]
        others = f" In {api_version} it serves {', '.join(sorted(served))}." if served else ""
        raise KindNotServed(
            f"The cluster at {self._connection.server} does not serve {kind} ({api_version})."
            f"{others} Install the CRD, or correct the apiVersion and kind."
        )

    def forget(self, api_version: str) -> None:
        """For when a CRD is gone: it may come back with another scope or subresources."""
        self._known.pop(api_version, None)

    async def _fetch(self, api_version: str) -> dict[str, ApiResource]:
        try:
            body = await self._connection.request("GET", _root_path(api_version))
        except NotFound:
            return {}
        listed = decode_reply(body, _ResourceList, self._connection.server).resources or []
        names = {item.name for item in listed}
        return {
            item.kind: ApiResource(
                api_version, item.kind, item.name, item.namespaced, f"{item.name}/status" in names
            )
            for item in listed
            if "/" not in item.name
        }


def _root_path(api_version: str) -> str:
    group, slash, version = api_version.rpartition("/")
    root = f"/apis/{_segment(group, 'API group')}" if slash else "/api"
    return f"{root}/{_segment(version, 'API version')}"


def _segment(text: str, what: str) -> str:
    if _is_usual_name(text):
        return text
    # Escaping is not enough for these: the server unescapes a path before it splits it.
    if text in ("", ".", "..") or "/" in text or "%" in text:
        raise SetupError(
            f"{text!r} is not a possible {what}. "
            "It must not be empty, '.' or '..', nor hold a '/' or '%'."
        )
    return quote(text, safe=":")
