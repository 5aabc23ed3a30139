import time

import anyio
import pytest
from kubernetes_asyncio.client import V1Lease

import reconcilekit as rk
from tests.support.gadgets import Gadget, Noting, gadget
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
        swallowed = proxy.stall(method="PATCH", path="/leases/", times=1)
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
