"""A cache catches up with a slot's last holder, and lists only if it must."""

import itertools
import time

import anyio
import pytest

from reconcilekit.concurrency import background_tasks
from reconcilekit.runtime.manager import runtime_of
from reconcilekit.runtime.sharding import barrier
from tests.support.gadgets import Noting, gadget
from tests.support.replicas import has_passed
from tests.support.waiting import eventually


def freshness_of(manager):
    operation = runtime_of(manager)
    return barrier.CacheBarrier(
        operation.clusters[""].informers, operation.clusters[""].namespace_informers, False
    )


async def reach_present(manager):
    informers = runtime_of(manager).clusters[""].informers
    await freshness_of(manager).reach_present()
    return {entry.key.name for informer in informers for entry in informer.store.entries()}


def count_lists(proxy):
    return len(proxy.seen(path="/gadgets", where=lambda one: one.query.get("limit") == "500"))


async def test_a_busy_watch_needs_no_list(client, namespace, operate, proxy, monkeypatch):
    monkeypatch.setattr(barrier, "_CHECKS_IN_VAIN", 10_000)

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
            [informer] = runtime_of(manager).clusters[""].informers
            informer.reflectors[namespace].last_resource_version = str(10**12)
        await client.create(gadget(namespace, "last"))
        assert await reach_present(manager) == {"last"}
        assert count_lists(proxy) == 2


async def test_a_list_that_is_under_way_is_waited_for(
    client, namespace, operate, proxy, monkeypatch
):
    monkeypatch.setattr(barrier, "_CHECKS_IN_VAIN", 1)
    async with operate(Noting(), through=proxy) as manager, background_tasks(wait=True) as tasks:
        informers = runtime_of(manager).clusters[""].informers
        slow_list = proxy.stall(path="/gadgets", watch=False)
        tasks.start_soon(informers.relist)
        await eventually(lambda: slow_list.hits)
        last = await client.create(gadget(namespace, "last"))
        [name] = freshness_of(manager).watermarks({})
        reached = anyio.Event()

        async def reach():
            await freshness_of(manager).reach({name: int(last.metadata.resource_version)})
            reached.set()

        tasks.start_soon(reach)
        await has_passed(10 * barrier._CHECK_SECONDS, since=time.monotonic())
        assert not reached.is_set()
        slow_list.release()
        await reached.wait()
        assert count_lists(proxy) == 2
