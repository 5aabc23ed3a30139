"""A cache catches up with a slot's last holder, and lists only if it must."""

import itertools
import time

import anyio
import pytest

from reconcilekit.runtime.operating import freshness
from reconcilekit.scheduling.tasks import background_tasks
from tests.support.gadgets import Noting, gadget
from tests.support.replicas import has_passed
from tests.support.waiting import eventually


def freshness_of(manager):
    operation = manager._operation
    return freshness.Freshness(operation._mirrors, operation._namespace_watch, False)


async def reach_present(manager):
    mirrors = manager._operation._mirrors
    await freshness_of(manager).reach_present()
    return {entry.key.name for mirror in mirrors for entry in mirror.store.entries()}


def count_lists(proxy):
    return len(proxy.seen(path="/gadgets", where=lambda one: one.query.get("limit") == "500"))


async def test_a_busy_watch_needs_no_list(client, namespace, operate, proxy, monkeypatch):
    monkeypatch.setattr(freshness, "_CHECKS_IN_VAIN", 10_000)

    async def keep_editing():
        for size in itertools.count():
            await client.apply(gadget(namespace, "busy", size=size))
            await anyio.sleep(0.05)

    async with operate(Noting(), through=proxy) as manager, background_tasks() as tasks:
        tasks.start_soon(keep_editing)
        await client.create(gadget(namespace, "last"))
        assert "last" in await reach_present(manager)
        assert count_lists(proxy) == 1


@pytest.mark.parametrize("fault", ["none", "no version", "versions went back"])
async def test_a_watch_that_is_behind_is_listed(client, namespace, operate, proxy, fault):
    async with operate(Noting(), through=proxy) as manager:
        proxy.hold_watches(path="/gadgets")
        if fault == "no version":
            proxy.answer(500, where=lambda one: one.query.get("limit") == "1")
        elif fault == "versions went back":
            [mirror] = manager._operation._mirrors
            mirror.reflectors[namespace].position = str(10**12)
        await client.create(gadget(namespace, "last"))
        assert await reach_present(manager) == {"last"}
        assert count_lists(proxy) == 2


async def test_a_list_that_is_under_way_is_waited_for(
    client, namespace, operate, proxy, monkeypatch
):
    monkeypatch.setattr(freshness, "_CHECKS_IN_VAIN", 1)
    async with operate(Noting(), through=proxy) as manager, background_tasks(wait=True) as tasks:
        mirrors = manager._operation._mirrors
        slow_list = proxy.stall(path="/gadgets", watch=False)
        tasks.start_soon(mirrors.relist)
        await eventually(lambda: slow_list.hits)
        last = await client.create(gadget(namespace, "last"))
        [name] = freshness_of(manager).marks({})
        reached = anyio.Event()

        async def reach():
            await freshness_of(manager).reach({name: int(last.metadata.resource_version)})
            reached.set()

        tasks.start_soon(reach)
        await has_passed(10 * freshness._CHECK_SECONDS, since=time.monotonic())
        assert not reached.is_set()
        slow_list.release()
        await reached.wait()
        assert count_lists(proxy) == 2
