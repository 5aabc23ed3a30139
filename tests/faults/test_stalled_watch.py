"""A child that is made and deleted while its watch is stalled."""

import pytest
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from tests.support.gadgets import Gadget, Noting, gadget, running
from tests.support.waiting import eventually


@pytest.mark.parametrize("found_gone", [False, True])
async def test_the_next_list_has_it_made_again(control_plane, client, proxy, namespace, found_gone):
    clients = []

    async def apply_child(obj, ctx):
        await ctx.apply(V1ConfigMap(metadata={"name": "child"}))
        clients.append(ctx.client)

    await control_plane.install(Gadget)
    manager = rk.Manager(kubeconfig=proxy.kubeconfig, namespaces=[namespace])
    manager.add(Noting(apply_child, owns=(V1ConfigMap,)))
    async with running(manager):
        proxy.hold_watches(path="configmaps")
        await client.create(gadget(namespace))
        await eventually(lambda: clients)
        await client.delete(V1ConfigMap, "child", namespace=namespace)
        if found_gone:
            with pytest.raises(rk.NotFound):
                await clients[0].patch(V1ConfigMap, "child", {"data": {"a": "b"}})
            assert await clients[0].get_or_none(V1ConfigMap, "child") is None
        proxy.expire_watches(path="configmaps")

        await eventually(lambda: client.get_or_none(V1ConfigMap, "child", namespace=namespace))
