import contextlib
import threading

import anyio
import pytest
from structlog.testing import capture_logs

import reconcilekit as rk
from reconcilekit.concurrency import background_tasks
from reconcilekit.runtime.debug.routes import serving_routes
from reconcilekit.runtime.manager import runtime_of
from reconcilekit.runtime.settings import Settings
from tests.support.gadgets import Noting, running
from tests.support.kettles import Kettle, KettleV1
from tests.support.looking import Port
from tests.support.waiting import eventually

PASSWORD = "hunter" + "2"


async def test_whatever_a_check_does_the_probe_is_answered_and_told_no_secret(new_manager):
    port, calls, is_mended = Port(), [], threading.Event()

    async def raises():
        if not is_mended.is_set():
            raise ConnectionError(f"postgres://shop:{PASSWORD}@db")

    async def hangs():
        if not is_mended.is_set():
            await anyio.sleep_forever()

    def blocks():
        calls.append("blocks")
        is_mended.wait(30)

    async def is_ready():
        return (await port.get("/readyz"))[0] == 200

    manager = new_manager(http=port.address)
    manager.add(Noting())
    manager.add_health_check("fine", lambda: anyio.sleep(0))
    manager.add_ready_check("raises", raises)
    manager.add_ready_check("hangs", hangs, timeout=0.1)
    manager.add_ready_check("blocks", blocks, timeout=0.1)
    manager.add_ready_check("false", is_mended.is_set)
    manager.add_ready_check("returns", lambda: is_mended.is_set() or OSError(PASSWORD))
    with capture_logs() as logs:
        async with running(manager):
            for _ in range(3):
                status, text = await port.get("/readyz")
                assert status == 503
                assert text.splitlines()[3:] == [
                    "[-]raises failed: raised ConnectionError",
                    "[-]hangs failed: no answer in 0.1 s",
                    "[-]blocks failed: no answer in 0.1 s",
                    "[-]false failed: returned a false value",
                    "[-]returns failed: raised OSError",
                ]
            await eventually(lambda: calls)
            assert calls == ["blocks"]
            status, text = await port.get("/healthz")
            assert (status, text.splitlines()[-1]) == (200, "[+]fine ok")
            assert [one["event"] for one in logs].count("a check fails") == 5
            is_mended.set()
            await eventually(is_ready)
    assert PASSWORD not in str(logs)


async def test_a_health_check_counts_only_once_the_manager_has_started(new_manager):
    port, is_opening, may_open = Port(), anyio.Event(), anyio.Event()

    @contextlib.asynccontextmanager
    async def lifespan():
        is_opening.set()
        await may_open.wait()
        yield

    manager = new_manager(http=port.address)
    manager.add(Noting(lifespan=lifespan))
    manager.add_health_check("pool", lambda: False)
    async with background_tasks() as tasks:
        tasks.start_soon(manager.serve)
        await is_opening.wait()
        assert (await port.get("/healthz"))[0] == 200
        may_open.set()
        await manager.wait_ready()
        assert (await port.get("/healthz"))[0] == 503


async def test_a_ready_check_does_not_keep_conversions_from_caches_that_wait_for_them():
    port, manager = Port(), rk.Manager()
    manager.add_conversion(KettleV1, Kettle, up=lambda wire: None, down=lambda wire: None)
    manager.add_ready_check("warm", lambda: False)
    runtime = runtime_of(manager)
    async with serving_routes(runtime, Settings(http=port.address)):
        assert "[-]warm" in (await port.get("/readyz"))[1]
        assert "warm" not in (await port.get("/readyz/webhooks"))[1]
        runtime.has_started = True
        assert "[-]warm" in (await port.get("/readyz/webhooks"))[1]


def test_a_check_that_cannot_work_is_refused():
    (manager := rk.Manager()).add_ready_check("db", bool)
    manager.add_health_check("db", bool)
    for name, check, timeout, told in [
        ("db", bool, 1, "named 'db' already"),
        ("caches", bool, 1, "named 'caches' already"),
        ("two\nlines", bool, 1, "cannot name a check"),
        ("a", True, 1, "without calling it"),
        ("a", lambda request: None, 1, "no arguments"),
        ("a", bool, 0, "above 0"),
    ]:
        with pytest.raises(rk.SetupError, match=told):
            manager.add_ready_check(name, check, timeout=timeout)
