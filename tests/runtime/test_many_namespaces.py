"""One watch of the cluster, where a selector picks most namespaces."""

import contextlib
import types

import anyio
import pytest
from structlog.testing import capture_logs

import reconcilekit as rk
from reconcilekit.cache import namespaces
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.runtime import cluster
from reconcilekit.runtime.manager import runtime_of
from tests.api.helpers import install_crd
from tests.support.children import ConfigMap
from tests.support.gadgets import (
    FINALIZER,
    QUICK_RETRIES,
    Gadget,
    Noting,
    config_map,
    gadget,
    running,
)
from tests.support.rbac import READ, grant, kubeconfig_of, rule
from tests.support.replicas import replicas_of
from tests.support.waiting import eventually

WIDE = "/v1/gadgets"


class Tenant(Noting):
    owns = (ConfigMap,)
    finalizer = FINALIZER

    def __init__(self):
        super().__init__()
        self.finalized, self.lost = [], []

    async def reconcile(self, obj, ctx):
        await super().reconcile(obj, ctx)
        await ctx.apply(config_map(obj.metadata.namespace, obj.metadata.name))
        obj.status.note = "done"

    async def finalize(self, obj, ctx):
        self.finalized.append(obj.metadata.name)

    async def deleted(self, key, ctx):
        self.lost.append(key.name)


@pytest.fixture
def tenants(client, namespace, new_manager, proxy, monkeypatch):
    """Two selected namespaces count as most, since the server is shared with other tests."""

    async def are_two(selected):
        return len(selected.store) >= 2

    monkeypatch.setattr(cluster, "_are_many_and_most", are_two)
    monkeypatch.setattr(cluster, "_RECOUNT_SECONDS", 0)

    def at(name):
        return f"{namespace}-{name}"

    async def label(name, value):
        metadata = {"name": at(name), "labels": {"of": value}}
        await client.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})

    async def add(names, *, selected=True):
        for name in names:
            await label(name, "")
            await client.create(gadget(at(name), name))
            await label(name, namespace if selected else "")

    def manager(**options):
        scope = {"namespaces": None, "namespace_selector": {"of": namespace}}
        return new_manager(**scope | {"kubeconfig": proxy.kubeconfig} | options)

    @contextlib.asynccontextmanager
    async def operate(**options):
        made = manager(**options)
        made.add(reconciler := Tenant())
        async with running(made):
            await made.wait_settled()
            yield made, reconciler

    def watches():
        """The namespaces whose Gadgets are watched, with `*` for the cluster."""
        paths = [one.path for one in proxy.open_watches(path="/gadgets")]
        return "".join(sorted("*" if WIDE in one else one.split("/")[-2][-1] for one in paths))

    async def edit(name):
        await client.patch(Gadget, name, {"spec": {"size": 2}}, namespace=at(name))

    return types.SimpleNamespace(**locals())


def stored(manager):
    informer = next(iter(runtime_of(manager).clusters[""].informers))
    return "".join(sorted(entry.key.name for entry in informer.store.entries()))


@pytest.mark.parametrize(
    ("selected", "many", "is_wide"), [(0.6, 1, True), (0.5, 1, False), (1, 10**6, False)]
)
async def test_it_takes_many_and_most(client, monkeypatch, selected, many, is_wide):
    monkeypatch.setattr(cluster, "MANY_NAMESPACES", many)
    total = len(await client.list(rk.Untyped.of("v1", "Namespace")))
    informer = types.SimpleNamespace(
        store=range(int(total * selected) + is_wide),
        client=client._rest,
        resource=await client._rest.discovery.resolve("v1", "Namespace"),
    )
    assert await cluster._are_many_and_most(informer) is is_wide


async def test_one_watch_stores_only_what_is_in_scope(client, tenants, proxy):
    await tenants.add("ab")
    await tenants.add("x", selected=False)
    async with tenants.operate() as (manager, reconciler):
        await eventually(lambda: tenants.watches() == "*")
        assert not proxy.seen(method="GET", path="/namespaces/")
        reconciler.passes.clear()
        for name in "xa":
            await tenants.edit(name)
        await eventually(lambda: reconciler.passes)
        await manager.wait_settled()
        assert (reconciler.names, stored(manager)) == (["a"], "ab")

        # The cache answers for a namespace in scope, and for nothing wider.
        proxy.requests.clear()
        assert not await manager.client.get_or_none(Gadget, "x", namespace=tenants.at("a"))
        assert not proxy.seen(watch=False)
        assert await manager.client.get(Gadget, "x", namespace=tenants.at("x"))
        untyped = rk.Untyped.of("runtime.example.com/v1", "Gadget")
        assert len(await manager.client.list(untyped)) == len(await client.list(untyped))


