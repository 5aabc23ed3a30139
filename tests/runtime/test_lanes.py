import itertools

import anyio
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from reconcilekit import Cause, Lane
from reconcilekit.runtime.manager import runtime_of
from tests.support.gadgets import (
    NO_RETRIES,
    QUICK_RETRIES,
    Gadget,
    Noting,
    Pass,
    config_map,
    gadget,
)
from tests.support.waiting import eventually


async def create_up_to_date(client, namespace, name):
    created = await client.create(gadget(namespace, name))
    await client.patch_status(created, {"observedGeneration": 1})


async def test_an_initial_list_is_initial_and_what_is_behind_catches_up(client, namespace, operate):
    await create_up_to_date(client, namespace, "a-current")
    await create_up_to_date(client, namespace, "b-edited")
    await client.patch(Gadget, "b-edited", {"spec": {"size": 2}}, namespace=namespace)
    await client.create(gadget(namespace, "c-unseen"))
    noting = Noting()

    async with operate(noting, workers=1) as manager:
        await manager.wait_settled()

    assert sorted(noting.passes) == [
        Pass("a-current", Cause.INITIAL, Lane.BACKGROUND),
        Pass("b-edited", Cause.INITIAL, Lane.CATCH_UP),
        Pass("c-unseen", Cause.INITIAL, Lane.CATCH_UP),
    ]
    assert noting.names[0] == "b-edited"


async def test_a_new_object_takes_the_seat_while_the_backlog_holds_every_other_worker(
    client, namespace, operate
):
    for number in range(10):
        await create_up_to_date(client, namespace, f"old-{number}")

    async def act(obj, ctx):
        if ctx.cause is Cause.INITIAL:
            await anyio.sleep_forever()

    noting = Noting(act)
    async with operate(noting, workers=4):
        await eventually(lambda: len(noting.passes) == 3)
        await client.create(gadget(namespace, "new"))
        await eventually(lambda: len(noting.passes) == 4)

    assert noting.passes[3] == Pass("new", Cause.CREATE, Lane.CHANGE)


async def test_a_status_with_a_timestamp_costs_one_pass(client, namespace, operate):
    stamps = itertools.count()

    async def act(obj, ctx):
        obj.status.note = str(next(stamps))

    noting = Noting(act)
    async with operate(noting) as manager:
        await client.create(gadget(namespace))
        await manager.wait_settled()

    assert noting.causes == [Cause.CREATE]


async def test_an_echo_that_comes_before_its_response_is_still_an_echo(
    client, namespace, operate, proxy
):
    async def act(obj, ctx):
        obj.status.note = "done"

    noting = Noting(act)
    held = proxy.hold_reply(method="PATCH")
    async with operate(noting, through=proxy) as manager:
        await client.create(gadget(namespace))

        async def is_cached():
            found = await manager.client.get_or_none(Gadget, "one", namespace=namespace)
            return found and found.status.note

        await eventually(is_cached)
        held.release()
        await manager.wait_settled()

    assert noting.causes == [Cause.CREATE]


async def test_a_childs_echo_takes_the_lane_of_the_pass_that_wrote_it(client, namespace, operate):
    await create_up_to_date(client, namespace, "one")

    async def act(obj, ctx):
        await ctx.apply(config_map(namespace, size="1"))

    class ConfigMaps(rk.Reconciler[V1ConfigMap]):
        lanes = ()

        async def reconcile(self, obj, ctx):
            self.lanes += (ctx.lane,)

    noting, config_maps = Noting(act, owns=(V1ConfigMap,)), ConfigMaps()
    async with operate(config_maps, noting) as manager:
        await manager.wait_settled()
        assert noting.passes[1:] == [Pass("one", Cause.CHILD, Lane.BACKGROUND)]
        assert config_maps.lanes == (Lane.BACKGROUND,)

        await client.patch(V1ConfigMap, "one", {"data": {"size": "9"}}, namespace=namespace)
        await manager.wait_settled()

    assert noting.passes[2] == Pass("one", Cause.CHILD, Lane.CHANGE)
    assert (await client.get(V1ConfigMap, "one", namespace=namespace)).data == {"size": "1"}


