"""What one release leaves in a cluster, the next must find, so these names and texts are fixed.

The JSON in the Leases and the slot hash have their fixtures in coordination/test_formats.py, the
batch record in runtime/test_record.py, the owner's mark in runtime/test_pruning.py,
the record of members in fleet/test_fleet_setup.py, and the App controller in
app_controller/test_marks.py.
"""

import json
import re

import anyio
import pytest

import reconcilekit as rk
from reconcilekit.cli.manifests import manifests_of
from reconcilekit.cli.shards import read_groups
from reconcilekit.model.resource import plural_of
from reconcilekit.model.versions import Versions
from reconcilekit.runtime.manager import spec_of
from reconcilekit.runtime.settings import Settings
from tests.coordination.test_formats import HEARTBEAT, TABLE
from tests.support import versions
from tests.support.gadgets import FINALIZER, Fleet, Gadget, Noting, config_map, gadget, running
from tests.support.waiting import eventually

Lease = rk.Untyped.of("coordination.k8s.io/v1", "Lease")
NOTE = "reconcilekit/state"
IN_GROUP = {"reconcilekit/shard-group": "web"}


class Fleets(rk.Reconciler[Fleet]):
    async def reconcile(self, obj, ctx): ...


@pytest.fixture
async def new_manager(control_plane, namespace):
    await control_plane.install(Gadget, Fleet)

    def make(reconciler, **options):
        manager = rk.Manager(
            kubeconfig=control_plane.kubeconfig,
            namespaces=[namespace],
            lease_namespace=namespace,
            identity="web-0",
            **options,
        )
        manager.add(reconciler)
        return manager

    return make


def test_the_stash_of_a_conversion():
    convert = Versions(spec_of(versions.new_manager()).conversions).convert
    mounts = [{"name": "a", "readOnly": True}]
    new = versions.volume(versions.V2, capacity=1, zones=["a", "b"], mounts=mounts)
    old = versions.volume(versions.V1, size=1, zone="a", mounts=[{"name": "a"}])
    old["metadata"]["annotations"] = {
        "reconcilekit/conversion-data": '{"version":1,"lost":{"versions.example.com/v2":['
        '{"path":["spec","mounts",["2757634b7f53cf25",0],"readOnly"],"value":true},'
        '{"path":["spec","zones"],"value":["a","b"],"over":"2757634b7f53cf25"}]}}',
        "conversion.reconcilekit/a274585307dffdc9": "",
        "conversion.reconcilekit/6fb445e42086ecb6": "",
    }
    assert convert(new, versions.V1) == old
    assert convert(old, versions.V2) == new


def lease(name, namespace, note="", labels=None, **spec):
    metadata = {"name": name, "namespace": namespace, "labels": labels, "annotations": {NOTE: note}}
    return Lease(metadata=metadata, spec=spec)


async def test_the_leases_of_a_shard_group_are_read(control_plane, client, namespace):
    await client.create(lease("web.shards", namespace, TABLE, IN_GROUP))
    held = {"holderIdentity": "web-0", "leaseDurationSeconds": 3600}
    await client.create(lease("web.replica-aa", namespace, HEARTBEAT, IN_GROUP, **held))

    where = {"namespace": namespace, "kubeconfig": control_plane.kubeconfig, "context": None}
    [group] = await anyio.to_thread.run_sync(lambda: read_groups(group=None, **where))

    assert (group.name, group.by, group.slots, group.unowned) == ("web", "namespace", 4, 1)
    assert [(one.identity, one.state, one.slots) for one in group.members] == [
        ("web-0", "leaving", 3)
    ]


async def test_the_leases_of_a_shard_group_are_written(new_manager, client, namespace):
    async def both_leases():
        found = await client.list(Lease, namespace=namespace, selector=IN_GROUP)
        return len(found) == 2 and found

    sharding = rk.Sharding(group="web")
    async with running(new_manager(Fleets(), sharding=sharding, selector="stored=yes")):
        member, table = await eventually(both_leases)

    assert table["metadata"]["name"] == "web.shards"
    assert re.fullmatch(r"web\.replica-[0-9a-f]{12}", member["metadata"]["name"])
    assert member["spec"]["holderIdentity"] == "web-0"
    # From `printf %s "[('fleet', 'labels stored=yes')]" | b2sum --length 48`.
    assert json.loads(member["metadata"]["annotations"][NOTE])["scope"] == "8602462d7758"


