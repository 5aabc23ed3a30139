"""Modes and namespaces, each under only the permissions that docs/scaling.md lists."""

import contextlib

import pytest
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from reconcilekit.runtime.manager import runtime_of
from tests.support.gadgets import (
    FINALIZER,
    Fleet,
    Gadget,
    GadgetSpec,
    Noting,
    config_map,
    gadget,
    running,
)
from tests.support.rbac import READ, grant, kubeconfig_of, rule
from tests.support.waiting import eventually

EVENTS = rule("events.k8s.io", "events", ["create", "patch"])
CHILDREN = rule("", "configmaps", [*READ, "create", "patch"])
ELECTION = rule("coordination.k8s.io", "leases", [*READ, "create", "patch"])
SHARDING = rule("coordination.k8s.io", "leases", [*READ, "create", "patch", "delete"])


def reconciling(plural):
    return [
        rule("runtime.example.com", plural, [*READ, "patch"]),
        rule("runtime.example.com", f"{plural}/status", ["patch"]),
        EVENTS,
    ]


class Gadgets(Noting):
    owns = (V1ConfigMap,)
    finalizer = FINALIZER

    def __init__(self):
        super().__init__()
        self.finalized, self.lost = [], []

    async def reconcile(self, obj, ctx):
        await super().reconcile(obj, ctx)
        await ctx.apply(config_map(obj.metadata.namespace, obj.metadata.name))
        ctx.event("Done")
        obj.status.note = "done"

    async def finalize(self, obj, ctx):
        ctx.event("Finalizing")
        self.finalized.append(obj.metadata.name)

    async def deleted(self, key, ctx):
        self.lost.append(key.name)


class Fleets(rk.Reconciler[Fleet]):
    async def reconcile(self, obj, ctx):
        obj.status.note = "done"


@pytest.fixture
def new_namespace(client, namespace):
    async def create(suffix, **labels):
        metadata = {"name": f"{namespace}-{suffix}", "labels": labels}
        await client.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        return metadata["name"]

    return create


@pytest.fixture
def account(namespace):
    return namespace, "operator"


@pytest.fixture
def operator(control_plane, namespace, account):
    @contextlib.asynccontextmanager
    async def start(**options):
        manager = rk.Manager(
            kubeconfig=kubeconfig_of(control_plane, account),
            selector={"test": namespace},
            lease_namespace=namespace,
            lease_duration=3,
            **options,
        )
        manager.add(gadgets := Gadgets())
        manager.add(Fleets())
        async with running(manager):
            yield manager, gadgets

    return start


@pytest.fixture
def add_gadget(client, namespace):
    return lambda where, name: client.create(gadget(where, name, labels={"test": namespace}))


async def note_of(client, obj):
    name, namespace = obj.metadata.name, obj.metadata.namespace
    return (await client.get(type(obj), name, namespace=namespace)).status.note


@pytest.mark.parametrize(
    ("mode", "coordination"),
    [("normal", "sharding"), ("cluster", "election"), ("namespace", "sharding")],
)
async def test_each_mode_runs_its_controllers_with_the_least_permissions(
    client, namespace, account, operator, add_gadget, mode, coordination, capsys
):
    options = {"mode": mode}
    if mode == "namespace":
        options["namespaces"] = [namespace]
        await grant(client, account, [*reconciling("gadgets"), CHILDREN], namespace=namespace)
    else:
        await grant(client, account, reconciling("fleets"))
    if mode == "normal":
        await grant(client, account, [*reconciling("gadgets"), CHILDREN])
    if coordination == "sharding":
        options["sharding"] = rk.Sharding(group="all")
        await grant(client, account, [SHARDING], namespace=namespace)
    else:
        options["leader_election"] = "all"
        await grant(client, account, [ELECTION], namespace=namespace)
    one = await add_gadget(namespace, "one")
    metadata = rk.ObjectMeta(name=namespace, labels={"test": namespace})
    fleet = await client.create(Fleet(metadata=metadata, spec=GadgetSpec()))

    async with operator(**options) as (manager, _):
        await eventually(lambda: note_of(client, fleet if mode == "cluster" else one))
        await manager.wait_settled()
        assert await note_of(client, one) == (None if mode == "cluster" else "done")
        assert await note_of(client, fleet) == (None if mode == "namespace" else "done")
        manager.stop()
        await eventually(lambda: runtime_of(manager).has_ended)
    log = capsys.readouterr().err
    assert '"error"' not in log
    assert '"warning"' not in log


