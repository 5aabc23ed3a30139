"""Pruning and recreating delete what they should, and nothing else."""

import contextlib

import pytest
from kubernetes_asyncio import client as k8s

import reconcilekit as rk
from tests.support.gadgets import FINALIZER, NO_RETRIES, Gadget, Noting, config_map, gadget, running
from tests.support.replicas import replicas_of
from tests.support.waiting import eventually

ConfigMap = k8s.V1ConfigMap
PRUNES = {"owns": (ConfigMap, k8s.V1Secret, k8s.V1Job), "prunes": (ConfigMap, k8s.V1Job)}


async def names(client, namespace, cls=ConfigMap):
    return "".join(one.metadata.name for one in await client.list(cls, namespace=namespace))


async def apply_source(obj, ctx):
    """Applies a ConfigMap for each letter of the source."""
    for name in obj.spec.source or "":
        await ctx.apply(config_map(obj.metadata.namespace, name, labels={"of": obj.metadata.name}))


async def apply_and_prune(obj, ctx):
    await apply_source(obj, ctx)
    await ctx.prune()


async def set_source(client, namespace, source):
    await client.patch(Gadget, "one", {"spec": {"source": source}}, namespace=namespace)


async def test_what_is_no_longer_applied_goes_also_after_a_restart(client, namespace, operate):
    async def act(obj, ctx):
        if "a" in obj.spec.source:
            await ctx.apply(k8s.V1Secret(metadata={"name": "a"}))
        await apply_and_prune(obj, ctx)

    await client.create(gadget(namespace, source="abc"))
    async with operate(Noting(act, **PRUNES)) as manager:
        await manager.wait_settled()
        await set_source(client, namespace, "bc")
        await manager.wait_settled()
    assert (await names(client, namespace), await names(client, namespace, k8s.V1Secret)) == (
        "bc",
        "a",
    )

    await set_source(client, namespace, "cd")
    async with operate(Noting(act, **PRUNES)) as manager:
        await manager.wait_settled()
    assert await names(client, namespace) == "cd"


async def test_what_is_not_this_reconcilers_child_stays(client, namespace, operate):
    async def other(obj, ctx):
        if obj.metadata.name == "one":
            await ctx.apply(config_map(namespace, "r"))

    await client.create(gadget(namespace, source="a"))
    await client.create(gadget(namespace, "two", source="o"))
    reconcilers = Noting(apply_and_prune, **PRUNES), Noting(other, name="other", **PRUNES)
    async with operate(*reconcilers) as manager:
        await manager.wait_settled()
        ours = (await client.get(ConfigMap, "a", namespace=namespace)).metadata
        await client.create(config_map(namespace, "l", labels=ours.labels))
        ours.name, ours.managed_fields = "m", None  # All the metadata, the owner reference too.
        await client.create(ConfigMap(metadata=ours))
        await set_source(client, namespace, "")
        await manager.wait_settled()

    assert await names(client, namespace) == "lmor"


@pytest.mark.parametrize("change", ["successor", "new owner", "edit"])
async def test_a_child_is_judged_again_if_the_cache_was_behind(
    client, namespace, operate, proxy, change
):
    await client.create(gadget(namespace, source="a"))
    two = await client.create(gadget(namespace, "two"))
    async with operate(Noting(apply_and_prune, **PRUNES), through=proxy) as manager:
        await manager.wait_settled()
        held = proxy.hold_watches(path="/configmaps")
        if change == "successor":
            await client.delete(ConfigMap, "a", namespace=namespace)
            await client.create(config_map(namespace, "a"))
        else:
            reference = {
                "apiVersion": "runtime.example.com/v1",
                "kind": "Gadget",
                "name": "two",
                "uid": two.metadata.uid,
            }
            metadata = (
                {"labels": {"a": "b"}} if change == "edit" else {"ownerReferences": [reference]}
            )
            await client.patch(ConfigMap, "a", {"metadata": metadata}, namespace=namespace)
        await set_source(client, namespace, "")
        await eventually(lambda: proxy.seen(method="GET", path="/configmaps/a"))
        held.release()
        await manager.wait_settled()
        assert not manager.failures()

    assert await names(client, namespace) == ("" if change == "edit" else "a")


async def refused(ctx, namespace):
    await ctx.apply(config_map(namespace, "a", **{"no key": ""}))


async def unencodable(ctx, namespace):
    await ctx.apply(config_map(namespace, "a", value=object()))


async def by_client(ctx, namespace):
    stored = await ctx.client.get(ConfigMap, "a")
    await ctx.client.apply(stored)


@pytest.mark.parametrize(
    ("attempt", "left"), [(refused, "a"), (unencodable, "ab"), (by_client, "a")]
)
async def test_a_child_that_the_pass_tried_to_apply_stays(
    client, namespace, operate, attempt, left
):
    async def act(obj, ctx):
        await apply_source(obj, ctx)
        if not obj.spec.source:
            with contextlib.suppress(rk.Invalid, TypeError):
                await attempt(ctx, namespace)
        await ctx.prune()

    await client.create(gadget(namespace, source="ab"))
    async with operate(Noting(act, **PRUNES)) as manager:
        await manager.wait_settled()
        await set_source(client, namespace, "")
        await manager.wait_settled()
        assert not manager.failures()
    assert await names(client, namespace) == left


