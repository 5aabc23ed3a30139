"""The Services of type LoadBalancer that the batch scenario reconciles."""

from typing import Any

from benchmarks.kinds.base import Kind, namespace_of
from reconcilekit import Key

NAMESPACE_SUFFIX = "services"
FIRST_PORT = 80
# Makes a stored Service about 1 KB, not counting managedFields.
_PADDING = "x" * 150


def balancer_of(key: Key, balancers: int) -> str:
    """Numbered Services go to the balancers in turn."""
    return f"balancer-{int(key.name.rpartition('-')[2]) % balancers}"


class Services(Kind):
    """Each trial has a namespace of its own, and its operator sees only that."""

    @property
    def watch_path(self) -> str:
        return self.path_in(namespace_of(self.trial_name, NAMESPACE_SUFFIX))

    def path_in(self, namespace: str) -> str:
        return f"/api/v1/namespaces/{namespace}/services"

    def manifest(self, key: Key) -> dict[str, Any]:
        return {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {
                "name": key.name,
                "labels": {"example.com/balancer": balancer_of(key, self.setup.balancers)},
                "annotations": {"example.com/padding": _PADDING},
            },
            "spec": {
                "type": "LoadBalancer",
                "ports": [{"port": FIRST_PORT}],
                # All trials together have fewer than 3,000 node ports.
                "allocateLoadBalancerNodePorts": False,
            },
        }

    def is_done(self, obj: dict[str, Any]) -> bool:
        meta, ingress = obj["metadata"], obj["status"]["loadBalancer"].get("ingress", [])
        hostname = f"{meta['name']}.{meta['namespace']}.lb.example.com"
        return [each.get("hostname") for each in ingress] == [hostname]
