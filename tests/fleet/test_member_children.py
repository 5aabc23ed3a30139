"""An object at home has children in members. The example shows it on separate control planes."""

import contextlib
import json

import anyio
import pytest
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from examples.config_copy import ConfigCopy, ConfigCopyReconciler, ConfigCopySpec
from reconcilekit.runtime.manager import runtime_of
from reconcilekit.testing import ControlPlane
from reconcilekit.testing.servers import base64_of
from tests.support.gadgets import (
    FINALIZER,
    NO_RETRIES,
    Gadget,
    Noting,
    config_map,
    gadget,
    running,
)
from tests.support.members import Secret, argo_cd_secret, kubeconfig_of, member_secret, problem_of
from tests.support.proxy import SpyProxy
from tests.support.replicas import replicas_of
from tests.support.waiting import eventually

Event = rk.Untyped.of("events.k8s.io/v1", "Event")


async def test_the_example_through_an_outage_new_credentials_removal_and_return(
    client, member, member_plane, member_proxy, control_plane, namespace, new_manager
):
    async def join(name, plane, region="eu", **options):
        config = kubeconfig_of(plane, **options)
        await client.apply(member_secret(namespace, name, config, region=region))

    async def reports(**wanted):
        async def states():
            copy = await client.get(ConfigCopy, "it", namespace=namespace)
            return {one.name: one.state for one in copy.status.clusters} == wanted

        await eventually(states)

    async def holds(there, value):
        async def has_it():
            found = await there.get_or_none(V1ConfigMap, "limits", namespace=namespace)
            return (found and found.data["value"]) == value

        await eventually(has_it)

    async def set_value(value):
        await client.apply(config_map(namespace, "limits", value=value))

    await control_plane.install(ConfigCopy)
    manager = new_manager()
    manager.add(ConfigCopyReconciler())
    async with (
        ControlPlane() as other_plane,
        rk.Client.connect(kubeconfig=other_plane.kubeconfig) as other,
        running(manager),
    ):
        other_plane.kubectl("create", "namespace", namespace)
        await join("paris", member_plane, server=member_proxy.url)
        await join("ohio", other_plane, "us")
        await set_value("1")
        spec = ConfigCopySpec("limits", {"region": "eu"})
        copy = ConfigCopy(metadata=rk.ObjectMeta(name="it", namespace=namespace), spec=spec)
        await client.create(copy)
        await reports(paris="Copied")
        await holds(member, "1")
        assert list(runtime_of(manager).fleet.engagements) == ["paris"]

        await join("ohio", other_plane)  # A new label makes the selector pick it.
        await reports(ohio="Copied", paris="Copied")
        await other.patch(config_map(namespace, "limits"), {"data": {"value": "drift"}})
        await holds(other, "1")

        member_proxy.refuse()
        await reports(ohio="Copied", paris="Down")
        await set_value("2")
        await holds(other, "2")
        member_proxy.heal()
        await holds(member, "2")

        await join("ohio", other_plane, token="revoked")
        await reports(ohio="Down", paris="Copied")
        await set_value("3")
        pems = map(base64_of, other_plane.client_certificate("new", groups=["system:masters"]))
        user = dict(zip(("client-certificate-data", "client-key-data"), pems, strict=True))
        await join("ohio", other_plane, **user)
        await holds(other, "3")

        await client.delete(Secret, "ohio", namespace=namespace)
        await reports(paris="Copied")
        await eventually(lambda: reasons(client, namespace, "ClusterLeft", "ohio"))
        await set_value("4")
        await holds(member, "4")
        await holds(other, "3")
        await join("ohio", other_plane)
        await holds(other, "4")

        await join("ohio", other_plane, "us")
        await holds(other, None)
        await client.delete(copy)
        await holds(member, None)
        await eventually(lambda: is_gone(client, ConfigCopy, namespace, "it"))


async def reasons(client, namespace, reason, text):
    events = await client.list(Event, namespace=namespace)
    return [one for one in events if one["reason"] == reason and text in one["note"]]


