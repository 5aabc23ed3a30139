import contextlib
import os
import subprocess
import sys

import anyio
import prometheus_client
import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1ObjectMeta, V1Secret

import reconcilekit as rk
from reconcilekit.runtime.manager import spec_of
from tests.support.gadgets import FINALIZER, NO_RETRIES, Gadget, Noting, gadget
from tests.test_docs import ROOT, blocks


class Marker(rk.Reconciler[Gadget]):
    async def reconcile(self, obj, ctx):
        passes.inc()
        await manager.client.get(Gadget, obj.metadata.name, namespace=obj.metadata.namespace)
        if obj.spec.size == 1:
            generation = obj.metadata.generation
            rk.set_condition(
                obj.status.conditions, "Ready", True, reason="Ok", observed_generation=generation
            )


# As a module for production has it. None of these settings could work in a test.
manager = rk.Manager(namespaces=["prod"], leader_election="marker", context="prod")
manager.add(Marker())
passes = prometheus_client.Counter("marker_passes", "Passes.", registry=manager.registry)


@pytest.fixture
async def one(rk_control_plane, rk_client):
    await rk_control_plane.install(Gadget)
    return await rk_client.create(gadget(""))


async def test_a_modules_manager_runs_again_and_again(rk_run, rk_client):
    for name in ("first", "second"):
        async with rk_run(manager) as operator:
            created = await rk_client.create(gadget("", name))
            ready = await operator.wait_for(created, condition="Ready")
            assert ready.status.conditions[0].reason == "Ok"
            assert manager.registry.get_sample_value("marker_passes_total") > 0
            with pytest.raises(rk.SetupError, match="already running"):
                await rk_run(manager).__aenter__()
    assert spec_of(manager).settings.namespaces == ("prod",)


async def test_an_operator_sees_only_its_tests_namespace_and_plane(
    rk_run, rk_client, one, control_plane
):
    async def read_with_a_client_of_its_own(obj, ctx):
        async with rk.Client.connect() as own:
            obj.status.note = own._rest.connection.server

    await rk_client.create(gadget(control_plane.create_namespace(), "other"))
    async with rk_run(reconciler := Noting(read_with_a_client_of_its_own)) as operator:
        await operator.settle()
    assert set(reconciler.names) == {"one"}
    assert (await rk_client.get(Gadget, "one")).status.note == control_plane.url


async def test_an_operator_can_be_given_other_namespaces(rk_run, rk_client, one, control_plane):
    other = control_plane.create_namespace()
    await rk_client.create(gadget(other, "other"))
    async with rk_run(reconciler := Noting(), namespaces=[other]) as operator:
        await operator.wait_for(Gadget, "other", namespace=other)
        await operator.settle()
    assert set(reconciler.names) == {"other"}


async def test_an_operator_can_be_given_all_namespaces(rk_run, rk_client, one, control_plane):
    label = {"only": one.metadata.uid}
    await rk_client.patch(one, {"metadata": {"labels": label}})
    await rk_client.create(gadget(control_plane.create_namespace(), "other", labels=label))
    narrow = rk.Manager(namespaces=["prod"], selector=label)
    narrow.add(reconciler := Noting())
    async with rk_run(narrow, all_namespaces=True) as operator:
        await operator.settle()
    assert set(reconciler.names) == {"one", "other"}


async def test_a_pytest_failure_in_a_pass_is_not_retried_away(rk_run, one):
    async def fail(obj, ctx):
        pytest.fail("as pytest-timeout's alarm does")

    with pytest.raises(pytest.fail.Exception, match="alarm"):
        async with rk_run(Noting(fail)):
            await anyio.sleep_forever()


async def test_a_condition_from_before_an_edit_does_not_count(rk_run, rk_client, one):
    async with rk_run(manager) as operator:
        await operator.wait_for(one, condition="Ready", until=lambda it: it.spec.size == 1)
        await rk_client.patch(one, {"spec": {"size": 2}})
        for wish in ({"condition": "Ready"}, {"until": lambda it: it.spec.size == 1}):
            with pytest.raises(AssertionError, match="did not"):
                await operator.wait_for(one, timeout=0, **wish)
        with pytest.raises(rk.SetupError, match="Ready=False"):
            await operator.wait_for(one, condition="Ready=maybe")
        with pytest.raises(AssertionError, match="did not go"):
            await operator.wait_gone(one, timeout=0)
        await rk_client.delete(one)
        await operator.wait_gone(one)


