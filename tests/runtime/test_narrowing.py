"""Caches that keep less: by field, by a transform, or only our own children."""

import json

import pytest
from kubernetes_asyncio import client as k8s
from structlog.testing import capture_logs

import reconcilekit as rk
from reconcilekit.model.field_selector import FieldSelector
from reconcilekit.runtime.manager import runtime_of
from tests.support.children import ConfigMap, apply_and_prune, job, names, set_source
from tests.support.gadgets import FINALIZER, Gadget, Noting, config_map, gadget, running
from tests.support.waiting import eventually

OURS = {"owns": (rk.Watch(ConfigMap, children_only=True),), "prunes": (ConfigMap,)}


def stored(manager, kind="ConfigMap"):
    informers = [one for one in runtime_of(manager).clusters[""].informers if one.kind == kind]
    return ["".join(sorted(each.key.name for each in one.store.entries())) for one in informers]


def waking(obj, cache):
    return [rk.Key(obj.metadata.namespace, "one")]


def without_bulk(document):
    del document["data"]["bulk"]
    document["metadata"] = {}
    return document


async def test_children_only_holds_earlier_children_and_nothing_else(
    client, namespace, operate, proxy
):
    await client.create(gadget(namespace, source="ab"))
    async with operate(Noting(apply_and_prune, owns=(ConfigMap,), prunes=(ConfigMap,))) as manager:
        await manager.wait_settled()
    await client.create(config_map(namespace, "x", theirs="1"))

    async with operate(Noting(apply_and_prune, **OURS), through=proxy) as manager:
        await client.create(config_map(namespace, "y"))
        await manager.wait_settled()
        assert stored(manager) == ["ab"]
        assert not proxy.seen(method="PATCH", path="configmaps")
        assert await names(manager.client, namespace) == "abxy"
        assert (await manager.client.get(ConfigMap, "x", namespace=namespace)).data

        await set_source(client, namespace, "ax")  # Prunes one, and adopts one.
        await eventually(lambda: stored(manager) == ["ax"])
        assert await names(client, namespace) == "axy"

        orphaning = {"metadata": {"ownerReferences": None}}
        await client.patch(ConfigMap, "a", orphaning, namespace=namespace)

        async def is_adopted_again():
            return (await client.get(ConfigMap, "a", namespace=namespace)).metadata.owner_references

        await eventually(is_adopted_again)


async def test_children_only_takes_nothing_from_an_owner_that_it_does_not_cache(
    client, namespace, operate
):
    theirs = config_map(namespace, "a")
    owner = {"apiVersion": "v1", "kind": "Namespace", "name": namespace, "controller": True}
    owner["uid"] = (await client.get(k8s.V1Namespace, namespace)).metadata.uid
    theirs["metadata"]["ownerReferences"] = [owner]
    await client.create(theirs)
    await client.create(gadget(namespace))
    refusals = []

    async def act(obj, ctx):
        with pytest.raises(rk.AlreadyExists) as refusal:
            await ctx.apply(config_map(namespace, "a"))
        refusals.append(str(refusal.value))

    async with operate(Noting(act, **OURS)) as manager:
        await eventually(lambda: refusals)
        assert "belongs to Namespace" in refusals[0]
        assert stored(manager) == [""]


async def test_children_only_recreates_and_deletes_children_anywhere(
    control_plane, client, namespace, new_manager
):
    elsewhere = control_plane.create_namespace()
    owner = await client.create(gadget(namespace, source="old"))

    async def act(obj, ctx):
        await ctx.apply(config_map(elsewhere, "a"))
        await ctx.apply(job(obj.spec.source), recreate=True)

    async def image():
        found = await client.get_or_none(k8s.V1Job, "job", namespace=namespace)
        return found and found.spec.template.spec.containers[0].image

    async def has_new_image():
        return await image() == "new"

    async def is_gone():
        return not await client.get_or_none(Gadget, "one", namespace=namespace)

    owns = [rk.Watch(cls, children_only=True, anywhere=True) for cls in (ConfigMap, k8s.V1Job)]
    manager = new_manager(namespaces=[namespace, elsewhere])
    manager.add(Noting(act, owns=owns, prunes=(k8s.V1Job,), finalizer=FINALIZER))
    async with running(manager):
        await eventually(image)
        assert stored(manager) == ["a"]
        await set_source(client, namespace, "new")
        await eventually(has_new_image)
        await client.delete(owner)
        await eventually(is_gone)
    assert await names(client, elsewhere) == ""


