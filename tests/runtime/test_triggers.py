import contextlib

import anyio
import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1Namespace, V1Secret

import reconcilekit as rk
from reconcilekit import Cause, Lane
from tests.support.gadgets import (
    NO_RETRIES,
    Fleet,
    Gadget,
    GadgetSpec,
    Noting,
    Pass,
    config_map,
    gadget,
)
from tests.support.waiting import eventually

BY_SOURCE = rk.Index(Gadget, by=lambda obj: obj.spec.source)


async def apply_child(obj, ctx):
    await ctx.apply(V1ConfigMap(metadata={"name": "child"}, data={"size": str(obj.spec.size)}))


async def test_a_child_is_owned_restored_and_collected(client, namespace, operate):
    def child():
        return client.get_or_none(V1ConfigMap, "child", namespace=namespace)

    owner = await client.create(gadget(namespace))
    async with operate(Noting(apply_child, owns=(V1ConfigMap,), name="maker")) as manager:
        first = await eventually(child)
        await client.delete(first)
        await manager.wait_settled()

    second = await child()
    assert second.metadata.uid != first.metadata.uid
    [reference] = second.metadata.owner_references
    assert (reference.uid, reference.controller) == (owner.metadata.uid, True)
    assert [entry.manager for entry in second.metadata.managed_fields] == ["maker"]

    await client.delete(owner)

    async def is_collected():
        return await child() is None

    await eventually(is_collected, timeout=90)


@pytest.mark.parametrize("child", [config_map("default"), V1Namespace(metadata={"name": "x"})])
async def test_a_child_outside_its_owners_namespace_is_refused(client, namespace, operate, child):
    async def act(obj, ctx):
        await ctx.apply(child)

    await client.create(gadget(namespace))
    async with operate(Noting(act), backoff=NO_RETRIES) as manager:
        [error] = (await eventually(manager.failures)).values()

    assert "garbage-collected" in error
    assert "ctx.client.apply" in error


async def test_two_owners_do_not_fight_over_one_child(client, namespace, operate):
    await client.create(gadget(namespace, "first"))
    async with operate(Noting(apply_child, owns=(V1ConfigMap,)), backoff=NO_RETRIES) as manager:
        await manager.wait_settled()
        await client.create(gadget(namespace, "second"))
        failures = await eventually(manager.failures)

    assert "belongs to Gadget first" in failures["gadget", rk.Key(namespace, "second")]


async def test_a_cluster_scoped_owner_hears_of_its_namespaced_child(client, namespace, operate):
    class Fleets(rk.Reconciler[Fleet]):
        owns = (V1ConfigMap,)

        async def reconcile(self, fleet, ctx):
            await ctx.apply(config_map(namespace, size="1"))

    metadata = rk.ObjectMeta(name=namespace, labels={"test": namespace})
    await client.create(Fleet(metadata=metadata, spec=GadgetSpec()))
    async with operate(Fleets(), selector={"test": namespace}) as manager:
        await manager.wait_settled()
        await client.delete(V1ConfigMap, "one", namespace=namespace)
        await manager.wait_settled()

    assert await client.get_or_none(V1ConfigMap, "one", namespace=namespace)


@pytest.mark.parametrize("metadata_only", [False, True])
async def test_a_watch_finds_its_keys_through_an_index(client, namespace, operate, metadata_only):
    def users_of(secret, cache):
        assert (secret.data is None) == metadata_only
        return cache.keys(BY_SOURCE, secret.metadata.name, namespace=secret.metadata.namespace)

    for name, source in [("a", "token"), ("b", "token"), ("c", "other"), ("d", None)]:
        await client.create(gadget(namespace, name, source=source))
    watch = rk.Watch(V1Secret, to=users_of, metadata_only=metadata_only)
    noting = Noting(watches=(watch,), indexes=(BY_SOURCE,))
    async with operate(noting, workers=1) as manager:
        await manager.wait_settled()
        noting.passes.clear()
        metadata = {"name": "token", "namespace": namespace}
        await client.create(V1Secret(metadata=metadata, string_data={"key": "value"}))
        await manager.wait_settled()

    assert noting.passes == [Pass(name, Cause.WATCH, Lane.CHANGE) for name in "ab"]


async def test_a_watch_maps_old_and_new_state_and_outlives_a_failure(client, namespace, operate):
    def target(obj, cache):
        return [rk.Key(namespace, obj.data["target"])]

    for name in "abc":
        await client.create(gadget(namespace, name))
    await client.create(config_map(namespace, labels={"on": "1"}, target="a"))
    noting = Noting(watches=(rk.Watch(V1ConfigMap, to=target, selector="on"),))
    async with operate(noting) as manager:
        await manager.wait_settled()
        noting.passes.clear()
        await client.create(config_map(namespace, "no-target", labels={"on": "1"}))
        await client.create(config_map(namespace, "unselected", target="c"))
        await client.patch(V1ConfigMap, "one", {"data": {"target": "b"}}, namespace=namespace)
        await manager.wait_settled()

    assert sorted(noting.names) == ["a", "b"]