async def is_gone(client, cls, namespace, name="one"):
    return await client.get_or_none(cls, name, namespace=namespace) is None


async def record_of(client, namespace):
    stored = await client.get(Gadget, "one", namespace=namespace)
    return stored.metadata.annotations.get(FINALIZER)


def placing(act=None):
    """Puts a ConfigMap into each member that the Gadget's `source` names."""

    async def place(obj, ctx):
        for cluster in (obj.spec.source or "").split():
            child = config_map(obj.metadata.namespace, f"{obj.metadata.name}-in-{cluster}")
            await ctx.apply(child, cluster=cluster)
        await ctx.prune()
        obj.status.observed_generation = obj.metadata.generation

    owns = (rk.Watch(V1ConfigMap, in_fleet=True),)
    return Noting(act or place, owns=owns, prunes=(V1ConfigMap,), finalizer=FINALIZER)


@pytest.fixture
def operate(new_manager):
    def start(reconciler=None, *, scope=None, **options):
        manager = new_manager(**scope or {})
        manager.add(reconciler or placing(), **options)
        return running(manager)

    return start


@pytest.fixture
def children(member, namespace):
    async def names():
        found = await member.list(V1ConfigMap, namespace=namespace)
        return {one.metadata.name for one in found} - {"kube-root-ca.crt"}

    return names


async def test_a_member_is_recorded_before_anything_is_written_there(
    client, member, member_proxy, namespace, operate, join
):
    await join("far", server=member_proxy.url)
    await client.create(gadget(namespace, source="far"))
    stall = member_proxy.stall(method="PATCH")
    async with operate():
        await eventually(lambda: stall.hits)
        assert await record_of(client, namespace) == '{"v":1,"clusters":["far"]}'
        stall.release()


async def test_a_restart_writes_nothing_and_a_child_in_a_member_no_longer_named_is_pruned(
    client, member_proxy, namespace, operate, join, children
):
    await join("a", server=member_proxy.url)
    await join("b", server=member_proxy.url)
    await client.create(gadget(namespace, source="a"))
    async with operate() as manager:
        await manager.wait_settled()
    member_proxy.requests.clear()
    async with operate() as manager:
        await manager.wait_settled()
    assert {one.method for one in member_proxy.requests} == {"GET"}

    await client.patch(gadget(namespace), {"spec": {"source": None}})
    async with operate() as manager:
        await manager.wait_settled()
        assert (await children(), await record_of(client, namespace)) == (set(), None)
        assert list(runtime_of(manager).fleet.engagements) == ["a"]


@pytest.mark.parametrize("ending", ["it is back", "it leaves"])
async def test_a_member_that_is_down_holds_the_finalizer_and_says_so(
    client, member_proxy, namespace, operate, join, children, ending
):
    await join("shaky", server=member_proxy.url)
    await client.create(gadget(namespace, source="shaky"))
    async with operate() as manager:
        await manager.wait_settled()
    member_proxy.refuse()
    await client.delete(gadget(namespace))
    async with operate(backoff=NO_RETRIES) as manager:
        await eventually(lambda: reasons(client, namespace, "ClusterUnavailable", "shaky"))
        await eventually(lambda: "shaky is down" in "".join(manager.failures().values()))
        assert not await is_gone(client, Gadget, namespace)
        if ending == "it is back":
            member_proxy.heal()
        else:
            await client.delete(Secret, "shaky", namespace=namespace)
            await eventually(lambda: reasons(client, namespace, "ClusterLeft", "shaky"))
        await eventually(lambda: is_gone(client, Gadget, namespace))
    assert await children() == (set() if ending == "it is back" else {"one-in-shaky"})


async def test_a_secret_that_breaks_lets_no_child_go(client, namespace, operate, join, children):
    await join("far")
    await client.create(gadget(namespace, source="far"))
    async with operate(backoff=NO_RETRIES) as manager:
        await manager.wait_settled()
        await client.apply(member_secret(namespace, "far", "not: a kubeconfig"))
        await eventually(lambda: "far is refused" in "".join(manager.failures().values()))
        await client.delete(gadget(namespace))
        await eventually(lambda: reasons(client, namespace, "ClusterUnavailable", "refused"))
        await join("far")
        await eventually(lambda: is_gone(client, Gadget, namespace))
    assert await children() == set()


