import contextlib

import anyio
import pytest

import reconcilekit as rk
from reconcilekit.runtime.settings import Settings, from_environment
from tests.support.gadgets import Gadget, Noting, gadget, running
from tests.support.waiting import eventually


async def test_stop_drains_what_is_running_and_starts_nothing(client, namespace, new_manager):
    story, may_finish = [], anyio.Event()

    class Draining(Noting):
        @contextlib.asynccontextmanager
        async def lifespan(self):
            story.append("open")
            yield
            story.append("close")

    async def act(obj, ctx):
        story.append("begin")
        await may_finish.wait()
        obj.status.note = "finished"
        story.append("end")

    for name in "ab":
        await client.create(gadget(namespace, name))
    manager = new_manager()
    manager.add(Draining(act), workers=1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(manager.serve)
        await eventually(lambda: "begin" in story)
        manager.stop()
        may_finish.set()

    assert story == ["open", "begin", "end", "close"]
    assert (await client.get(Gadget, "a", namespace=namespace)).status.note == "finished"


@pytest.mark.parametrize("how", ["stop", "cancel"])
async def test_a_pass_cancelled_at_shutdown_keeps_its_status_and_is_no_failure(
    client, namespace, new_manager, how, capsys
):
    async def act(obj, ctx):
        obj.status.note = "id-42"
        await anyio.sleep_forever()

    await client.create(gadget(namespace))
    manager, noting = new_manager(shutdown_grace=0.05), Noting(act)
    manager.add(noting)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(manager.serve)
        await eventually(lambda: noting.passes)
        manager.stop() if how == "stop" else tasks.cancel_scope.cancel()

    assert (await client.get(Gadget, "one", namespace=namespace)).status.note == "id-42"
    assert not manager.failures()
    assert (f'"passes": ["{namespace}/one"]' in capsys.readouterr().err) == (how == "stop")


async def test_stop_ends_a_start_that_is_stuck(new_manager, proxy):
    manager = new_manager(kubeconfig=proxy.kubeconfig)
    manager.add(Noting())
    stalled = proxy.stall(path="gadgets")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(manager.serve)
        await eventually(lambda: stalled.hits)
        manager.stop()

    with pytest.raises(RuntimeError, match="stopped"):
        await manager.wait_ready()


async def test_a_lifespan_that_fails_ends_the_manager_with_its_error(new_manager):
    class Broken(Noting):
        @contextlib.asynccontextmanager
        async def lifespan(self):
            raise ConnectionError("no database")
            yield

    manager = new_manager()
    manager.add(Broken())
    with pytest.raises(ConnectionError, match="no database"):
        await manager.serve()


async def test_two_managers_share_a_process(client, namespace, new_manager):
    reconcilers = {color: Noting() for color in ("red", "blue")}
    async with contextlib.AsyncExitStack() as stack:
        for color, noting in reconcilers.items():
            manager = new_manager(selector={"color": color})
            manager.add(noting)
            await stack.enter_async_context(running(manager))
        for color in reconcilers:
            await client.create(gadget(namespace, color, labels={"color": color}))
        await eventually(lambda: all(noting.passes for noting in reconcilers.values()))

    assert [noting.names for noting in reconcilers.values()] == [["red"], ["blue"]]


async def test_a_missing_permission_is_named_at_the_start(control_plane, new_manager):
    manager = new_manager(kubeconfig=control_plane.kubeconfig_for("nobody"))
    manager.add(Noting())
    with pytest.raises(rk.Forbidden, match="list gadgets"):
        await manager.serve()


async def test_a_missing_crd_comes_with_the_command_that_installs_it(new_manager):
    @rk.resource(group="absent.example.com", version="v1")
    class Absent(rk.Resource):
        pass

    manager = new_manager()
    manager.add(Noting(owns=(Absent,)))
    with pytest.raises(rk.KindNotServed, match=r"Absent.*the project that defines it"):
        await manager.serve()


def test_a_flag_beats_a_variable_beats_code():
    code = Settings(namespaces=("code",), selector="by=code", context="code")
    variables = {"RECONCILEKIT_NAMESPACE": "a, b", "RECONCILEKIT_SELECTOR": "by=variable"}

    settings = Settings(selector="by=flag").over(from_environment(variables)).over(code)

    assert settings == Settings(namespaces=("a", "b"), selector="by=flag", context="code")


def test_a_bad_variable_is_refused_by_name():
    with pytest.raises(rk.SetupError, match="RECONCILEKIT_NAMESPACE: 'Team_A'"):
        from_environment({"RECONCILEKIT_NAMESPACE": "Team_A"})
