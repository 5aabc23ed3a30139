import base64
import tempfile

import pytest

import reconcilekit as rk
from examples.app_controller.deploy.marks import OWNER
from examples.app_controller.resources import App
from tests.app_controller.tenants import (
    ConfigMap,
    Namespace,
    Secret,
    config_map,
    files,
    inline,
    manifest,
    things_crd,
    vanishes,
)
from tests.support.waiting import eventually

Deployment = rk.Untyped.of("apps/v1", "Deployment")


def deployment(name):
    labels = {"app": name}
    # The server rewrites 0.5 as 500m, and fills in many defaults.
    container = {"name": "web", "image": "web", "resources": {"limits": {"cpu": 0.5}}}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    spec = {"selector": {"matchLabels": labels}, "template": pod}
    return manifest("apps/v1", "Deployment", name, spec=spec)


async def make_available(tenant, name):
    live = await tenant.client.get(Deployment, name, namespace=tenant.name)
    counts = dict.fromkeys(["replicas", "updatedReplicas", "readyReplicas", "availableReplicas"], 1)
    observed = {"observedGeneration": live["metadata"]["generation"]}
    await tenant.client.patch_status(live, counts | observed)


async def test_an_edit_applies_what_changed_and_prunes_what_left(tenant, operate):
    async with operate():
        await tenant.deploy(inline(config_map("kept", a="1", b="2"), config_map("dropped")))
        assert await tenant.data("dropped") == {}

        app = await tenant.deploy(inline(config_map("kept", a="3")))

    assert await tenant.data("kept") == {"a": "3"}
    assert await tenant.data("dropped") is None
    assert [item.name for item in app.status.inventory] == ["kept"]


@pytest.mark.parametrize(
    ("reason", "source"),
    [
        ("InvalidYAML", files({"a.yaml": "a: [1"})),
        ("InvalidManifest", files({"a.yaml": "kind: ConfigMap"})),
        ("InvalidManifest", inline(config_map("twin"), config_map("twin"))),
        ("EmptyRender", files({"a.yaml": "---\n# nothing\n---\n"})),
        ("SourceMissing", {"inline": {"pathsFrom": [{"configMapRef": {"name": "absent"}}]}}),
        ("HostNotAllowed", {"git": {"url": "https://git.invalid/repo"}}),
        ("KindNotServed", inline(manifest("absent.example.com/v1", "Thing", "one"))),
        ("DeployFailed", inline(config_map("Not_A_Name"))),
    ],
)
async def test_a_failure_sets_a_condition_and_prunes_nothing(tenant, operate, reason, source):
    async with operate():
        await tenant.deploy(inline(config_map("kept", a="1")))
        assert await tenant.refused(reason, source)
        assert await tenant.data("kept") == {"a": "1"}

        app = await tenant.deploy(inline(config_map("kept", a="2")))
    assert app.status.useful_error_message is None
    assert [item.name for item in app.status.inventory] == ["kept"]


async def test_failed_attempts_do_not_pile_up_in_the_inventory(client, tenant, operate):
    async with operate():
        for name in ("First", "Second", "Third"):
            await tenant.refused("DeployFailed", inline(config_map(name)))
    app = await client.get(App, "app", namespace=tenant.name)
    assert [item.name for item in app.status.inventory] == ["Third"]


async def test_drift_is_repaired_and_what_others_add_is_kept(client, tenant, operate):
    async def edit(kind, name, patch):
        return await client.patch(kind, name, patch, namespace=tenant.name)

    async def password():
        found = await client.get(Secret, "login", namespace=tenant.name)
        return base64.b64decode(found["data"]["password"]) == b"right"

    secret = manifest("v1", "Secret", "login", stringData={"password": "right"})
    maps = [config_map(name, a="1") for name in ("changed", "emptied", "unmarked", "deleted")]
    async with operate():
        await tenant.deploy(inline(secret, *maps), syncPeriod="0s")
        await edit(ConfigMap, "changed", {"data": {"a": "2", "theirs": "x"}})
        await edit(ConfigMap, "emptied", {"data": None})
        await edit(ConfigMap, "unmarked", {"metadata": {"annotations": None}, "data": {"a": "2"}})
        await edit(Secret, "login", {"stringData": {"password": "wrong"}})
        await client.delete(ConfigMap, "deleted", namespace=tenant.name)

        await tenant.sees("changed", a="1", theirs="x")
        for name in ("emptied", "unmarked", "deleted"):
            await tenant.sees(name, a="1")
        await eventually(password)