async def test_own_writes_leave_a_backoff_alone_and_an_edit_cuts_it_short(
    client, namespace, operate
):
    stamps = itertools.count()

    async def act(obj, ctx):
        obj.status.note = str(next(stamps))
        await ctx.apply(config_map(namespace, stamp=obj.status.note))
        raise RuntimeError("the cloud is down")

    noting = Noting(act, owns=(V1ConfigMap,))
    async with operate(noting, backoff=NO_RETRIES) as manager:
        await client.create(gadget(namespace))
        await eventually(manager.failures)
        await eventually(
            lambda: all(one.writes.is_idle() for one in runtime_of(manager).all_informers())
        )
        await client.patch(Gadget, "one", {"spec": {"size": 2}}, namespace=namespace)
        await eventually(lambda: len(noting.passes) > 1)

    assert noting.causes == [Cause.CREATE, Cause.UPDATE]


async def test_urgency_wears_off_for_an_object_that_keeps_failing(client, namespace, operate):
    async def act(obj, ctx):
        raise RuntimeError("no")

    noting = Noting(act)
    async with operate(noting, backoff=QUICK_RETRIES) as manager:
        await client.create(gadget(namespace))
        await eventually(lambda: len(noting.passes) >= 6)
        assert manager.failures() == {("gadget", rk.Key(namespace, "one")): "RuntimeError: no"}

    lanes = [one.lane for one in noting.passes[:6]]
    assert lanes == [Lane.CHANGE, *[Lane.CATCH_UP] * 4, Lane.BACKGROUND]


async def test_a_requeue_keeps_its_lane_and_a_poll_does_not(client, namespace, operate):
    results = [rk.Requeue(after=0.01), rk.Poll(after=0.01), None]

    async def act(obj, ctx):
        return results.pop(0)

    noting = Noting(act)
    async with operate(noting):
        await client.create(gadget(namespace))
        await eventually(lambda: not results)

    assert [one[1:] for one in noting.passes] == [
        (Cause.CREATE, Lane.CHANGE),
        (Cause.REQUEUE, Lane.CHANGE),
        (Cause.POLL, Lane.BACKGROUND),
    ]


async def test_a_terminal_error_outlasts_resyncs_until_the_object_changes(
    client, namespace, operate
):
    async def act(obj, ctx):
        if obj.spec.size == 13:
            raise rk.TerminalError("unlucky")

    noting = Noting(act)
    async with operate(noting, resync=0.05, backoff=QUICK_RETRIES) as manager:
        await client.create(gadget(namespace, "bad", size=13))
        await client.create(gadget(namespace, "good"))
        await eventually(lambda: noting.names.count("good") > 5)
        assert noting.names.count("bad") == 1
        assert noting.passes[-1] == Pass("good", Cause.RESYNC, Lane.BACKGROUND)

        await client.patch(Gadget, "bad", {"spec": {"size": 1}}, namespace=namespace)
        await eventually(lambda: not manager.failures())


async def test_a_relist_triggers_only_what_changed(client, namespace, operate, proxy):
    for name in ("same", "edited"):
        await client.create(gadget(namespace, name))
    noting = Noting()
    async with operate(noting, through=proxy) as manager:
        await manager.wait_settled()
        noting.passes.clear()
        await eventually(proxy.open_watches)
        proxy.silence_watches()
        await client.patch(Gadget, "edited", {"spec": {"size": 2}}, namespace=namespace)
        await manager.wait_settled()

    assert noting.passes == [Pass("edited", Cause.UPDATE, Lane.CHANGE)]


async def test_an_edit_during_a_pass_gets_a_pass_of_its_own(client, namespace, operate):
    sizes = []

    async def act(obj, ctx):
        sizes.append(obj.spec.size)
        if obj.spec.size == 1:
            await client.patch(obj, {"spec": {"size": 2}})
        obj.status.observed_generation = obj.metadata.generation

    async with operate(Noting(act)) as manager:
        await client.create(gadget(namespace))
        await manager.wait_settled()

    assert sizes == [1, 2]
    assert (await client.get(Gadget, "one", namespace=namespace)).status.observed_generation == 2
