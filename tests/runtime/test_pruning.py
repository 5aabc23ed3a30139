"""Pruning deletes what it should, and nothing else."""

import contextlib
import json

import pytest
from kubernetes_asyncio import client as k8s

import reconcilekit as rk
from tests.support.children import (
    PRUNES,
    ConfigMap,
    apply_and_prune,
    apply_source,
    job,
    names,
    set_source,
    workload,
)
from tests.support.gadgets import NO_RETRIES, Gadget, Noting, config_map, gadget
from tests.support.waiting import eventually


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


async def in_a_dry_run(ctx, namespace):
    await ctx.client.apply(config_map(namespace, "a"), dry_run=True)


@pytest.mark.parametrize(
    ("attempt", "left"),
    [(refused, "a"), (unencodable, "ab"), (by_client, "a"), (in_a_dry_run, "")],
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
            keep=[
                ConfigMap(metadata={"name": "a"}),
                rk.Key(namespace, "b"),
                "c",
                secret,
                f"{namespace}/e",
            ]
        )

    await client.create(gadget(namespace, source="abcde"))
    async with operate(Noting(act, **PRUNES)) as manager:
        await manager.wait_settled()
        await set_source(client, namespace, "")
        await manager.wait_settled()
    assert await names(client, namespace) == "abce"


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


async def test_a_copy_with_our_managed_fields_stays(client, namespace, operate):
    async def act(obj, ctx):
        await ctx.apply(workload(env=[{"name": "A", "value": ""}]))  # An empty field stays ours.
        await ctx.prune()

    await client.create(gadget(namespace))
    kinds, request = (k8s.V1Deployment,), client._rest.connection.request
    async with operate(Noting(act, owns=kinds, prunes=kinds)) as manager:
        await manager.wait_settled()
        path = f"/apis/apps/v1/namespaces/{namespace}/deployments"
        copy = json.loads(await request("GET", f"{path}/child"))
        copy["metadata"] |= {"name": "copy", "resourceVersion": "", "uid": ""}
        await request("POST", path, body=json.dumps(copy).encode())
        await manager.wait_settled()
    assert await names(client, namespace, k8s.V1Deployment) == "childcopy"


async def test_a_shared_child_goes_when_no_reconciler_applies_it(client, namespace, operate):
    async def other(obj, ctx):
        if obj.spec.size == 1:
            await ctx.apply(config_map(namespace, "a", theirs="1"))
        await ctx.prune()

    await client.create(gadget(namespace, source="a", size=1))
    reconcilers = Noting(apply_and_prune, **PRUNES), Noting(other, name="other", **PRUNES)
    async with operate(*reconcilers) as manager:
        await manager.wait_settled()
        first = await client.get(ConfigMap, "a", namespace=namespace)
        await set_source(client, namespace, "")
        await manager.wait_settled()
        shared = await client.get(ConfigMap, "a", namespace=namespace)
        assert shared.metadata.uid == first.metadata.uid
        await client.patch(gadget(namespace), {"spec": {"size": 2}})
        await manager.wait_settled()
    assert await names(client, namespace) == ""
