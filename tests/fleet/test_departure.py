"""A member that leaves is freed even in a process whose garbage collector has frozen it."""

import gc
import weakref

import pytest
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from reconcilekit.runtime.manager import runtime_of
from tests.support.gadgets import Gadget, gadget, running
from tests.support.members import Secret
from tests.support.waiting import eventually


class OneByOne(rk.Reconciler[Gadget]):
    owns = (V1ConfigMap,)

    async def reconcile(self, obj, ctx):
        obj.status.note = "served"


class InBatches(rk.BatchReconciler[Gadget]):
    def batch_key(self, obj):
        return "all"

    async def reconcile_batch(self, batch, ctx):
        for obj in batch.due:
            obj.status.note = "served"


@pytest.mark.parametrize("reconciler", [OneByOne, InBatches])
async def test_no_old_cycle_keeps_a_member_that_has_left(
    client, member, namespace, new_manager, join, reconciler
):
    async def is_served():
        return (await member.get(Gadget, "one", namespace=namespace)).status.note

    def parts():
        engagement = runtime_of(manager).fleet.engagements["far"]
        return [engagement, engagement.connection, *engagement.objects.informers()]

    def are_freed():
        gc.collect()
        return not any(part() for part in held)

    await member.create(gadget(namespace))
    (manager := new_manager()).add(reconciler(), in_fleet=True)
    async with running(manager):
        await join("far")
        await eventually(is_served)
        await manager.wait_settled()
        held = list(map(weakref.ref, parts()))
        gc.collect()
        gc.freeze()
        try:
            await client.delete(Secret, "far", namespace=namespace)
            await eventually(are_freed, timeout=20)
        finally:
            gc.unfreeze()
