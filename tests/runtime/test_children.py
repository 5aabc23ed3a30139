"""A child has one live owner, and holds what its owner last applied."""

import json

import anyio
import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1Deployment, V1Secret

import reconcilekit as rk
from reconcilekit.api.write import APPLY_PATCH
from reconcilekit.testing import ControlPlane
from tests.support.gadgets import (
    FINALIZER,
    NO_RETRIES,
    QUICK_RETRIES,
    Gadget,
    Noting,
    config_map,
    gadget,
    running,
)
from tests.support.rbac import READ, grant, kubeconfig_of, rule
from tests.support.waiting import eventually

OWNS = {"owns": (V1ConfigMap,)}


def applying(namespace, **data):
    async def act(obj, ctx):
        await ctx.apply(config_map(namespace, "child", **data, owner=obj.metadata.name))

    return act


async def child_of(client, namespace):
    return await client.get_or_none(V1ConfigMap, "child", namespace=namespace)


async def orphan(client, obj):
    await client.delete(obj, propagation="Orphan")

    async def is_gone():
        namespace = obj.metadata.namespace
        return not await client.get_or_none(Gadget, obj.metadata.name, namespace=namespace)

    await eventually(is_gone, timeout=90)


@pytest.mark.parametrize("behind", [None, "", "/gadgets", "/configmaps"])
@pytest.mark.parametrize("declared", [OWNS, {}], ids=["cached", "uncached"])
async def test_an_orphan_is_not_taken_back(client, namespace, operate, proxy, declared, behind):
    is_waiting, may_apply, errors = anyio.Event(), anyio.Event(), []

    async def act(obj, ctx):
        if obj.spec.size == 2:
            is_waiting.set()
            await may_apply.wait()
        try:
            await ctx.apply(config_map(namespace, "child", size=str(obj.spec.size)))
        except rk.Conflict as error:
            errors.append(error.reason)
            raise

    owner = await client.create(gadget(namespace))
    async with operate(Noting(act, **declared), through=proxy) as manager:
        await manager.wait_settled()
        await client.patch(owner, {"spec": {"size": 2}})
        await is_waiting.wait()
        if behind is not None:
            proxy.hold_watches(path=behind)
        await orphan(client, owner)
        may_apply.set()
        await eventually(lambda: errors)
        proxy.heal()
        await manager.wait_settled()
        assert not manager.failures()

    child = await child_of(client, namespace)
    assert (errors[0], child.data, child.metadata.owner_references) == (
        "OwnerDeleted",
        {"size": "1"},
        None,
    )


async def test_finalize_writes_to_an_orphan_without_owning_it(client, namespace, operate):
    class Finalizing(Noting):
        finalizer = FINALIZER

        async def finalize(self, obj, ctx):
            await ctx.apply(config_map(namespace, "child", state="stopped"))

    owner = await client.create(gadget(namespace))
    reconciler = Finalizing(applying(namespace), **OWNS)
    async with operate(reconciler, backoff=QUICK_RETRIES) as manager:
        await manager.wait_settled()
        await orphan(client, owner)

    child = await child_of(client, namespace)
    assert (child.data, child.metadata.owner_references) == ({"state": "stopped"}, None)


async def test_a_late_pass_leaves_its_successors_child(client, namespace, operate, proxy):
    began, may_apply, errors = anyio.Event(), anyio.Event(), []

    async def act(obj, ctx):
        began.set()
        await may_apply.wait()
        with pytest.raises(rk.Conflict) as caught:
            await ctx.apply(config_map(namespace, "child", by="the old one"))
        errors.append(caught.value)

    old = await client.create(gadget(namespace))
    async with operate(Noting(act, **OWNS), through=proxy):
        await began.wait()
        proxy.hold_watches()
        await client.delete(old)
        await client.create(gadget(namespace))
        async with operate(Noting(applying(namespace), **OWNS)) as other:
            await other.wait_settled()
        may_apply.set()
        await eventually(lambda: errors)

    assert (await child_of(client, namespace)).data == {"owner": "one"}


