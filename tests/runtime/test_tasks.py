import anyio
import pytest
from structlog.testing import capture_logs

import reconcilekit as rk
from reconcilekit.concurrency import background_tasks
from reconcilekit.runtime import tasks as tasks_module
from reconcilekit.runtime.manager import runtime_of
from tests.support.gadgets import Gadget, Noting, gadget, running
from tests.support.waiting import eventually


class Sweepers:
    """One task for several replicas. Each run ends only when the test lets it."""

    def __init__(self):
        self.events, self.clients, self.may_end = [], {}, anyio.Event()

    def of(self, replica):
        async def sweep(client):
            self.clients[replica] = client
            self.events.append(f"{replica} starts")
            try:
                await anyio.sleep_forever()
            finally:
                self.events.append(f"{replica} is cancelled")
                with anyio.move_on_after(30, shield=True):
                    await self.may_end.wait()
                self.events.append(f"{replica} ends")

        return sweep

    async def wait_for(self, event):
        await eventually(lambda: event in self.events)


@pytest.fixture
def put_lease(client, namespace):
    async def put(holder):
        metadata = {"name": "tasks", "namespace": namespace}
        lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
        spec = {"holderIdentity": holder, "leaseDurationSeconds": 600, "leaseTransitions": 1}
        await client.apply(lease | {"spec": spec}, force=True)

    return put


@pytest.mark.parametrize(
    "way",
    [
        {"leader_election": "tasks"},
        {"sharding": rk.Sharding(group="tasks", slots=4, assigner=rk.Ordinal())},
    ],
    ids=["election", "shards"],
)
async def test_a_leaders_task_has_ended_before_the_next_replica_starts_it(
    way, new_manager, namespace, put_lease, monkeypatch
):
    monkeypatch.setattr(tasks_module, "SLOW_END_SECONDS", 0.7)
    sweepers, everywhere, managers = Sweepers(), [], []

    async def start(name):
        async def note(client):
            everywhere.append(name)

        manager = new_manager(identity=name, lease_namespace=namespace, lease_duration=3, **way)
        manager.add(Noting())
        manager.add_task(sweepers.of(name))
        manager.add_task(note, need_leader_election=False)
        managers.append(manager)
        serving.start_soon(manager.serve)
        await eventually(lambda: name in everywhere)

    await put_lease("")
    with capture_logs() as logs:
        async with background_tasks() as serving:
            await start("pod-1")
            await sweepers.wait_for("pod-1 starts")
            # In a shard group, this one's joining is what moves the first slot.
            await start("pod-0")
            if "leader_election" in way:
                managers[0].stop()
            await eventually(lambda: any("has not ended" in one["event"] for one in logs))
            assert runtime_of(managers[0]).handover.holds(0)
            # It is still the leader, so its cleanup can write.
            await sweepers.clients["pod-1"].create(gadget(namespace))
            sweepers.may_end.set()
            await sweepers.wait_for("pod-0 starts")
            assert sweepers.events == [
                "pod-1 starts",
                "pod-1 is cancelled",
                "pod-1 ends",
                "pod-0 starts",
            ]
            if "sharding" in way:
                with pytest.raises(rk.ApiError, match="no longer the leader"):
                    await sweepers.clients["pod-1"].create(gadget(namespace, "late"))
    assert everywhere == ["pod-1", "pod-0"]


async def test_a_lost_lease_cancels_and_fences_a_task_and_a_regained_one_restarts_it(
    new_manager, namespace, client, put_lease
):
    sweepers, reconciler = Sweepers(), Noting()
    manager = new_manager(leader_election="tasks", lease_namespace=namespace, lease_duration=3)
    manager.add(reconciler)
    manager.add_task(sweepers.of("it"))
    await put_lease("")
    async with running(manager):
        await sweepers.wait_for("it starts")
        await put_lease("another")
        await sweepers.wait_for("it is cancelled")
        await put_lease("")
        # A task that is slow to end holds up neither the passes, nor does it get its writes back.
        await client.create(gadget(namespace))
        await eventually(lambda: reconciler.passes)
        with pytest.raises(rk.ApiError, match="no longer the leader"):
            await sweepers.clients["it"].delete(Gadget, "one", namespace=namespace)
        sweepers.may_end.set()
        await eventually(lambda: len(sweepers.events) == 4)
        assert sweepers.events == ["it starts", "it is cancelled", "it ends", "it starts"]
        await sweepers.clients["it"].delete(Gadget, "one", namespace=namespace)


async def test_a_failure_is_told_of_and_retried_until_the_task_returns(new_manager, monkeypatch):
    monkeypatch.setattr(tasks_module, "BACKOFF", rk.Backoff(first=0.01))
    errors, may_return = [SystemExit(3), OSError("disk")], anyio.Event()

    async def flaky(client):
        if errors:
            raise errors.pop(0)
        await may_return.wait()

    def sample(name):
        return manager.registry.get_sample_value(f"reconcilekit_task_{name}", {"task": "flaky"})

    manager = new_manager()
    manager.add_task(flaky)
    with capture_logs() as logs:
        async with running(manager):
            await eventually(lambda: sample("errors_total") == 2 and sample("running") == 1)
            assert manager.failures() == {("task", rk.Key("", "flaky")): "OSError: disk"}
            may_return.set()
            await eventually(lambda: not manager.failures())
            assert sample("running") == 0
    events = [one["event"] for one in logs if one.get("task") == "flaky"]
    assert (events.count("starting a task"), events.count("a task failed")) == (3, 2)


async def test_a_terminal_error_ends_the_manager(new_manager):
    async def doomed(client):
        raise rk.TerminalError("no licence")

    manager = new_manager()
    manager.add(Noting())
    manager.add_task(doomed)
    with pytest.raises(rk.TerminalError, match="no licence"):
        await manager.serve()


async def test_the_test_kit_runs_tasks_but_not_for_one_pass_and_opens_no_port(
    rk_run, rk_reconcile, client, namespace, tmp_path
):
    runs = []

    async def broken(client):
        runs.append(None)
        raise OSError("disk")

    # It could not start with this folder, which is empty.
    manager = rk.Manager(metrics_address="127.0.0.1:0", metrics_cert_dir=tmp_path)
    manager.add(Noting())
    manager.add_task(broken)
    await rk_reconcile(manager, await client.create(gadget(namespace)))
    assert not runs
    async with rk_run(manager) as operator:
        await eventually(manager.failures)
        with pytest.raises(AssertionError, match="task broken: OSError: disk"):
            await operator.settle()


def test_a_task_that_cannot_work_is_refused():
    async def sweep(client): ...

    async def without_client(): ...

    def blocking(client): ...

    (manager := rk.Manager()).add_task(sweep)
    manager.add_task(lambda client: sweep(client), name="wrapped")
    for task, options, told in [
        (sweep, {}, "Two tasks are named 'sweep'"),
        (blocking, {}, "blocking must be an `async def`"),
        (without_client, {}, "client: rk.Client.*must take the client"),
        (lambda client, more: None, {}, "no other argument"),
        (None, {}, "without calling it"),
        (sweep, {"name": ""}, "cannot name a task"),
        (sweep, {"name": "b", "permissions": ["pods"]}, "list of rk.Permission"),
    ]:
        with pytest.raises(rk.SetupError, match=told):
            manager.add_task(task, **options)
