import contextlib
import re

import aiohttp
import anyio
import pytest

import reconcilekit as rk
from reconcilekit.scheduling.tasks import background_tasks
from tests.support.gadgets import Noting, running
from tests.support.waiting import eventually


async def probe(port, path):
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}{path}") as reply:
        return reply.status, await reply.text()


async def port_in(capsys):
    return (await eventually(lambda: re.search(r'"port": (\d+)', capsys.readouterr().err)))[1]


async def test_readiness_names_the_check_that_fails_while_health_holds(
    new_manager, namespace, proxy, capsys
):
    may_open = anyio.Event()

    @contextlib.asynccontextmanager
    async def lifespan():
        await may_open.wait()
        yield

    async def answers(status, words):
        got, text = await probe(port, "/readyz")
        assert (await probe(port, "/healthz"))[0] == 200
        return got == status and words in text

    manager = new_manager(
        kubeconfig=proxy.kubeconfig,
        http="127.0.0.1:0",
        leader_election="probed",
        lease_namespace=namespace,
        lease_duration=3,
    )
    manager.add(Noting(lifespan=lifespan))
    first_list = proxy.hold_reply(path="/gadgets", times=1)
    async with background_tasks() as tasks:
        tasks.start_soon(manager.serve)
        port = await port_in(capsys)
        assert await answers(503, "[-]caches failed")
        first_list.release()
        await eventually(lambda: answers(503, "[+]caches ok\n[-]controllers failed"))
        may_open.set()
        await eventually(lambda: answers(200, "[+]lease ok"))
        proxy.refuse()
        await eventually(lambda: answers(503, "[-]lease failed: no fresh heartbeat"))
        proxy.heal()
        await eventually(lambda: answers(200, "[+]lease ok"))


async def test_a_port_that_is_taken_is_named(new_manager, capsys):
    first = new_manager(http="127.0.0.1:0")
    first.add(Noting())
    async with running(first):
        second = new_manager(http=f"127.0.0.1:{await port_in(capsys)}")
        second.add(Noting())
        with pytest.raises(rk.SetupError, match=r"Cannot listen on .* --http"):
            await second.serve()
