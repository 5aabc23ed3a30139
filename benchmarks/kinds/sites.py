"""The custom resource of `usual`. The released library imports this too."""

from typing import Any

import attrs

import reconcilekit as rk
from benchmarks.kinds.base import Kind
from benchmarks.kinds.site_children import GROUP, has_status


@attrs.define
class SiteSpec:
    """A page, and what serves it."""

    html: str
    image: str
    replicas: int


@attrs.define
class SiteStatus:
    """What a pass over a Site writes."""

    observed_generation: int = 0
    conditions: list[rk.Condition] = attrs.Factory(list)


@rk.resource(group=GROUP, version="v1")
class Site(rk.Resource):
    """A static page, which owns a ConfigMap, a Service and a Deployment."""

    spec: SiteSpec
    status: SiteStatus = attrs.Factory(SiteStatus)


class Sites(Kind):
    """Each trial has a namespace of its own, so that it sees no other trial's children."""

    @property
    def namespace(self) -> str:
        return self.trial_name

    @property
    def watch_path(self) -> str:
        return self.path_in(self.namespace)

    def path_in(self, namespace: str) -> str:
        return f"/apis/{GROUP}/v1/namespaces/{namespace}/sites"

    def classes_to_install(self) -> list[type[Any]]:
        return [Site]

    def manifest(self, key: rk.Key) -> dict[str, Any]:
        return {
            "apiVersion": f"{GROUP}/v1",
            "kind": "Site",
            "metadata": {"namespace": key.namespace, "name": key.name},
            "spec": {"html": f"<h1>{key.name}</h1>", "image": "nginx:1.27", "replicas": 2},
        }

    def is_done(self, obj: dict[str, Any]) -> bool:
        return has_status(obj)


class SharedSites(Sites):
    """Sites that all contenders restart over, because they take too long to make for each."""

    @property
    def namespace(self) -> str:
        return "shared-sites"
