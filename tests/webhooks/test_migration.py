"""`reconcilekit migrate`, and the life of a version from its first object to its removal."""

import json
import socket
import sys
import types
from pathlib import Path

import anyio
import pytest
import yaml

import reconcilekit as rk
from examples import cronjob
from reconcilekit.cli.migrate import migrate
from reconcilekit.testing import KubectlError
from tests.support.versions import GROUP, kinds, new_manager, volume
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
Crd = rk.Untyped.of("apiextensions.k8s.io/v1", "CustomResourceDefinition")


@pytest.fixture
def kubectl(control_plane, namespace):
    """In a thread, since the API server calls the operator on this loop."""

    def run(*args, given=None):
        return anyio.to_thread.run_sync(
            lambda: control_plane.kubectl(f"-n={namespace}", *args, input=json.dumps(given))
        )

    return run


@pytest.fixture
def apply(kubectl):
    return lambda wire, manager="gitops": kubectl(
        "apply", "--server-side", f"--field-manager={manager}", "-f-", given=wire
    )


@pytest.fixture
def no_cronjobs(control_plane):
    delete = "delete", "crd", "cronjobs.batch.example.com", "--ignore-not-found"
    control_plane.kubectl(*delete)
    yield
    control_plane.kubectl(*delete)


def cron(version, name, **spec):
    sample = yaml.safe_load((ROOT / "examples/cronjob.yaml").read_text())
    header = {"apiVersion": f"batch.example.com/{version}", "metadata": {"name": name}}
    return sample | header | {"spec": sample["spec"] | {"suspend": True} | spec}


@pytest.mark.usefixtures("no_cronjobs")
async def test_cronjobs_move_from_v1_to_v2_and_apply_works_after_v1_is_dropped(
    control_plane, rk_run, rk_client, kubectl, apply
):
    async def spec(version, name):
        found = await kubectl("get", f"cronjobs.{version}.batch.example.com", name, "-o=json")
        return json.loads(found)["spec"]

    await control_plane.install(cronjob.CronJobV1)
    await apply(cron("v1", "nightly", schedule="0 3 * * *"))
    await apply(cron("v1", "hourly", schedule="0 * * * *"))
    await apply(cron("v1", "mistaken", schedule="whenever"))

    async with rk_run(cronjob.manager) as operator:
        await operator.settle()
        assert (await spec("v2", "nightly"))["schedule"]["hour"] == "3"
        await apply(cron("v2", "weekly", schedule={"dayOfWeek": "1"}, timeZone="Asia/Tokyo"))
        assert (await spec("v1", "weekly"))["schedule"] == "* * * * 1"
        await apply(cron("v1", "nightly", schedule="0 4 * * *"))
        await rk_client.patch(cronjob.CronJobV1, "weekly", {"spec": {"schedule": "0 9 * * 1"}})
        assert (await spec("v2", "weekly"))["timeZone"] == "Asia/Tokyo"

        with pytest.raises(KubectlError, match=r"spec\.schedule\.hour: '25' is not valid"):
            await apply(cron("v1", "nightly", schedule="0 25 * * *"))
        with pytest.raises(KubectlError, match=r"(?s)spec\.schedule: there is no.*spec\.timeZone"):
            await apply(cron("v2", "a", schedule={"dayOfMonth": "31", "month": "2"}, timeZone="X"))
        with pytest.raises(KubectlError, match="storedVersions"):
            await control_plane.install(cronjob.CronJob)

        command = sys.executable, "-m", "reconcilekit", "migrate", "examples/cronjob.py"
        done = await anyio.run_process(command, cwd=ROOT, check=False)
        assert done.returncode == 0, done.stderr.decode()
        assert "of 4 objects. All are in v2." in done.stdout.decode()

    without_v1 = rk.Manager()
    without_v1.add(cronjob.CronJobReconciler())
    without_v1.add_webhook(cronjob.CronJobWebhook())
    async with rk_run(without_v1) as operator:
        crd = await rk_client.get(Crd, "cronjobs.batch.example.com")
        assert [one["name"] for one in crd["spec"]["versions"]] == ["v2"]
        with pytest.raises(KubectlError, match=r'conflict with "gitops": \.spec\.schedule\.hour'):
            await apply(cron("v2", "nightly", schedule={"minute": "0", "hour": "5"}), "other")
        await apply(cron("v2", "nightly", schedule={"hour": "5"}))
        await operator.settle()
        found = await rk_client.list(cronjob.CronJob)
    assert {one.metadata.name: str(one.spec.schedule).strip() for one in found} == {
        "hourly": "0 * * * *",
        "mistaken": "whenever",
        "nightly": "* 5 * * *",
        "weekly": "0 9 * * 1",
    }


