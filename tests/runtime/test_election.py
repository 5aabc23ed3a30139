import contextlib
import threading
import time

import anyio
import pytest
from kubernetes_asyncio.client import V1Lease

import reconcilekit as rk
from reconcilekit.cache import reflector
from reconcilekit.runtime.debug.inspection import explain
from reconcilekit.runtime.manager import runtime_of
from tests.support.gadgets import Gadget, Noting, gadget
from tests.support.looking import Port
from tests.support.replicas import has_passed, replicas_of
from tests.support.waiting import eventually


@pytest.fixture
def election(new_manager, namespace):
    def start(duration=3):
        common = {"lease_namespace": namespace, "lease_duration": duration}
        return replicas_of(new_manager, leader_election="gadgets", **common)

    return start


@pytest.fixture
def put_lease(client, namespace):
    async def put(**spec):
        metadata = {"name": "gadgets", "namespace": namespace}
        lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
        await client.apply(lease | {"spec": spec})

    return put


async def test_a_standby_is_warm_and_idle_and_takes_over_when_the_leader_stops(
    client, namespace, election, put_lease, proxy
):
    await put_lease(holderIdentity="", leaseTransitions=4)
    await client.create(gadget(namespace))
    # So long that only a handover, and no expiry, can end the test.
    async with election(duration=600) as replicas:
        leader = await replicas.start(Noting())
        await eventually(lambda: leader.reconciler.passes)
        standby = await replicas.start(Noting(), kubeconfig=proxy.kubeconfig)
        await client.create(gadget(namespace, "two"))
        await eventually(lambda: standby.stored("Gadget") == {"one", "two"})
        assert standby.is_ready
        assert not standby.reconciler.passes
        assert not proxy.seen(where=lambda request: request.method != "GET")

        await leader.stop()
        await eventually(lambda: len(standby.reconciler.passes) == 2)
        assert standby.reconciler.causes == [rk.Cause.INITIAL] * 2
        assert len(proxy.seen(path="/gadgets", watch=False, where=is_list)) == 1
        spec = (await client.get(V1Lease, "gadgets", namespace=namespace)).spec
        assert spec.holder_identity.startswith("pod-1_")
        assert (spec.lease_transitions, spec.lease_duration_seconds) == (6, 600)


def is_list(request):
    return "runtime.example.com" in request.path


async def test_a_standby_shows_no_queue_depth_until_it_leads(
    client, namespace, election, put_lease
):
    async def never_end(obj, ctx):
        await anyio.sleep_forever()

    async def depth_and_adds():
        total = await port.scrape()
        return total("workqueue_depth"), total("workqueue_adds_total")

    port = Port()
    await put_lease(holderIdentity="another", leaseDurationSeconds=600)
    for name in ("a", "b"):
        await client.create(gadget(namespace, name))
    async with election() as replicas:
        standby = await replicas.start(Noting(never_end), http=port.address)
        await client.create(gadget(namespace, "c"))
        await eventually(lambda: len(standby.stored("Gadget")) == 3)
        assert await depth_and_adds() == (0, 0)

        await put_lease(holderIdentity="")
        await eventually(lambda: standby.reconciler.passes)
        depth, adds = await depth_and_adds()
        assert (depth + len(standby.reconciler.passes), adds) == (3, 3)


async def test_stopping_a_standby_writes_nothing(client, namespace, election, put_lease, proxy):
    await put_lease(holderIdentity="a-go-program", leaseDurationSeconds=600)
    await client.create(gadget(namespace))
    async with election() as replicas:
        standby = await replicas.start(Noting(), kubeconfig=proxy.kubeconfig)
        await standby.stop()
    assert not standby.reconciler.passes
    assert not proxy.seen(where=lambda request: request.method != "GET")


