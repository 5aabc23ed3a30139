"""One reconciler runs on the objects of every member, while members come, go and fail."""

import asyncio
import gc
import json
import os
import weakref

import anyio
import pytest
from kubernetes_asyncio.client import V1ConfigMap
from structlog.testing import capture_logs

import reconcilekit as rk
from reconcilekit.runtime.fleet.sync_turns import AT_ONCE_AT_AN_ADDRESS
from reconcilekit.runtime.manager import runtime_of
from reconcilekit.testing.servers import base64_of
from tests.support.gadgets import FINALIZER, NO_RETRIES, Fleet, Gadget, config_map, gadget, running
from tests.support.members import (
    InFleet,
    Secret,
    argo_cd_secret,
    cluster_api_secret,
    kubeconfig_of,
    member_secret,
    problem_of,
)
from tests.support.waiting import eventually


@pytest.fixture
def serve(new_manager):
    def start(reconciler, *, manager=None, **options):
        manager = manager or new_manager()
        manager.add(reconciler, in_fleet=True, **options)
        return running(manager)

    return start


async def test_each_object_is_served_in_its_own_cluster(
    client, member, namespace, control_plane, serve, join
):
    async def act(obj, ctx):
        await ctx.apply(config_map(namespace, cluster=ctx.cluster))
        ctx.event("Served", ctx.cluster)
        at_home = await ctx.client_for("").get(Gadget, "one")
        obj.status.note = f"{obj.spec.source} {at_home.spec.source}"

    await client.create(gadget(namespace, source="h"))
    await member.create(gadget(namespace, source="m"))
    await join("far")
    async with serve(reconciler := InFleet(act)) as manager:
        await manager.wait_settled()
        assert reconciler.clusters() == {"far"}
        await join("near", control_plane)
        await manager.wait_settled()

    event = rk.Untyped.of("events.k8s.io/v1", "Event")
    for name, there, note in [("far", member, "m h"), ("near", client, "h h")]:
        assert (await there.get(Gadget, "one", namespace=namespace)).status.note == note
        assert (await there.get(V1ConfigMap, "one", namespace=namespace)).data == {"cluster": name}
        assert {one["note"] for one in await there.list(event, namespace=namespace)} == {name}


async def test_all_three_formats_name_members(client, member, member_plane, namespace, serve):
    config = kubeconfig_of(member_plane)
    for secret in (
        member_secret(namespace, "mcr", config),
        cluster_api_secret(namespace, "capi", config),
        cluster_api_secret(namespace, "capi", "the authority's key", suffix="ca"),
        cluster_api_secret(namespace, "capi", config, suffix="user-kubeconfig"),
        argo_cd_secret(namespace, "argo", member_plane),
    ):
        await client.create(secret)
    await member.create(gadget(namespace))
    async with serve(reconciler := InFleet()) as manager:
        await manager.wait_settled()
        fleet = runtime_of(manager).fleet
        assert (list(fleet.listings), fleet.duplicates) == (["argo", "capi", "mcr"], [])
        cached = {
            e.key.name: e.body for one in fleet.provider.informers for e in one.store.entries()
        }
        assert b'"data"' not in cached["capi-ca"]
    assert reconciler.clusters() == {"argo", "capi", "mcr"}


async def test_argo_cds_namespaces_are_all_that_is_asked_for(
    client, member, member_plane, member_proxy, namespace, new_manager
):
    class OfFleets(rk.Reconciler[Fleet]):
        async def reconcile(self, obj, ctx):
            raise AssertionError

    await member_plane.install(Fleet)
    await member.create(gadget(namespace))
    where = {"server": member_proxy.url, "namespaces": f" {namespace}, other "}
    await client.create(argo_cd_secret(namespace, "argo", member_plane, **where))
    manager = new_manager(namespaces=None)
    manager.add(reconciler := InFleet(), in_fleet=True)
    manager.add(OfFleets(), in_fleet=True)
    async with running(manager):
        await manager.wait_settled()
    assert reconciler.passes == [("argo", "one", 1)]
    watched = {request.path.split("/")[-2] for request in member_proxy.seen(watch=True)}
    assert watched == {namespace, "other"}