async def test_the_wish_to_orphan_outlasts_an_outage_and_a_restart(
    client, member, member_proxy, namespace, operate, join
):
    await join("shaky", server=member_proxy.url)
    await client.create(gadget(namespace, source="shaky"))
    async with operate() as manager:
        await manager.wait_settled()
        member_proxy.refuse()
        await client.delete(gadget(namespace), propagation="Orphan")
        await eventually(lambda: reasons(client, namespace, "ClusterUnavailable", "deletion"))
        assert json.loads(await record_of(client, namespace))["orphan"] is True

    async def has_only_our_finalizer():
        stored = await client.get(Gadget, "one", namespace=namespace)
        return stored.metadata.finalizers == [FINALIZER]

    await client.patch(gadget(namespace), {"metadata": {"finalizers": [FINALIZER]}})
    await eventually(has_only_our_finalizer)
    member_proxy.heal()
    async with operate():
        await eventually(lambda: is_gone(client, Gadget, namespace))
    assert not (await member.get(V1ConfigMap, "one-in-shaky", namespace=namespace)).metadata.labels


@pytest.mark.parametrize("record", ["{oops", '{"v":2,"clusters":[]}'])
async def test_with_a_record_that_cannot_be_read_every_member_is_searched(
    client, namespace, operate, join, children, record
):
    await join("far")
    await client.create(gadget(namespace, source="far"))
    async with operate() as manager:
        await manager.wait_settled()
    await client.patch(gadget(namespace), {"metadata": {"annotations": {FINALIZER: record}}})
    await client.delete(gadget(namespace))
    async with operate():
        await eventually(lambda: is_gone(client, Gadget, namespace))
    assert await children() == set()


async def test_a_member_that_returns_in_mid_pass_loses_no_child(
    client, member_proxy, namespace, operate, join, children
):
    has_failed, may_go_on = anyio.Event(), anyio.Event()

    async def act(obj, ctx):
        try:
            await ctx.apply(config_map(namespace), cluster="shaky")
        except rk.ClusterUnavailable as error:
            if error.reason == "Down":
                has_failed.set()
                await may_go_on.wait()
        await ctx.prune()

    await join("shaky", server=member_proxy.url)
    await client.create(gadget(namespace))
    async with operate(placing(act)) as manager:
        await manager.wait_settled()
        member_proxy.refuse()
        await has_failed.wait()
        member_proxy.heal()
        await eventually(lambda: not runtime_of(manager).fleet.engagements["shaky"].problem)
        may_go_on.set()
        await manager.wait_settled()
    assert (await children(), member_proxy.seen(method="DELETE")) == ({"one"}, [])


async def test_what_cannot_be_a_child_is_refused_with_the_way_out(
    client, member, member_plane, namespace, operate
):
    errors = {}
    theirs = await member.create(gadget(namespace))  # A namesake of the owner.
    reference = {"apiVersion": "runtime.example.com/v1", "kind": "Gadget", "name": "one"}
    taken = config_map(namespace, "taken")
    taken["metadata"]["ownerReferences"] = [
        reference | {"uid": theirs.metadata.uid, "controller": True}
    ]
    await member.create(taken)
    attempts = {
        "taken": (config_map(namespace, "taken"), "far"),
        "elsewhere": (config_map("default"), "far"),
        "unowned": (gadget(namespace, "two"), "far"),
        "unknown": (config_map(namespace), "typo"),
    }

    async def act(obj, ctx):
        for name, (child, cluster) in attempts.items():
            try:
                await ctx.apply(child, cluster=cluster)
            except (rk.ApiError, rk.SetupError) as error:
                errors[name] = f"{type(error).__name__}: {error}"

    await client.create(argo_cd_secret(namespace, "far", member_plane, namespaces=namespace))
    await client.create(gadget(namespace))
    async with operate(placing(act)) as manager:
        await manager.wait_settled()
    assert errors["taken"].startswith("AlreadyExists")
    assert "outside the namespaces that cluster far allows" in errors["elsewhere"]
    assert "rk.Watch(Gadget, in_fleet=True)" in errors["unowned"]
    assert "no cluster named 'typo'" in errors["unknown"]


