"""The operator in `usual`: `python -m benchmarks.operators.usual NAMESPACE WORKERS COUNTS_FILE`.

It runs on the released library too, so it uses only that one's API.
"""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from kubernetes_asyncio import client as k8s

import reconcilekit as rk
from benchmarks.ipc.pass_counts import PassCounts
from benchmarks.ipc.pipes import POLL, exit_with_driver, report
from benchmarks.kinds.site_children import FIELD_MANAGER, site_name
from benchmarks.kinds.sites import Site


class SiteReconciler(rk.Reconciler[Site]):
    """Applies a Site's three children, and says so in its status."""

    name = FIELD_MANAGER
    owns = (k8s.V1ConfigMap, k8s.V1Service, k8s.V1Deployment)

    def __init__(self, namespace: str, pass_counts: PassCounts) -> None:
        self._namespace = namespace
        self._pass_counts = pass_counts

    async def reconcile(self, site: Site, ctx: rk.Context) -> None:
        await ctx.apply(page_for(site))
        await ctx.apply(service_for(site))
        await ctx.apply(deployment_for(site))
        site.status.observed_generation = generation = site.metadata.generation
        rk.set_condition(
            site.status.conditions,
            "Applied",
            True,
            reason="ChildrenApplied",
            observed_generation=generation,
        )
        self._pass_counts.note_pass(site.metadata.name)

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._loop = asyncio.get_running_loop()
        yield

    def order_poll(self) -> None:
        # From the driver's thread, each `enqueue` would wake the loop by itself.
        self._loop.call_soon_threadsafe(self._poll)

    def _poll(self) -> None:
        for number in range(len(self._pass_counts.read())):
            self.enqueue(rk.Key(self._namespace, site_name(number)), lane=rk.Lane.BACKGROUND)


def page_for(site: Site) -> k8s.V1ConfigMap:
    return k8s.V1ConfigMap(
        metadata=k8s.V1ObjectMeta(name=site.metadata.name), data={"index.html": site.spec.html}
    )


def service_for(site: Site) -> k8s.V1Service:
    return k8s.V1Service(
        metadata=k8s.V1ObjectMeta(name=site.metadata.name),
        spec=k8s.V1ServiceSpec(selector=pod_labels(site), ports=[k8s.V1ServicePort(port=80)]),
    )


def deployment_for(site: Site) -> k8s.V1Deployment:
    name = site.metadata.name
    nginx = k8s.V1Container(
        name="nginx",
        image=site.spec.image,
        resources=k8s.V1ResourceRequirements(requests={"cpu": "0.5", "memory": "1024Mi"}),
        volume_mounts=[k8s.V1VolumeMount(name="page", mount_path="/usr/share/nginx/html")],
    )
    page = k8s.V1Volume(name="page", config_map=k8s.V1ConfigMapVolumeSource(name=name))
    return k8s.V1Deployment(
        metadata=k8s.V1ObjectMeta(name=name),
        spec=k8s.V1DeploymentSpec(
            replicas=site.spec.replicas,
            selector=k8s.V1LabelSelector(match_labels=pod_labels(site)),
            template=k8s.V1PodTemplateSpec(
                metadata=k8s.V1ObjectMeta(labels=pod_labels(site)),
                spec=k8s.V1PodSpec(containers=[nginx], volumes=[page]),
            ),
        ),
    )


def pod_labels(site: Site) -> dict[str, str]:
    return {"example.com/site": site.metadata.name}


def main(namespace: str, workers: int, pass_counts: PassCounts) -> None:
    reconciler = SiteReconciler(namespace, pass_counts)
    exit_with_driver({POLL: reconciler.order_poll})
    report(library=rk.__file__)
    manager = rk.Manager(namespaces=[namespace])
    manager.add(reconciler, workers=workers)
    manager.run()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), PassCounts(Path(sys.argv[3])))