async def test_an_app_that_is_up_to_date_writes_nothing_even_after_a_restart(
    tenant, operate, proxy
):
    await tenant.may("deployments", group="apps")
    secret = manifest("v1", "Secret", "login", stringData={"password": "right"})
    async with operate():
        app = await tenant.submit(inline(secret, deployment("web")), syncPeriod="0s")
        await tenant.reaches("Reconciling", app)
        await make_available(tenant, "web")
        await tenant.reaches("ReconcileSucceeded", app)

    async with operate(through=proxy):
        await eventually(lambda: len(proxy.seen(method="GET", path="/deployments/web")) >= 3)
    writes = [request.path for request in proxy.requests if request.method != "GET"]
    assert writes == ["/apis/authentication.k8s.io/v1/selfsubjectreviews"]


async def test_waiting_for_readiness_holds_no_worker_and_fetches_nothing_again(
    tenant, operate, server, proxy
):
    await tenant.may("deployments", group="apps")
    source = server.commit({"web.yaml": inline(deployment("web"))["inline"]["paths"]["all.yaml"]})
    async with operate(workers=1, through=proxy):
        app = await tenant.reaches("Reconciling", await tenant.submit(source))
        ready = rk.find_condition(app.status.conditions, "Ready")
        assert ready.message == f"Waiting for Deployment {tenant.name}/web to be ready"
        assert rk.find_condition(app.status.conditions, "Deployed").status == "True"
        fetches = len(server.requests)

        await tenant.deploy(inline(config_map("other")), name="other")
        await make_available(tenant, "web")
        await tenant.reaches("ReconcileSucceeded", app)
    assert len(server.requests) == fetches


async def test_namespaces_and_crds_come_first_and_go_last(client, tenant, operate, proxy):
    group, home = f"{tenant.name}.example.com", f"{tenant.name}-made"
    source = inline(
        manifest(f"{group}/v1", "Thing", "one", namespace=home),
        await things_crd(tenant, group),
        manifest("v1", "Namespace", home, namespace="ignored"),
    )
    async with operate(through=proxy):
        app = await tenant.deploy(source)
        assert await client.get(rk.Untyped.of(f"{group}/v1", "Thing"), "one", namespace=home)

        await client.delete(app)
        await eventually(lambda: len(proxy.seen(method="DELETE")) == 3)
    deleted = [request.path.rpartition("/")[2] for request in proxy.seen(method="DELETE")]
    assert deleted[0] == "one"
    assert set(deleted[1:]) == {home, f"things.{group}"}


async def test_what_a_crashed_deploy_made_is_pruned_later(client, tenant, operate, proxy):
    landed = proxy.hold_reply(method="PATCH", path="/configmaps/first")
    async with operate(through=proxy):
        app = await tenant.submit(inline(config_map("first"), config_map("second")))
        await eventually(lambda: landed.hits)
        # Nothing more gets through, not even the status that a cancelled pass saves.
        proxy.answer(500, method="PATCH")
    app = await client.get(App, "app", namespace=tenant.name)
    assert [(item.name, item.uid) for item in app.status.inventory] == [
        ("first", None),
        ("second", None),
    ]
    assert await tenant.data("first") == {}

    await tenant.submit(inline(config_map("third")))
    async with operate():
        await tenant.reaches("ReconcileSucceeded", app)
    assert await tenant.data("first") is None


async def test_deleting_an_app_waits_until_its_objects_are_gone(client, tenant, operate):
    held = config_map("held")
    held["metadata"]["finalizers"] = ["example.com/hold"]
    async with operate():
        app = await tenant.deploy(inline(held, config_map("plain")))
        await client.delete(app)
        await tenant.reaches("Deleting", app)
        assert await tenant.data("plain") is None

        release = {"metadata": {"finalizers": None}}
        await client.patch(ConfigMap, "held", release, namespace=tenant.name)
        await vanishes(client, App, "app", tenant.name)