async def test_a_timeout_shows_the_object_the_queue_and_the_last_error(rk_run, one):
    async def fail(obj, ctx):
        obj.status.note = "tried"
        raise ValueError("no disk\x1b[2J")

    failing = rk.Manager()
    failing.add(Noting(fail), backoff=NO_RETRIES)
    async with rk_run(failing) as operator:
        await operator.wait_for(one, until=lambda _: failing.failures())
        for wait in (
            operator.wait_for(one, condition="Ready", timeout=0),
            operator.settle(timeout=0),
        ):
            with pytest.raises(AssertionError) as timeout:
                await wait
            for part in ("note: tried", "is backing off", "Last error: ValueError: no disk"):
                assert part in str(timeout.value)
            assert "\x1b" not in str(timeout.value)
        with pytest.raises(AssertionError, match=r"(?s)does not exist.*no disk"):
            await operator.wait_for(V1ConfigMap, "child", timeout=0)


async def test_a_timeout_hides_a_secrets_data(rk_run, rk_client):
    metadata = V1ObjectMeta(name="key", annotations={"copy": "aHVzaA=="})
    secret = await rk_client.create(V1Secret(metadata=metadata, data={"token": "aHVzaA=="}))
    async with rk_run(Noting()) as operator:
        with pytest.raises(AssertionError, match="token") as timeout:
            await operator.wait_for(secret, until=lambda _: False, timeout=0)
    assert "aHVzaA" not in str(timeout.value)


async def test_settling_with_a_failure_fails_unless_that_is_allowed(rk_run, one):
    async def halt(obj, ctx):
        raise rk.TerminalError("too big")

    async with rk_run(Noting(halt)) as operator:
        await operator.settle(allow_failures=True)
        with pytest.raises(AssertionError, match="one: too big"):
            await operator.settle()


async def test_a_failed_start_raises_its_reason_and_a_failed_test_still_cleans_up(rk_run):
    closed = []

    @contextlib.asynccontextmanager
    async def lifespan():
        yield
        await anyio.sleep(0)
        closed.append(True)

    with pytest.raises(rk.KindNotServed):
        async with rk_run(Noting(owns=(rk.Untyped.of("absent.example.com/v1", "Nothing"),))):
            pass
    with pytest.raises(ZeroDivisionError):
        async with rk_run(Noting(lifespan=lifespan)):
            raise ZeroDivisionError
    assert closed


async def test_a_pass_by_hand_is_one_whole_pass_on_one_object(rk_reconcile, rk_client, one):
    class Stepper(Noting):
        owns = (V1ConfigMap,)
        finalizer = FINALIZER

        async def finalize(self, obj, ctx): ...

    async def step(obj, ctx):
        obj.status.note = (obj.status.note or "") + "x"
        await ctx.apply(V1ConfigMap(metadata=V1ObjectMeta(name="child")))
        return rk.Requeue()

    other = await rk_client.create(gadget("", "another"))
    stepper = Stepper(step)
    for note in ("x", "xx"):
        assert await rk_reconcile(stepper, one) == rk.Requeue()
        assert (await rk_client.get(Gadget, "one")).status.note == note
    assert stepper.names == ["one", "one"]
    assert await rk_client.get(Gadget, "another") == other

    await rk_client.delete(one)
    assert (await rk_client.get(Gadget, "one")).metadata.finalizers == [FINALIZER]
    assert await rk_reconcile(stepper, one) is None
    with pytest.raises(rk.NotFound):
        await rk_reconcile(stepper, one)


