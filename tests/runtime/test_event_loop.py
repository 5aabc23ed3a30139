"""Passes share the event loop. What is asserted is order and counts, never a duration."""

import asyncio
import time

import anyio
import pytest

import reconcilekit as rk
from reconcilekit.runtime import watchdog
from reconcilekit.runtime.passes import lifecycle
from reconcilekit.runtime.passes.lifecycle import stepped
from reconcilekit.runtime.passes.turns import Turns
from reconcilekit.scheduling.loop_share import SLICE_SECONDS
from tests.support.gadgets import NO_RETRIES, Noting, config_map, gadget
from tests.support.waiting import eventually


def compute():
    time.sleep(2 * SLICE_SECONDS)


async def in_turns(*tasks):
    """Runs (group, is_urgent, coroutine) side by side. A group's name may give its lane."""
    shared, lanes = Turns(), {"changes": rk.Lane.CHANGE, "retries": rk.Lane.CATCH_UP}

    async def run(group, is_urgent, coroutine):
        await stepped(coroutine, shared.of(group, is_urgent, lanes.get(group, rk.Lane.BACKGROUND)))

    await asyncio.gather(*(run(*task) for task in tasks))
    assert shared.share.urgent_passes == 0


async def test_a_task_that_needs_many_turns_waits_for_few_computing_steps():
    order = []

    async def computing():
        for _ in range(3):
            compute(), order.append("step")
            await asyncio.sleep(0)

    async def probe():
        for _ in range(6):
            await asyncio.sleep(0)
        order.append("probe")

    await asyncio.gather(in_turns(*[("a", False, computing()) for _ in range(15)]), probe())
    assert len(order) == 46
    assert order.index("probe") < 7


async def test_groups_take_turns_and_the_urgent_do_not_wait():
    order = []

    async def computing(name):
        compute(), order.append(name)

    backlog = [("a", False, computing("a")) for _ in range(10)]
    await in_turns(*backlog, ("b", False, computing("b")), ("a", True, computing("urgent")))
    assert order[:4] == ["a", "urgent", "a", "b"]


@pytest.mark.parametrize("higher", ["changes", "retries"])
async def test_a_higher_lane_gets_nine_turns_in_ten(higher):
    order = []

    async def computing(name):
        compute(), order.append(name[0])

    await in_turns(*[(name, False, computing(name)) for name in ["backlog"] * 4 + [higher] * 12])
    assert "".join(order) == "b" + higher[0] * 9 + "b" + higher[0] * 3 + "bb"


async def test_an_item_that_a_task_has_received_is_not_lost_while_it_waits_for_its_turn():
    shared, received, scope = Turns(), [], anyio.CancelScope()
    send, receive = anyio.create_memory_object_stream()

    async def reading():
        with scope:
            received.append(await receive.receive())

    async def computing():
        await eventually(lambda: send.statistics().tasks_waiting_receive)
        send.send_nowait("item")
        asyncio.get_running_loop().call_soon(scope.cancel)
        compute()

    async def run(coroutine):
        await stepped(coroutine, shared.of("a", False, rk.Lane.BACKGROUND))

    with send, receive:
        await asyncio.gather(run(reading()), run(computing()))
    assert received == ["item"]


async def test_a_task_that_is_cancelled_while_it_waits_for_its_turn_cleans_up():
    shared, cleaned = Turns(), []

    async def computing():
        try:
            while True:
                compute()
                await asyncio.sleep(0)
        finally:
            cleaned.append(True)

    with anyio.move_on_after(0.05):
        await stepped(computing(), shared.of("a", False, rk.Lane.BACKGROUND))
    assert cleaned
    await stepped(asyncio.sleep(0), shared.of("a", False, rk.Lane.BACKGROUND))


async def test_a_change_is_done_within_a_few_passes_of_a_computing_backlog(
    client, namespace, operate
):
    backlog_when = {}

    async def act(obj, ctx):
        if obj.metadata.name != "new":
            time.sleep(0.05)
            return None if "done" in backlog_when else rk.Requeue()
        backlog_when.setdefault("began", len(reconciler.passes))
        for name in "abc":
            await ctx.client.apply(config_map(namespace, name))
        backlog_when.setdefault("done", len(reconciler.passes))
        return None

    for number in range(20):
        await client.create(gadget(namespace, f"old-{number}"))
    async with operate(reconciler := Noting(act)):
        await eventually(lambda: reconciler.passes)
        await client.create(gadget(namespace, "new"))
        await eventually(lambda: "done" in backlog_when)
    # Without turns, each of the many turns that a request needs would run fifteen of them.
    assert backlog_when["done"] - backlog_when["began"] < 30


async def test_a_timeout_does_not_spin_while_a_task_group_cleans_up(
    client, namespace, operate, monkeypatch
):
    monkeypatch.setattr(lifecycle, "_CANCEL_SECONDS", 600)
    cancellations = []

    async def child(parent):
        try:
            await anyio.sleep_forever()
        finally:
            for _ in range(1000):
                await asyncio.sleep(0)
            cancellations.append(parent.cancelling())

    async def act(obj, ctx):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(child(asyncio.current_task()))

    await client.create(gadget(namespace))
    async with operate(Noting(act), timeout=0.05, backoff=NO_RETRIES) as manager:
        [error] = (await eventually(manager.failures)).values()
    assert "took more than 0.05 s" in error
    assert cancellations[0] < 30


@pytest.mark.parametrize("are_alone", [False, True])
async def test_passes_that_hold_the_loop_again_and_again_are_named_once(
    client, namespace, operate, capsys, monkeypatch, are_alone
):
    monkeypatch.setattr(lifecycle, "LONG_STEP_SECONDS", SLICE_SECONDS)

    async def act(obj, ctx):
        compute()

    for name in "" if are_alone else "abcdef":
        await client.create(gadget(namespace, name))
    async with operate(Noting(act)) as manager:
        await manager.wait_settled()
        for name in "abcdef" if are_alone else "":
            await client.create(gadget(namespace, name))
            await manager.wait_settled()
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "passes are" in line]
    assert '"controller": "gadget"' in warning
    assert "run_blocking" in warning


@pytest.mark.parametrize("hook", ["to", "index", "task"])
async def test_a_hook_that_blocks_the_loop_names_its_reconciler(
    client, namespace, operate, capsys, monkeypatch, hook
):
    monkeypatch.setattr(watchdog, "BLOCKED_SECONDS", 0.2)
    log, config_maps = [], rk.Untyped.of("v1", "ConfigMap")

    def block(*_):
        while "blocking the event loop" not in "".join(log) and len(log) < 100:
            time.sleep(0.1), log.append(capsys.readouterr().err)

    class Blocking(Noting):
        name = "blocking"
        watches = (rk.Watch(config_maps, to=block if hook == "to" else lambda *_: ()),)
        indexes = (rk.Index(config_maps, by=block),) if hook == "index" else ()

        async def reconcile(self, obj, ctx):
            async def in_a_task():
                block()

            await asyncio.create_task(in_a_task())

    async with operate(Blocking(), Noting()):
        await client.create(gadget(namespace) if hook == "task" else config_map(namespace))
        await eventually(lambda: log)
    [warning, *_] = [line for line in "".join(log).splitlines() if "blocking the" in line]
    assert '"controller": "blocking"' in warning
    assert f"{__file__}:{block.__code__.co_firstlineno + 2} in block" in warning