EDITS = {
    "spec": {"spec": {"size": 2}},
    "labels": {"metadata": {"labels": {"a": "b"}}},
    "annotations": {"metadata": {"annotations": {"a": "b"}}},
}


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ((), ["spec", "labels", "annotations"]),
        (rk.generation_changed, ["spec"]),
        ((rk.generation_changed, rk.labels_changed), ["spec", "labels"]),
        (lambda old, new: old.metadata.annotations != new.metadata.annotations, ["annotations"]),
        (rk.annotations_changed, ["annotations"]),
        (lambda old, new: 1 / 0, ["spec", "labels", "annotations"]),
    ],
)
async def test_predicates_filter_updates(client, namespace, operate, when, expected):
    noting = type("Filtered", (Noting,), {"when": when})()
    woken = []
    async with operate(noting) as manager:
        created = await client.create(gadget(namespace))
        await manager.wait_settled()
        assert noting.causes == [Cause.CREATE]
        for name, edit in EDITS.items():
            noting.passes.clear()
            await client.patch(created, edit)
            await manager.wait_settled()
            woken += [name] * len(noting.passes)

    assert woken == expected


async def test_keys_can_be_enqueued_from_outside_and_from_threads(client, namespace, operate):
    await client.create(gadget(namespace))
    noting, key = Noting(), rk.Key(namespace, "one")
    noting.enqueue(key)
    async with operate(noting) as manager:
        await manager.wait_settled()
        noting.enqueue(rk.Key(namespace, "unknown"))
        noting.enqueue(key, lane=Lane.BACKGROUND, after=0.01)
        await manager.wait_settled()
        await anyio.to_thread.run_sync(noting.enqueue, key)
        await manager.wait_settled()

    assert noting.passes[1:] == [
        Pass("one", Cause.EXTERNAL, Lane.BACKGROUND),
        Pass("one", Cause.EXTERNAL, Lane.CHANGE),
    ]


async def test_an_informer_on_another_client_can_feed_a_controller(
    control_plane, client, namespace, operate
):
    class Remote(Noting):
        @contextlib.asynccontextmanager
        async def lifespan(self):
            async with rk.Client.connect(kubeconfig=control_plane.kubeconfig) as remote:
                informer = rk.Informer(remote, V1ConfigMap, namespaces=[namespace])
                informer.subscribe(lambda change: self.enqueue(change.key))
                async with informer:
                    yield

    await client.create(gadget(namespace))
    remote = Remote()
    async with operate(remote) as manager:
        await manager.wait_settled()
        await client.create(config_map(namespace))
        await eventually(lambda: Cause.EXTERNAL in remote.causes)


async def test_controllers_share_one_watch_for_each_type(namespace, operate, proxy):
    first, second = Noting(owns=(V1ConfigMap,)), Noting(owns=(V1ConfigMap,), name="second")
    async with operate(first, second, through=proxy):
        watched = sorted(request.path.rsplit("/")[-1] for request in proxy.open_watches())

    assert watched == ["configmaps", "gadgets"]


async def test_no_pass_starts_before_every_cache_is_filled(client, namespace, new_manager, proxy):
    await client.create(gadget(namespace, "old"))
    await client.create(config_map(namespace))
    seen = []

    async def act(obj, ctx):
        seen.append(len(ctx.cache.list(V1ConfigMap)))

    noting = Noting(act, owns=(V1ConfigMap,))
    manager = new_manager(kubeconfig=proxy.kubeconfig)
    manager.add(noting)
    stalled = proxy.stall(path="configmaps")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(manager.serve)
        await eventually(lambda: proxy.open_watches(path="gadgets"))
        await client.create(gadget(namespace, "new"))
        await eventually(lambda: manager.client.get_or_none(Gadget, "new", namespace=namespace))
        stalled.release()
        await manager.wait_settled()
        manager.stop()

    assert seen == [1, 1]
    assert noting.passes[0] == Pass("new", Cause.CREATE, Lane.CHANGE)


async def test_a_status_that_we_wrote_wakes_the_objects_that_depend_on_it(
    client, namespace, operate
):
    by_source = rk.Index(Gadget, by=lambda obj: obj.spec.source)
    dependents = rk.Watch(Gadget, to=lambda obj, cache: cache.keys(by_source, obj.metadata.name))
    may_finish = anyio.Event()

    async def follow(obj, ctx):
        if obj.spec.source:
            obj.status.note = (await ctx.client.get(Gadget, obj.spec.source)).status.note
        else:
            await may_finish.wait()
            obj.status.note = "ready"

    await client.create(gadget(namespace, "base"))
    await client.create(gadget(namespace, "top", source="base"))
    reconciler = Noting(follow, watches=(dependents,), indexes=(by_source,))
    async with operate(reconciler) as manager:
        await eventually(lambda: len(reconciler.passes) == 2)
        may_finish.set()
        await manager.wait_settled()
    assert (await client.get(Gadget, "top", namespace=namespace)).status.note == "ready"
    assert sorted(reconciler.names) == ["base", "top", "top"]


async def test_the_cache_gives_a_types_keys_and_its_objects_by_label(client, namespace, operate):
    caches = []

    async def act(obj, ctx):
        caches.append(ctx.cache)

    for name in ("b", "a"):
        await client.create(config_map(namespace, name, labels={"is": name}))
    await client.create(gadget(namespace))
    async with operate(Noting(act, owns=(V1ConfigMap,))):
        [cache, *_] = await eventually(lambda: caches)

        assert cache.keys(Gadget) == [(namespace, "one")]
        assert cache.keys(Gadget, namespace="elsewhere") == []
        assert [one.metadata.name for one in cache.list(V1ConfigMap, selector="is=b")] == ["b"]
        with pytest.raises(rk.SetupError, match="Pass namespace="):
            cache.get(V1ConfigMap, "a")