class Kind:
    """A Volume of one test's own, whose objects are first stored in v1."""

    def __init__(self, control_plane, client, namespace):
        self.plane, self.client, self.group = control_plane, client, f"{namespace}.{GROUP}"
        self.v1, self.v2 = f"{self.group}/v1", f"{self.group}/v2"
        self.classes = self.old, self.new, _ = kinds(self.group)
        self.manager = new_manager(self.classes)

    async def migrate(self, *, dry_run=False, kubeconfig=None, **names):
        said, module = [], types.SimpleNamespace(**names or {"manager": self.manager})
        kubeconfig = kubeconfig or self.plane.kubeconfig
        await migrate(module, said.append, kubeconfig=kubeconfig, context=None, dry_run=dry_run)
        return said[-1]

    async def stored_versions(self):
        return (await self.client.get(Crd, f"volumes.{self.group}"))["status"]["storedVersions"]

    async def get(self, name="data"):
        return await self.client.get(rk.Untyped.of(self.v2, "Volume"), name)


@pytest.fixture
async def kind(control_plane, rk_client, namespace):
    kind = Kind(control_plane, rk_client, namespace)
    await control_plane.install(kind.old)
    yield kind
    await rk_client.delete(Crd, f"volumes.{kind.group}")


def owners(wire):
    entries = wire["metadata"]["managedFields"]
    return {(one["manager"], one["apiVersion"]): one["fieldsV1"] for one in entries}


async def test_each_manager_owns_what_it_would_had_it_written_in_the_new_version(
    kind, rk_run, apply
):
    mounts = [{"name": "<a>", "path": "/a"}]
    await apply(volume(kind.v1, size=1, mounts=mounts), "first")
    await apply(volume(kind.v1, zone="a", mounts=[{"name": "b"}]), "second")
    async with rk_run(kind.manager):
        await apply(volume(kind.v2, replicas=2), "third")
        await apply(volume(kind.v2, "twin", capacity=1, mounts=mounts), "first")
        await apply(volume(kind.v2, "twin", zones=["a"], mounts=[{"name": "b"}]), "second")
        await apply(volume(kind.v2, "twin", replicas=2), "third")
        before = await kind.get()

        assert "would accept all 2 objects" in await kind.migrate(dry_run=True)
        assert (await kind.get(), await kind.stored_versions()) == (before, ["v1", "v2"])

        assert "rewrote 1 of 2" in await kind.migrate()
        after = await kind.get()
        assert owners(after) == owners(await kind.get("twin"))
        assert after["spec"] == before["spec"]
        assert after["metadata"]["generation"] == before["metadata"]["generation"]
        assert "rewrote 0 of 2" in await kind.migrate()