async def test_failures_and_enqueue_tell_members_apart(member, namespace, serve, join):
    async def act(obj, ctx):
        if ctx.cluster == "b":
            raise rk.TerminalError("not here")

    await member.create(gadget(namespace))
    await join("a")
    await join("b")
    async with serve(reconciler := InFleet(act)) as manager:
        await manager.wait_settled()
        assert manager.failures() == {("gadget@b", rk.Key(namespace, "one")): "not here"}
        for cluster, woken in [("a", {"a"}), (None, {"a", "b"}), ("unknown", set())]:
            reconciler.passes.clear()
            reconciler.enqueue(rk.Key(namespace, "one"), cluster=cluster)
            await manager.wait_settled()
            assert reconciler.clusters() == woken


async def test_batches_are_per_member(client, member, namespace, serve, join):
    calls, released = set(), []

    class Batches(rk.BatchReconciler[Gadget]):
        def batch_key(self, obj):
            return "all"

        async def reconcile_batch(self, batch, ctx):
            calls.add((ctx.cluster, batch.key, len(batch.members())))

        async def released(self, keys, cluster=""):
            released.append((cluster, list(keys)))

    for name in ("one", "two"):
        await member.create(gadget(namespace, name))
    await join("a")
    await join("b")
    async with serve(Batches()) as manager:
        await manager.wait_settled()
        await client.delete(Secret, "a", namespace=namespace)
        await manager.wait_settled()
        assert (calls, released) == ({("a", "all", 2), ("b", "all", 2)}, [("a", ["all"])])


async def test_members_that_fail_at_the_start_delay_no_other(
    member, member_plane, member_proxy, namespace, serve, join, new_manager
):
    await member.create(gadget(namespace))
    stall = member_proxy.stall()
    certificate, key = map(base64_of, member_plane.client_certificate("nobody"))
    for number in range(6):
        await join(f"a-silent-{number}", server=member_proxy.url)
    await join("a-stranger", token="no such token")
    await join("a-forbidden", **{"client-certificate-data": certificate, "client-key-data": key})
    await join("live")
    manager = new_manager(timeout=600)
    async with serve(reconciler := InFleet(), manager=manager, workers=1):
        await eventually(lambda: reconciler.clusters() == {"live"})
        await eventually(lambda: "gadgets" in (problem_of(manager, "a-forbidden") or ""))
        assert await eventually(lambda: problem_of(manager, "a-stranger"))
        assert not any(runtime_of(manager).readiness().values())
        stall.release()
        await eventually(lambda: len(reconciler.clusters()) == 7)


async def test_a_member_is_served_once_it_has_the_crd(member, member_plane, namespace, serve, join):
    @rk.resource(group="late.example.com", version="v1")
    class Latecomer(rk.Resource):
        pass

    seen = []

    class Late(rk.Reconciler[Latecomer]):
        async def reconcile(self, obj, ctx):
            seen.append(ctx.cluster)

    await join("far")
    async with serve(Late()) as manager:
        await manager.wait_settled()
        assert "does not serve Latecomer" in problem_of(manager, "far")
        await member_plane.install(Latecomer)
        await member.create(Latecomer(metadata=rk.ObjectMeta(name="one", namespace=namespace)))
        await manager.wait_settled()
        assert (seen, problem_of(manager, "far")) == (["far"], "")


@pytest.mark.parametrize("fault", ["refuse", "stall", "overload"])
async def test_an_outage_holds_no_worker_and_loses_no_pass(
    client, member, member_proxy, control_plane, namespace, serve, join, new_manager, fault
):
    async def act(obj, ctx):
        await ctx.client.get(Gadget, obj.metadata.name, live=True)
        obj.status.observed_generation = obj.metadata.generation

    async def is_done(there, name, generation):
        obj = await there.get(Gadget, name, namespace=namespace)
        return obj.status.observed_generation == generation

    names = [f"g{number}" for number in range(4)]
    for name in names:
        await member.create(gadget(namespace, name))
    await client.create(gadget(namespace))
    await join("shaky", server=member_proxy.url)
    await join("live", control_plane)
    options = {"workers": 1, "lanes": rk.LanePolicy(seats=0), "backoff": NO_RETRIES}
    async with serve(
        reconciler := InFleet(act), manager=new_manager(timeout=1), **options
    ) as manager:
        await eventually(lambda: is_done(member, names[-1], 1))
        await manager.wait_settled()
        if fault == "overload":
            member_proxy.answer(429, retry_after=1)
        else:
            getattr(member_proxy, fault)()
        reconciler.passes.clear()
        for name in names:
            reconciler.enqueue(rk.Key(namespace, name), cluster="shaky")
        await client.patch(gadget(namespace), {"spec": {"size": 2}})
        await eventually(lambda: is_done(client, "one", 2), timeout=20)
        await eventually(
            lambda: len(runtime_of(manager).fleet.engagements["shaky"].objects.parked) == 4
        )
        assert sum(cluster == "shaky" for cluster, *_ in reconciler.passes) <= 1

        reconciler.passes.clear()
        member_proxy.heal()
        await eventually(lambda: {name for _, name, _ in reconciler.passes} >= set(names))
        await eventually(lambda: not manager.failures())


