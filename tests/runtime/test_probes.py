import contextlib
import threading

import aiohttp
import anyio
import pytest

import reconcilekit as rk
from reconcilekit.cache import reflector
from reconcilekit.concurrency import background_tasks
from reconcilekit.scheduling.priority_queue import PriorityQueue
from tests.support.gadgets import Noting, gadget, running
from tests.support.looking import Port
from tests.support.waiting import eventually


@pytest.fixture
def port():
    return Port()


async def test_readiness_names_the_check_that_fails_while_health_holds(
    new_manager, namespace, proxy, port
):
    may_open = anyio.Event()

    @contextlib.asynccontextmanager
    async def lifespan():
        await may_open.wait()
        yield

    async def answers(status, words):
        got, text = await port.get("/readyz")
        assert (await port.get("/healthz"))[0] == 200
        return got == status and words in text

    manager = new_manager(
        kubeconfig=proxy.kubeconfig,
        http=port.address,
        leader_election="probed",
        lease_namespace=namespace,
        lease_duration=3,
    )
    manager.add(Noting(lifespan=lifespan))
    first_list = proxy.hold_reply(path="/gadgets", times=1)
    async with background_tasks() as tasks:
        tasks.start_soon(manager.serve)
        await eventually(lambda: first_list.hits)
        assert await answers(503, "[-]caches failed")
        first_list.release()
        await eventually(lambda: answers(503, "[+]caches ok\n[-]controllers failed"))
        may_open.set()
        await eventually(lambda: answers(200, "[+]lease ok"))
        proxy.refuse()
        await eventually(lambda: answers(503, "[-]lease failed: no fresh heartbeat"))
        proxy.heal()
        await eventually(lambda: answers(200, "[+]lease ok"))


async def test_a_port_that_is_taken_is_named(new_manager, port):
    first, second = new_manager(http=port.address), new_manager(http=port.address)
    first.add(Noting())
    second.add(Noting())
    async with running(first):
        with pytest.raises(rk.SetupError, match=r"Cannot listen on .* --http"):
            await second.serve()


async def test_an_informer_that_is_stuck_fails_health(new_manager, port, proxy, monkeypatch):
    async def is_dead():
        return await port.get("/healthz") == (
            503,
            "[-]informers failed: dead for Gadget\n[+]dispatchers ok\n",
        )

    manager = new_manager(http=port.address, kubeconfig=proxy.kubeconfig)
    manager.add(Noting())
    async with running(manager):
        assert not await is_dead()
        monkeypatch.setattr(reflector, "STUCK_SECONDS", 0.1)
        monkeypatch.setattr(
            reflector.Reflector, "_list_and_watch", lambda *_: anyio.sleep_forever()
        )
        proxy.end_watches()
        await eventually(is_dead)


async def test_a_dead_dispatcher_fails_health_while_a_thread_keeps_the_process(
    client, namespace, new_manager, port, monkeypatch
):
    may_return, is_blocked = threading.Event(), threading.Event()

    async def block(obj, ctx):
        await ctx.run_blocking(lambda: (is_blocked.set(), may_return.wait(60)))

    async def serve():
        with pytest.raises(ZeroDivisionError):
            await manager.serve()

    async def is_dead():
        return "[-]dispatchers failed: dead for gadget" in (await port.get("/healthz"))[1]

    await client.create(gadget(namespace))
    manager = new_manager(http=port.address)
    manager.add(Noting(block))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(serve)
        try:
            await eventually(is_blocked.is_set)
            assert not await is_dead()
            monkeypatch.setattr(PriorityQueue, "take", lambda _: 1 / 0)
            await client.create(gadget(namespace, "two"))
            await eventually(is_dead)
        finally:
            may_return.set()


@pytest.mark.parametrize("access", ["loopback", "any"])
async def test_the_debug_routes_answer_only_local_callers_unless_opened(new_manager, port, access):
    async def statuses(path):
        async with aiohttp.TCPConnector(local_addr=("127.0.0.6", 0)) as sidecar:
            callers = [
                {"connector": sidecar},
                {"headers": {"Host": "rebound.example"}},
                {"headers": {"X-Forwarded-For": "192.0.2.1"}},
            ]
            return {(await port.get(path, **caller))[0] for caller in callers}

    manager = new_manager(http=port.address, debug_access=access)
    manager.add(Noting())
    async with running(manager):
        for path in ("/debug/top", "/debug/why?kind=gadget&name=one"):
            assert (await port.get(path))[0] == 200
            assert await statuses(path) == {200 if access == "any" else 403}
        assert await statuses("/metrics") == await statuses("/readyz") == {200}
        async with aiohttp.request("POST", f"http://{port.address}/debug/top") as reply:
            assert reply.status == 405
