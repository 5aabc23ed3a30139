"""After a holder went without leaving marks, the cache reaches the present."""

import itertools

import anyio
import pytest

from reconcilekit.runtime import marks
from reconcilekit.scheduling.tasks import background_tasks
from tests.support.gadgets import Noting, gadget


async def reach_present(manager):
    mirrors = manager._operation._mirrors
    await marks.reach_present(mirrors, list(mirrors))
    return {entry.key.name for mirror in mirrors for entry in mirror.store.entries()}


def count_lists(proxy):
    return len(proxy.seen(path="/gadgets", where=lambda one: one.query.get("limit") == "500"))


async def test_a_busy_watch_needs_no_list(client, namespace, operate, proxy, monkeypatch):
    monkeypatch.setattr(marks, "_PATIENCE_SECONDS", 60)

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
