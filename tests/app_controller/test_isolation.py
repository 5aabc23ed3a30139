"""Tenants do not trust each other, and may not learn what is in a Secret from the controller."""

import base64
import types

import pytest
import structlog.testing

import reconcilekit as rk
from examples.app_controller.deploy.marks import OWNER
from examples.app_controller.resources import App, TenantQuota
from tests.app_controller.tenants import (
    API_VERSION,
    ConfigMap,
    config_map,
    files,
    inline,
    manifest,
    text_of,
)
from tests.support.rbac import grant, kubeconfig_of, rule
from tests.support.waiting import eventually


async def set_owner(tenant, name, owner):
    patch = {"metadata": {"annotations": {OWNER: owner}}}
    return await tenant.client.patch(ConfigMap, name, patch, namespace=tenant.name)


async def test_an_app_has_only_its_service_accounts_rights(tenant, neighbour, operate):
    async with operate(neighbour):
        source = inline(config_map("mine"), config_map("theirs", namespace=neighbour.name))
        message = await tenant.refused("Forbidden", source)
    assert f"system:serviceaccount:{tenant.name}:deployer" in message
    assert "Bind this user to a Role" in message
    assert await tenant.data("mine") is None
    assert await neighbour.data("theirs") is None


async def test_an_app_cannot_act_as_the_controller(client, control_plane, tenant, operate):
    account = tenant.name, "controller"
    await grant(client, account, [rule("*", "*", ["*"])])
    async with operate(
        through=types.SimpleNamespace(kubeconfig=kubeconfig_of(control_plane, account))
    ):
        source = inline(config_map("one"))
        await tenant.refused("AccountRefused", source, serviceAccountName="controller")
    assert await tenant.data("one") is None


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ({}, "exactly one of serviceAccountName, cluster"),
        (
            {"serviceAccountName": "a", "cluster": {"kubeconfigSecretRef": {"name": "a"}}},
            "exactly one of serviceAccountName, cluster",
        ),
        ({"serviceAccountName": "kube-system:admin"}, "spec.serviceAccountName"),
        ({"serviceAccountName": "a", "packageRef": {"refName": "a"}}, "one of fetch, packageRef"),
        ({"serviceAccountName": "a", "fetch": [{}]}, "exactly one of inline, http, git"),
        ({"serviceAccountName": "a", "valuesFrom": [{"secretRef": {"name": "a/b"}}]}, "secretRef"),
        ({"serviceAccountName": "a", "valuesFrom": [{}]}, "one of configMapRef, secretRef"),
        (
            {"serviceAccountName": "a", "fetch": [{"inline": {"pathsFrom": [{}]}}]},
            "one of configMapRef, secretRef",
        ),
        ({"serviceAccountName": "a", "syncPeriod": "soon"}, "spec.syncPeriod"),
    ],
)
async def test_the_api_server_refuses_an_ambiguous_spec(tenant, spec, advice):
    with pytest.raises(rk.Invalid, match=advice):
        await tenant.put(manifest(API_VERSION, "App", "app", spec={"fetch": [files({})]} | spec))


async def test_sources_and_values_come_only_from_the_apps_own_namespace(tenant, neighbour, operate):
    await neighbour.put_secret("private", **{"a.yaml": text_of(config_map("leak"))})
    entries, there = [{"secretRef": {"name": "private"}}], {"defaultNamespace": neighbour.name}
    async with operate(neighbour):
        await tenant.refused("SourceMissing", {"inline": {"pathsFrom": entries}}, **there)
        await tenant.refused("SourceMissing", inline(config_map("a")), valuesFrom=entries, **there)


async def test_an_app_cannot_take_over_or_prune_anothers_object(client, tenant, neighbour, operate):
    await neighbour.may("configmaps", within=tenant.name)
    theirs = config_map("shared", namespace=tenant.name, by="neighbour")
    theirs["metadata"]["annotations"] = {OWNER: f"App {tenant.name}/app"}
    async with operate(neighbour):
        owner = await tenant.deploy(inline(config_map("shared", by="tenant")))
        message = await neighbour.refused("NotOwned", inline(config_map("first"), theirs))
        assert f"belongs to App {tenant.name}/app" in message
        assert await neighbour.data("first") is None

        # Not even with the right to write its own status, and the object's real UID.
        app = await neighbour.reaches("Paused", await neighbour.submit(inline(theirs), paused=True))
        await client.patch_status(app, {"inventory": owner.status.inventory})
        await neighbour.refused("NotOwned", inline(theirs))
        await neighbour.remove()
    assert await tenant.data("shared") == {"by": "tenant"}


async def test_of_two_apps_that_both_find_a_name_free_only_one_gets_it(tenant, operate, proxy):
    slow = proxy.stall(path="/configmaps/shared", where=lambda request: b"slow" in request.body)
    async with operate(through=proxy):
        loser = await tenant.submit(inline(config_map("shared", one="slow")), name="loser")
        await eventually(lambda: slow.hits)
        await tenant.deploy(inline(config_map("shared", other="quick")), name="winner")
        slow.release()

        await tenant.reaches("NotOwned", loser)
        await tenant.remove("loser")
    assert await tenant.data("shared") == {"other": "quick"}


async def test_an_existing_object_is_adopted_only_once_it_is_handed_over(tenant, operate):
    await tenant.put(config_map("old", by="hand"))
    async with operate():
        message = await tenant.refused("NotOwned", inline(config_map("old", by="app")))
        assert f"{OWNER}='App {tenant.name}/app'" in message

        await set_owner(tenant, "old", f"App {tenant.name}/app")
        await tenant.sees("old", by="app")


