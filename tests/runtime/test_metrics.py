import time

import anyio
import prometheus_client
import pytest

import reconcilekit as rk
from reconcilekit.runtime import watchdog
from reconcilekit.runtime.manager import runtime_of
from reconcilekit.runtime.observers import history
from tests.support.gadgets import NO_RETRIES, Noting, gadget, running
from tests.support.looking import Port
from tests.support.waiting import eventually


@pytest.fixture
def port():
    return Port()


async def test_passes_are_counted_as_controller_runtime_counts_them(
    client, namespace, new_manager, port
):
    async def act(obj, ctx):
        match obj.metadata.name:
            case "bug":
                return obj.spec.no_such_field
            case "hopeless":
                raise rk.TerminalError("never")
            case "slow":
                await anyio.sleep_forever()
            case "polls":
                return rk.Poll(after=600)
            case "twice":
                return rk.Requeue(after=0) if ctx.cause is rk.Cause.CREATE else None
        return None

    manager = new_manager(http=port.address)
    manager.add(Noting(act), workers=3, timeout=0.05, backoff=NO_RETRIES)
    prometheus_client.Counter("my_things", "Mine.", registry=manager.registry).inc(7)
    async with running(manager):
        for name in ("fine", "bug", "hopeless", "slow", "polls", "twice"):
            await client.create(gadget(namespace, name))

        async def all_counted():
            scrape = await port.scrape()
            return scrape("controller_runtime_reconcile_total") == 7 and scrape

        total = await eventually(all_counted)

    results = {"success": 2, "error": 3, "requeue": 1, "requeue_after": 1}
    assert {r: total("controller_runtime_reconcile_total", result=r) for r in results} == results
    expected = {
        "controller_runtime_reconcile_errors_total": 3,
        "controller_runtime_terminal_reconcile_errors_total": 1,
        "controller_runtime_reconcile_panics_total": 1,
        "controller_runtime_reconcile_timeouts_total": 1,
        "controller_runtime_reconcile_time_seconds_count": 7,
        "controller_runtime_max_concurrent_reconciles": 3,
        "controller_runtime_active_workers": 0,
        "workqueue_adds_total": 7,
        "workqueue_retries_total": 4,
        "workqueue_depth": 0,
        "workqueue_queue_duration_seconds_count": 7,
        "workqueue_work_duration_seconds_count": 7,
        "reconcilekit_wait_seconds_count": 7,
        "reconcilekit_settle_seconds_count": 3,
        "reconcilekit_failing_objects": 3,
    }
    assert {name: total(name, controller="gadget") for name in expected} == expected
    assert total("workqueue_depth", name="gadget", priority="-100") == 0
    assert total("reconcilekit_cache_objects", kind="Gadget") == 6
    assert total("reconcilekit_watches", state="up") == total("reconcilekit_lists_total") == 1
    assert total("rest_client_requests_total", code="200", method="GET") >= 2
    assert total("my_things_total") == 7

    def bounds(name):
        return [float(one.labels["le"]) for one in total if one.name == f"{name}_bucket"]

    assert len(bounds("controller_runtime_reconcile_time_seconds")) == 41
    assert bounds("workqueue_work_duration_seconds")[::11] == [1e-8, 1000]


async def test_series_and_bookkeeping_stay_bounded_as_tenants_come_and_go(
    client, namespace, new_manager, port, monkeypatch
):
    monkeypatch.setattr(history, "_OBJECTS_REMEMBERED", 20)
    may_go_on = anyio.Event()

    async def wait(obj, ctx):
        await may_go_on.wait()

    for number in range(60):
        await client.create(gadget(namespace, f"g{number}"))
    manager = new_manager(http=port.address)
    by_name = rk.Fairness(by=lambda meta: f'"\n{meta.name}', total=rk.Quota(max_workers=1))
    manager.add(noting := Noting(wait), fairness=by_name)
    async with running(manager):
        await eventually(lambda: noting.passes)
        busy = await port.scrape()
        may_go_on.set()
        await manager.wait_settled()
        idle = await port.scrape()
    assert len({one.labels["group"] for one in busy if "group" in one.labels}) == 21
    for name in (
        "reconcilekit_group_depth",
        "reconcilekit_group_throttled_objects",
        "workqueue_depth",
    ):
        assert busy(name) == 59
    assert busy("reconcilekit_group_active_workers") == 1
    assert not [one for one in idle if "group" in one.labels]
    assert len(runtime_of(manager).histories["gadget"]._history) <= 22


async def test_a_watch_that_fails_shows_as_down(new_manager, port, proxy):
    async def watches(state):
        return (await port.scrape())("reconcilekit_watches", state=state)

    manager = new_manager(http=port.address, kubeconfig=proxy.kubeconfig)
    manager.add(Noting())
    async with running(manager):
        proxy.refuse()
        await eventually(lambda: watches("down"))
        assert (await port.scrape())("reconcilekit_watch_errors_total") >= 1
        proxy.heal()
        await eventually(lambda: watches("up"))


async def test_a_pass_that_blocks_the_loop_is_named_with_its_line(
    client, namespace, new_manager, port, capsys, monkeypatch
):
    monkeypatch.setattr(watchdog, "BLOCKED_SECONDS", 0.2)
    log = []

    async def block(obj, ctx):
        while "blocking the event loop" not in "".join(log) and len(log) < 100:
            time.sleep(0.3), log.append(capsys.readouterr().err)

    await client.create(gadget(namespace))
    manager = new_manager(http=port.address)
    manager.add(Noting(block))
    async with running(manager):
        await manager.wait_settled()
        assert (await port.scrape())("reconcilekit_event_loop_lag_seconds_sum") > 0.2
    [warning] = [line for line in "".join(log).splitlines() if "blocking" in line]
    assert f"{__file__}:{block.__code__.co_firstlineno + 2} in block" in warning
    assert f'"controller": "gadget", "key": "{namespace}/one"' in warning
