"""Children that cannot carry an owner reference."""

import pytest
from kubernetes_asyncio import client as k8s

import reconcilekit as rk
from tests.support.children import (
    ConfigMap,
    names,
    set_source,
)
from tests.support.gadgets import FINALIZER, NO_RETRIES, Gadget, Noting, config_map, gadget, running
from tests.support.replicas import replicas_of
from tests.support.waiting import eventually


@pytest.fixture
def elsewhere(control_plane):
    return control_plane.create_namespace()


def spreading(elsewhere):
    async def act(obj, ctx):
        for name in obj.spec.source:
            await ctx.apply(config_map(elsewhere, name, a="b"))
        await ctx.apply(k8s.V1ClusterRole(metadata={"name": f"{elsewhere}-{obj.metadata.name}"}))
        await ctx.prune()

    owns = rk.Watch(ConfigMap, anywhere=True), rk.Watch(k8s.V1ClusterRole, anywhere=True)
    return Noting(act, owns=owns, prunes=(ConfigMap,), finalizer=FINALIZER)


async def is_gone(client, namespace):
    return not await client.get_or_none(Gadget, "one", namespace=namespace)


async def test_a_child_anywhere_is_repaired_pruned_and_deleted(
    client, namespace, elsewhere, new_manager
):
    owner = await client.create(gadget(namespace, source="ab"))
    manager = new_manager(namespaces=[namespace, elsewhere])
    manager.add(spreading(elsewhere))
    async with running(manager):
        await manager.wait_settled()
        child = await client.patch(ConfigMap, "a", {"data": {"a": "drift"}}, namespace=elsewhere)
        await manager.wait_settled()
        assert (await client.get(ConfigMap, "a", namespace=elsewhere)).data == {"a": "b"}
        uid = owner.metadata.uid
        assert (
            child.metadata.owner_references,
            child.metadata.labels,
            child.metadata.annotations,
        ) == (
            None,
            {"reconcilekit/owner-uid": uid},
            {
                "reconcilekit/owner": '{"v":1,"group":"runtime.example.com","kind":"Gadget",'
                f'"namespace":"{namespace}","name":"one","uid":"{uid}"}}'
            },
        )
        child.metadata.name, child.metadata.managed_fields = "z", None
        await client.create(child)  # A copy, marks and all.

        await set_source(client, namespace, "a")
        await manager.wait_settled()
        assert await names(client, elsewhere) == "az"
        await client.delete(owner)
        await eventually(lambda: is_gone(client, namespace))

    assert await names(client, elsewhere) == "z"
    assert not await client.get_or_none(k8s.V1ClusterRole, f"{elsewhere}-one")


async def test_a_child_anywhere_can_be_orphaned_and_has_one_owner(
    client, namespace, elsewhere, new_manager
):
    owner = await client.create(gadget(namespace, source="a"))
    manager = new_manager(namespaces=[namespace, elsewhere])
    manager.add(spreading(elsewhere), backoff=NO_RETRIES)
    async with running(manager):
        await manager.wait_settled()
        namesake = await client.create(gadget(elsewhere, source="a"))
        assert f"belongs to Gadget {namespace}/one" in str(await eventually(manager.failures))
        await client.delete(namesake)
        await client.delete(owner, propagation="Orphan")
        await eventually(lambda: is_gone(client, namespace), timeout=90)
        orphan = (await client.get(ConfigMap, "a", namespace=elsewhere)).metadata
        assert (orphan.labels, orphan.annotations) == (None, None)
        await client.create(gadget(namespace, "two", source="a"))
        await manager.wait_settled()
        assert not manager.failures()
    assert (await client.get(ConfigMap, "a", namespace=elsewhere)).metadata.uid == orphan.uid


async def test_orphans_outlast_a_prune_in_finalize_and_a_restart(
    client, namespace, elsewhere, new_manager
):
    finalized = []

    async def finalize(obj, ctx):
        await ctx.prune()
        finalized.append(obj.metadata.finalizers)
        return rk.Requeue(after=0.1)

    owner, reconciler = await client.create(gadget(namespace, source="a")), spreading(elsewhere)
    reconciler.finalize = finalize
    first, second = (new_manager(namespaces=[namespace, elsewhere]) for _ in range(2))
    first.add(reconciler)
    async with running(first):
        await first.wait_settled()
        await client.delete(owner, propagation="Orphan")
        await eventually(lambda: [FINALIZER] in finalized, timeout=90)
    second.add(spreading(elsewhere))
    async with running(second):
        await eventually(lambda: is_gone(client, namespace))
    assert await names(client, elsewhere) == "a"


async def test_a_child_that_lost_its_label_goes_with_its_owner(
    client, namespace, elsewhere, new_manager
):
    owner = await client.create(gadget(namespace, source="a"))
    first, second = (new_manager(namespaces=[namespace, elsewhere]) for _ in range(2))
    first.add(spreading(elsewhere))
    async with running(first):
        await first.wait_settled()
    await client.patch(ConfigMap, "a", {"metadata": {"labels": None}}, namespace=elsewhere)
    await client.delete(owner)
    second.add(spreading(elsewhere))
    async with running(second):
        await eventually(lambda: is_gone(client, namespace))
    assert await names(client, elsewhere) == ""


async def test_a_child_outside_the_watched_namespaces_is_refused(
    client, namespace, elsewhere, operate
):
    await client.create(gadget(namespace, source="a"))
    async with operate(spreading(elsewhere), backoff=NO_RETRIES) as manager:
        assert "does not watch" in str(await eventually(manager.failures))


@pytest.mark.parametrize("by", [rk.by_namespace, rk.by_object])
async def test_a_child_anywhere_is_stored_by_its_owners_replica(
    client, namespace, elsewhere, new_manager, by
):
    async def is_repaired():
        children = await client.list(ConfigMap, namespace=elsewhere)
        return [one.data for one in children] == [{"a": "b"}] * 6

    for name in "abcdef":
        await client.create(gadget(namespace, name, source=name))
    options = {
        "namespaces": [namespace, elsewhere],
        "lease_namespace": namespace,
        "lease_duration": 3,
    }
    async with replicas_of(
        new_manager, sharding=rk.Sharding(group="g", by=by, slots=8), **options
    ) as replicas:
        started = [await replicas.start(spreading(elsewhere)) for _ in range(2)]
        await replicas.settle(8)
        for replica in started:
            assert replica.stored("Gadget") <= replica.stored("ConfigMap")
        for name in "abcdef":
            await client.patch(ConfigMap, name, {"data": {"a": "drift"}}, namespace=elsewhere)
        await eventually(is_repaired)
