"""The Deployment or StatefulSet that runs an operator."""

import math
from collections.abc import Iterator
from typing import Any

import attrs

from reconcilekit.cli.release import Manifest, Release
from reconcilekit.coordination.assigners import Ordinal, Pinned
from reconcilekit.coordination.sharding import Sharding
from reconcilekit.model.errors import SetupError
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.settings import Settings, address_of, variable_of

# After the grace: saving the cancelled passes' statuses, posting Events and giving up the Lease.
_SECONDS_TO_WIND_UP = 15
_NOT_FOR_PODS = ("kubeconfig", "context", "identity")


def workload_for(
    release: Release,
    settings: Settings,
    *,
    sharding: Sharding | None,
    replicas: int | None,
    shutdown_grace: float,
) -> Manifest:
    is_coordinated = bool(settings.leader_election or settings.shard_group)
    replicas = replicas or (2 if is_coordinated else 1)
    if replicas > 1 and not is_coordinated:
        raise SetupError(
            f"{replicas} replicas would all work on the same objects. "
            "Add --leader-election NAME or --shard-group NAME, or leave --replicas out."
        )
    pod = _pod(release, settings, shutdown_grace)
    strategy: dict[str, Any] = {"type": "Recreate"}
    if is_coordinated:
        pod["topologySpreadConstraints"] = [_spread_over_nodes(release)]
        surge = {"maxSurge": 1, "maxUnavailable": 0}
        strategy = {"type": "RollingUpdate", "rollingUpdate": surge}
    kind, manner = "Deployment", dict[str, Any](strategy=strategy)
    # These know a replica by its name, and only a StatefulSet's pods keep theirs.
    if sharding and isinstance(sharding.assigner, Ordinal | Pinned):
        kind = "StatefulSet"
        manner = {"serviceName": release.name, "podManagementPolicy": "Parallel"}
    spec = {
        "replicas": replicas,
        **manner,
        "selector": {"matchLabels": release.labels},
        "template": {"metadata": {"labels": release.labels}, "spec": pod},
    }
    return release.manifest("apps/v1", kind) | {"spec": spec}


def _pod(release: Release, settings: Settings, shutdown_grace: float) -> dict[str, Any]:
    return {
        "serviceAccountName": release.name,
        "terminationGracePeriodSeconds": math.ceil(shutdown_grace) + _SECONDS_TO_WIND_UP,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [_container(release, settings)],
        "volumes": [{"name": "tmp", "emptyDir": {}}],
    }


def _container(release: Release, settings: Settings) -> dict[str, Any]:
    host, port = address_of(str(settings.http))
    if host or not port:
        raise SetupError(
            f"The kubelet could not probe {settings.http}. Give --http only a port, such as :8080."
        )
    return {
        "name": "operator",
        "image": release.image,
        "env": list(_variables(settings)),
        "ports": [{"name": "http", "containerPort": port}],
        "startupProbe": _probe("/healthz", period=2, failures=60),
        # Patient, because a restart lists everything anew.
        "livenessProbe": _probe("/healthz", period=10, failures=6),
        "readinessProbe": _probe("/readyz", period=5, failures=3),
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
    }


def _variables(settings: Settings) -> Iterator[dict[str, Any]]:
    """Variables, not flags: they reach `reconcilekit run` and `manager.run()` alike."""
    values = attrs.asdict(settings, recurse=False)
    values["namespaces"] = ",".join(settings.named_namespaces)
    for name in ("selector", "namespace_selector"):
        values[name] = str(Selector.parse(values[name]))
    for name in sorted(values, key=variable_of):
        if values[name] and name not in _NOT_FOR_PODS:
            yield {"name": variable_of(name), "value": str(values[name])}
    pod_name = {"fieldRef": {"fieldPath": "metadata.name"}}
    yield {"name": variable_of("identity"), "valueFrom": pod_name}


def _probe(path: str, *, period: int, failures: int) -> dict[str, Any]:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _spread_over_nodes(release: Release) -> dict[str, Any]:
    return {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": release.labels},
    }
