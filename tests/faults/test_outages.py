"""How often a server that is in trouble is asked, and how long silence can last."""

import time

import anyio
import pytest

import reconcilekit as rk
from reconcilekit.api.listwatch import WATCH_GRACE_SECONDS
from reconcilekit.cache.reflector import RETRY, WATCH_SECONDS
from tests.api.helpers import config_map
from tests.cache.test_informer import informed
from tests.support.waiting import eventually


@pytest.fixture
async def proxied(proxy):
    async with rk.Client.connect(kubeconfig=proxy.kubeconfig) as client:
        yield client


async def test_by_default_a_watch_is_replaced_within_two_minutes(proxy, proxied, namespace):
    async with informed(proxied, namespace):
        [watch] = proxy.seen(watch=True)
    assert int(watch.query["timeoutSeconds"]) <= max(WATCH_SECONDS)
    assert max(WATCH_SECONDS) + WATCH_GRACE_SECONDS + RETRY.first < 120


async def test_an_outage_causes_no_storm_of_requests(control_plane, client, proxy, proxied):
    async def outage(status):
        namespace = control_plane.create_namespace()
        async with informed(proxied, namespace) as (_, heard):
            fault = proxy.answer(status, html=status == 502, path=namespace)
            began = time.monotonic()
            proxy.cut_watches(path=namespace)
            await client.create(config_map("a", namespace))
            await eventually(lambda: fault.hits >= 3)
            # Pauses of 0.25, 0.5 and 1 s, each less a quarter at most.
            assert time.monotonic() - began > 1.3, status
            fault.release()
            await eventually(lambda: heard == [("CREATE", "a")])

    async with anyio.create_task_group() as tasks:
        for status in (401, 403, 410, 429, 500, 502):
            tasks.start_soon(outage, status)


async def test_retry_after_is_obeyed_up_to_a_limit(client, proxy, proxied, namespace, monkeypatch):
    monkeypatch.setattr("reconcilekit.cache.reflector.LONGEST_ASKED_SECONDS", 1)
    async with informed(proxied, namespace) as (_, heard):
        proxy.answer(429, retry_after=86_400, times=1)
        began = time.monotonic()
        proxy.cut_watches()
        await client.create(config_map("a", namespace))
        await eventually(lambda: heard == [("CREATE", "a")])
        assert time.monotonic() - began > 1
