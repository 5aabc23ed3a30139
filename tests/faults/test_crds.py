"""Kinds that are missing, installed, removed and installed again."""

import anyio
import pytest
import structlog

import reconcilekit as rk
from reconcilekit.runtime.manager import runtime_of
from tests.api.helpers import install_crd
from tests.support.gadgets import QUICK_RETRIES, Noting, gadget, running
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("_gadget_kind")


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr("reconcilekit.cache.reflector.RETRY", QUICK_RETRIES)


@pytest.fixture
def group(namespace):
    return f"{namespace}.example.com"


@pytest.fixture
def extra(group):
    return rk.Untyped.of(f"{group}/v1", "Extra")


@pytest.fixture
def new_manager(control_plane, namespace):
    def make(reconciler, **options):
        defaults = {"kubeconfig": control_plane.kubeconfig, "namespaces": [namespace]}
        manager = rk.Manager(**defaults | options)
        manager.add(reconciler)
        return manager

    return make


def named(group, name, namespace):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": f"{group}/v1", "kind": "Extra", "metadata": metadata}


def watching(extra, namespace, **options):
    """A reconciler, and the names of the extras that each of its passes found."""
    seen = []

    async def act(obj, ctx):
        seen.append([one["metadata"]["name"] for one in ctx.cache.list(extra)])

    watch = rk.Watch(extra, to=lambda obj, cache: [rk.Key(namespace, "one")], **options)
    return Noting(act, watches=(watch,)), seen


def watches(manager, group, state):
    labels = {"kind": "Extra", "api_version": f"{group}/v1", "state": state}
    return manager.registry.get_sample_value("reconcilekit_watches", labels)


async def test_an_optional_watch_waits_for_its_crd_says_so_and_follows_it(
    client, namespace, group, extra, new_manager
):
    await client.create(gadget(namespace))
    reconciler, seen = watching(extra, namespace, optional=True)
    with structlog.testing.capture_logs() as logs:
        async with running(new_manager(reconciler)) as manager:
            await manager.wait_settled()
            assert seen == [[]]
            assert [watches(manager, group, state) for state in ("absent", "down")] == [1, 0]
            with pytest.raises(rk.KindNotServed):
                await manager.client.get(extra, "first", namespace=namespace)

            crd = await install_crd(client, group, "Extra")
            await client.create(named(group, "first", namespace))
            await eventually(lambda: seen[-1] == ["first"])
            assert watches(manager, group, "up") == 1

            await client.delete(crd)
            await eventually(lambda: seen[-1] == [] and watches(manager, group, "absent"))
            await manager.wait_settled()

            await install_crd(client, group, "Extra")
            await client.create(named(group, "second", namespace))
            await eventually(lambda: seen[-1] == ["second"])
    assert sum("waiting for its CRD" in line["event"] for line in logs) == 2


async def test_an_optional_kind_may_turn_out_to_be_cluster_scoped(
    client, namespace, group, extra, new_manager
):
    await client.create(gadget(namespace))
    reconciler, seen = watching(extra, namespace, optional=True)
    async with running(new_manager(reconciler, namespaces=[namespace, "default"])) as manager:
        version = {"name": "v1", "served": True, "storage": True}
        spec = {
            "group": group,
            "scope": "Cluster",
            "names": {"kind": "Extra", "plural": "extrae"},
            "versions": [version | {"schema": {"openAPIV3Schema": {"type": "object"}}}],
        }
        kind = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        await client.create(kind | {"metadata": {"name": f"extrae.{group}"}, "spec": spec})
        await eventually(lambda: watches(manager, group, "up"))
        await client.create(named(group, "wide", ""))
        await eventually(lambda: seen[-1:] == [["wide"]])
        assert [watches(manager, group, state) for state in ("up", "absent")] == [1, 0]


async def test_a_missing_optional_kind_holds_up_no_handover(client, namespace, extra, new_manager):
    sharding = rk.Sharding(group="extras", slots=4)
    options = {"lease_namespace": namespace, "lease_duration": 3, "sharding": sharding}
    await client.create(gadget(namespace))
    first, second = (watching(extra, namespace, optional=True)[0] for _ in range(2))
    async with running(new_manager(first, identity="a", **options)) as leaving:
        await eventually(lambda: first.passes)
        async with running(new_manager(second, identity="b", **options)):
            leaving.stop()
            await eventually(lambda: second.passes)


async def test_a_kind_that_one_watch_requires_is_not_optional(namespace, extra, new_manager):
    reconciler, _ = watching(extra, namespace)
    reconciler.owns = (rk.Watch(extra, optional=True),)
    with pytest.raises(rk.KindNotServed, match="Install the CRD"):
        await new_manager(reconciler).serve()