async def test_new_credentials_bring_no_new_list(
    member, member_plane, member_proxy, namespace, serve, join
):
    async def act(obj, ctx):
        obj.status.note = str(obj.spec.size)

    async def has_note(note):
        return (await member.get(Gadget, "one", namespace=namespace)).status.note == note

    def lists():
        return [one for one in member_proxy.seen(method="GET", watch=False) if "limit" in one.query]

    await member.create(gadget(namespace))
    await join("far", server=member_proxy.url)
    async with serve(InFleet(act)) as manager:
        await eventually(lambda: has_note("1"))
        before = lists()
        await join("far", server=member_proxy.url, token="expired")
        await eventually(lambda: problem_of(manager, "far"))
        member_proxy.end_watches()
        await member.patch(gadget(namespace), {"spec": {"size": 2}})
        await join("far", server=member_proxy.url)
        await eventually(lambda: has_note("2"))
        assert lists() == before != []


async def test_a_member_that_leaves_is_released_and_frees_all_it_had(
    client, member, namespace, serve, join
):
    hanging = set()

    class Finalizing(InFleet):
        finalizer = FINALIZER

        async def finalize(self, obj, ctx):
            raise AssertionError

    async def act(obj, ctx):
        if obj.metadata.name == "failing":
            raise rk.TransientError("not yet")
        try:
            hanging.add(obj.metadata.name)
            await anyio.sleep_forever()
        finally:
            hanging.clear()

    def held():
        return len(asyncio.all_tasks()), len(os.listdir("/proc/self/fd"))  # noqa: PTH208

    for name in ("failing", "hanging"):
        await member.create(gadget(namespace, name))
    async with serve(reconciler := Finalizing(act), backoff=NO_RETRIES) as manager:
        await client.list(Secret, namespace=namespace)  # It opens a connection of its own.
        fleet, before = runtime_of(manager).fleet, held()
        for _ in range(2):
            reconciler.released_keys.clear()
            await join("far")
            await eventually(lambda: hanging and manager.failures())
            store = weakref.ref(fleet.engagements["far"].objects.informers()[0].store)
            await client.delete(Secret, "far", namespace=namespace)
            await eventually(lambda: not fleet.engagements)
            assert sorted(reconciler.released_keys) == [("far", "failing"), ("far", "hanging")]
            assert (hanging, manager.failures()) == (set(), {})
            assert not runtime_of(manager).controllers[0].queue.key_queue.items
            await eventually(
                lambda: all(now <= then for now, then in zip(held(), before, strict=True))
            )
            await eventually(lambda: (gc.collect(), store())[1] is None, every=0.2)  # noqa: B023
    stored = await member.get(Gadget, "hanging", namespace=namespace)
    assert stored.metadata.finalizers == [FINALIZER]


async def test_a_broken_secret_stops_nothing_else(
    client, member, member_plane, namespace, serve, join
):
    await member.create(gadget(namespace))
    await join("good")
    await join("bad-pem", cluster={"certificate-authority-data": "bm90IFBFTQ=="})
    await client.create(member_secret(namespace, "bad-yaml", f"token: [{member_plane.token}"))
    await client.create(argo_cd_secret(namespace, "good", member_plane, namespaces="other"))
    with capture_logs() as logs:
        async with serve(reconciler := InFleet()) as manager:
            await manager.wait_settled()
            served = set(runtime_of(manager).fleet.engagements)
            await join("bad-pem")
            await eventually(lambda: "bad-pem" in reconciler.clusters())
    refusals = [one["error"] for one in logs if one["event"] == "refusing a cluster"]
    assert served == {"good"}
    assert len(refusals) == 3
    assert all(one.startswith(f"Secret {namespace}/") for one in refusals)
    assert member_plane.token not in repr(logs)


