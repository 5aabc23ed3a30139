"""Replicas share the members, and hand them over."""

import contextlib

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reconcilekit as rk
from reconcilekit.coordination.formats import slot_of
from reconcilekit.runtime.fleet.assigner import OccupiedFirst
from reconcilekit.runtime.manager import runtime_of
from tests.support.gadgets import gadget
from tests.support.members import InFleet
from tests.support.replicas import Replica
from tests.support.waiting import eventually


@contextlib.asynccontextmanager
async def sharded(new_manager, namespace, new_reconciler, **sharding):
    replicas = []

    async def start():
        manager = new_manager(
            sharding=rk.Sharding(group="fleet", **{"by": rk.by_cluster, "slots": 64} | sharding),
            identity=f"pod-{len(replicas)}",
            lease_namespace=namespace,
            lease_duration=5,
        )
        manager.add(reconciler := new_reconciler(), in_fleet=True)
        replicas.append(replica := Replica(manager, reconciler))
        tasks.start_soon(replica.serve)
        await manager.wait_ready()
        return replica

    async with anyio.create_task_group() as tasks:
        yield start
        tasks.cancel_scope.cancel()


def held_by(replica):
    names = runtime_of(replica.manager).fleet.listings
    return {name for name in names if slot_of(name, 64) in replica.slots}


def connected(replica):
    return set(runtime_of(replica.manager).fleet.engagements)


@pytest.mark.parametrize(
    "assigner",
    [rk.Balanced(), rk.LoadAware(), rk.Ordinal(), rk.Pinned({"m1": "pod-1"})],
    ids=lambda one: type(one).__name__,
)
async def test_replicas_connect_only_to_their_own_members(
    member, namespace, new_manager, join, assigner
):
    names, active, overlaps = {f"m{number}" for number in range(1, 7)}, set(), []

    async def act(obj, ctx):
        if ctx.cluster in active:
            overlaps.append(ctx.cluster)
        active.add(ctx.cluster)
        try:
            await anyio.sleep(0.05)
        finally:
            active.discard(ctx.cluster)
        return rk.Poll(after=0.01)

    await member.create(gadget(namespace))
    for name in names:
        await join(name)
    async with sharded(new_manager, namespace, lambda: InFleet(act), assigner=assigner) as start:
        first = await start()
        await eventually(lambda: first.reconciler.clusters() == names)
        second = await start()
        await eventually(
            lambda: len(first.slots) + len(second.slots) == 64 and len(second.slots) >= 30
        )
        await eventually(lambda: connected(second) == names - connected(first) == held_by(second))
        moved = connected(second)
        await eventually(lambda: second.reconciler.clusters() == moved)
        assert {cluster for cluster, _ in first.reconciler.released_keys} == moved
        if isinstance(assigner, rk.Balanced | rk.LoadAware):
            assert len(moved) == 3
        if isinstance(assigner, rk.Pinned):
            assert "m1" in moved
        await first.stop()
        await eventually(lambda: second.reconciler.clusters() == names)
    assert overlaps == []


async def test_a_slot_that_is_gained_sees_its_last_holders_writes(
    member, member_proxy, namespace, new_manager, join
):
    """With another key than the cluster, both replicas watch the member, and a watch can lag."""
    names = [f"g{number}" for number in range(8)]
    for name in names:
        await member.create(gadget(namespace, name))
    await join("far", server=member_proxy.url)
    async with sharded(new_manager, namespace, InFleet, by=rk.by_object) as start:
        first, second = await start(), await start()
        await eventually(lambda: first.reconciler.passes and second.reconciler.passes)
        await eventually(lambda: len(first.slots) == len(second.slots) == 32)
        await second.manager.wait_settled()
        kept = {name for _, name, _ in second.reconciler.passes}
        member_proxy.hold_watches()
        for name in names:
            await member.patch(gadget(namespace, name), {"spec": {"size": 2}})
        await first.stop()
        gained = lambda: {(n, size) for _, n, size in second.reconciler.passes if n not in kept}  # noqa: E731
        await eventually(lambda: len(gained()) >= len(names) - len(kept))
        assert gained() == {(name, 2) for name in names if name not in kept} != set()


@given(
    st.sampled_from([rk.Balanced(), rk.LoadAware()]),
    st.frozensets(st.integers(0, 31)),
    st.integers(1, 6),
)
def test_a_new_replica_gets_an_even_share_of_the_members_and_then_nothing_moves(
    base, occupied, count
):
    assigner, plan, names = OccupiedFirst(base, occupied), {}, []
    for number in range(count):
        names = [*names, f"pod-{number}"]
        plan = assigner.assign(
            rk.Layout(members=names, slots=range(32), slot_count=32, current=plan)
        )
    shares = [sum(plan[slot] == name for slot in occupied) for name in names]
    assert max(shares) - min(shares) <= 1
    assert sorted(plan) == list(range(32))
    again = rk.Layout(members=names, slots=range(32), slot_count=32, current=plan)
    assert assigner.assign(again) == plan


@pytest.mark.parametrize(
    ("given_metadata", "key"),
    [
        ({"labels": {"reconcilekit/cluster": "eu-1"}}, "eu-1"),
        ({"annotations": {"reconcilekit/cluster": "arn:aws:eks/eu 1"}}, "arn:aws:eks/eu 1"),
        ({}, ""),
    ],
)
def test_an_object_at_home_says_which_member_it_belongs_with(given_metadata, key):
    assert rk.by_cluster(rk.ObjectMeta(name="one", namespace="a", **given_metadata)) == key
