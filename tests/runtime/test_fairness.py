import anyio
import pytest
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from tests.support.gadgets import NO_RETRIES, Gadget, Noting, config_map, gadget, running
from tests.support.waiting import eventually

BY_TENANT = rk.by_label("tenant")


async def hang(obj, ctx):
    await anyio.sleep_forever()


async def test_a_burst_in_one_namespace_leaves_the_seat_to_another(client, namespace, new_manager):
    quiet = f"{namespace}-quiet"
    await client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": quiet}})
    released = anyio.Event()

    async def act(obj, ctx):
        # The first few of a burst cannot be told from a quiet tenant's changes.
        await (released.wait() if ctx.cause is rk.Cause.CREATE else anyio.sleep_forever())

    noting = Noting(act)
    manager = new_manager(namespaces=[namespace, quiet])
    manager.add(noting, workers=4)
    async with running(manager):
        for number in range(20):
            await client.create(gadget(namespace, f"burst-{number}"))
        await client.create(gadget(quiet, "quiet"))
        for key in [(namespace, "burst-19"), (quiet, "quiet")]:
            await eventually(lambda: manager.client.get_or_none(Gadget, key[1], namespace=key[0]))  # noqa: B023
        released.set()
        await manager.wait_settled()

    assert noting.names.index("quiet") <= 5


async def test_a_quota_holds_across_kinds_and_can_change_while_running(client, namespace, operate):
    class ConfigMaps(rk.Reconciler[V1ConfigMap]):
        async def reconcile(self, obj, ctx):
            await noting.reconcile(obj, ctx)

    for name in "abc":
        await client.create(gadget(namespace, name, labels={"tenant": "capped"}))
        await client.create(config_map(namespace, name, labels={"tenant": "capped"}))
    noting = Noting(hang)
    fairness = rk.Fairness(by=BY_TENANT, quotas={"capped": rk.Quota(max_workers=2)})
    async with operate(noting, ConfigMaps(), fairness=fairness):
        await client.create(gadget(namespace, "free", labels={"tenant": "free"}))
        await eventually(lambda: "free" in noting.names)
        assert len(noting.passes) == 3

        fairness.update(quotas={"capped": None})
        await eventually(lambda: len(noting.passes) == 7)


async def test_an_object_that_changes_group_keeps_its_pending_work(client, namespace, operate):
    for name in "ab":
        await client.create(gadget(namespace, name, labels={"tenant": "capped"}))
    noting = Noting(hang, when=(rk.generation_changed,))
    fairness = rk.Fairness(by=BY_TENANT, default=rk.Quota(max_workers=1))
    async with operate(noting, fairness=fairness):
        await eventually(lambda: noting.passes)
        for name in "ab":
            edit = {"metadata": {"labels": {"tenant": f"own-{name}"}}}
            await client.patch(Gadget, name, edit, namespace=namespace)
        await eventually(lambda: len(noting.passes) == 2)

    assert noting.names == ["a", "b"]


@pytest.mark.parametrize(
    "by", [lambda meta: meta.labels["tenant"], lambda meta: meta.labels.get("tenant")]
)
async def test_a_grouping_that_fails_fails_only_its_object(client, namespace, operate, by):
    await client.create(gadget(namespace, "bad"))
    await client.create(gadget(namespace, "good", labels={"tenant": "a"}))
    noting = Noting()
    async with operate(noting, fairness=rk.Fairness(by=by), backoff=NO_RETRIES) as manager:
        await eventually(lambda: noting.passes and manager.failures())

    assert noting.names == ["good"]
    assert list(manager.failures()) == [("gadget", rk.Key(namespace, "bad"))]


async def test_debounce_merges_a_burst_and_ends_on_its_last_state(client, namespace, operate):
    sizes = []

    async def act(obj, ctx):
        sizes.append(obj.spec.size)

    async with operate(Noting(act), debounce=rk.Debounce(quiet=1, longest=60)) as manager:
        created = await client.create(gadget(namespace))
        for size in range(2, 11):
            await client.patch(created, {"spec": {"size": size}})
        await manager.wait_settled()

    assert sizes[-1] == 10
    assert len(sizes) <= 2
