"""Pruning and deletion, when things go in an awkward order."""

import reconcilekit as rk
from examples.app_controller.deploy.marks import OWNER
from examples.app_controller.resources import App
from tests.app_controller.charts import annotated
from tests.app_controller.tenants import (
    ConfigMap,
    Namespace,
    config_map,
    inline,
    manifest,
    things_crd,
    vanishes,
)
from tests.support.rbac import grant, rule
from tests.support.waiting import eventually

RoleBinding = rk.Untyped.of("rbac.authorization.k8s.io/v1", "RoleBinding")


async def test_a_namespace_or_crd_is_pruned_only_once_the_app_has_nothing_in_it(
    client, tenant, operate, proxy
):
    group, home = f"{tenant.name}.example.com", f"{tenant.name}-made"
    crd = await things_crd(tenant, group)
    thing = manifest(f"{group}/v1", "Thing", "one", namespace=home)
    async with operate(through=proxy):
        await tenant.deploy(inline(thing, crd, manifest("v1", "Namespace", home)))
        app = await tenant.deploy(inline(thing))
        assert not proxy.seen(method="DELETE")
        assert len(app.status.inventory) == 3

        await tenant.submit(inline(config_map("other")))
        await eventually(lambda: len(proxy.seen(method="DELETE")) == 3)


async def test_what_a_chart_marks_to_keep_is_never_deleted(tenant, operate):
    dropped, last = config_map("dropped"), config_map("last")
    for one in (dropped, last):
        one["metadata"]["annotations"] = {"helm.sh/resource-policy": "keep"}
    async with operate():
        await tenant.deploy(inline(dropped, last, config_map("plain")))
        await tenant.deploy(inline(last, config_map("plain")))
        await tenant.remove()
    assert [await tenant.data(name) for name in ("dropped", "last", "plain")] == [{}, {}, None]


async def test_an_object_that_is_wanted_back_while_it_leaves_is_made_again(client, tenant, operate):
    async with operate():
        await tenant.deploy(inline(config_map("held", a="1"), config_map("plain")))
        hold = {"metadata": {"finalizers": ["example.com/hold"]}}
        held = await client.patch(ConfigMap, "held", hold, namespace=tenant.name)
        await tenant.reaches("Reconciling", await tenant.submit(inline(config_map("plain"))))
        app = await tenant.submit(inline(config_map("held", a="1"), config_map("plain")))
        await tenant.reaches("Reconciling", app)

        await client.patch(held, {"metadata": {"finalizers": None}})
        await tenant.reaches("ReconcileSucceeded", app)
    assert await tenant.data("held") == {"a": "1"}


async def test_when_its_namespace_goes_first_an_app_still_removes_what_is_elsewhere(
    client, tenant, neighbour, operate
):
    await tenant.may("configmaps", within=neighbour.name)
    async with operate():
        source = inline(config_map("here"), config_map("there", namespace=neighbour.name))
        app = await tenant.deploy(source, syncPeriod="0s")
        for binding in await client.list(RoleBinding, namespace=tenant.name):
            await client.delete(binding)
        await tenant.reaches("Forbidden", app)

        await client.delete(Namespace, tenant.name)
        await client.delete(app, missing_ok=True)
        await vanishes(client, App, "app", tenant.name)
    assert await neighbour.data("there") is None


async def test_an_app_that_owns_its_own_namespace_does_not_wait_for_itself(client, tenant, operate):
    await tenant.may("namespaces", within=None)
    handover = {"metadata": {"annotations": {OWNER: f"App {tenant.name}/app"}}}
    await client.patch(Namespace, tenant.name, handover)
    async with operate():
        await tenant.deploy(inline(manifest("v1", "Namespace", tenant.name)))
        await tenant.remove()


async def test_what_is_kept_does_not_go_with_its_namespace_crd_or_owner(
    client, tenant, operate, proxy
):
    group, home = f"{tenant.name}.example.com", f"{tenant.name}-made"
    thing = annotated(
        manifest(f"{group}/v1", "Thing", "one", namespace=home), resource_policy="keep"
    )
    rest = await things_crd(tenant, group), manifest("v1", "Namespace", home), config_map("parent")
    async with operate(through=proxy):
        await tenant.deploy(
            inline(thing, annotated(config_map("child"), resource_policy="Keep"), *rest)
        )
        parent = await client.get(ConfigMap, "parent", namespace=tenant.name)
        owner = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "name": "parent",
            "uid": parent["metadata"]["uid"],
        }
        owned = {"metadata": {"ownerReferences": [owner]}}
        await client.patch(ConfigMap, "child", owned, namespace=tenant.name)

        await tenant.deploy(inline(*rest))
        await tenant.remove()
    assert [request.path.rpartition("/")[2] for request in proxy.seen(method="DELETE")] == [
        "parent"
    ]
    child = await client.get(ConfigMap, "child", namespace=tenant.name)
    assert not child["metadata"].get("ownerReferences")


async def test_what_is_kept_and_still_wanted_does_not_go_with_a_pruned_owner(
    client, tenant, operate
):
    child = annotated(config_map("child"), resource_policy="keep")
    async with operate():
        app = await tenant.deploy(inline(child, config_map("pruned"), config_map("stays")))
        owners = [
            {"apiVersion": "v1", "kind": "ConfigMap", "name": item.name, "uid": item.uid}
            for item in app.status.inventory
            if item.name != "child"
        ]
        owned = {"metadata": {"ownerReferences": owners}}
        await client.patch(ConfigMap, "child", owned, namespace=tenant.name)
        await tenant.deploy(inline(child, config_map("stays")))
    live = await client.get(ConfigMap, "child", namespace=tenant.name)
    assert [one["name"] for one in live["metadata"]["ownerReferences"]] == ["stays"]


async def test_a_namespace_stays_for_what_somebody_else_keeps_in_it(client, tenant, operate, proxy):
    home = f"{tenant.name}-made"
    await grant(client, tenant.account, [rule("", "namespaces configmaps", ["*"])])
    async with operate(through=proxy):
        await tenant.deploy(inline(manifest("v1", "Namespace", home)))
        await client.create(annotated(config_map("theirs", namespace=home), resource_policy="keep"))
        await tenant.remove()
    assert not proxy.seen(method="DELETE")
