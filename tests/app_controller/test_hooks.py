"""A chart's hooks, and Jobs that come and go."""

import pytest

from examples.app_controller.removal import SKIP_HOOKS
from examples.app_controller.resources import App
from tests.app_controller.charts import annotated, chart, end_job, find_job, job, running_job
from tests.app_controller.tenants import config_map, inline, text_of, vanishes
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("helm")
TAG = "v{{ .Values.tag }}"


@pytest.fixture(autouse=True)
async def may_run_jobs(tenant):
    await tenant.may("jobs", group="batch")


def submit(tenant, *manifests, tag=1, **spec):
    return tenant.submit(chart(text_of(*manifests)), helmTemplate={}, values={"tag": tag}, **spec)


def writes(proxy):
    """To ConfigMaps and Jobs, in order."""
    seen = [one for one in proxy.requests if "/configmaps/" in one.path or "/jobs/" in one.path]
    signs = {"PATCH": "+", "DELETE": "-"}
    return [signs[one.method] + one.path.rpartition("/")[2] for one in seen if one.method in signs]


async def test_hooks_run_in_their_phase_and_order_once_for_each_revision(tenant, operate, proxy):
    first = "pre-install,pre-upgrade"
    manifests = [
        annotated(job("migrate", TAG), hook=first),
        annotated(
            config_map("z"), hook=first, hook_weight="-1", hook_delete_policy="hook-succeeded"
        ),
        annotated(config_map("a"), hook="pre-install", hook_weight="10"),
        annotated(config_map("installed"), hook="post-install"),
        annotated(config_map("upgraded"), hook="post-upgrade"),
        annotated(config_map("tested"), hook="test"),
        config_map("web", tag=TAG),
        job("ordinary"),
    ]
    async with operate(through=proxy, workers=1):
        app = await submit(tenant, *manifests)
        await running_job(tenant, "migrate")
        await tenant.deploy(inline(config_map("other")), name="other")  # The one worker is free.
        assert writes(proxy) == ["+z", "+migrate", "+other"]

    async with operate(through=proxy):
        await end_job(tenant, "migrate")
        await running_job(tenant, "ordinary")
        await tenant.sync(reason="Reconciling")
        assert await tenant.data("installed") is None
        await end_job(tenant, "ordinary")
        await tenant.reaches("ReconcileSucceeded", app)
        await tenant.sync()
        assert writes(proxy)[3:] == ["+a", "-z", "+web", "+ordinary", "+installed"]

        app = await submit(tenant, *manifests, tag=2)
        again = await running_job(tenant, "migrate")
        assert again["spec"]["template"]["spec"]["containers"][0]["image"] == "v2"
        assert await tenant.data("web") == {"tag": "v1"}
        await end_job(tenant, "migrate")
        await tenant.reaches("ReconcileSucceeded", app)
        await tenant.remove()
    upgrade = ["+z", "-migrate", "+migrate", "-z", "+web", "+upgraded"]
    assert writes(proxy)[8:] == [*upgrade, "-ordinary", "-web"]


async def test_a_failed_hook_stops_its_revision_until_a_sync_is_asked_for(tenant, operate):
    check = annotated(job("check"), hook="pre-install", hook_delete_policy="hook-failed")
    check["spec"]["ttlSecondsAfterFinished"] = 0
    needed = annotated(
        config_map("account"), hook="pre-install", hook_delete_policy="hook-succeeded"
    )
    async with operate():
        app = await submit(tenant, check, needed, config_map("web"))
        ended = await end_job(tenant, "check", fails=True)
        assert "ttlSecondsAfterFinished" not in ended["spec"]
        app = await tenant.reaches("HookFailed", app)
        assert f"pre-install hook Job {tenant.name}/check" in app.status.useful_error_message
        app = await submit(tenant, check, needed, config_map("web"), syncPeriod="5m")
        await tenant.reaches("HookFailed", app)
        assert await find_job(tenant, "check") is None
        assert [await tenant.data(name) for name in ("account", "web")] == [None, None]

        await tenant.sync(reason="Reconciling")
        assert await tenant.data("account") == {}
        await end_job(tenant, "check")
        await tenant.reaches("ReconcileSucceeded", app)
    assert (await find_job(tenant, "check"))["spec"]["ttlSecondsAfterFinished"] == 0