async def test_a_migration_that_is_cut_off_or_refused_trims_nothing_and_can_be_run_again(
    kind, rk_run, rk_client
):
    names = [f"data-{number:02}" for number in range(20)]
    for name in names:
        await rk_client.create(volume(kind.v1, name, size=1, zone="a"))
    # With no manager to restate, this one is rewritten through its status.
    await rk_client.patch(kind.old, "data-00", {"metadata": {"managedFields": [{}]}})
    reached, refused, latecomers = anyio.Event(), {"data-19"}, []

    class Obstacle(rk.Webhook[kind.new]):
        async def validate(self, obj, request):
            if obj.metadata.name in refused:
                reached.set()
                raise rk.Denied("not today")
            if latecomers:
                await rk_client.create(latecomers.pop())

    kind.manager.add_webhook(Obstacle())
    with pytest.raises(rk.SetupError, match=r"stores v1, not v2\. Apply this release's CRD"):
        await kind.migrate()
    async with rk_run(kind.manager):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(kind.migrate)
            await reached.wait()
            tasks.cancel_scope.cancel()
        assert await kind.stored_versions() == ["v1", "v2"]

        with pytest.raises(rk.SetupError, match=r"(?s)1 of 20 objects.*data-19.*not today"):
            await kind.migrate()
        assert await kind.stored_versions() == ["v1", "v2"]

        refused.clear()
        latecomers.append(volume(kind.v1, "late", size=1))
        with pytest.raises(rk.SetupError, match="wrote in another version meanwhile"):
            await kind.migrate()
        assert "rewrote 1 of 21" in await kind.migrate()
        assert await kind.stored_versions() == ["v2"]

    # No converter runs now, so only what is stored in v2 has these fields.
    await kind.plane.install(kind.new)
    specs = [(await kind.get(name))["spec"] for name in names]
    assert specs == [{"capacity": 1, "zones": ["a"]}] * 20


async def test_it_mends_apply_after_a_version_was_dropped_without_it(
    kind, rk_run, rk_client, apply
):
    await apply(volume(kind.v1, size=1, mounts=[{"name": "a"}]))
    async with rk_run(kind.manager):
        await rk_client.patch(kind.new, "data", {"spec": {"replicas": 2}})
    trimmed = {"status": {"storedVersions": ["v2"]}}
    await rk_client.patch(Crd, f"volumes.{kind.group}", trimmed, subresource="status")
    await kind.plane.install(kind.new)

    async def apply_fails():
        try:
            await rk_client.apply(volume(kind.v2, notes="a"), dry_run=True)
        except rk.ApiError as error:
            return error.status == 500

    await eventually(apply_fails)
    assert "rewrote 1 of 1" in await kind.migrate(Volume=kind.new)
    await apply(volume(kind.v2, capacity=1))
    assert (await kind.get())["spec"] == {"capacity": 1, "replicas": 2}


async def test_it_says_what_it_lacks(kind, rk_client):
    with pytest.raises(rk.SetupError, match="storage=True"):
        await kind.migrate(Volume=kind.old)
    with pytest.raises(rk.SetupError, match="no such CRD"):
        await kind.migrate(Volume=kinds(f"absent.{GROUP}")[1])
    with pytest.raises(rk.SetupError, match="cannot get"):
        await kind.migrate(kubeconfig=kind.plane.kubeconfig_for("nobody"))

    await rk_client.create(volume(kind.v1, size=1))
    await kind.plane.install(*kind.classes)
    with pytest.raises(rk.SetupError, match=r"no conversion webhook, so spec\.\w+ of v1 would"):
        await kind.migrate()

    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        config = {"url": f"https://127.0.0.1:{unanswered.getsockname()[1]}/convert"}
        webhook = {"conversionReviewVersions": ["v1"], "clientConfig": config}
        conversion = {"strategy": "Webhook", "webhook": webhook}
        await rk_client.patch(Crd, f"volumes.{kind.group}", {"spec": {"conversion": conversion}})
        with pytest.raises(rk.SetupError, match="operator must be running"):
            await kind.migrate()
        off = {"strategy": "None", "webhook": None}
        await rk_client.patch(Crd, f"volumes.{kind.group}", {"spec": {"conversion": off}})
    assert await kind.stored_versions() == ["v1", "v2"]