async def test_a_parting_note_names_each_watch(new_manager, client, namespace):
    await client.create(lease("web", namespace, holderIdentity="", leaseTransitions=4))
    reconciler = Noting(owns=(rk.Watch(rk.Untyped.of("v1", "ConfigMap"), metadata_only=True),))
    manager = new_manager(reconciler, leader_election="web", selector="tier=web")
    await client.create(gadget(namespace, labels={"tier": "web"}))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(manager.serve)
        await eventually(lambda: reconciler.passes)
        manager.stop()

    parted = await client.get(Lease, "web", namespace=namespace)
    assert json.loads(parted["metadata"]["annotations"][NOTE])["marks"].keys() == {
        f"runtime.example.com/v1/Gadget/{namespace}?tier=web",
        f"v1/ConfigMap/{namespace}? metadata",
    }


async def test_a_batch_record_is_recognised_by_its_scope(new_manager, client, namespace):
    removed_from = []

    class Batches(rk.BatchReconciler[Gadget]):
        finalizer = FINALIZER

        def batch_key(self, obj):
            return "new"

        async def reconcile_batch(self, batch, ctx):
            removed_from.extend(batch.key for _ in batch.removed)

    obj = await client.create(gadget(namespace, labels={"a": "1", "tier": "web"}))
    scope = (
        f"labels a=1,!b,c!=2,tier,tier in (db,web); namespaces {namespace}; namespace-labels !off"
    )
    record = f'{{"v":1,"uid":"{obj.metadata.uid}","scope":"{scope}","batches":["old"]}}'
    metadata = {"finalizers": [FINALIZER], "annotations": {FINALIZER: record}}
    await client.patch(obj, {"metadata": metadata})

    selector = "tier in (web, db), c notin (2), !b, tier, a == 1"
    async with running(new_manager(Batches(), selector=selector, namespace_selector="!off")) as it:
        await it.wait_settled()

    assert removed_from == ["old"]


async def test_the_default_field_managers(new_manager, client, namespace):
    async def apply_child(obj, ctx):
        await ctx.apply(config_map(namespace, "child", a="1"))

    def managers_of(obj):
        return [entry["manager"] for entry in obj["metadata"]["managedFields"]]

    await client.create(gadget(namespace))
    async with running(new_manager(Noting(apply_child))) as manager:
        await manager.wait_settled()

    child = await client.get(rk.Untyped.of("v1", "ConfigMap"), "child", namespace=namespace)
    assert managers_of(child) == ["gadget"]
    assert managers_of(await client.apply(config_map(namespace, a="1"))) == ["reconcilekit"]


def test_the_plurals_that_name_crds():
    kinds = ["Widget", "Policy", "Gateway", "Ingress", "Box", "Patch", "Mesh", "Quiz"]
    plurals = "widgets policies gateways ingresses boxes patches meshes quizes"
    assert " ".join(map(plural_of, kinds)) == plurals


def test_the_names_that_an_upgrade_applies_over(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # Undoes what loading adds to the path.
    options = {"name": None, "install_namespace": None, "replicas": None, "crds": True}
    found = manifests_of("examples.website", Settings(), image="website:1", **options)

    assert [(one["kind"], one["metadata"]["name"]) for one in found] == [
        ("CustomResourceDefinition", "websites.example.com"),
        ("Namespace", "examples-website-system"),
        ("ServiceAccount", "examples-website"),
        ("ClusterRole", "examples-website-system:examples-website"),
        ("ClusterRoleBinding", "examples-website-system:examples-website"),
        ("Deployment", "examples-website"),
    ]
    # The API server refuses to change it.
    selector = found[-1]["spec"]["selector"]
    assert selector == {"matchLabels": {"app.kubernetes.io/name": "examples-website"}}
