import asyncio
import time
import traceback

import aiohttp
import anyio
import pytest
from kubernetes_asyncio.client import CoreV1Api
from yarl import URL

from reconcilekit.api.client import Client
from reconcilekit.api.errors import ApiError, Forbidden, Gone, Unauthorized, Unreachable
from reconcilekit.model.untyped import Untyped
from tests.api.helpers import config_map
from tests.support.waiting import eventually


@pytest.fixture
def connection(proxied):
    return proxied._rest.connection


async def test_a_server_that_is_down_is_named_and_used_again_once_up(proxy, connection):
    proxy.refuse()
    with pytest.raises(Unreachable, match=f"{proxy.url}: Connection refused. Check") as raised:
        await connection.request("GET", "/api")
    assert raised.value.status == 0

    proxy.heal()
    assert await connection.request("GET", "/api")


async def test_every_request_has_a_deadline(proxy):
    proxy.stall()
    async with Client.connect(kubeconfig=proxy.kubeconfig, timeout=0.2) as client:
        with pytest.raises(Unreachable, match=r"no answer within 0\.2 s"):
            await client._rest.connection.request("GET", "/api")
        with pytest.raises(Unreachable, match=r"no answer within 0\.1 s"):
            await client._rest.connection.request("GET", "/api", timeout=0.1)


async def test_a_write_waits_out_retry_after(proxy, proxied, namespace):
    proxy.answer(429, retry_after=1, times=1)
    started = time.monotonic()
    await proxied.create(config_map("a", namespace))
    assert time.monotonic() - started >= 1
    assert len(proxy.requests) == 2


@pytest.mark.parametrize(
    ("status", "retry_after", "options", "attempts"),
    [
        (503, 0, {}, 11),
        (429, 0, {"retry": False}, 1),
        (429, 60, {}, 1),
        (429, None, {}, 1),
        (500, None, {}, 1),
        (400, 0, {}, 1),
    ],
)
async def test_retries_are_bounded_and_need_the_servers_invitation(
    proxy, connection, status, retry_after, options, attempts
):
    proxy.answer(status, retry_after=retry_after)
    with pytest.raises(ApiError) as raised:
        await connection.request("GET", "/api", **options)
    assert (raised.value.status, raised.value.retry_after) == (status, retry_after)
    assert len(proxy.requests) == attempts


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
async def test_a_write_whose_reply_is_lost_is_not_sent_again(
    proxy, connection, control_plane, namespace, method
):
    proxy.lose_reply(times=1)
    with pytest.raises(Unreachable, match="connection was cut") as raised:
        await connection.request(method, f"/api/v1/namespaces/{namespace}/configmaps/a", body=b"{}")
    assert len(proxy.requests) == 1
    assert control_plane.token not in "".join(traceback.format_exception(raised.value))


async def test_a_write_can_land_before_its_reply_arrives(proxy, proxied, client, namespace):
    hold = proxy.hold_reply(method="POST")
    async with asyncio.TaskGroup() as tasks:
        write = tasks.create_task(proxied.create(config_map("a", namespace)))
        await eventually(lambda: hold.hits)
        assert await client.get(Untyped.of("v1", "ConfigMap"), "a", namespace=namespace)
        assert not write.done()
        hold.release()


async def test_a_read_whose_reply_is_lost_is_sent_again(proxy, connection):
    proxy.lose_reply(times=1)
    assert await connection.request("GET", "/api")


async def test_the_guard_can_stop_a_later_attempt(proxy, connection):
    def guard():
        if proxy.requests:
            raise LookupError("the lease is lost")

    proxy.answer(429, retry_after=0)
    with pytest.raises(LookupError, match="lease is lost"):
        await connection.request("POST", "/api", body=b"{}", guard=guard)
    assert len(proxy.requests) == 1


async def test_the_guard_needs_no_hook_in_aiohttps_request_class(proxy, connection, monkeypatch):
    def guard():
        raise LookupError("the lease is lost")

    monkeypatch.setattr(connection._session, "_request_class", aiohttp.ClientRequest)
    with pytest.raises(LookupError, match="lease is lost"):
        await connection.request("POST", "/api", body=b"{}", guard=guard)
    assert await connection.request("GET", "/api")
    assert [request.method for request in proxy.requests] == ["GET"]


async def test_slow_requests_never_make_another_wait(proxy, connection):
    stall = proxy.stall(path="/version")
    async with asyncio.TaskGroup() as tasks:
        for _ in range(110):
            tasks.create_task(connection.request("GET", "/version"))
        await eventually(lambda: stall.hits == 110)
        assert await connection.request("GET", "/api")
        stall.release()


@pytest.mark.parametrize("html", [False, True])
@pytest.mark.parametrize(
    ("status", "cls"),
    [(302, ApiError), (401, Unauthorized), (403, Forbidden), (410, Gone), (502, ApiError)],
)
async def test_errors_are_typed_whatever_their_body(proxy, connection, status, cls, html):
    proxy.answer(status, html=html)
    with pytest.raises(cls, match=f"list jobs of API group batch in namespace a: .*{status}"):
        await connection.request("GET", "/apis/batch/v1/namespaces/a/jobs")
    assert len(proxy.requests) == 1


async def test_a_login_page_is_not_taken_for_an_answer(proxy, proxied):
    proxy.answer(200, html=True)
    with pytest.raises(Unreachable, match="not that of a Kubernetes API server"):
        await proxied._rest.discovery.resolve("apps/v1", "Deployment")


@pytest.mark.parametrize("is_generated", [False, True])
async def test_a_cancelled_request_closes_its_socket_without_waiting_for_the_server(
    proxy, proxied, monkeypatch, is_generated
):
    """Otherwise the socket outlives an event loop that ends just then."""
    sockets, connect = [], aiohttp.TCPConnector.connect

    async def noting(*args, **options):
        made = await connect(*args, **options)
        if made.transport.get_extra_info("peername")[1] == URL(proxy.url).port:
            sockets.append(made.transport.get_extra_info("socket"))
        return made

    monkeypatch.setattr(aiohttp.TCPConnector, "connect", noting)
    proxy.stall()
    async with proxied.api_client() as api:
        with anyio.CancelScope() as scope:
            async with anyio.create_task_group() as tasks:
                if is_generated:
                    tasks.start_soon(CoreV1Api(api).list_namespace)
                else:
                    tasks.start_soon(proxied._rest.connection.request, "GET", "/api")
                await eventually(lambda: proxy.requests)
                scope.cancel()
        await asyncio.sleep(0)
        assert [one.fileno() for one in sockets] == [-1]
