"""Serves Services of type LoadBalancer from a simulated cloud that takes one update at a time.

All the Services of one balancer are handled in one call, so 500 cost as much as one.

Try it: reconcilekit dev examples/load_balancer.py --apply examples/load_balancer.yaml
Give a process one balancer with: --selector example.com/balancer=blue
"""

import asyncio
import collections
import os

from kubernetes_asyncio import client as k8s

import reconcilekit as rk

BALANCER_LABEL = "example.com/balancer"


class Cloud:
    """Like a real one, it is slow, replaces a balancer's rules whole, and refuses overlap."""

    def __init__(self, *, seconds_per_update: float) -> None:
        self.rules: dict[str, dict[str, list[int]]] = {}
        self.updates: collections.Counter[str] = collections.Counter()
        self._seconds = seconds_per_update
        self._busy: set[str] = set()

    async def replace_rules(self, balancer: str, rules: dict[str, list[int]]) -> dict[str, str]:
        """Takes the ports of each frontend, and returns the host name of each."""
        if balancer in self._busy:
            raise RuntimeError(f"Another update of {balancer} is in progress.")
        self._busy.add(balancer)
        try:
            await asyncio.sleep(self._seconds)
        finally:
            self._busy.remove(balancer)
        self.rules[balancer] = rules
        self.updates[balancer] += 1
        return {frontend: f"{frontend}.lb.example.com" for frontend in rules}


class LoadBalancers(rk.BatchReconciler[k8s.V1Service]):
    name = "example-load-balancer"
    # Keeps a deleted Service until its rule is gone.
    finalizer = "example.com/load-balancer"

    def __init__(self, cloud: Cloud) -> None:
        self.cloud = cloud

    def batch_key(self, service: k8s.V1Service) -> str | None:
        if service.spec.type != "LoadBalancer":
            return None
        return (service.metadata.labels or {}).get(BALANCER_LABEL) or "default"

    async def reconcile_batch(
        self, batch: rk.Batch[k8s.V1Service], ctx: rk.Context
    ) -> dict[rk.Key, rk.Outcome]:
        # The cloud replaces everything, so it gets every member and not only those that are due.
        served = [service for service in batch.members() if is_tcp(service)]
        rules = {frontend_of(service): ports_of(service) for service in served}
        hostnames = await self.cloud.replace_rules(batch.key, rules)
        ctx.log.info("updated", rules=len(rules), due=len(batch.due), removed=len(batch.removed))

        for service in batch.removed:
            publish(service, None)
        results: dict[rk.Key, rk.Outcome] = {}
        for service in batch.due:
            publish(service, hostnames.get(frontend_of(service)))
            if not is_tcp(service):
                # This fails one Service. Raising would fail all that are in the call.
                problem = "This cloud balances only TCP. Change the ports' protocol."
                ctx.event("UnsupportedProtocol", problem, warning=True, about=service)
                results[rk.Key.of(service)] = rk.TerminalError(problem)
        return results


def frontend_of(service: k8s.V1Service) -> str:
    return f"{service.metadata.name}.{service.metadata.namespace}"


def ports_of(service: k8s.V1Service) -> list[int]:
    return [port.port for port in service.spec.ports]


def is_tcp(service: k8s.V1Service) -> bool:
    return all(port.protocol == "TCP" for port in service.spec.ports)


def publish(service: k8s.V1Service, hostname: str | None) -> None:
    """A changed status is saved when the call ends."""
    status = service.status.load_balancer = k8s.V1LoadBalancerStatus()
    if hostname:
        status.ingress = [k8s.V1LoadBalancerIngress(hostname=hostname)]


cloud = Cloud(seconds_per_update=float(os.environ.get("CLOUD_UPDATE_SECONDS", "1")))
manager = rk.Manager()
manager.add(LoadBalancers(cloud))

if __name__ == "__main__":
    manager.run()