async def test_a_pass_that_lists_the_members_is_woken_only_by_those_it_would_see(
    client, member_plane, namespace, operate
):
    seen = []

    async def act(obj, ctx):
        seen.append(list(ctx.clusters(selector="region=eu")))

    await client.create(gadget(namespace))
    async with operate(Noting(act)) as manager:
        for name, region in [("b", "eu"), ("x", "us"), ("a", "eu"), ("b", "us")]:
            await manager.wait_settled()
            config = kubeconfig_of(member_plane)
            await client.apply(member_secret(namespace, name, config, region=region))
        await manager.wait_settled()
        assert seen == [[], ["b"], ["a", "b"], ["a"]]
        assert not runtime_of(manager).fleet.engagements
        await client.delete(gadget(namespace))
        await manager.wait_settled()
        assert not runtime_of(manager).fleet._observers[0].dependents.by_target


async def test_objects_at_home_follow_the_member_that_they_belong_with(
    client, namespace, new_manager, join, children
):
    names = [f"m{number}" for number in range(1, 5)]
    for name in names:
        await join(name)
        labels = {"reconcilekit/cluster": name}
        await client.create(gadget(namespace, name, source=name, labels=labels))
    sharding = rk.Sharding(group="fleet", by=rk.by_cluster, slots=64)
    options = {"sharding": sharding, "lease_namespace": namespace, "lease_duration": 5}
    async with replicas_of(new_manager, **options) as replicas:
        both = [await replicas.start(placing()), await replicas.start(placing())]
        fleets = [runtime_of(one.manager).fleet for one in both]

        def is_divided():
            connected = [list(one.engagements) for one in fleets]
            return all(connected) and sorted([*connected[0], *connected[1]]) == names

        await eventually(is_divided)
        for one in both:
            await one.manager.wait_settled()
    assert await children() == {f"{name}-in-{name}" for name in names}


@pytest.mark.parametrize("has_one_url", [True, False])
async def test_two_members_that_are_one_cluster_do_not_prune_each_others_children(
    client, member, member_proxy, namespace, operate, join, has_one_url
):
    async def act(obj, ctx):
        await ctx.apply(config_map(namespace), cluster=obj.spec.source)
        await ctx.prune()

    await join("old", server=member_proxy.url)
    await join("new", server=member_proxy.url if has_one_url else None)
    await client.create(gadget(namespace, source="old"))
    async with operate(placing(act)) as manager:
        await manager.wait_settled()
        before = await member.get(V1ConfigMap, "one", namespace=namespace)
        await client.patch(gadget(namespace), {"spec": {"source": "new"}})
        await manager.wait_settled()
    assert (await member.get(V1ConfigMap, "one", namespace=namespace)) == before


async def test_with_home_as_a_member_neither_prunes_the_others_children(
    client, control_plane, namespace, operate, join
):
    async def act(obj, ctx):
        await ctx.apply(config_map(namespace, "by-reference"))
        if obj.spec.size == 1:
            await ctx.apply(config_map("default", f"{namespace}-marked"))
            with contextlib.suppress(rk.ClusterUnavailable):
                await ctx.apply(config_map(namespace, "in-member"), cluster="local")
        await ctx.prune()

    async def names():
        found = await client.list(V1ConfigMap)
        return {one.metadata.name for one in found if namespace in str(one.metadata)} - {
            "kube-root-ca.crt"
        }

    owns = rk.Watch(V1ConfigMap, anywhere=True), rk.Watch(V1ConfigMap, in_fleet=True)
    reconciler = Noting(act, owns=owns, prunes=(V1ConfigMap,), finalizer=FINALIZER)
    await client.create(gadget(namespace))
    async with SpyProxy(control_plane) as home, SpyProxy(control_plane) as local:
        await join("local", control_plane, server=local.url)
        scope = {"kubeconfig": home.kubeconfig, "namespaces": [namespace, "default"]}

        def deletes():
            return home.seen(method="DELETE") + local.seen(method="DELETE")

        async with operate(reconciler, scope=scope) as manager:
            await eventually(lambda: deletes() or runtime_of(manager).is_idle())
            assert not deletes()
            await manager.wait_settled()
            local.refuse()
            await eventually(lambda: problem_of(manager, "local"))
            await manager.wait_settled()
            local.heal()
            await manager.wait_settled()
            assert (len(await names()), deletes()) == (3, [])
            await client.patch(gadget(namespace), {"spec": {"size": 2}})
            await manager.wait_settled()
            assert await names() == {"by-reference"}


