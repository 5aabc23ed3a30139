"""An object that we write, and that is deleted, while its watch is stalled."""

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


async def test_a_batch_removes_the_old_object_whose_name_was_taken(
    control_plane, client, proxy, namespace
):
    due, removed = [], []

    class Stamping(rk.BatchReconciler[Gadget]):
        def batch_key(self, obj):
            return "all"

        async def reconcile_batch(self, batch, ctx):
            due.extend(obj.spec.size for obj in batch.due)
            removed.extend(obj.spec.size for obj in batch.removed)
            for obj in batch.due:
                obj.status.note = str(len(due))

    async def wait_for_note(note):
        async def has_note():
            return (await client.get(Gadget, "one", namespace=namespace)).status.note == note

        await eventually(has_note)

    await control_plane.install(Gadget)
    await client.create(gadget(namespace, size=1))
    manager = rk.Manager(kubeconfig=proxy.kubeconfig, namespaces=[namespace])
    manager.add(stamping := Stamping())
    async with running(manager):
        await manager.wait_settled()
        proxy.hold_watches(path="gadgets")
        stamping.enqueue(rk.Key(namespace, "one"))
        await wait_for_note("2")
        await client.delete(Gadget, "one", namespace=namespace)
        await client.create(gadget(namespace, size=2))
        proxy.expire_watches(path="gadgets")
        await eventually(lambda: 2 in due and removed)

    assert set(removed) == {1}
