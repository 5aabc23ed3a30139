"""Tells from an object's status whether it is ready."""

from typing import Any

from ..render.manifests import Manifest
from ..resources import Item
from .order import CRD

_CONDITIONS: dict[tuple[str, str], str] = {
    CRD: "Established",
    ("apiregistration.k8s.io", "APIService"): "Available",
    ("batch", "Job"): "Complete",
}


def is_ready(item: Item, live: Manifest) -> bool:
    metadata, spec, status = (_mapping(live.get(part)) for part in ("metadata", "spec", "status"))
    if _is_behind(live) or metadata.get("deletionTimestamp"):
        return False
    match kind := item.group_kind:
        case "apps", "Deployment" | "StatefulSet" | "DaemonSet":
            return "observedGeneration" in status and _has_rolled_out(item.kind, spec, status)
        case "", "Pod":
            return status.get("phase") == "Succeeded" or _condition(status, "Ready") == "True"
        case "", "PersistentVolumeClaim":
            return status.get("phase") == "Bound"
        case "", "Service" if spec.get("type") == "LoadBalancer":
            return bool(_mapping(status.get("loadBalancer")).get("ingress"))
    if kind in _CONDITIONS:
        return _condition(status, _CONDITIONS[kind]) == "True"
    return _condition(status, "Ready") in (None, "True")


def has_failed(item: Item, live: Manifest) -> bool:
    """Whether its own controller has given up on it."""
    status = {} if _is_behind(live) else _mapping(live.get("status"))
    match item.group_kind:
        case "apps", "Deployment":
            return _condition(status, "Progressing") == "False"
        case "batch", "Job":
            return _condition(status, "Failed") == "True"
        case "", "Pod":
            return status.get("phase") == "Failed"
    return False


def _is_behind(live: Manifest) -> bool:
    """Whether the status is about an earlier spec. Some operators put text in that field."""
    observed = _mapping(live.get("status")).get("observedGeneration")
    return isinstance(observed, int) and observed < live["metadata"].get("generation", 0)


def _has_rolled_out(kind: str, spec: Manifest, status: Manifest) -> bool:
    if kind == "DaemonSet":
        wanted = status.get("desiredNumberScheduled", 0)
        available, updated = "numberAvailable", "updatedNumberScheduled"
    else:
        wanted = spec.get("replicas", 1)
        available, updated = "availableReplicas", "updatedReplicas"
    strategy = _mapping(spec.get("updateStrategy"))
    held_back = _mapping(strategy.get("rollingUpdate")).get("partition", 0)
    is_updated = strategy.get("type") == "OnDelete" or status.get(updated, 0) >= wanted - held_back
    has_old_pods = status.get("replicas", 0) > wanted
    return bool(is_updated and status.get(available, 0) >= wanted and not has_old_pods)


def _condition(status: Manifest, name: str) -> object:
    conditions = status.get("conditions")
    entries = map(_mapping, conditions if isinstance(conditions, list) else ())
    return next((entry.get("status") for entry in entries if entry.get("type") == name), None)


def _mapping(value: object) -> dict[str, Any]:
    """A custom resource's status can have any shape."""
    return value if isinstance(value, dict) else {}