async def test_a_leader_whose_lease_is_taken_stops_and_stands_by(
    client, namespace, election, put_lease
):
    async def keep_asking(obj, ctx):
        return rk.Poll(after=0.01)

    await put_lease(holderIdentity="")
    await client.create(gadget(namespace))
    async with election() as replicas:
        leader = await replicas.start(Noting(keep_asking))
        await eventually(lambda: len(leader.reconciler.passes) > 2)
        await put_lease(holderIdentity="another", leaseDurationSeconds=600, leaseTransitions=9)
        await eventually(lambda: not leader.slots and leader.is_ready)
        leader.reconciler.passes.clear()
        await client.create(gadget(namespace, "two"))
        await leader.manager.wait_settled()
        assert not leader.reconciler.passes

        await put_lease(holderIdentity="", leaseTransitions=9)
        await eventually(lambda: set(leader.reconciler.names) == {"one", "two"})


async def test_a_blocked_event_loop_does_not_cost_the_lease(client, namespace, election, put_lease):
    finished = anyio.Event()

    async def block(obj, ctx):
        time.sleep(3.5)
        await anyio.lowlevel.checkpoint()
        await ctx.client.patch(obj, {"metadata": {"labels": {"still": "ours"}}})
        finished.set()

    await put_lease(holderIdentity="")
    await client.create(gadget(namespace))
    async with election() as replicas:
        leader = await replicas.start(Noting(block, when=rk.generation_changed))
        await eventually(finished.is_set)
        assert len(leader.reconciler.passes) == 1


async def test_one_swallowed_renewal_does_not_cost_the_lease(
    client, namespace, election, put_lease, proxy
):
    await put_lease(holderIdentity="")
    await client.create(gadget(namespace))
    async with election(duration=5) as replicas:
        leader = await replicas.start(Noting(), kubeconfig=proxy.kubeconfig)
        await eventually(lambda: leader.reconciler.passes)
        swallowed = proxy.stall(method="PUT", path="/leases/", times=1)
        await eventually(lambda: swallowed.hits)
        await has_passed(3.5, since=time.monotonic())
        assert leader.slots
        assert len(leader.reconciler.passes) == 1


async def test_a_missing_lease_namespace_or_permission_ends_the_start(new_manager, proxy):
    manager = new_manager(leader_election="gadgets", lease_namespace="nowhere")
    manager.add(Noting())
    with pytest.raises(rk.ApiError, match=r"no namespace nowhere.*--lease-namespace"):
        await manager.serve()

    proxy.answer(403, path="/leases")
    manager = new_manager(leader_election="gadgets", kubeconfig=proxy.kubeconfig)
    manager.add(Noting())
    with pytest.raises(rk.Forbidden, match="leases"):
        await manager.serve()


async def test_a_leader_that_is_cancelled_saves_its_statuses_first(
    client, namespace, election, put_lease
):
    async def stuck(obj, ctx):
        obj.status.note = "id-42"
        await anyio.sleep_forever()

    await put_lease(holderIdentity="")
    await client.create(gadget(namespace))
    async with election() as replicas:
        leader = await replicas.start(Noting(stuck))
        await eventually(lambda: leader.reconciler.passes)
    assert (await client.get(Gadget, "one", namespace=namespace)).status.note == "id-42"


class Members(rk.BatchReconciler[Gadget]):
    def __init__(self):
        self.calls = []

    def batch_key(self, obj):
        return "all"

    async def reconcile_batch(self, batch, ctx):
        self.calls.append((batch.key, sorted(obj.metadata.name for obj in batch.members())))


@pytest.mark.parametrize("status", [403, 503])
async def test_a_standby_whose_watch_was_failing_catches_up_before_its_first_call(
    client, namespace, election, put_lease, proxy, monkeypatch, status
):
    monkeypatch.setattr(reflector, "RETRY", rk.Backoff(first=3600, cap=3600))
    await put_lease(holderIdentity="")
    await client.create(gadget(namespace, "a"))
    async with election() as replicas:
        leader = await replicas.start(Members())
        standby = await replicas.start(Members(), kubeconfig=proxy.kubeconfig)
        proxy.end_watches(path="/gadgets", status=status)
        await eventually(lambda: not proxy.open_watches(path="/gadgets"))
        await client.create(gadget(namespace, "b"))
        await eventually(lambda: ("all", ["a", "b"]) in leader.reconciler.calls)
        await leader.stop()
        assert (await eventually(lambda: standby.reconciler.calls))[0] == ("all", ["a", "b"])