async def test_a_hook_deletes_neither_what_is_kept_nor_what_is_anothers(client, tenant, operate):
    kept = annotated(config_map("kept"), hook="pre-install,pre-upgrade", resource_policy="keep")
    await tenant.put(config_map("theirs", a="1"))
    async with operate():
        await tenant.reaches("ReconcileSucceeded", await submit(tenant, kept))
        await tenant.put(config_map("kept", earned="1"))
        theirs = annotated(config_map("theirs"), hook="pre-upgrade")
        app = await tenant.reaches("NotOwned", await submit(tenant, kept, theirs))
        assert [item.name for item in app.status.inventory] == ["kept"]  # It holds its Namespace.
        await tenant.remove()
    assert await tenant.data("kept") == {"earned": "1"}
    assert await tenant.data("theirs") == {"a": "1"}


async def test_delete_hooks_run_around_the_removal_and_can_be_skipped(client, tenant, operate):
    before = annotated(job("backup"), hook="pre-delete", hook_delete_policy="hook-succeeded")
    manifests = before, annotated(config_map("farewell"), hook="post-delete"), config_map("web")
    async with operate():
        app = await tenant.reaches("ReconcileSucceeded", await submit(tenant, *manifests))
    await client.delete(app)
    async with operate():
        await running_job(tenant, "backup")
        assert [await tenant.data(name) for name in ("web", "farewell")] == [{}, None]
        await end_job(tenant, "backup")
        await vanishes(client, App, "app", tenant.name)
        assert [await tenant.data(name) for name in ("web", "farewell")] == [None, {}]
        assert await find_job(tenant, "backup") is None

        app = await tenant.reaches("ReconcileSucceeded", await submit(tenant, *manifests))
        await client.delete(app)
        await end_job(tenant, "backup", fails=True)
        app = await tenant.reaches("HookFailed", app)
        assert SKIP_HOOKS in app.status.useful_error_message
        await client.patch(app, {"metadata": {"annotations": {SKIP_HOOKS: "true"}}})
        await vanishes(client, App, "app", tenant.name)
    assert await tenant.data("web") is None


async def test_a_job_that_finished_and_was_removed_runs_again_only_if_it_changes(
    client, tenant, operate
):
    def source(image, *more):
        return inline(job("brief", image, ttlSecondsAfterFinished=0), job("cleaned"), *more)

    async with operate():
        app = await tenant.reaches("Reconciling", await tenant.submit(source("v1")))
    await client.delete(await end_job(tenant, "brief"))  # Nobody saw it finish.
    cleaned = await end_job(tenant, "cleaned")
    async with operate():
        await tenant.reaches("ReconcileSucceeded", app)
        await client.delete(cleaned)
        await tenant.deploy(source("v1", config_map("unrelated")))
        assert [await find_job(tenant, name) for name in ("brief", "cleaned")] == [None, None]

        app = await tenant.submit(source("v2"))
        await client.delete(await end_job(tenant, "brief"))
        await tenant.reaches("ReconcileSucceeded", app)


async def test_a_failed_job_that_expired_is_not_taken_for_done(client, tenant, operate):
    async with operate():
        app = await tenant.submit(inline(job("brief", ttlSecondsAfterFinished=5)))
        failed = await end_job(tenant, "brief", fails=True)
        await tenant.reaches("RolloutFailed", app)
        await client.delete(failed)
        await tenant.sync(reason="Reconciling")
        await eventually(lambda: find_job(tenant, "brief"))


async def test_a_long_refusal_keeps_its_cause_in_the_status_and_the_event(tenant, operate):
    async with operate():
        await tenant.refused("Reconciling", inline(job("once", "v1")))
        message = await tenant.refused("DeployFailed", inline(job("once", "v2")))
        assert "spec.template: Invalid value: {...}: field is immutable" in message
        await tenant.event("DeployFailed", "field is immutable")
