"""Today's controller goes on from what a released one stored, under that one's CRDs and RBAC."""

import pytest

import reconcilekit as rk
from examples.app_controller.journal import REVISION
from examples.app_controller.main import new_manager
from examples.app_controller.resources import App
from examples.app_controller.settings import Settings
from reconcilekit.testing import ControlPlane
from tests.app_controller.charts import Job, annotated, chart, end_job, find_job, job, running_job
from tests.app_controller.tenants import Tenant, config_map, inline, text_of, things_crd, vanishes
from tests.release.releases import RELEASES, ROOT, Release
from tests.support import pods
from tests.support.gadgets import running
from tests.support.waiting import eventually

MODULE = "examples.app_controller.main"


@pytest.fixture
def control_plane():
    """Not the shared one, which has today's CRDs."""
    with ControlPlane() as plane:
        yield plane


@pytest.mark.usefixtures("helm")
@pytest.mark.parametrize("commit", RELEASES)
async def test_stored_apps_are_taken_over_with_nothing_deleted_or_run_again(
    commit, control_plane, client, tmp_path
):
    release, kubeconfig = Release.export(commit, tmp_path), tmp_path / "kubeconfig"
    container = await pods.install(
        control_plane, client, release.manifests(MODULE, "--name=apps"), kubeconfig
    )
    tenant = await Tenant.create(client)
    await tenant.may("jobs", group="batch")
    crd, early_crd = [await things_crd(tenant, f"{name}.example.com") for name in ("a", "b")]
    both = {
        "hook": "pre-install,pre-upgrade",
        "hook_delete_policy": "hook-succeeded",
    }
    text = text_of(
        annotated(job("migrate", "v{{ .Values.tag }}"), **both),
        annotated(job("expired", ttlSecondsAfterFinished=0), hook="post-install,post-upgrade"),
        annotated(config_map("account"), **both),
        config_map("web"),
    )
    # The release rendered with helm's own list of APIs, which has this one.
    text += '{{ if .Capabilities.APIVersions.Has "policy/v1beta1" }}\n---\n'
    source = chart(
        text + text_of(config_map("legacy")) + "{{ end }}", **{"crds/a.yaml": text_of(crd)}
    )

    def submit(tag, **spec):
        return tenant.submit(source, helmTemplate={}, values={"tag": tag}, **spec)

    async def uids():
        kinds = Job, rk.Untyped.of("v1", "ConfigMap"), rk.Untyped.of(crd["apiVersion"], crd["kind"])
        found = [one["metadata"] for kind in kinds for one in await client.list(kind)]
        return {one["name"]: one["uid"] for one in found if "deletionTimestamp" not in one}

    container["env"].append({"name": "PYTHONPATH", "value": str(release.library)})
    async with pods.running(MODULE, container, kubeconfig, tmp_path / "log", cwd=tmp_path):
        apps = [await submit(1), await tenant.submit(inline(job("plain")), name="plain")]
        early = chart(text_of(config_map("early")), **{"crds/a.yaml": text_of(early_crd)})
        early = await tenant.deploy(early, name="early", helmTemplate={})
        ended = [await end_job(tenant, name) for name in ("expired", "plain", "migrate")]
        for app in apps:
            await tenant.reaches("ReconcileSucceeded", app)
    for doomed in (*ended[:2], early):
        await client.delete(doomed)
    before = await uids()
    del before["early"]

    def operate():
        return running(new_manager(Settings(), kubeconfig=kubeconfig))

    async with operate() as manager:
        await manager.wait_settled()
        await vanishes(client, App, "early", tenant.name)
        assert not manager.failures()
        assert await uids() == before

        app = await submit(2)
        await end_job(tenant, "migrate")
        await running_job(tenant, "expired")
    assert REVISION in (await client.get(App, "app", namespace=tenant.name)).metadata.annotations
    before = await uids()
    assert "legacy" not in before

    todays = Release(ROOT).manifests(MODULE, "--name=apps")
    control_plane.kubectl("apply", "-f-", input=todays)

    async def has_new_crd():
        probe = {"status": {"lastHandledSync": "a"}}
        stored = await client.patch(app, probe, subresource="status", dry_run=True)
        return stored.status.last_handled_sync

    await eventually(has_new_crd)
    async with operate():
        await end_job(tenant, "expired")
        app = await tenant.sync()
        assert (app.status.deployed.number, app.status.revision.v) == (2, 1)
        assert REVISION not in app.metadata.annotations
        await tenant.sync("plain")
        assert await uids() == before
        await tenant.remove()
    assert "things.a.example.com" in await uids()
    assert await find_job(tenant, "plain") is None