async def test_a_member_that_leaves_in_mid_request_holds_no_pass(
    client, member_proxy, namespace, operate, join
):
    reasons_given = []

    async def act(obj, ctx):
        far = ctx.client_for("far")
        for _ in range(2):
            try:
                await far.create(config_map(namespace))
            except rk.ClusterUnavailable as error:
                reasons_given.append(error.reason)

    await join("far", server=member_proxy.url)
    await client.create(gadget(namespace))
    stall = member_proxy.stall(method="POST")
    async with operate(Noting(act)):
        await eventually(lambda: stall.hits)
        await client.delete(Secret, "far", namespace=namespace)
        await eventually(lambda: reasons_given == ["Connecting"] * 2)


async def test_a_new_leader_whose_watch_of_secrets_lags_prunes_nothing(
    client, control_plane, member_plane, member_proxy, namespace, new_manager, children
):
    async def act(obj, ctx):
        for cluster in ctx.clusters(selector="region=eu"):
            await ctx.apply(config_map(namespace), cluster=cluster)
        await ctx.prune()

    async def move_to(region):
        config = kubeconfig_of(member_plane, server=member_proxy.url)
        await client.apply(member_secret(namespace, "far", config, region=region))

    await move_to("us")
    await client.create(gadget(namespace))
    options = {"leader_election": "fleet", "lease_namespace": namespace, "lease_duration": 5}
    async with SpyProxy(control_plane) as home, replicas_of(new_manager, **options) as replicas:
        first = await replicas.start(placing(act))
        await eventually(lambda: first.reconciler.passes)
        second = await replicas.start(placing(act), kubeconfig=home.kubeconfig)
        home.hold_watches(path="secrets")
        await move_to("eu")
        await eventually(children)
        await first.stop()
        await eventually(lambda: second.reconciler.passes and member_proxy.open_watches())
        await eventually(runtime_of(second.manager).is_idle)
        assert (await children(), member_proxy.seen(method="DELETE")) == ({"one"}, [])


async def test_a_batch_that_lost_an_object_still_hears_of_members(client, namespace, operate, join):
    seen = []

    class Batches(rk.BatchReconciler[Gadget]):
        def batch_key(self, obj):
            return "all"

        async def reconcile_batch(self, batch, ctx):
            seen.append((len(batch.members()), list(ctx.clusters())))

    for name in ("one", "two"):
        await client.create(gadget(namespace, name))
    async with operate(Batches()) as manager:
        await manager.wait_settled()
        await client.delete(gadget(namespace, "two"))
        await manager.wait_settled()
        await join("far")
        await manager.wait_settled()
        assert seen[-1] == (1, ["far"])
        await client.delete(gadget(namespace))
        await manager.wait_settled()
        assert not runtime_of(manager).fleet._observers[0].dependents.by_target


async def test_an_owner_is_told_of_children_in_a_namespace_that_is_no_longer_allowed(
    client, member, member_plane, namespace, operate
):
    await client.apply(argo_cd_secret(namespace, "far", member_plane, namespaces=namespace))
    await client.create(gadget(namespace, source="far"))
    async with operate(backoff=NO_RETRIES) as manager:
        await manager.wait_settled()
        await client.apply(argo_cd_secret(namespace, "far", member_plane, namespaces="other"))
        await eventually(lambda: reasons(client, namespace, "ClusterChanged", "far"))