async def test_keep_takes_objects_keys_and_names(client, namespace, operate):
    async def act(obj, ctx):
        await apply_source(obj, ctx)
        secret = k8s.V1Secret(metadata={"name": "d"})
        await ctx.prune(
            keep=[ConfigMap(metadata={"name": "a"}), rk.Key(namespace, "b"), "c", secret]
        )

    await client.create(gadget(namespace, source="abcd"))
    async with operate(Noting(act, **PRUNES)) as manager:
        await manager.wait_settled()
        await set_source(client, namespace, "")
        await manager.wait_settled()
    assert await names(client, namespace) == "abc"


async def test_a_batch_prunes_for_one_owner(client, namespace, operate):
    class Batches(rk.BatchReconciler[Gadget]):
        owns = prunes = (ConfigMap,)

        def batch_key(self, obj):
            return "all"

        async def reconcile_batch(self, batch, ctx):
            for obj in batch.due:
                for name in obj.spec.source:
                    await ctx.apply(config_map(namespace, name), owner=obj)
                await ctx.prune(owner=obj)

    await client.create(gadget(namespace, source="ab"))
    await client.create(gadget(namespace, "two", source="c"))
    async with operate(Batches()) as manager:
        await manager.wait_settled()
        await set_source(client, namespace, "b")
        await manager.wait_settled()
    assert await names(client, namespace) == "bc"


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (lambda ctx: ctx.prune(), "Name types in `prunes`"),
        (lambda ctx: ctx.apply(job("a"), recreate=True), "to `prunes`"),
    ],
)
async def test_deleting_needs_prunes(client, namespace, operate, call, told):
    await client.create(gadget(namespace))
    async with operate(
        Noting(lambda _, ctx: call(ctx), owns=(k8s.V1Job,)), backoff=NO_RETRIES
    ) as manager:
        assert told in str(await eventually(manager.failures))


@pytest.mark.parametrize(
    ("declared", "told"),
    [
        ({"prunes": (ConfigMap,)}, "does not own"),
        ({"owns": (rk.Watch(ConfigMap, anywhere=True),)}, "finalizer ="),
        (
            {"watches": (rk.Watch(ConfigMap, to=lambda obj, cache: [], anywhere=True),)},
            "only for the `owns`",
        ),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(declared, told):
    with pytest.raises(rk.SetupError, match=told):
        rk.Manager().add(Noting(**declared))


def job(image, **spec):
    pod = {"restartPolicy": "Never", "containers": [{"name": "job", "image": image}], **spec}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "job"},
        "spec": {"template": {"spec": pod}},
    }


@pytest.fixture
def recreating(client, namespace, operate):
    """Gives the Manager, the first Job, and a list of the images in Jobs that applies returned."""

    @contextlib.asynccontextmanager
    async def start():
        images = []

        async def act(obj, ctx):
            image, _, policy = obj.spec.source.partition(" ")
            stored = await ctx.apply(job(image, restartPolicy=policy or "Never"), recreate=True)
            images.append(stored["spec"]["template"]["spec"]["containers"][0]["image"])

        await client.create(gadget(namespace, source="first"))
        async with operate(Noting(act, **PRUNES), backoff=NO_RETRIES) as manager:
            await manager.wait_settled()
            yield manager, await client.get(k8s.V1Job, "job", namespace=namespace), images

    return start


async def test_a_changed_job_is_made_anew(client, namespace, recreating):
    async with recreating() as (manager, first, images):
        await set_source(client, namespace, "second")
        await manager.wait_settled()
        assert (images[-1], manager.failures()) == ("second", {})
    assert (
        await client.get(k8s.V1Job, "job", namespace=namespace)
    ).metadata.uid != first.metadata.uid


async def test_a_typo_recreates_nothing(client, namespace, recreating):
    async with recreating() as (manager, first, _):
        await set_source(client, namespace, "second Nevr")
        assert "Nevr" in str(await eventually(manager.failures))
    assert (await client.get(k8s.V1Job, "job", namespace=namespace)).metadata == first.metadata


async def test_a_job_that_is_not_ours_is_not_recreated(client, namespace, recreating):
    async with recreating() as (manager, first, _):
        foreign = job("foreign")
        foreign["metadata"]["namespace"] = namespace
        await set_source(client, namespace, "first Nevr")
        await eventually(manager.failures)
        await client.delete(first)
        foreign = await client.create(foreign)
        await set_source(client, namespace, "second")
        await eventually(lambda: "Nevr" not in str(manager.failures()) and manager.failures())
    assert (await client.get(k8s.V1Job, "job", namespace=namespace)).metadata.uid == foreign[
        "metadata"
    ]["uid"]


