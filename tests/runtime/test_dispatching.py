"""Each pass is a task of its own, and none outlives its Manager."""

import asyncio
import contextvars
import gc
import weakref

import anyio
import pytest

import reconcilekit as rk
from reconcilekit.runtime.manager import runtime_of, spec_of
from reconcilekit.runtime.passes.lifecycle import Dispatcher, Observer
from tests.support.gadgets import NO_RETRIES, Noting, gadget, running
from tests.support.waiting import eventually

tenant = contextvars.ContextVar("tenant", default="nobody")


async def test_a_pass_does_not_inherit_the_variables_of_the_last(client, namespace, operate):
    found = []

    async def act(obj, ctx):
        found.append(tenant.get())
        tenant.set(obj.metadata.name)
        return rk.Requeue(after=0.01 * (len(found) % 2)) if len(found) < 4 else None

    await client.create(gadget(namespace))
    async with operate(Noting(act), workers=1) as manager:
        await manager.wait_settled()

    assert found == ["nobody"] * 4


async def test_a_pass_leaves_nothing_for_the_garbage_collector(client, namespace, operate):
    left = []

    async def act(obj, ctx):
        obj.status.note = "written"
        left.extend(map(weakref.ref, (obj, ctx)))

    await client.create(gadget(namespace))
    gc.disable()
    try:
        async with operate(Noting(act)):
            await eventually(lambda: left and not any(reference() for reference in left))
    finally:
        gc.enable()


async def test_cancelling_waits_for_passes_that_have_and_have_not_begun():
    queue, ended = rk.Scheduler(workers=2), []

    async def run(job, scope):
        whole.cancel()
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.lowlevel.checkpoint()
            ended.append(job.key)

    for key in "abc":
        queue.add(key)
    with anyio.CancelScope() as whole:
        await Dispatcher(queue._queue, queue._queue, run).run()

    assert sorted(ended) == ["a", "b"]


def test_a_loop_can_end_while_a_pass_is_about_to_begin():
    queue, begun = rk.Scheduler(workers=1), []

    async def run(job, scope):
        begun.append(job)

    async def main():
        dispatching = asyncio.create_task(Dispatcher(queue._queue, queue._queue, run).run())
        await asyncio.sleep(0)
        queue.add("a")
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.wait(others)
        return dispatching.cancelled()

    assert asyncio.run(main())
    assert not begun


@pytest.mark.parametrize("hook", ["pass_started", "pass_ended"])
async def test_an_observer_that_raises_stops_no_other_object(client, namespace, new_manager, hook):
    def fail(self, active):
        if active.subject.key.name == "bad":
            raise OSError

    manager = new_manager()
    manager.add(noting := Noting(), workers=1, backoff=NO_RETRIES)
    spec_of(manager).observers.append(lambda _: type("Failing", (Observer,), {hook: fail})())
    await client.create(gadget(namespace, "bad"))
    async with running(manager):
        await client.create(gadget(namespace, "good"))
        await eventually(lambda: "good" in noting.names and not runtime_of(manager).slots.running)