@pytest.mark.parametrize("metadata_only", [False, True])
async def test_a_field_selector_limits_the_cache_and_not_the_client(
    client, namespace, operate, metadata_only
):
    def secret(name, sort):
        return k8s.V1Secret(metadata={"name": name, "namespace": namespace}, type=sort)

    odd = "a,b=c\\d"
    await client.create(secret("a", odd))
    await client.create(secret("x", "Opaque"))
    watch = rk.Watch(
        k8s.V1Secret, to=waking, field_selector={"type": odd}, metadata_only=metadata_only
    )
    async with operate(Noting(watches=(watch,))) as manager:
        await manager.client.create(secret("b", odd))
        await manager.client.create(secret("y", "Opaque"))
        assert stored(manager, "Secret") == ["ab"]
        await client.create(secret("z", "Opaque"))
        await client.create(secret("c", odd))
        await eventually(lambda: stored(manager, "Secret") == ["abc"])
        assert await names(manager.client, namespace, k8s.V1Secret) == "abcxyz"
        assert await manager.client.get(k8s.V1Secret, "x", namespace=namespace)


@pytest.mark.parametrize(
    "text",
    ["status.successful=0", "status.successful!=0", "metadata.name==job", "metadata.name!=job"],
)
async def test_fields_match_here_as_on_the_server(client, namespace, text):
    made = job("web")
    made["metadata"]["namespace"] = namespace
    await client.create(made)
    untyped = rk.Untyped.of("batch/v1", "Job")
    [document] = await client.list(untyped, namespace=namespace)
    async with rk.Informer(client, untyped, namespaces=[namespace], field_selector=text) as one:
        assert FieldSelector.parse(text).matches(document) == bool(one.cache.keys(untyped))


async def test_a_field_that_the_server_cannot_select_by_ends_the_start(client):
    with pytest.raises(rk.ApiError, match=r"data\.colour"):
        await rk.Informer(client, ConfigMap, field_selector="data.colour=red").__aenter__()


async def test_a_transformed_child_is_never_taken_for_the_whole(client, namespace, operate):
    await client.create(gadget(namespace))
    seen = []

    async def act(obj, ctx):
        applied = await ctx.apply(config_map(namespace, "a", bulk="ours", small="1"))
        got = await ctx.client.get(ConfigMap, "a")
        [listed] = await ctx.client.list(ConfigMap, namespace=namespace)
        cached = ctx.cache.get(ConfigMap, "a", namespace=namespace)
        seen.append((applied["data"], got.data, listed.data, cached.data))

    reconciler = Noting(act, owns=(rk.Watch(ConfigMap, transform=without_bulk),))
    async with operate(reconciler) as manager:
        await manager.wait_settled()
        await client.patch(ConfigMap, "a", {"data": {"bulk": "drift"}}, namespace=namespace)
        await manager.wait_settled()
        assert (await client.get(ConfigMap, "a", namespace=namespace)).data["bulk"] == "ours"

    whole = {"bulk": "ours", "small": "1"}
    assert len(seen) > 1
    assert seen == [(whole, whole, whole, {"small": "1"})] * len(seen)


async def test_a_transform_does_not_reach_those_who_share_the_type(client, namespace, operate):
    await client.create(config_map(namespace, "a", bulk="1"))
    await client.create(gadget(namespace))
    seen = {}

    def reading(name, **options):
        async def act(obj, ctx):
            seen[name] = ctx.cache.get(ConfigMap, "a", namespace=namespace).data

        return Noting(act, name=name, watches=(rk.Watch(ConfigMap, to=waking, **options),))

    async with operate(reading("less", transform=without_bulk), reading("all")) as manager:
        await manager.wait_settled()
    assert seen == {"less": {}, "all": {"bulk": "1"}}