async def test_a_reconciled_kind_is_finalized_with_its_crd_and_served_again_after(
    client, namespace, group, extra, new_manager
):
    finalized = []

    class Extras(rk.Reconciler[extra]):
        finalizer = "example.com/cleanup"

        async def reconcile(self, obj, ctx):
            obj["status"] = {"seen": True}

        async def finalize(self, obj, ctx):
            finalized.append(obj["metadata"]["name"])

    async def is_seen(name):
        return "status" in await client.get(extra, name, namespace=namespace)

    crd = await install_crd(client, group, "Extra")
    async with running(new_manager(Extras())) as manager:
        await client.create(named(group, "first", namespace))
        await eventually(lambda: is_seen("first"))
        await client.delete(crd)
        await eventually(lambda: watches(manager, group, "down"))
        assert finalized == ["first"]

        await install_crd(client, group, "Extra", status=False)
        await client.create(named(group, "second", namespace))
        await eventually(lambda: is_seen("second"))
        assert not manager.failures()


OUTAGES = {
    "all fails": lambda proxy, group: proxy.answer(503, path=group),
    "all hangs": lambda proxy, group: proxy.stall(path=group),
    "lists fail": lambda proxy, group: proxy.answer(503, path="/extras"),
    "lists hang": lambda proxy, group: proxy.stall(path="/extras"),
}


@pytest.fixture
def _little_patience(monkeypatch):
    monkeypatch.setattr("reconcilekit.cache.reflector.SILENCE_SECONDS", 0.5, raising=False)
    monkeypatch.setattr("reconcilekit.cache.factory.DISCOVERY_SECONDS", 0.5, raising=False)


@pytest.mark.usefixtures("_little_patience")
@pytest.mark.parametrize("outage", OUTAGES.values(), ids=OUTAGES)
async def test_an_optional_api_that_is_down_holds_up_nothing_and_loses_nothing(
    client, namespace, group, extra, new_manager, proxy, outage
):
    await install_crd(client, group, "Extra")
    await client.create(named(group, "first", namespace))
    await client.create(gadget(namespace))
    reconciler, seen = watching(extra, namespace, optional=True)
    outage(proxy, group)
    with anyio.fail_after(25):
        async with running(new_manager(reconciler, kubeconfig=proxy.kubeconfig)) as manager:
            await manager.wait_settled()
            assert seen == [[]]
            assert watches(manager, group, "down") == 1
            assert not any(runtime_of(manager).readiness().values())

            proxy.heal()
            await eventually(lambda: seen[-1] == ["first"] and watches(manager, group, "up"))

            passes = len(seen)
            outage(proxy, group)
            proxy.cut_watches(path=group)
            await eventually(lambda: watches(manager, group, "down"))
            await manager.wait_settled()
            assert len(seen) == passes
            await client.patch(gadget(namespace), {"spec": {"size": 7}})
            assert await eventually(lambda: seen[passes:]) == [["first"]]


@pytest.mark.usefixtures("_little_patience")
@pytest.mark.parametrize("outage", ["lists fail", "lists hang"])
async def test_an_optional_api_that_is_down_holds_up_no_new_leader(
    client, namespace, group, extra, new_manager, proxy, outage
):
    await install_crd(client, group, "Extra")
    await client.create(named(group, "first", namespace))
    await client.create(gadget(namespace))
    metadata = {"name": "leader", "namespace": namespace}
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
    await client.create(lease | {"spec": {"holderIdentity": "other", "leaseDurationSeconds": 600}})
    reconciler, seen = watching(extra, namespace, optional=True)
    options = {"lease_namespace": namespace, "leader_election": "leader"}
    async with running(new_manager(reconciler, kubeconfig=proxy.kubeconfig, **options)) as manager:
        await eventually(lambda: watches(manager, group, "up"))
        OUTAGES[outage](proxy, group)
        await client.patch(lease, {"spec": {"holderIdentity": ""}})
        assert await eventually(lambda: seen, timeout=20) == [["first"]]


async def test_a_refused_optional_watch_ends_the_start(namespace, group, extra, new_manager, proxy):
    proxy.answer(403, path=group)
    reconciler, _ = watching(extra, namespace, optional=True)
    with pytest.raises(rk.Forbidden):
        await new_manager(reconciler, kubeconfig=proxy.kubeconfig).serve()


async def test_an_aggregated_api_without_its_service_is_down_and_not_fatal(
    client, namespace, group, extra, new_manager
):
    async def is_unavailable():
        with pytest.raises(rk.ApiError) as raised:
            await client.list(extra, namespace=namespace)
        return raised.value.status == 503

    spec = {"group": group, "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 1}
    spec |= {"service": {"namespace": namespace, "name": "missing"}, "insecureSkipTLSVerify": True}
    head = {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService"}
    service = await client.create(head | {"metadata": {"name": f"v1.{group}"}, "spec": spec})
    try:
        await eventually(is_unavailable)
        await client.create(gadget(namespace))
        reconciler, seen = watching(extra, namespace, optional=True)
        async with running(new_manager(reconciler)) as manager:
            await manager.wait_settled()
            assert (seen, watches(manager, group, "down")) == ([[]], 1)
    finally:
        # While it is there, no namespace can finish terminating.
        await client.delete(service)