async def test_named_namespaces_are_never_widened(tenants, proxy):
    await tenants.add("abc")
    async with tenants.operate(namespaces=[tenants.at("a"), tenants.at("b")]) as (manager, _):
        assert stored(manager) == "ab"
    assert not proxy.seen(path=WIDE)


async def test_namespaces_come_and_go(tenants, namespace, proxy, monkeypatch):
    monkeypatch.setattr(namespaces, "MOST_LATECOMERS", 1)
    await tenants.add("a")
    async with tenants.operate() as (manager, reconciler):
        await eventually(lambda: tenants.watches() == "a")
        for name, watches in [("b", "*"), ("c", "*c"), ("d", "*")]:
            await tenants.add(name)
            await eventually(lambda: name in reconciler.names and tenants.watches() == watches)  # noqa: B023
        await manager.wait_settled()
        initial = [one.name for one in reconciler.passes if one.cause is rk.Cause.INITIAL]
        assert (initial, reconciler.lost) == (list("abcd"), [])

        for name in "abc":
            await tenants.label(name, "")
        await eventually(lambda: len(reconciler.lost) == 3)
        await tenants.edit("a")
        await manager.wait_settled()
        assert (stored(manager), reconciler.finalized) == ("d", [])

        reconciler.passes.clear()
        await tenants.label("a", namespace)
        await eventually(lambda: reconciler.names == ["a"] and tenants.watches() == "*a")


async def test_nothing_is_lost_while_namespaces_wait_for_the_list(
    client, tenants, namespace, proxy, monkeypatch
):
    monkeypatch.setattr(namespaces, "MOST_LATECOMERS", 2)
    await tenants.add("ab")
    async with tenants.operate() as (manager, reconciler):
        await tenants.add("cd")
        await eventually(lambda: {"c", "d"} <= set(reconciler.names))
        await manager.wait_settled()
        held = proxy.hold_reply(path=WIDE, watch=False)
        await tenants.add("e")
        await eventually(lambda: held.hits)
        reconciler.passes.clear()

        await manager.client.create(gadget(tenants.at("c"), "n"))
        assert await manager.client.get(Gadget, "n", namespace=tenants.at("c"))
        await tenants.edit("c")
        await tenants.label("d", "")
        await eventually(lambda: reconciler.lost == ["d"])
        held.release()

        await eventually(lambda: set(reconciler.names) == set("cen"))
        assert stored(manager) == "abcen"


@pytest.mark.parametrize("verbs", [[], ["list"], ["watch"]])
async def test_roles_for_each_namespace_are_enough(
    control_plane, client, namespace, tenants, verbs
):
    await tenants.add("ab")
    account = namespace, "operator"
    await grant(client, account, [rule("", "namespaces", READ)])
    if verbs:
        await grant(client, account, [rule("runtime.example.com", "gadgets", verbs)])
    for name in "ab":
        rules = [rule("runtime.example.com", "gadgets", READ)]
        await grant(client, account, rules, namespace=tenants.at(name))
    manager = tenants.manager(kubeconfig=kubeconfig_of(control_plane, account))
    manager.add(reconciler := Noting())
    with capture_logs() as logs:
        async with running(manager):
            await manager.wait_settled()
            [informer] = runtime_of(manager).clusters[""].informers
            assert (len(informer.reflectors), informer.list_watch.errors) == (2, 0)
    assert sorted(reconciler.names) == ["a", "b"]
    assert not [one for one in logs if one["log_level"] in ("warning", "error")]


async def test_a_later_403_moves_to_a_watch_for_each_for_good(tenants, proxy, monkeypatch):
    monkeypatch.setattr(namespaces, "MOST_LATECOMERS", 0)
    await tenants.add("ab")
    async with tenants.operate() as (manager, reconciler):
        await eventually(lambda: tenants.watches() == "*")
        reconciler.passes.clear()
        held = proxy.hold_watches(path=WIDE)
        await tenants.edit("a")
        refusal = proxy.answer(403, path=WIDE)
        await manager.wait_settled()  # Its list is the one that is refused.
        assert (reconciler.names, reconciler.lost) == (["a"], [])

        held.release()
        await tenants.add("c")
        await eventually(lambda: tenants.watches() == "abc")
        assert refusal.hits == 1


