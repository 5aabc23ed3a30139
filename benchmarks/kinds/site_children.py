"""What a Site should have, in plain dicts. kopf applies these, and the driver checks by them."""

from typing import Any

Body = dict[str, Any]

GROUP = "usual.example.com"
FIELD_MANAGER = "site"
CHILD_VERSIONS = {"configmaps": "/api/v1", "services": "/api/v1", "deployments": "/apis/apps/v1"}
APPLY_HEADERS = {"Content-Type": "application/apply-patch+yaml"}
APPLY_QUERY = f"fieldManager={FIELD_MANAGER}&force=true"
_UNITS = {"m": 1e-3, "Mi": 2**20, "Gi": 2**30, "": 1}


def site_name(number: int) -> str:
    return f"site-{number}"


def children_path(plural: str, namespace: str) -> str:
    return f"{CHILD_VERSIONS[plural]}/namespaces/{namespace}/{plural}"


def children_of(site: Body) -> dict[str, Body]:
    """By the plural of each one's kind."""
    name, spec = site["metadata"]["name"], site["spec"]
    owner = {
        "apiVersion": f"{GROUP}/v1",
        "kind": "Site",
        "name": name,
        "uid": site["metadata"]["uid"],
        "controller": True,
        "blockOwnerDeletion": True,
    }
    meta = {"name": name, "namespace": site["metadata"]["namespace"], "ownerReferences": [owner]}
    labels = {"example.com/site": name}
    nginx = {
        "name": "nginx",
        "image": spec["image"],
        "resources": {"requests": {"cpu": "0.5", "memory": "1024Mi"}},
        "volumeMounts": [{"name": "page", "mountPath": "/usr/share/nginx/html"}],
    }
    pod = {"containers": [nginx], "volumes": [{"name": "page", "configMap": {"name": name}}]}
    return {
        "configmaps": {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": meta,
            "data": {"index.html": spec["html"]},
        },
        "services": {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": meta,
            "spec": {"selector": labels, "ports": [{"port": 80}]},
        },
        "deployments": {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": meta,
            "spec": {
                "replicas": spec["replicas"],
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        },
    }


def status_of(site: Body, *, since: str) -> Body:
    observed = {"observedGeneration": site["metadata"]["generation"]}
    applied = {"type": "Applied", "status": "True", "reason": "ChildrenApplied", "message": ""}
    return observed | {"conditions": [applied | observed | {"lastTransitionTime": since}]}


def has_status(site: Body) -> bool:
    status = site.get("status", {})
    since = (status.get("conditions") or [{}])[0].get("lastTransitionTime", "")
    return _holds(status, status_of(site, since=since))


def is_as_wanted(child: Body | None, wanted: Body) -> bool:
    """The items of a list come without their `apiVersion` and `kind`."""
    return child is not None and all(
        _holds(child.get(part), wanted[part]) for part in wanted.keys() - {"apiVersion", "kind"}
    )


def _holds(live: Any, wanted: Any, field: str = "") -> bool:
    """The server adds defaults, and rewrites quantities."""
    if isinstance(wanted, dict):
        return isinstance(live, dict) and all(
            _holds(live.get(key), value, key) for key, value in wanted.items()
        )
    if isinstance(wanted, list):
        return len(live or ()) == len(wanted) and all(map(_holds, live, wanted))
    if field in ("cpu", "memory") and live:
        return _amount(live) == _amount(wanted)
    return bool(live == wanted)


def _amount(quantity: str) -> float | None:
    """None for a unit that no Site uses."""
    unit = quantity.lstrip("0123456789.")
    return float(quantity.removesuffix(unit)) * _UNITS[unit] if unit in _UNITS else None
