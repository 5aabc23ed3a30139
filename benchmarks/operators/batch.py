"""The load balancer example: `python -m benchmarks.operators.batch NAMESPACE SETUP_JSON`.

It reports each call: which Services were due, and the rules that the cloud was left with.
"""

import sys

from kubernetes_asyncio.client import V1Service

import reconcilekit as rk
from benchmarks.ipc.pipes import exit_with_driver, report
from benchmarks.parameters import Setup
from examples.load_balancer import Cloud, LoadBalancers


class ReportingLoadBalancers(LoadBalancers):
    """The example's reconciler, which also reports the start and end of each call."""

    async def reconcile_batch(
        self, batch: rk.Batch[V1Service], ctx: rk.Context
    ) -> dict[rk.Key, rk.Outcome]:
        report(event="start", balancer=batch.key, due=[each.metadata.name for each in batch.due])
        try:
            return await super().reconcile_batch(batch, ctx)
        finally:
            stored = self.cloud.rules.get(batch.key, {})
            rules = {frontend.partition(".")[0]: ports for frontend, ports in stored.items()}
            report(event="end", balancer=batch.key, rules=rules)


def main(namespace: str, setup: Setup) -> None:
    exit_with_driver()
    cloud = Cloud(seconds_per_update=setup.pass_seconds)
    manager = rk.Manager(namespaces=[namespace])
    manager.add(ReportingLoadBalancers(cloud), workers=setup.workers)
    manager.run()


if __name__ == "__main__":
    main(sys.argv[1], Setup.from_json(sys.argv[2]))