@pytest.mark.parametrize("declared", [OWNS, {}], ids=["cached", "uncached"])
async def test_one_of_several_passes_wins_a_child(client, namespace, operate, proxy, declared):
    winners = []

    async def act(obj, ctx):
        await applying(namespace)(obj, ctx)
        winners.append(obj.metadata.name)

    for name in "abc":
        await client.create(gadget(namespace, name))
    stall = proxy.stall(method="PATCH", path="/configmaps/")
    async with operate(Noting(act, **declared), through=proxy, backoff=NO_RETRIES) as manager:
        await eventually(lambda: stall.hits == 3)
        stall.release()
        await eventually(lambda: len(manager.failures()) == 2)
        assert all("belongs to Gadget" in error for error in manager.failures().values())

    assert set(winners) == {(await child_of(client, namespace)).data["owner"]}


async def test_a_child_that_keeps_changing_is_applied(client, namespace, operate, proxy):
    owner = await client.create(gadget(namespace))

    async def act(obj, ctx):
        await ctx.apply(config_map(namespace, "child", size=str(obj.spec.size)))

    async with operate(noting := Noting(act), through=proxy) as manager:
        await manager.wait_settled()
        conflicts = proxy.answer(409, method="PATCH", path="/configmaps/", times=4)
        await client.patch(owner, {"spec": {"size": 2}})
        await manager.wait_settled()

    assert (conflicts.hits, len(noting.passes)) == (4, 2)
    assert (await child_of(client, namespace)).data == {"size": "2"}


async def test_an_apply_needs_only_create_and_patch(control_plane, client, namespace, new_manager):
    account = namespace, "operator"
    rules = [
        rule("runtime.example.com", "gadgets", READ),
        rule("", "configmaps", ["create", "patch"]),
    ]
    await grant(client, account, rules, namespace=namespace)
    await client.create(gadget(namespace, "first"))
    manager = new_manager(kubeconfig=kubeconfig_of(control_plane, account))
    manager.add(Noting(applying(namespace)), backoff=NO_RETRIES)
    async with running(manager):
        await manager.wait_settled()
        await client.create(gadget(namespace, "second"))
        [error] = (await eventually(manager.failures)).values()

    assert "belongs to Gadget first" in error


@pytest.mark.parametrize("owns", [OWNS, {}], ids=["cached", "uncached"])
@pytest.mark.parametrize(
    ("takes_over", "left"), [((), {"old", "other", "owner"}), (("go",), {"other", "owner"})]
)
async def test_only_a_named_managers_fields_go(
    control_plane, client, namespace, operate, owns, takes_over, left
):
    async with rk.Client.connect(kubeconfig=control_plane.kubeconfig, field_manager="go") as go:
        child = await go.create(config_map(namespace, "child", old="1", owner="go"))
    await client.patch(child, {"data": {"other": "1"}})
    await client.create(gadget(namespace))
    async with operate(Noting(applying(namespace), takes_over=takes_over, **owns)) as manager:
        await manager.wait_settled()
        assert not manager.failures()

    assert (await child_of(client, namespace)).data.keys() == left


async def test_a_later_manager_of_the_same_name_keeps_its_fields(
    control_plane, client, namespace, operate
):
    await client.create(gadget(namespace))
    async with (
        operate(Noting(applying(namespace), takes_over=("go",), **OWNS)) as manager,
        rk.Client.connect(kubeconfig=control_plane.kubeconfig, field_manager="go") as go,
    ):
        await manager.wait_settled()
        await go.patch(await child_of(client, namespace), {"data": {"later": "1"}})
        await manager.wait_settled()
    assert (await child_of(client, namespace)).data.keys() == {"later", "owner"}


async def test_a_predecessor_that_owned_the_child_can_be_named_later(
    control_plane, client, namespace, operate
):
    owner = (await client.create(gadget(namespace))).metadata
    old = config_map(namespace, "child", old="1")
    old["metadata"]["ownerReferences"] = [
        {
            "apiVersion": "runtime.example.com/v1",
            "kind": "Gadget",
            "name": "one",
            "uid": owner.uid,
            "controller": True,
            "blockOwnerDeletion": True,
        }
    ]
    async with rk.Client.connect(kubeconfig=control_plane.kubeconfig, field_manager="go") as go:
        await go.create(old)
    for takes_over, left in ((), {"old", "owner"}), (("go",), {"owner"}):
        async with operate(Noting(applying(namespace), takes_over=takes_over, **OWNS)) as manager:
            await manager.wait_settled()
        assert (await child_of(client, namespace)).data.keys() == left


