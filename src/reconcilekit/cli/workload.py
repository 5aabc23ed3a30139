"""The names of one installation of an operator, and the Deployment or StatefulSet that runs it."""

import math
import re
from collections.abc import Iterator
from typing import Any

import attrs

from reconcilekit.coordination.assigners import Ordinal, Pinned
from reconcilekit.model.checks import checked_namespaces
from reconcilekit.model.errors import SetupError
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.builder import ManagerSpec
from reconcilekit.runtime.settings import Settings, address_of, variable_of

Manifest = dict[str, Any]

# A StatefulSet puts its name and a hash in one label value.
_NAME = re.compile(r"[a-z]([-a-z0-9]{0,50}[a-z0-9])?")
_SECRET_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")
# After the grace: saving the cancelled passes' statuses, posting Events and giving up the Lease.
_SECONDS_TO_WIND_UP = 15
_NOT_FOR_PODS = ("kubeconfig", "context", "identity")
CERTIFICATE_FOLDER = "/etc/webhook-certificate"
METRICS_CERTIFICATE_FOLDER = "/etc/metrics-certificate"


@attrs.frozen(kw_only=True)
class Installation:
    """One installation of an operator in a cluster: its name, namespace and image."""

    name: str
    namespace: str
    image: str
    certificate: str | None = None
    """The Secret to mount for its webhooks, if it does not make its own certificates."""
    metrics_certificate: str | None = None
    """The same, for its metrics."""

    def __attrs_post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise SetupError(
                f"{self.name!r} cannot name a Deployment. Give --name up to 52 lower-case "
                "letters, digits and hyphens, starting with a letter."
            )
        checked_namespaces([self.namespace])
        if not re.fullmatch(r"[A-Za-z0-9\[][-\w.:/@\]]*", self.image, re.ASCII):
            raise SetupError(
                f"{self.image!r} is no image. Give --image one such as example.com/operator:1.0."
            )
        for of, secret in (("webhook", self.certificate), ("metrics", self.metrics_certificate)):
            if secret is not None and not _SECRET_NAME.fullmatch(secret):
                raise SetupError(
                    f"{secret!r} cannot name a Secret. Give --{of}-certificate the name alone: it "
                    "must be in the namespace of the pods."
                )

    @property
    def labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/name": self.name}

    def manifest(
        self, api_version: str, kind: str, *, name: str | None = None, namespace: str | None = None
    ) -> Manifest:
        """An object's head, by default with our name and namespace. `""` is no namespace."""
        namespace = self.namespace if namespace is None else namespace
        place = {"namespace": namespace} if namespace else {}
        metadata = {"name": name or self.name, **place, "labels": self.labels}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


def can_have_replicas(spec: ManagerSpec, settings: Settings) -> bool:
    # Webhooks need no coordination, and nor do tasks for every replica.
    must_be_alone = spec.controllers or any(one.need_leader_election for one in spec.tasks)
    return bool(settings.leader_election or settings.shard_group or not must_be_alone)


def disruption_budget_for(installation: Installation) -> Manifest:
    spec = {
        "maxUnavailable": 1,
        # Or pods that are failing would hold up the drain of their nodes.
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
        "selector": {"matchLabels": installation.labels},
    }
    return installation.manifest("policy/v1", "PodDisruptionBudget") | {"spec": spec}


def workload_for(
    installation: Installation, spec: ManagerSpec, settings: Settings, *, replicas: int | None
) -> Manifest:
    is_coordinated = can_have_replicas(spec, settings)
    replicas = replicas or (2 if is_coordinated else 1)
    if replicas > 1 and not is_coordinated:
        raise SetupError(
            f"{replicas} replicas would all work on the same objects. "
            "Add --leader-election NAME or --shard-group NAME, or leave --replicas out."
        )
    pod = _pod(installation, settings, spec.shutdown_grace)
    if spec.has_webhooks:
        _add_webhooks(pod, installation, settings)
    if settings.metrics_address:
        _add_metrics(pod, installation, settings.metrics_address)
    strategy: dict[str, Any] = {"type": "Recreate"}
    if is_coordinated:
        pod["topologySpreadConstraints"] = [_spread_over_nodes(installation)]
        surge = {"maxSurge": 1, "maxUnavailable": 0}
        strategy = {"type": "RollingUpdate", "rollingUpdate": surge}
    kind, manner = "Deployment", dict[str, Any](strategy=strategy)
    # These know a replica by its name, and only a StatefulSet's pods keep theirs.
    if (sharding := spec.sharding_for(settings)) and isinstance(
        sharding.assigner, Ordinal | Pinned
    ):
        kind = "StatefulSet"
        manner = {"serviceName": installation.name, "podManagementPolicy": "Parallel"}
    workload = {
        "replicas": replicas,
        **manner,
        "selector": {"matchLabels": installation.labels},
        "template": {"metadata": {"labels": installation.labels}, "spec": pod},
    }
    return installation.manifest("apps/v1", kind) | {"spec": workload}


def _pod(installation: Installation, settings: Settings, shutdown_grace: float) -> dict[str, Any]:
    return {
        "serviceAccountName": installation.name,
        "terminationGracePeriodSeconds": math.ceil(shutdown_grace) + _SECONDS_TO_WIND_UP,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [_container(installation, settings)],
        "volumes": [{"name": "tmp", "emptyDir": {}}],
    }


def _container(installation: Installation, settings: Settings) -> dict[str, Any]:
    host, port = address_of(str(settings.http))
    if host or not port:
        raise SetupError(
            f"The kubelet could not probe {settings.http}. Give --http only a port, such as :8080."
        )
    return {
        "name": "operator",
        "image": installation.image,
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


def _add_webhooks(pod: dict[str, Any], installation: Installation, settings: Settings) -> None:
    (container,), (_, port) = pod["containers"], address_of(str(settings.webhook_address))
    if port == address_of(str(settings.http))[1]:
        raise SetupError(f"The webhooks have port {port}. Give --http another, such as :8080.")
    container["ports"].append({"name": "webhooks", "containerPort": port})
    # The Service must send reviews before the caches are filled, since a list can need conversion.
    container["readinessProbe"] = _probe("/readyz/webhooks", period=2, failures=6)
    if secret := installation.certificate:
        _mount(pod, "certificate", secret, CERTIFICATE_FOLDER)


def _add_metrics(pod: dict[str, Any], installation: Installation, address: str) -> None:
    ports, (_, port) = pod["containers"][0]["ports"], address_of(address)
    if taken := next((one["name"] for one in ports if one["containerPort"] == port), None):
        raise SetupError(
            f"Port {port} is for {taken}. Give --metrics-address another, such as :8443."
        )
    ports.append({"name": "metrics", "containerPort": port})
    if secret := installation.metrics_certificate:
        _mount(pod, "metrics-certificate", secret, METRICS_CERTIFICATE_FOLDER)


def _mount(pod: dict[str, Any], volume: str, secret: str, folder: str) -> None:
    pod["volumes"].append({"name": volume, "secret": {"secretName": secret}})
    mount = {"name": volume, "mountPath": folder, "readOnly": True}
    pod["containers"][0]["volumeMounts"].append(mount)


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


def _spread_over_nodes(installation: Installation) -> dict[str, Any]:
    return {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": installation.labels},
    }
