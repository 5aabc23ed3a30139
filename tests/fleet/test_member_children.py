"""An object at home has children in members. The example shows it on separate control planes."""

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
from tests.support.members import Secret, argo_cd_secret, kubeconfig_of, member_secret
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
    def start(reconciler=None, **options):
        manager = new_manager()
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