async def test_a_new_leaders_batch_has_the_namespaces_that_its_watch_had_missed(
    client, namespace, election, put_lease, proxy
):
    async def add_tenant(name):
        metadata = {"name": f"{namespace}-{name}", "labels": {"by": namespace}}
        await client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        await client.create(gadget(metadata["name"], name))

    scope = {"namespaces": None, "namespace_selector": {"by": namespace}}
    await put_lease(holderIdentity="")
    await add_tenant("a")
    async with election() as replicas:
        leader = await replicas.start(Members(), **scope)
        standby = await replicas.start(Members(), kubeconfig=proxy.kubeconfig, **scope)
        proxy.silence_watches_where(lambda request: request.path == "/api/v1/namespaces")
        await add_tenant("b")
        await eventually(lambda: ("all", ["a", "b"]) in leader.reconciler.calls)
        await leader.stop()
        assert (await eventually(lambda: standby.reconciler.calls))[0] == ("all", ["a", "b"])


async def test_a_batch_enqueued_from_the_lifespan_gets_its_call_on_winning(election, put_lease):
    class Sweeping(Members):
        @contextlib.asynccontextmanager
        async def lifespan(self):
            self.enqueue("orphaned")
            yield

    await put_lease(holderIdentity="")
    async with election() as replicas:
        leader = await replicas.start(Sweeping())
        assert await eventually(lambda: leader.reconciler.calls) == [("orphaned", [])]


async def test_after_a_lapse_a_thread_holds_up_only_its_own_object(
    client, namespace, election, put_lease, proxy
):
    may_return = threading.Event()

    async def block(obj, ctx):
        if obj.metadata.name == "one":
            await ctx.run_blocking(may_return.wait, 60)

    await put_lease(holderIdentity="")
    await client.create(gadget(namespace))
    async with election() as replicas:
        try:
            leader = await replicas.start(Noting(block), kubeconfig=proxy.kubeconfig)
            await eventually(lambda: leader.reconciler.passes)
            outage = proxy.answer(503, method="PUT", path="/leases")
            await eventually(lambda: not leader.slots)
            outage.release()
            await client.create(gadget(namespace, "two"))
            await eventually(lambda: leader.reconciler.names == ["one", "two"])
        finally:
            may_return.set()
        await eventually(lambda: leader.reconciler.names == ["one", "two", "one"])


async def test_a_released_hook_that_hangs_does_not_keep_the_lease(
    client, namespace, election, put_lease, capsys
):
    async def hang(keys):
        await anyio.sleep_forever()

    await put_lease(holderIdentity="")
    await client.create(gadget(namespace))
    async with election(duration=600) as replicas:
        leader = await replicas.start(Noting(released=hang), shutdown_grace=0.1)
        await eventually(lambda: leader.reconciler.passes)
        await leader.stop()
    assert not (await client.get(V1Lease, "gadgets", namespace=namespace)).spec.holder_identity
    assert "cancelled a `released` hook" in capsys.readouterr().err


async def test_a_leader_that_never_caught_up_leaves_no_marks(
    client, namespace, election, put_lease, proxy
):
    await put_lease(holderIdentity="another", leaseDurationSeconds=600, leaseTransitions=3)
    async with election() as replicas:
        brief = await replicas.start(Noting(), kubeconfig=proxy.kubeconfig)
        catching_up = proxy.stall(path=f"{namespace}/gadgets")
        await put_lease(holderIdentity="", leaseTransitions=3)
        await eventually(lambda: catching_up.hits)
        [explanation] = await explain(runtime_of(brief.manager), "gadget", rk.Key(namespace, "x"))
        assert explanation.state == "unknown"
        await brief.stop()
    lease = await client.get(V1Lease, "gadgets", namespace=namespace)
    assert not lease.spec.holder_identity
    assert lease.metadata.annotations == {"reconcilekit/state": ""}
