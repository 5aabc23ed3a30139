"""A cluster can be started and stopped while the Manager runs."""

import anyio
import pytest
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from reconcilekit.runtime.manager import runtime_of
from reconcilekit.runtime.settings import Settings
from reconcilekit.testing import ControlPlane
from tests.support.gadgets import NO_RETRIES, Gadget, Noting, config_map, gadget
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def other_plane():
    with ControlPlane() as plane:
        anyio.run(plane.install, Gadget)
        yield plane


class Batches(rk.BatchReconciler[Gadget]):
    owns = (V1ConfigMap,)

    def __init__(self, act):
        self.act = act

    def batch_key(self, obj):
        return "all" if obj.metadata.name == "one" else obj.metadata.name

    async def reconcile_batch(self, batch, ctx):
        [obj] = batch.members()
        await self.act(obj, ctx)


@pytest.mark.parametrize("sort", [lambda act: Noting(act, owns=(V1ConfigMap,)), Batches])
async def test_namesakes_in_two_clusters_are_kept_apart(
    client, namespace, operate, other_plane, sort
):
    hanging = set()

    async def act(obj, ctx):
        if obj.metadata.name == "failing":
            raise rk.TransientError("not yet")
        if obj.metadata.name == "hanging":
            hanging.add(obj.metadata.name)
            try:
                await anyio.sleep_forever()
            finally:
                hanging.clear()
        await ctx.apply(config_map(namespace, source=obj.spec.source), owner=obj)
        obj.status.note = obj.spec.source

    async def has_served(cluster, source):
        child = await cluster.get_or_none(V1ConfigMap, "one", namespace=namespace)
        note = (await cluster.get(Gadget, "one", namespace=namespace)).status.note
        return child and (child.data["source"], note) == (source, source)

    other_plane.kubectl("create", "namespace", namespace)
    settings = Settings(kubeconfig=other_plane.kubeconfig, namespaces=(namespace,))
    await client.create(gadget(namespace, source="home"))
    async with (
        rk.Client.connect(kubeconfig=other_plane.kubeconfig) as other,
        operate(sort(act), backoff=NO_RETRIES) as manager,
    ):
        runtime = runtime_of(manager)
        for name in ("one", "failing", "hanging"):
            await other.create(gadget(namespace, name, source="other"))
        for _ in range(2):
            async with runtime.running_cluster("other", settings, runtime.controllers):
                await eventually(lambda: has_served(other, "other"))
                await eventually(lambda: hanging and manager.failures())
            assert (hanging, manager.failures(), list(runtime.clusters)) == (set(), {}, [""])
            await other.delete(V1ConfigMap, "one", namespace=namespace)

        await client.patch(gadget(namespace), {"spec": {"source": "still home"}})
        await manager.wait_settled()
        assert await has_served(client, "still home")
        assert await other.get_or_none(V1ConfigMap, "one", namespace=namespace) is None