async def test_a_takeover_comes_before_the_apply(client, namespace, operate):
    def deployment(probe):
        labels = {"app": "web"}
        container = {"name": "web", "image": "web", "livenessProbe": probe}
        template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
        return {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "web", "namespace": namespace},
            "spec": {"selector": {"matchLabels": labels}, "template": template},
        }

    async def act(obj, ctx):
        await ctx.apply(deployment({"tcpSocket": {"port": 80}}))

    await client.create(deployment({"exec": {"command": ["true"]}}))  # Both would be invalid.
    await client.create(gadget(namespace))
    async with operate(Noting(act, owns=(V1Deployment,), takes_over=["reconcilekit"])) as manager:
        await manager.wait_settled()
        assert not manager.failures()

    stored = await client.get(V1Deployment, "web", namespace=namespace)
    assert stored.metadata.generation == 2
    assert [one.manager for one in stored.metadata.managed_fields] == ["gadget"]


async def test_a_key_goes_that_was_last_applied_as_string_data(client, namespace, operate):
    def secret(*users):
        metadata = {"name": "logins", "namespace": namespace}
        texts = dict.fromkeys(users, "password")
        return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": texts}

    async def act(obj, ctx):
        await ctx.apply(secret("keep"))

    await client._rest.connection.request(
        "PATCH",
        f"/api/v1/namespaces/{namespace}/secrets/logins",
        params={"fieldManager": "gadget"},
        body=json.dumps(secret("keep", "revoke")).encode(),
        content_type=APPLY_PATCH,
    )
    await client.create(gadget(namespace))
    async with operate(Noting(act, owns=(V1Secret,))) as manager:
        await manager.wait_settled()

    assert (await client.get(V1Secret, "logins", namespace=namespace)).data.keys() == {"keep"}


def test_an_attribute_that_only_shares_the_name_is_ignored_aloud(capsys):
    rk.Manager().add(Noting(takes_over="the old system"))
    assert "Noting.takes_over is ignored" in capsys.readouterr().err


async def test_deleting_a_namespace_logs_no_error(client, namespace, operate, capsys):
    await client.create(gadget(namespace))
    async with operate(Noting(applying(namespace), **OWNS)) as manager:
        await manager.wait_settled()
        await client.delete(rk.Untyped.of("v1", "Namespace"), namespace)

        async def is_refused():
            if child := await child_of(client, namespace):
                await client.delete(child, missing_ok=True)
            return manager.failures()

        assert "being terminated" in str(await eventually(is_refused))

    levels = {json.loads(line)["level"] for line in capsys.readouterr().err.splitlines()}
    assert levels == {"info"}


async def test_a_refused_owner_reference_names_the_permission():
    flags = ["--enable-admission-plugins=OwnerReferencesPermissionEnforcement"]
    async with (
        ControlPlane(api_server_flags=flags) as plane,
        rk.Client.connect(kubeconfig=plane.kubeconfig) as client,
    ):
        await plane.install(Gadget)
        account = "default", "operator"
        writes = rule("", "configmaps", [*READ, "create", "patch"])
        await grant(client, account, [rule("runtime.example.com", "gadgets", READ), writes])
        await client.create(config_map("default", "existing"))

        async def act(obj, ctx):
            await ctx.apply(config_map("default", obj.metadata.name))

        for name in ("existing", "new"):
            await client.create(gadget("default", name))
        manager = rk.Manager(kubeconfig=kubeconfig_of(plane, account))
        manager.add(Noting(act, **OWNS), backoff=NO_RETRIES)
        async with running(manager):
            await eventually(lambda: len(manager.failures()) == 2)
            errors = {key.name: error for (_, key), error in manager.failures().items()}

    assert "takes `delete` on configmaps" in errors["existing"]
    assert "takes `update` on the owner's `finalizers`" in errors["new"]


async def test_string_data_survives_a_second_attempt(client, namespace, operate, proxy):
    async def act(obj, ctx):
        await ctx.apply(V1Secret(metadata={"name": "login"}, string_data={"password": "a"}))

    conflict = proxy.answer(409, method="PATCH", path="/secrets/", times=1)
    await client.create(gadget(namespace))
    async with operate(Noting(act, owns=(V1Secret,)), through=proxy) as manager:
        await manager.wait_settled()

    stored = await client.get(V1Secret, "login", namespace=namespace)
    assert (conflict.hits, stored.data) == (1, {"password": "YQ=="})