async def test_a_forbidden_namespace_blocks_no_other_and_is_served_once_granted(
    client, account, operator, new_namespace, add_gadget
):
    allowed, later = await new_namespace("a"), await new_namespace("b")
    rules = [*reconciling("gadgets"), CHILDREN]
    await grant(client, account, rules, namespace=allowed)
    one, two = await add_gadget(allowed, "one"), await add_gadget(later, "two")
    async with operator(mode="namespace", namespaces=[allowed, later]) as (manager, gadgets):
        await manager.wait_settled()
        assert (await note_of(client, one), await note_of(client, two)) == ("done", None)
        await grant(client, account, rules, namespace=later)
        await eventually(lambda: note_of(client, two))
        assert rk.Cause.CREATE not in gadgets.causes


async def test_a_namespace_selector_follows_namespaces_as_they_come_and_go(
    client, namespace, account, operator, new_namespace, add_gadget, capsys
):
    await grant(client, account, [rule("", "namespaces", ["list", "watch"])])
    await grant(client, account, [*reconciling("gadgets"), CHILDREN])
    one = await add_gadget(await new_namespace("a"), "one")
    selector = {"served-by": namespace}
    async with operator(mode="namespace", namespace_selector=selector) as (manager, gadgets):
        await manager.wait_settled()
        assert not gadgets.passes

        await new_namespace("a", **selector)
        await manager.wait_settled()
        assert (gadgets.causes[0], await note_of(client, one)) == (rk.Cause.INITIAL, "done")

        await new_namespace("a")
        await eventually(lambda: gadgets.lost)
        gadgets.passes.clear()
        await client.patch(one, {"spec": {"size": 2}})
        await manager.wait_settled()
        assert (gadgets.passes, gadgets.finalized) == ([], [])
        assert "left the scope and keeps its finalizer" in capsys.readouterr().err

        # A terminating namespace stays in scope, and its refusal of Events stops nothing.
        doomed = await new_namespace("a", **selector)
        await eventually(lambda: gadgets.passes)
        await client.delete({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": doomed}})
        await eventually(lambda: gadgets.finalized == ["one"], timeout=60)


async def test_a_batch_waits_for_all_of_its_namespaces(
    client, control_plane, account, new_namespace
):
    calls = []

    class Everything(rk.BatchReconciler[Gadget]):
        def batch_key(self, obj):
            return "all"

        async def reconcile_batch(self, batch, ctx):
            calls.append([obj.metadata.name for obj in batch.members()])

    allowed, later = await new_namespace("a"), await new_namespace("b")
    await grant(client, account, reconciling("gadgets"), namespace=allowed)
    await client.create(gadget(allowed, "one"))
    await client.create(gadget(later, "two"))
    manager = rk.Manager(
        kubeconfig=kubeconfig_of(control_plane, account), namespaces=[allowed, later]
    )
    manager.add(Everything())
    async with running(manager):
        await manager.wait_settled()
        await grant(client, account, reconciling("gadgets"), namespace=later)
        await eventually(lambda: calls)
    assert calls == [["one", "two"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "namespace", "namespaces": None}, "Give --namespace or --namespace-selector"),
        ({"mode": "cluster"}, "no reconciler is for a cluster-scoped kind"),
    ],
)
async def test_a_mode_that_cannot_work_is_refused(new_manager, options, message):
    manager = new_manager(**options)
    manager.add(Noting())
    with pytest.raises(rk.SetupError, match=message):
        await manager.serve()