async def test_an_object_that_was_replaced_or_given_away_is_not_pruned(client, tenant, operate):
    async with operate():
        await tenant.deploy(inline(config_map("replaced"), config_map("given"), config_map("ours")))
        await client.delete(ConfigMap, "replaced", namespace=tenant.name)
        await tenant.put(config_map("replaced"))
        await set_owner(tenant, "replaced", f"App {tenant.name}/app")
        await set_owner(tenant, "given", "App other/app")
        await tenant.remove()
    assert [await tenant.data(name) for name in ("replaced", "given", "ours")] == [{}, {}, None]


@pytest.mark.usefixtures("helm")
async def test_secrets_stay_out_of_status_events_and_logs(tenant, operate, server):
    secret = "Hunter2 hunter2"
    await tenant.put_secret("values", **{"values.yaml": f"password: {secret}"})
    await tenant.put_secret("word", **{"values.yaml": "password: hunter2"})
    await tenant.put_secret("tagged", **{"values.yaml": f"password: !{secret}"})
    await tenant.put_secret("broken", **{"values.yaml": f"password: {secret}: ["})
    await tenant.put_secret("login", username="shop", password=secret)
    server.authorization = "something else"

    def using(name, **spec):
        return {"valuesFrom": [{"secretRef": {"name": name}}], **spec}

    def helm(text):
        return files({"Chart.yaml": "name: a\nversion: 1.0.0", "templates/a.yaml": text})

    labelled = config_map("a")
    labelled["metadata"]["labels"] = {"a": "$(values.password)"}
    mistyped = manifest("v1", "Secret", "a", stringData={"password": [secret]})
    mistyped_value = manifest("v1", "ConfigMap", "a", immutable="$(values.password)")
    as_key = config_map("a", **{"$(values.password)": 1})
    as_field = config_map("a") | {"$(values.password)": 1}
    fails = helm("{{ fail (.Values.password | b64enc) }}")
    login = {"url": f"{server.url}/repo", "secretRef": {"name": "login"}}
    signed = {"url": f"{server.url}/a?token=hunter2", "sha256": "0" * 64}
    cases = [
        ("DeployFailed", "metadata.labels", inline(labelled), using("values")),
        ("DeployFailed", ".immutable: expected boolean", inline(mistyped_value), using("values")),
        ("DeployFailed", "withheld", inline(mistyped), {}),
        ("DeployFailed", "in .data: expected string", inline(as_key), using("word")),
        ("DeployFailed", "(field not declared", inline(as_field), using("word")),
        ("InvalidYAML", "Secret tagged, key values.yaml, line 1", files({}), using("tagged")),
        ("InvalidYAML", "Secret broken, key values.yaml, line 1", files({}), using("broken")),
        ("TemplateFailed", "templates/a.yaml:1", fails, using("values", helmTemplate={})),
        ("FetchFailed", "refuses the credentials", {"git": login}, {}),
        ("FetchFailed", "answered 403", {"http": signed | login}, {}),
        ("FetchFailed", "answered 403", {"http": signed}, {}),
        (
            "InvalidURL",
            "credentials",
            {"git": {"url": server.url.replace("//", "//a:hunter2@")}},
            {},
        ),
    ]
    with structlog.testing.capture_logs() as logs:
        async with operate():
            for number, (reason, advice, source, spec) in enumerate(cases):
                assert advice in await tenant.refused(reason, source, name=f"app{number}", **spec)
            told = await tenant.all_that_it_is_told()

    assert len({log["key"] for log in logs if log["event"] == "pass failed"}) == len(cases)
    assert not any(log.get("exc_info") for log in logs)
    encoded = [base64.b64encode(text.encode()).decode() for text in (secret, f"shop:{secret}")]
    for trace in ("unter2", *encoded):
        assert trace not in told + repr(logs)


async def test_a_backlog_gets_only_half_of_the_workers(tenant, neighbour, operate, server):
    hanging = {"http": {"url": f"{server.url}/hang", "sha256": "0" * 64}}
    for number in range(10):
        await tenant.submit(hanging, name=f"app{number}")

    async with operate(neighbour, workers=8, tenant_workers=8):
        await eventually(lambda: server.hanging >= 4)
        await neighbour.deploy(inline(config_map("one")))
        assert server.hanging == 4


async def test_a_tenants_hanging_sources_hold_only_its_quota_of_workers(
    client, tenant, neighbour, operate, server
):
    async def set_quota(workers):
        await client.apply(manifest(API_VERSION, "TenantQuota", tenant.name, spec=workers))

    hanging = {"http": {"url": f"{server.url}/hang", "sha256": "0" * 64}}
    await set_quota({"maxWorkers": 1})
    async with operate(neighbour, workers=8, tenant_workers=3):
        for number in range(10):
            await tenant.submit(hanging, name=f"app{number}")

        async def holds(workers):
            await eventually(lambda: server.hanging >= workers)
            await neighbour.deploy(inline(config_map("one", a=str(workers))))
            return server.hanging == workers

        assert await holds(1)
        await set_quota({"maxWorkers": 2})
        assert await holds(2)
        await client.delete(TenantQuota, tenant.name)
        assert await holds(3)
        assert not any(
            app.status.conditions for app in await client.list(App, namespace=tenant.name)
        )
