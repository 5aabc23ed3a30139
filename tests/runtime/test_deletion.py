import pytest
import structlog.testing
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from reconcilekit.runtime.manager import runtime_of
from tests.support.gadgets import FINALIZER, QUICK_RETRIES, Gadget, Noting, config_map, gadget
from tests.support.waiting import eventually


class Cleaning(Noting):
    finalizer = FINALIZER

    def __init__(self, *endings, act=None):
        super().__init__(act)
        self.endings = list(endings)
        self.finalized, self.gone = [], []

    async def finalize(self, obj, ctx):
        self.finalized.append((ctx.cause, ctx.lane))
        ending = self.endings.pop(0) if self.endings else None
        return await ending(obj, ctx) if callable(ending) else ending

    async def deleted(self, key, ctx):
        self.gone.append(key)


@pytest.fixture
def stored(client, namespace):
    return lambda: client.get_or_none(Gadget, "one", namespace=namespace)


async def test_the_finalizer_is_there_before_the_first_pass_and_costs_no_pass(
    client, namespace, operate, stored
):
    seen = []

    async def act(obj, ctx):
        seen.append((obj.metadata.finalizers, (await stored()).metadata.finalizers))

    async with operate(Cleaning(act=act)) as manager:
        await client.create(gadget(namespace))
        await manager.wait_settled()

    assert seen == [([FINALIZER], [FINALIZER])]


async def test_the_finalizer_stays_until_finalize_returns_none(client, namespace, operate, stored):
    async def fail(obj, ctx):
        raise RuntimeError("not yet")

    cleaning = Cleaning(rk.Requeue(after=0.01), fail)
    await client.create(gadget(namespace))
    async with operate(cleaning, backoff=QUICK_RETRIES) as manager:
        await manager.wait_settled()
        await client.delete(Gadget, "one", namespace=namespace)
        await manager.wait_settled()

    assert [cause for cause, _ in cleaning.finalized] == ["delete", "requeue", "retry"]
    assert await stored() is None
    assert cleaning.gone == [rk.Key(namespace, "one")]
    assert len(cleaning.passes) == 1


async def test_a_deletion_during_downtime_catches_up(client, namespace, operate, stored):
    doomed = gadget(namespace)
    doomed.metadata.finalizers = [FINALIZER]
    await client.delete(await client.create(doomed))
    cleaning = Cleaning()
    async with operate(cleaning) as manager:
        await manager.wait_settled()

    assert cleaning.finalized == [(rk.Cause.INITIAL, rk.Lane.CATCH_UP)]
    assert await stored() is None


async def test_a_stale_copy_neither_drops_nor_restores_anothers_finalizer(
    client, namespace, operate, proxy, stored
):
    async def other_controller_finishes(obj, ctx):
        proxy.hold_watches()
        await client.patch(obj, {"metadata": {"finalizers": [FINALIZER, "b.example.com/b"]}})

    doomed = gadget(namespace)
    doomed.metadata.finalizers = ["a.example.com/a", FINALIZER, "b.example.com/b"]
    await client.delete(await client.create(doomed))
    cleaning = Cleaning(other_controller_finishes)
    async with operate(cleaning, through=proxy) as manager:
        await eventually(lambda: len(proxy.seen(method="PATCH")) == 2)
        proxy.heal()
        await manager.wait_settled()

    assert (await stored()).metadata.finalizers == ["b.example.com/b"]
    assert (len(cleaning.finalized), cleaning.passes) == (1, [])


async def test_leaving_the_selector_is_not_finalized(client, namespace, operate, stored):
    await client.create(gadget(namespace, labels={"mine": "yes"}))
    await client.create(gadget(namespace, "other"))
    cleaning = Cleaning()
    async with operate(cleaning, selector="mine=yes") as manager:
        await manager.wait_settled()
        await client.patch(await stored(), {"metadata": {"labels": None}})
        await manager.wait_settled()
        assert await manager.client.get(Gadget, "one", namespace=namespace)

    assert cleaning.names == ["one"]
    assert (cleaning.finalized, cleaning.gone) == ([], [rk.Key(namespace, "one")])


async def test_a_deleted_object_leaves_no_timer_or_failure(client, namespace, operate):
    async def act(obj, ctx):
        if obj.spec.size == 13:
            raise rk.TerminalError("unlucky")
        return rk.Poll(after=3600)

    created = [await client.create(gadget(namespace, f"g{size}", size=size)) for size in (1, 13)]
    async with operate(Noting(act)) as manager:
        await manager.wait_settled()
        key_queue = runtime_of(manager).controllers[0].queue.key_queue
        assert len(key_queue.items) == 2
        for obj in created:
            await client.delete(obj)
        await manager.wait_settled()
        assert (key_queue.items, manager.failures()) == ({}, {})


async def test_a_finalizer_left_outside_the_selector_is_warned_of_and_can_be_released(
    client, namespace, operate, stored
):
    class WithoutHook(Noting):
        finalizer = FINALIZER

        async def finalize(self, obj, ctx):
            pass

    mine = {"mine": "yes"}
    one, other = [await client.create(gadget(namespace, n, labels=mine)) for n in ("one", "other")]
    with structlog.testing.capture_logs() as logs:
        async with operate(WithoutHook(), selector="mine=yes") as manager:
            await manager.wait_settled()
            await client.patch(other, {"metadata": {"finalizers": None}})
            await client.delete(other)
            await client.patch(one, {"metadata": {"labels": None}})
            await client.delete(one)
            await manager.wait_settled()
            assert (await stored()).metadata.finalizers == [FINALIZER]

            await client.patch(one, {"metadata": {"labels": mine}})
            await manager.wait_settled()
            assert await stored() is None

    [warning] = [line for line in logs if line["log_level"] == "warning"]
    assert (warning["key"], warning["finalizer"]) == (f"{namespace}/one", FINALIZER)


async def test_a_child_blocks_its_owners_foreground_deletion(client, namespace, operate):
    async def act(obj, ctx):
        await ctx.apply(config_map(namespace))

    await client.create(gadget(namespace))
    async with operate(Noting(act)) as manager:
        await manager.wait_settled()

    child = await client.get(V1ConfigMap, "one", namespace=namespace)
    assert [one.block_owner_deletion for one in child.metadata.owner_references] == [True]


async def test_a_pass_that_deletes_its_object_and_fails_for_good_still_finalizes_it(
    client, namespace, operate
):
    class Expiring(Noting):
        finalizer = FINALIZER

        async def reconcile(self, obj, ctx):
            await ctx.client.delete(obj)
            raise rk.TerminalError("expired")

        async def finalize(self, obj, ctx):
            pass

    await client.create(gadget(namespace))
    async with operate(Expiring()) as manager:
        await manager.wait_settled()
    assert await client.get_or_none(Gadget, "one", namespace=namespace) is None