@pytest.mark.parametrize("status", [400, 405, 500, 504])
@pytest.mark.parametrize("at_start", ["a", "ab"])
async def test_a_cluster_that_cannot_be_listed_whole_is_watched_by_namespace(
    tenants, proxy, monkeypatch, status, at_start
):
    """One object that cannot be decrypted, in any namespace, fails the list of all."""
    monkeypatch.setattr("reconcilekit.cache.reflector.RETRY", QUICK_RETRIES)
    await tenants.add(at_start)
    proxy.answer(status, path=WIDE)
    with anyio.fail_after(15):
        async with tenants.operate() as (_, reconciler):
            await tenants.add("c")
            await eventually(lambda: "c" in reconciler.names and proxy.seen(path=WIDE))
            await tenants.edit("a")
            await eventually(lambda: rk.Cause.UPDATE in reconciler.causes)
            await eventually(lambda: tenants.watches() == at_start + "c")


async def test_an_outage_does_not_end_a_watch_of_the_cluster_that_has_worked(
    tenants, proxy, monkeypatch
):
    monkeypatch.setattr("reconcilekit.cache.reflector.RETRY", QUICK_RETRIES)
    await tenants.add("ab")
    async with tenants.operate() as (manager, _):
        [informer, _] = runtime_of(manager).clusters[""].informers
        await eventually(lambda: tenants.watches() == "*")
        outage = proxy.answer(500, path=WIDE)
        assert proxy.expire_watches(path=WIDE)
        await eventually(lambda: informer.list_watch.errors > 3)
        outage.release()
        await eventually(lambda: tenants.watches() == "*")


@pytest.mark.parametrize("trouble", ["missing", "down"])
async def test_an_optional_kind_holds_up_no_namespace(
    client, namespace, tenants, proxy, monkeypatch, trouble
):
    monkeypatch.setattr("reconcilekit.cache.reflector.RETRY", QUICK_RETRIES)
    monkeypatch.setattr(namespaces, "MOST_LATECOMERS", 0)
    group = f"{namespace}.example.com"
    extra = rk.Untyped.of(f"{group}/v1", "Extra")
    await tenants.add("ab")
    if trouble == "down":
        await install_crd(client, group, "Extra")
        proxy.answer(503, path="/extras")
    manager = tenants.manager()
    watch = rk.Watch(extra, to=lambda *_: [rk.Key(tenants.at("c"), "c")], optional=True)
    manager.add(reconciler := Noting(watches=(watch,)))
    async with running(manager):
        await tenants.add("c")
        await eventually(lambda: sorted(reconciler.names) == list("abc"))
        proxy.heal()
        if trouble == "missing":
            await install_crd(client, group, "Extra")
        metadata = {"name": "one", "namespace": tenants.at("a")}
        await client.create({"apiVersion": f"{group}/v1", "kind": "Extra", "metadata": metadata})
        await eventually(lambda: reconciler.names.count("c") == 2)


async def test_shards_are_handed_over(client, tenants, namespace):
    await tenants.add("abcd")
    await tenants.add("x", selected=False)
    options = {"sharding": rk.Sharding(group="all", slots=4), "lease_namespace": namespace}
    async with replicas_of(tenants.manager, lease_duration=3, **options) as replicas:
        first = await replicas.start(Tenant())
        await replicas.settle(4)
        second = await replicas.start(Tenant())
        await replicas.settle(4)
        await eventually(lambda: not first.stored("Gadget") & second.stored("Gadget"))
        assert tenants.watches().strip("*") == ""
        await first.stop()
        await replicas.settle(4)
        assert second.stored("Gadget") == set(second.reconciler.names) == set("abcd")


async def test_a_namespace_costs_the_same_however_many_there_are(tenants, monkeypatch):
    await tenants.add("abcdefgh")
    async with tenants.operate(namespaces=[tenants.at(one) for one in "abcdefghi"]) as (_, done):
        asked, has_synced = set(), SharedInformer.has_synced
        monkeypatch.setattr(
            SharedInformer, "has_synced", lambda self, at: asked.add(at) or has_synced(self, at)
        )
        await tenants.add("i")
        await eventually(lambda: "i" in done.names)
    assert asked == {tenants.at("i")}
