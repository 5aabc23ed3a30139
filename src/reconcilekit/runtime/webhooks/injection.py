"""Puts the bundle of authorities into the objects that tell the API server to call us."""

import base64
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from reconcilekit.api.discovery import ApiResource
from reconcilekit.runtime.builder import ManagerSpec
from reconcilekit.runtime.webhooks.configurations import CRDS, configured_resources, converted_crds
from reconcilekit.runtime.webhooks.endpoint import Service

FIELD_MANAGER = "reconcilekit-certificates"


class Injectable(NamedTuple):
    """A webhook configuration, or a CRD with a conversion."""

    resource: ApiResource
    name: str

    def __str__(self) -> str:
        return f"{self.resource.kind} {self.name}"


def injectables_of(spec: ManagerSpec, service: Service) -> list[Injectable]:
    return [
        *(Injectable(resource, service.configuration) for resource in configured_resources(spec)),
        *(Injectable(CRDS, name) for name in converted_crds(spec)),
    ]


def injection_patch(obj: dict[str, Any], service: Service, bundle: str) -> list[dict[str, Any]]:
    """Empty if nothing is amiss. It leaves alone whatever calls another Service."""
    encoded = base64.b64encode(bundle.encode()).decode()
    patch = [
        {"op": "add", "path": f"{path}/clientConfig/caBundle", "value": encoded}
        for path, config in _client_configs(obj)
        if service.is_named_by(config) and config.get("caBundle") != encoded
    ]
    patch = patch or _disowning_patch(obj)
    version = obj["metadata"]["resourceVersion"]
    return patch and [{"op": "add", "path": "/metadata/resourceVersion", "value": version}, *patch]


def _disowning_patch(obj: dict[str, Any]) -> list[dict[str, Any]]:
    """While we own a CRD's bundle, the server refuses an apply that drops its conversion."""
    entries = obj["metadata"].get("managedFields", [])
    others = [one for one in entries if one.get("manager") != FIELD_MANAGER]
    if obj["kind"] != CRDS.kind or others in (entries, []):  # The server ignores an empty list.
        return []
    return [{"op": "add", "path": "/metadata/managedFields", "value": others}]


def _client_configs(obj: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    webhooks: Iterable[dict[str, Any]] = obj.get("webhooks") or ()
    for index, webhook in enumerate(webhooks):
        yield f"/webhooks/{index}", webhook["clientConfig"]
    if webhook := obj.get("spec", {}).get("conversion", {}).get("webhook"):
        yield "/spec/conversion/webhook", webhook["clientConfig"]