async def test_a_provider_of_ones_own(member, member_plane, namespace, serve, new_manager):
    lists = asyncio.Queue()

    class Provider:
        async def clusters(self, home):
            assert isinstance(home, rk.Client)
            while not isinstance(names := await lists.get(), Exception):
                path = member_plane.kubeconfig
                yield [rk.ClusterConfig(name=n, kubeconfig=path, labels={"n": n}) for n in names]
            raise names

    await member.create(gadget(namespace))
    for item in (["a", "ignored"], OSError("the inventory is away")):
        lists.put_nowait(item)
    manager = new_manager(fleet=rk.Fleet(provider=Provider(), selector="n!=ignored"))
    async with serve(reconciler := InFleet(), manager=manager):
        await eventually(lambda: reconciler.clusters() == {"a"} and lists.empty())
        lists.put_nowait(["b"])
        await eventually(lambda: reconciler.clusters() == {"a", "b"})
        await eventually(lambda: reconciler.released_keys == [("a", "one")])


@pytest.mark.parametrize(
    "cluster",
    [{"tls-server-name": ".localhost"}, {"server": "https://127.0.0.1\\:1"}],
    ids=["fails when it is used", "fails when it is loaded"],
)
async def test_an_address_that_cannot_be_used_stops_nothing_else(
    member, namespace, serve, join, cluster
):
    await member.create(gadget(namespace))
    await join("good")
    await join("typo", cluster=cluster)
    async with serve(reconciler := InFleet()) as manager:
        await manager.wait_settled()
        why = problem_of(manager, "typo") or runtime_of(manager).fleet.refusal_of("typo")
        assert (reconciler.clusters(), "Error)" in why) == ({"good"}, True)


async def test_a_plugin_that_is_slower_than_the_timeout_gets_to_finish(
    member, member_plane, namespace, serve, join, new_manager
):
    version = "client.authentication.k8s.io/v1"
    issued = json.dumps({"apiVersion": version, "status": {"token": member_plane.token}})
    arguments = ["-c", 'sleep 0.7; echo "$0"', issued]
    await member.create(gadget(namespace))
    await join("far", exec={"command": "sh", "apiVersion": version, "args": arguments})
    fleet = rk.Fleet(namespace=namespace, timeout=0.5, allow_exec=True)
    async with serve(reconciler := InFleet(), manager=new_manager(fleet=fleet)):
        await eventually(reconciler.clusters)


async def test_a_released_hook_that_hangs_does_not_hold_up_the_shutdown(
    client, member, namespace, serve, join
):
    has_begun, outcomes = anyio.Event(), []

    class Hanging(InFleet):
        async def released(self, keys, cluster=""):
            has_begun.set()
            await anyio.sleep(20)
            outcomes.append("waited for")

    await member.create(gadget(namespace))
    await join("far")
    async with serve(reconciler := Hanging()) as manager:
        await eventually(reconciler.clusters)
        await client.delete(Secret, "far", namespace=namespace)
        await has_begun.wait()
        manager.stop()
        await eventually(lambda: runtime_of(manager).has_ended)
    assert outcomes == []


@pytest.mark.parametrize("first_lists", ["answered", "failing"])
async def test_members_at_one_address_list_a_few_at_a_time_and_delay_no_other(
    member, member_proxy, namespace, serve, join, first_lists
):
    await member.create(gadget(namespace))
    sharing = {f"shared-{number}" for number in range(AT_ONCE_AT_AN_ADDRESS + 2)}
    for name in sharing:
        await join(name, server=member_proxy.url)
    lists = {"path": "/gadgets", "watch": False, "where": lambda one: one.path.endswith("gadgets")}
    slow = member_proxy.stall(**lists)
    async with serve(reconciler := InFleet()) as manager:
        await eventually(lambda: len(member_proxy.seen(**lists)) >= AT_ONCE_AT_AN_ADDRESS)
        await join("apart")
        await eventually(lambda: reconciler.clusters() == {"apart"})
        assert len(member_proxy.seen(**lists)) == AT_ONCE_AT_AN_ADDRESS

        if first_lists == "failing":
            outage = member_proxy.answer(500, **lists)
            slow.release()
            await eventually(lambda: all(problem_of(manager, name) for name in sharing))
            outage.release()
        else:
            slow.release()
        await eventually(lambda: reconciler.clusters() == {"apart", *sharing})