async def test_noop_delete_leaves_the_objects_for_an_app_of_the_same_name(tenant, operate):
    async with operate():
        await tenant.deploy(inline(config_map("left", a="1")), noopDelete=True)
        await tenant.remove()
        assert await tenant.data("left") == {"a": "1"}

        await tenant.deploy(inline(config_map("left", b="2")))
        assert await tenant.data("left") == {"b": "2"}


async def test_a_paused_app_changes_nothing_but_can_be_deleted(tenant, operate):
    async with operate():
        await tenant.deploy(inline(config_map("one", a="1")))
        await tenant.refused("Paused", inline(config_map("one", a="2")), paused=True)
        assert await tenant.data("one") == {"a": "1"}

        await tenant.deploy(inline(config_map("one", a="2")))
        assert await tenant.data("one") == {"a": "2"}

        await tenant.refused("Paused", inline(config_map("one")), paused=True)
        await tenant.remove()
    assert await tenant.data("one") is None


async def test_an_app_without_rights_blocks_its_own_deletion_but_not_its_namespaces(
    client, tenant, operate
):
    async with operate():
        await tenant.deploy(inline(config_map("one")))
        await tenant.refused("Forbidden", inline(config_map("one")), serviceAccountName="nobody")
        await client.delete(App, "app", namespace=tenant.name)
        app = await tenant.reaches("Forbidden", await client.get(App, "app", namespace=tenant.name))
        assert "set noopDelete" in app.status.useful_error_message

        await client.delete(Namespace, tenant.name)
        await vanishes(client, App, "app", tenant.name)


async def test_a_rollout_that_has_failed_says_so_and_can_still_recover(client, tenant, operate):
    await tenant.may("deployments", group="apps")
    stuck = {"type": "Progressing", "status": "False", "reason": "ProgressDeadlineExceeded"}
    async with operate():
        source = inline(deployment("slow"), deployment("web"))
        app = await tenant.reaches("Reconciling", await tenant.submit(source))
        await make_available(tenant, "slow")
        live = await client.get(Deployment, "web", namespace=tenant.name)
        await client.patch_status(live, {"observedGeneration": 1, "conditions": [stuck]})

        app = await tenant.reaches("RolloutFailed", app)
        assert f"Deployment {tenant.name}/web" in app.status.useful_error_message
        assert rk.find_condition(app.status.conditions, "Deployed").status == "True"
        assert "RolloutFailed" in await tenant.all_that_it_is_told()

        await make_available(tenant, "web")
        await tenant.reaches("ReconcileSucceeded", app)


async def test_a_fault_of_the_controllers_own_shows_in_the_status(
    tenant, operate, server, monkeypatch, tmp_path
):
    source = server.commit({"a.yaml": "{}"})
    async with operate():
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
        message = await tenant.refused("InternalError", source)
    assert "FileNotFoundError" in message
    assert str(tmp_path) not in message


async def test_an_object_that_was_handed_over_loses_the_fields_that_its_manifest_drops(
    client, tenant, operate
):
    def web(**fields):
        made = deployment("web")
        made["spec"]["template"]["spec"]["containers"][0] |= fields
        return made

    await tenant.may("deployments", group="apps")
    ports = [{"containerPort": 80}, {"containerPort": 81}]
    before = web(ports=ports, readinessProbe={"httpGet": {"port": 80}})
    handed = {"namespace": tenant.name, "annotations": {OWNER: f"App {tenant.name}/app"}}
    for one in (config_map("old", a="1", debug="on", theirs="x"), before):
        await client.create(one | {"metadata": one["metadata"] | handed})
    async with operate():
        await tenant.refused("Reconciling", inline(config_map("old", a="1", debug="on"), before))
        after = web(ports=ports[:1], readinessProbe={"tcpSocket": {"port": 80}})
        await tenant.refused("Reconciling", inline(config_map("old", a="1"), after))
    assert await tenant.data("old") == {"a": "1", "theirs": "x"}
    live = await client.get(Deployment, "web", namespace=tenant.name)
    [container] = live["spec"]["template"]["spec"]["containers"]
    assert container["ports"] == [{"containerPort": 80, "protocol": "TCP"}]
    assert "httpGet" not in container["readinessProbe"]
