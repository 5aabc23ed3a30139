"""One object that raises, hangs or does not fit never stops the others."""

import asyncio
import sys
import threading

import anyio
import attrs
import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1ObjectMeta

import reconcilekit as rk
from tests.support.gadgets import NO_RETRIES, Gadget, Noting, gadget
from tests.support.waiting import eventually
from tests.test_docs import ROOT, blocks


async def exits():
    sys.exit(3)


async def awaits_a_cancelled_future():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


async def returns_nonsense():
    return 60


@pytest.mark.parametrize(
    ("misdeed", "told"),
    [
        (exits, "SystemExit"),
        (awaits_a_cancelled_future, "CancelledError"),
        (anyio.sleep_forever, "took more than 0.2 s"),
        (returns_nonsense, "rk.Poll(...), not 60"),
    ],
)
async def test_a_bad_pass_fails_only_its_object(client, namespace, operate, misdeed, told):
    async def act(obj, ctx):
        return await misdeed() if obj.metadata.name == "bad" else None

    await client.create(gadget(namespace, "bad"))
    noting = Noting(act)
    async with operate(noting, workers=1, timeout=0.2, backoff=NO_RETRIES) as manager:
        failures = await eventually(manager.failures)
        await client.create(gadget(namespace, "good"))
        await eventually(lambda: "good" in noting.names)

    assert told in failures["gadget", rk.Key(namespace, "bad")]


async def test_an_object_that_does_not_fit_fails_alone_with_its_path(client, namespace, operate):
    @attrs.define
    class Strict:
        source: str

    @rk.resource(group="runtime.example.com", version="v1", kind="Gadget")
    class StrictGadget(rk.Resource):
        spec: Strict

    class Reconciler(rk.Reconciler[StrictGadget]):
        sources = ()

        async def reconcile(self, obj, ctx):
            self.sources += (obj.spec.source,)

    await client.create(gadget(namespace, "bad"))
    await client.create(gadget(namespace, "good", source="here"))
    reconciler = Reconciler()
    async with operate(reconciler) as manager:
        await manager.wait_settled()
        assert "spec.source" in manager.failures()["gadget", rk.Key(namespace, "bad")]
        [event] = await client.list(rk.Untyped.of("v1", "Event"), namespace=namespace)
        assert (event["type"], event["involvedObject"]["name"]) == ("Warning", "bad")

        await client.patch(Gadget, "bad", {"spec": {"source": "mended"}}, namespace=namespace)
        await manager.wait_settled()

    assert reconciler.sources == ("here", "mended")


async def test_blocking_calls_have_no_cap_below_the_workers(client, namespace, operate):
    everyone = threading.Barrier(60)

    async def act(obj, ctx):
        await ctx.run_blocking(everyone.wait, timeout=60)

    for number in range(60):
        await client.create(gadget(namespace, f"g{number}"))
    noting = Noting(act)
    async with operate(noting, workers=60, lanes=rk.LanePolicy(seats=0)) as manager:
        await manager.wait_settled()

    assert len(noting.passes) == 60
    assert not everyone.broken


async def test_a_blocking_calls_result_arrives_before_the_timeout(client, namespace, operate):
    may_return = threading.Event()
    deadlines = []

    def create_in_the_cloud():
        may_return.wait(60)
        return "id-42"

    async def act(obj, ctx):
        deadlines.append(anyio.current_effective_deadline())
        obj.status.note = await ctx.run_blocking(create_in_the_cloud)
        await anyio.sleep_forever()

    await client.create(gadget(namespace))
    async with operate(Noting(act), timeout=1, backoff=NO_RETRIES) as manager:
        await eventually(lambda: deadlines and anyio.current_time() > deadlines[0] + 0.05)
        assert not manager.failures()
        may_return.set()
        await eventually(manager.failures)

    assert (await client.get(Gadget, "one", namespace=namespace)).status.note == "id-42"


async def test_a_lone_error_from_task_groups_keeps_its_meaning(client, namespace, operate):
    async def refuse():
        raise rk.TerminalError("never")

    async def act(obj, ctx):
        async with asyncio.TaskGroup(), anyio.create_task_group() as tasks:
            tasks.start_soon(refuse)

    await client.create(gadget(namespace))
    noting = Noting(act)
    async with operate(noting) as manager:
        await manager.wait_settled()
        assert list(manager.failures().values()) == ["never"]

    assert len(noting.passes) == 1


async def test_the_manuals_shielded_cleanup_outlasts_a_timeout(client, namespace, operate):
    [example] = [one for one in blocks(ROOT / "docs/reconcilers.md", "python") if "shield" in one]
    page = {"rk": rk, "V1ConfigMap": V1ConfigMap, "V1ObjectMeta": V1ObjectMeta}
    exec(example, page)
    held = []

    async def act(obj, ctx):
        async with page["scratch_space"](ctx, "scratch") as scratch:
            held.append(scratch.metadata.name)
            await anyio.sleep_forever()

    await client.create(gadget(namespace))
    async with operate(Noting(act), timeout=2, backoff=NO_RETRIES) as manager:
        await eventually(manager.failures)

    assert held == ["scratch"]
    assert await client.get_or_none(V1ConfigMap, "scratch", namespace=namespace) is None
