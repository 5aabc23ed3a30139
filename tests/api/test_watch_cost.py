"""Many watches start in turn, and hold little memory."""

import asyncio
import contextlib
import tracemalloc

import pytest

import reconcilekit as rk
from reconcilekit.api.listwatch import list_pages, watch
from reconcilekit.api.watch_cost import STARTS_AT_ONCE
from reconcilekit.coordination.transport import LEASES
from reconcilekit.scheduling.policy import Lane, current_lane
from tests.api.helpers import config_map
from tests.support.waiting import eventually


async def watching(client, namespace, resource=None, version="0"):
    resource = resource or await client._rest.discovery.resolve("v1", "ConfigMap")
    options = {"resource_version": version, "namespace": namespace, "timeout_seconds": 60}
    return watch(client._rest.connection, resource, **options)


async def start_watch(client, namespace, resource=None):
    async with await watching(client, namespace, resource):
        pass


async def start_list(client, namespace):
    resource = await client._rest.discovery.resolve("v1", "ConfigMap")
    async for _ in list_pages(client._rest.connection, resource, namespace=namespace):
        pass


@pytest.mark.parametrize("start", [start_watch, start_list])
async def test_a_storm_starts_in_turn_and_holds_up_no_pass_or_lease(
    proxy, proxied, namespace, monkeypatch, start
):
    monkeypatch.setattr("reconcilekit.api.watch_cost.TURN_SECONDS", 3600)
    stall = proxy.stall(path="/storm/")
    async with asyncio.TaskGroup() as tasks:
        for _ in range(3 * STARTS_AT_ONCE):
            tasks.create_task(start(proxied, "storm"))
        await eventually(lambda: stall.hits >= STARTS_AT_ONCE)
        await start_watch(proxied, namespace, LEASES)
        token = current_lane.set(Lane.CHANGE)
        await proxied.create(config_map("a", namespace))
        await start_list(proxied, namespace)
        current_lane.reset(token)
        assert stall.hits == STARTS_AT_ONCE
        stall.release()
    assert len(proxy.seen(path="/storm/")) == 3 * STARTS_AT_ONCE


async def test_an_api_that_hangs_does_not_keep_other_watches_from_starting(
    proxy, proxied, namespace
):
    stall = proxy.stall(path="/hung/")
    async with asyncio.TaskGroup() as tasks:
        hung = [tasks.create_task(start_watch(proxied, "hung")) for _ in range(STARTS_AT_ONCE)]
        await eventually(lambda: stall.hits == STARTS_AT_ONCE)
        await start_watch(proxied, namespace)
        assert not any(task.done() for task in hung)
        stall.release()


async def test_watches_share_a_tls_buffer_and_each_reads_its_own_events(client, namespace):
    first = await client.create(config_map("first", namespace))
    version = first["metadata"]["resourceVersion"]
    async with contextlib.AsyncExitStack() as stack:
        tracemalloc.start()
        try:
            watches = [
                await stack.enter_async_context(await watching(client, namespace, None, version))
                for _ in range(8)
            ]
            traces = tracemalloc.take_snapshot().traces
        finally:
            tracemalloc.stop()
        assert sum(trace.size >= 256 * 1024 for trace in traces) <= 1

        text = "".join(map(str, range(150_000)))
        meta = {"name": "large", "namespace": namespace}
        await client.create(
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta, "data": {"text": text}}
        )
        for batches in watches:
            async for events in batches:
                if any(text.encode() in bytes(event.object) for event in events):
                    break
            else:
                pytest.fail("The watch ended without the event.")


async def test_the_idle_connections_of_many_clients_share_that_buffer(control_plane):
    async with contextlib.AsyncExitStack() as stack:
        tracemalloc.start()
        try:
            for _ in range(4):
                client = await stack.enter_async_context(
                    rk.Client.connect(kubeconfig=control_plane.kubeconfig)
                )
                await client._rest.connection.request("GET", "/api")
            traces = tracemalloc.take_snapshot().traces
        finally:
            tracemalloc.stop()
        assert sum(trace.size >= 256 * 1024 for trace in traces) <= 1
