"""Each fault as a bare HTTP client sees it, with no retry in between."""

import asyncio
import json
import ssl
import time

import aiohttp
import pytest
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from reconcilekit.testing import FaultProxy
from tests.api.helpers import config_map
from tests.support.waiting import eventually


@pytest.fixture
async def http(rk_proxy, control_plane):
    tls = ssl.create_default_context(cafile=control_plane.ca_file)
    async with aiohttp.ClientSession(
        rk_proxy.url,
        headers={"Authorization": f"Bearer {control_plane.token}"},
        connector=aiohttp.TCPConnector(ssl=tls),
    ) as session:
        yield session


@pytest.fixture
def maps(namespace):
    return f"/api/v1/namespaces/{namespace}/configmaps"


@pytest.fixture
async def watch(http, maps):
    async with http.get(maps, params={"watch": "true", "resourceVersion": "0"}) as reply:
        yield reply.content


async def status_of(request):
    async with request as reply:
        return reply.status


async def next_name(watch):
    return json.loads(await watch.readline())["object"]["metadata"]["name"]


@pytest.mark.parametrize("status", [401, 410, 429, 500, 503])
async def test_an_answer_is_a_status_and_the_server_is_not_asked(
    rk_proxy, http, maps, client, namespace, status
):
    rk_proxy.answer(status, retry_after=3)
    async with http.post(maps, json={"metadata": {"name": "one"}}) as reply:
        body = await reply.json()
    assert (reply.status, reply.headers["Retry-After"]) == (status, "3")
    assert (body["kind"], body["code"]) == ("Status", status)
    assert await client.list(V1ConfigMap, namespace=namespace) == []


async def test_an_answer_can_be_a_gateways_page(rk_proxy, http):
    rk_proxy.answer(502, html=True)
    async with http.get("/version") as reply:
        assert (reply.status, reply.content_type) == (502, "text/html")
        assert "<h1>502</h1>" in await reply.text()


async def test_a_fault_catches_only_what_it_names_and_only_so_often(rk_proxy, http, maps):
    fault = rk_proxy.answer(500, method="get", path="/configmaps", watch=False, times=2)
    assert await status_of(http.get("/version")) == 200
    assert await status_of(http.get(maps, params={"watch": "true"})) == 200
    assert await status_of(http.delete(maps)) == 200
    assert [await status_of(http.get(maps)) for _ in range(3)] == [500, 500, 200]
    assert fault.hits == 2


async def test_a_delayed_request_is_late_and_whole(rk_proxy, http):
    rk_proxy.delay(0.3)
    began = time.monotonic()
    assert await status_of(http.get("/version")) == 200
    assert time.monotonic() - began >= 0.3


async def test_a_stalled_request_lands_once_released(rk_proxy, http, maps):
    stall = rk_proxy.stall(method="POST")
    write = asyncio.create_task(status_of(http.post(maps, json={"metadata": {"name": "one"}})))
    await eventually(lambda: stall.hits)
    assert await status_of(http.get(f"{maps}/one")) == 404
    stall.release()
    assert await write == 201


async def test_a_request_waits_for_every_stall_that_caught_it(rk_proxy, http, maps):
    first, second = rk_proxy.stall(method="POST"), rk_proxy.stall(method="POST")
    write = asyncio.create_task(status_of(http.post(maps, json={"metadata": {"name": "one"}})))
    await eventually(lambda: second.hits)
    first.release()
    assert await status_of(http.get(f"{maps}/one")) == 404
    second.release()
    assert await write == 201


async def test_a_write_whose_reply_is_lost_has_landed(rk_proxy, http, maps):
    rk_proxy.lose_reply(method="POST")
    with pytest.raises(aiohttp.ClientConnectionError):
        await http.post(maps, json={"metadata": {"name": "one"}})
    assert await status_of(http.get(f"{maps}/one")) == 200


async def test_held_events_arrive_once_healed(rk_proxy, watch, client, namespace):
    hold = rk_proxy.hold_watches()
    await client.create(config_map("one", namespace))
    await eventually(lambda: hold.hits)
    assert watch.read_nowait() == b""
    rk_proxy.heal()
    assert await next_name(watch) == "one"


@pytest.mark.parametrize("mid_line", [False, True])
async def test_a_cut_watch_breaks_off(rk_proxy, watch, mid_line):
    assert rk_proxy.cut_watches(path="/secrets") == 0
    assert rk_proxy.cut_watches(mid_line=mid_line) == 1
    with pytest.raises(aiohttp.ClientPayloadError):
        await watch.read()
    assert (watch.total_bytes > 0) == mid_line


async def test_an_expired_watch_ends_with_a_410_event(rk_proxy, watch):
    assert rk_proxy.expire_watches() == 1
    event = json.loads(await watch.read())
    assert (event["type"], event["object"]["code"]) == ("ERROR", 410)


async def test_a_silenced_watch_stays_open_and_empty_while_a_new_one_works(
    rk_proxy, watch, http, maps, client, namespace
):
    assert rk_proxy.silence_watches() == 1
    rk_proxy.heal()
    await client.create(config_map("one", namespace))
    async with http.get(maps, params={"watch": "true", "resourceVersion": "0"}) as new:
        assert await next_name(new.content) == "one"
    assert (watch.read_nowait(), watch.at_eof()) == (b"", False)


async def test_refusing_drops_old_connections_and_new_ones_until_healed(rk_proxy, watch, http):
    rk_proxy.refuse()
    with pytest.raises(aiohttp.ClientPayloadError):
        await watch.read()
    with pytest.raises(aiohttp.ClientConnectorError):
        await http.get("/version")
    rk_proxy.heal()
    assert await status_of(http.get("/version")) == 200


async def test_the_proxy_is_on_loopback_and_lends_no_credentials(rk_proxy, http, maps):
    assert rk_proxy._listener._socket.getsockname()[0] == "127.0.0.1"
    assert await status_of(http.get(maps, headers={"Authorization": "Bearer wrong"})) == 401


async def test_a_command_that_cannot_work_is_refused_by_name(rk_proxy, control_plane):
    for command, message in [
        (lambda: rk_proxy.answer(42), "200 to 599"),
        (lambda: rk_proxy.answer(429, retry_after=0.5), "whole seconds"),
        (lambda: rk_proxy.delay(-1), "seconds from 0"),
        (lambda: rk_proxy.stall(times=0), "times="),
        (lambda: rk_proxy.stall(method="LIST"), "method="),
        (lambda: rk_proxy.cut_watches(path=V1ConfigMap), "path="),
        (FaultProxy(control_plane).refuse, "not running"),
    ]:
        with pytest.raises(rk.SetupError, match=message):
            command()