async def test_a_pass_by_hand_raises_what_it_raised(rk_reconcile, one):
    async def fail(obj, ctx):
        raise rk.Conflict("somebody else wrote first")

    with pytest.raises(rk.Conflict):
        await rk_reconcile(Noting(fail), one)
    selective = rk.Manager(selector="tier=web")
    selective.add(Noting())
    with pytest.raises(AssertionError, match="outside the selector"):
        await rk_reconcile(selective, one)


async def test_a_call_by_hand_has_one_object_due_among_its_members(rk_reconcile, rk_client, one):
    calls = []

    class Together(rk.BatchReconciler[Gadget]):
        finalizer = FINALIZER

        def batch_key(self, obj):
            return "all"

        async def reconcile_batch(self, batch, ctx):
            calls.append((len(batch.due), len(batch.members())))
            return {rk.Key.of(obj): rk.Poll(after=obj.spec.size) for obj in batch.members()}

    await rk_client.create(gadget("", "another", size=7))
    assert await rk_reconcile(Together(), one) == rk.Poll(after=1)
    assert calls == [(1, 2)]


def run_pytest(folder, test):
    (folder / "pytest.ini").write_text("[pytest]\nasyncio_default_fixture_loop_scope = function")
    (folder / "test_it.py").write_text(test)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "pytest_reconcilekit", "-Werror"],
        cwd=folder,
        env={**os.environ, "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_run_that_does_not_use_the_plugin_imports_nothing_of_the_library(tmp_path):
    test = """
import sys

def test_it(request):
    assert "pytest_reconcilekit" in sys.modules
    assert not {"reconcilekit", "aiohttp", "msgspec", "structlog"} & set(sys.modules)
    assert not [name for name in request.fixturenames if "rk_" in name]
"""
    assert "1 passed" in run_pytest(tmp_path, test)


def test_the_docs_tests_pass_and_so_do_those_under_anyio_or_strict_asyncio(tmp_path):
    """In one run, since each run starts a control plane."""
    tutorial, testing = ROOT / "docs/tutorial.md", ROOT / "docs/testing.md"
    (tmp_path / "greeting.py").write_text("".join(blocks(tutorial, "python")))
    (tmp_path / "test_greeting.py").write_text(next(blocks(tutorial, "py")))
    tests = [block for block in blocks(testing, "python") if "def test_" in block]
    (tmp_path / "test_notes.py").write_text("".join(tests))
    (tmp_path / "test_seals.py").write_text("".join(blocks(ROOT / "docs/importing.md", "python")))
    test = """
import pytest
import reconcilekit as rk
from kubernetes_asyncio.client import V1ConfigMap, V1ObjectMeta

@pytest.fixture
def client():
    return "mine"

@pytest.fixture
def anyio_backend():
    return "asyncio"

class Polling(rk.Reconciler[V1ConfigMap]):
    async def reconcile(self, obj, ctx):
        return rk.Poll(after=5)

async def check(rk_client, rk_reconcile, rk_proxy):
    obj = await rk_client.create(V1ConfigMap(metadata=V1ObjectMeta(name="one")))
    assert await rk_reconcile(Polling(), obj) == rk.Poll(after=5)
    async with rk.Client.connect(kubeconfig=rk_proxy.kubeconfig) as proxied:
        assert await proxied.get(V1ConfigMap, "one", namespace=obj.metadata.namespace) == obj

@pytest.mark.anyio
async def test_anyio(rk_client, rk_reconcile, rk_proxy, client):
    await check(rk_client, rk_reconcile, rk_proxy)

@pytest.mark.asyncio
async def test_asyncio(rk_client, rk_reconcile, rk_proxy, client):
    await check(rk_client, rk_reconcile, rk_proxy)
"""
    assert "7 passed" in run_pytest(tmp_path, test)


async def test_a_crd_that_a_test_has_deleted_is_installed_again(rk_control_plane, rk_client):
    @rk.resource(group="plugin.example.com", version="v1")
    class Fleeting(rk.Resource): ...

    await rk_control_plane.install(Fleeting)
    rk_control_plane.kubectl("delete", "crd", "fleetings.plugin.example.com")
    await rk_control_plane.install(Fleeting)
    assert await rk_client.list(Fleeting) == []