async def test_a_pass_ends_until_the_old_child_has_gone(client, namespace, recreating):
    async with recreating() as (manager, first, images):
        await client.patch(first, {"metadata": {"finalizers": ["example.com/hold"]}})
        await set_source(client, namespace, "second")
        await manager.wait_settled()
        assert (images[-1], manager.failures()) == ("first", {})
        await client.patch(first, {"metadata": {"finalizers": None}})
        await eventually(lambda: images[-1] == "second")


@pytest.fixture
def elsewhere(control_plane):
    return control_plane.create_namespace()


def spreading(elsewhere):
    async def act(obj, ctx):
        for name in obj.spec.source:
            await ctx.apply(config_map(elsewhere, name, a="b"))
        await ctx.apply(k8s.V1ClusterRole(metadata={"name": f"{elsewhere}-{obj.metadata.name}"}))
        await ctx.prune()

    owns = rk.Watch(ConfigMap, anywhere=True), rk.Watch(k8s.V1ClusterRole, anywhere=True)
    return Noting(act, owns=owns, prunes=(ConfigMap,), finalizer=FINALIZER)


async def is_gone(client, namespace):
    return not await client.get_or_none(Gadget, "one", namespace=namespace)


async def test_a_child_anywhere_is_repaired_pruned_and_deleted(
    client, namespace, elsewhere, new_manager
):
    owner = await client.create(gadget(namespace, source="ab"))
    manager = new_manager(namespaces=[namespace, elsewhere])
    manager.add(spreading(elsewhere))
    async with running(manager):
        await manager.wait_settled()
        child = await client.patch(ConfigMap, "a", {"data": {"a": "drift"}}, namespace=elsewhere)
        await manager.wait_settled()
        assert (await client.get(ConfigMap, "a", namespace=elsewhere)).data == {"a": "b"}
        uid = owner.metadata.uid
        assert (
            child.metadata.owner_references,
            child.metadata.labels,
            child.metadata.annotations,
        ) == (
            None,
            {"reconcilekit/owner-uid": uid},
            {
                "reconcilekit/owner": '{"v":1,"group":"runtime.example.com","kind":"Gadget",'
                f'"namespace":"{namespace}","name":"one","uid":"{uid}"}}'
            },
        )
        child.metadata.name, child.metadata.managed_fields = "z", None
        await client.create(child)  # A copy, marks and all.

        await set_source(client, namespace, "a")
        await manager.wait_settled()
        assert await names(client, elsewhere) == "az"
        await client.delete(owner)
        await eventually(lambda: is_gone(client, namespace))

    assert await names(client, elsewhere) == "z"
    assert not await client.get_or_none(k8s.V1ClusterRole, f"{elsewhere}-one")


async def test_a_child_anywhere_can_be_orphaned_and_has_one_owner(
    client, namespace, elsewhere, new_manager
):
    owner = await client.create(gadget(namespace, source="a"))
    manager = new_manager(namespaces=[namespace, elsewhere])
    manager.add(spreading(elsewhere), backoff=NO_RETRIES)
    async with running(manager):
        await manager.wait_settled()
        namesake = await client.create(gadget(elsewhere, source="a"))
        assert f"belongs to Gadget {namespace}/one" in str(await eventually(manager.failures))
        await client.delete(namesake)
        await client.delete(owner, propagation="Orphan")
        await eventually(lambda: is_gone(client, namespace), timeout=90)
    assert await names(client, elsewhere) == "a"


async def test_a_child_outside_the_watched_namespaces_is_refused(
    client, namespace, elsewhere, operate
):
    await client.create(gadget(namespace, source="a"))
    async with operate(spreading(elsewhere), backoff=NO_RETRIES) as manager:
        assert "does not watch" in str(await eventually(manager.failures))


@pytest.mark.parametrize("by", [rk.by_namespace, rk.by_object])
async def test_a_child_anywhere_is_stored_by_its_owners_replica(
    client, namespace, elsewhere, new_manager, by
):
    async def is_repaired():
        children = await client.list(ConfigMap, namespace=elsewhere)
        return [one.data for one in children] == [{"a": "b"}] * 6

    for name in "abcdef":
        await client.create(gadget(namespace, name, source=name))
    options = {
        "namespaces": [namespace, elsewhere],
        "lease_namespace": namespace,
        "lease_duration": 3,
    }
    async with replicas_of(
        new_manager, sharding=rk.Sharding(group="g", by=by, slots=8), **options
    ) as replicas:
        started = [await replicas.start(spreading(elsewhere)) for _ in range(2)]
        await replicas.settle(8)
        for replica in started:
            assert replica.stored("Gadget") <= replica.stored("ConfigMap")
        for name in "abcdef":
            await client.patch(ConfigMap, name, {"data": {"a": "drift"}}, namespace=elsewhere)
        await eventually(is_repaired)
