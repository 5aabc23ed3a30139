"""Idle and slow clients of the HTTP port."""

import asyncio
import contextlib

import pytest
from aiohttp import web

from reconcilekit.runtime import serving
from reconcilekit.testing.servers import free_port
from tests.support.waiting import eventually

MOST = 8
PROBE = b"GET /probe HTTP/1.1\r\nHost: a\r\n\r\n"
SLOW_BODY = b"POST /probe HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n1"
LAZY = pytest.mark.parametrize("sent", [b"", PROBE[:20], SLOW_BODY, PROBE])


class Port:
    def __init__(self):
        self.number, self.writers = free_port(), []
        self.working, self.finish = asyncio.Event(), asyncio.Event()

    async def probe(self, request):
        await request.read()
        return web.Response()

    async def work(self, _):
        self.working.set()
        await self.finish.wait()
        return web.Response()

    async def send(self, data):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.number)
        self.writers.append(writer)
        writer.write(data)
        return reader


async def until_closed(reader):
    with contextlib.suppress(ConnectionError):
        await reader.read()


@pytest.fixture
async def port(monkeypatch, caplog):
    monkeypatch.setattr(serving, "MOST_CONNECTIONS", MOST)
    port = Port()
    routes = [web.route("*", "/probe", port.probe), web.get("/work", port.work)]
    async with serving.serving_http(f"127.0.0.1:{port.number}", routes):
        yield port
        for writer in port.writers:
            writer.close()
    assert not [record for record in caplog.get_records("call") if record.name == "aiohttp.server"]


@LAZY
async def test_lazy_clients_make_way_for_a_probe_and_spare_a_request_at_work(
    port, sent, monkeypatch
):
    monkeypatch.setattr(serving, "IDLE_SECONDS", 3600)
    at_work = await port.send(PROBE.replace(b"probe", b"work"))
    await port.working.wait()
    lazy = [asyncio.create_task(until_closed(await port.send(sent))) for _ in range(5 * MOST)]

    assert b"200" in await (await port.send(PROBE)).readline()
    await eventually(lambda: sum(not task.done() for task in lazy) == MOST - 2)
    port.finish.set()
    assert b"200" in await at_work.readline()
    for task in lazy:
        task.cancel()


@LAZY
async def test_a_lazy_client_is_closed_in_time(port, sent, monkeypatch):
    monkeypatch.setattr(serving, "IDLE_SECONDS", 0.05)
    async with asyncio.timeout(20):
        await until_closed(await port.send(sent))