@pytest.mark.parametrize(
    "fail", [lambda _: 1 / 0, lambda _: None, lambda _: {"data": json}, lambda _: {"metadata": 1}]
)
async def test_a_transform_that_fails_harms_only_that_object(client, namespace, fail):
    def transform(document):
        is_bad = document["metadata"]["name"] == "bad"
        without_bulk(document)
        return fail(document) if is_bad else document

    for name in ("bad", "good"):
        await client.create(config_map(namespace, name, bulk="1"))
    with capture_logs() as logs:
        async with rk.Informer(
            client, ConfigMap, namespaces=[namespace], transform=transform
        ) as informer:
            assert [one.data for one in informer.cache.list(ConfigMap)] == [{"bulk": "1"}, {}]
    assert [one["key"] for one in logs if one["log_level"] == "error"] == [f"{namespace}/bad"]


@pytest.mark.parametrize(
    "options", [{"selector": {"ours": "yes"}}, {"field_selector": "metadata.name=a"}]
)
async def test_a_transform_is_given_only_what_its_watch_selects(namespace, operate, options):
    given = set()

    def transform(document):
        given.add(document["metadata"]["name"])
        return document

    watch = rk.Watch(ConfigMap, to=waking, transform=transform, **options)
    async with operate(Noting(watches=(watch,))) as manager:
        await manager.client.create(config_map(namespace, "a", labels={"ours": "yes"}))
        await manager.client.create(config_map(namespace, "x"))
    assert given == {"a"}


@pytest.mark.parametrize("form", ["whole", "transformed", "metadata"])
@pytest.mark.parametrize("written", ["status", "finalizers"])
async def test_a_write_that_changes_nothing_hides_no_edit_of_what_is_not_kept(
    client, namespace, operate, proxy, form, written
):
    """The reply to such a write has the version of that edit."""
    cls, edit = (
        (k8s.V1Job, {"spec": {"parallelism": 2}})
        if written == "status"
        else (ConfigMap, {"data": {"bulk": "2"}})
    )
    child = job("web") if written == "status" else config_map(namespace, "job", bulk="1")
    child["metadata"]["namespace"] = namespace
    await client.create(child)
    is_written = []

    async def act(obj, ctx):
        if obj.spec.size == 2 and not is_written:
            held = proxy.hold_watches(path="/jobs" if written == "status" else "/configmaps")
            await client.patch(cls, "job", edit, namespace=namespace)
            if written == "status":
                await ctx.client.patch(cls, "job", {"status": {}}, subresource="status")
            else:
                await ctx.client.patch(cls, "job", {"metadata": {"finalizers": None}})
            is_written.append(True)
            held.release()

    options = {
        "transformed": {"transform": lambda one: {"status": one.get("status")}},
        "metadata": {"metadata_only": True},
    }
    reconciler = Noting(act, watches=(rk.Watch(cls, to=waking, **options.get(form, {})),))
    async with operate(reconciler, through=proxy):
        await client.create(gadget(namespace, size=2))
        await eventually(lambda: is_written)
        await eventually(lambda: rk.Cause.WATCH in reconciler.causes)


def test_misuse_is_explained():
    with pytest.raises(rk.SetupError, match="only for `owns`"):
        rk.Watch(ConfigMap, to=waking, children_only=True)
    with pytest.raises(rk.SetupError, match="returns the dict"):
        rk.Watch(ConfigMap, transform=apply_and_prune)


@pytest.mark.parametrize("change", ["create", "update", "delete"])
async def test_a_read_is_not_older_than_the_event_that_another_watch_woke_it_for(
    client, namespace, operate, change
):
    async def act(obj, ctx):
        found = await ctx.client.get_or_none(ConfigMap, "one")
        seen.append(found and found.data["size"])

    seen, shared = [], config_map(namespace, labels={"ours": "yes"}, size="1")
    if change != "create":
        await client.create(shared)
    await client.create(gadget(namespace))
    watch = rk.Watch(ConfigMap, to=waking, selector={"ours": "yes"})
    async with operate(Noting(act, owns=(ConfigMap,), watches=(watch,))) as manager:
        await manager.wait_settled()
        informers = runtime_of(manager).clusters[""].informers.by_kind["v1", "ConfigMap"]
        [lagging] = [one for one in informers if not one.selector]
        lagging.apply_event = lambda *_: lagging.last_change or "1"
        seen.clear()
        if change == "delete":
            await client.delete(shared)
        else:
            await client.apply(config_map(namespace, labels={"ours": "yes"}, size="2"))
        assert await eventually(lambda: seen) == [None if change == "delete" else "2"]
