"""The CronJob example, one pass at a time on a clock that the test sets."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml
from kubernetes_asyncio.client import V1Job

import reconcilekit as rk
from examples.cronjob import CronJob, CronJobReconciler, manager
from reconcilekit.testing import check_round_trips

SAMPLE = Path(__file__).parents[1] / "examples/cronjob.yaml"
START = datetime(2100, 1, 1, tzinfo=UTC)


class Cron:
    """The sample CronJob, which is due each minute. Its Jobs go by their minute."""

    def __init__(self, client, reconcile, namespace):
        self.client, self.reconcile, self.namespace = client, reconcile, namespace

    async def create(self, **spec):
        sample = yaml.safe_load(SAMPLE.read_text())
        sample["spec"] |= {"concurrencyPolicy": "Allow", **spec}
        await self.client.create(sample)

    async def get(self):
        return await self.client.get(CronJob, "report")

    async def run_at(self, minute, second=0):
        now = START + timedelta(minutes=minute, seconds=second)
        return await self.reconcile(CronJobReconciler(lambda: now), await self.get())

    async def minutes(self):
        jobs = await self.client.list(V1Job, namespace=self.namespace)
        live = (job.metadata.name for job in jobs if not job.metadata.deletion_timestamp)
        return [(int(name.rpartition("-")[2]) - START.timestamp()) / 60 for name in live]

    async def end(self, minute, outcome):
        stamp = "2100-01-01T00:00:00Z"
        first = "SuccessCriteriaMet" if outcome == "Complete" else "FailureTarget"
        conditions = [{"type": name, "status": "True"} for name in (first, outcome)]
        status = {"startTime": stamp, "conditions": conditions}
        status |= {"completionTime": stamp} if outcome == "Complete" else {}
        name = f"report-{int(START.timestamp()) + 60 * minute}"
        await self.client.patch(V1Job, name, {"status": status}, subresource="status")


@pytest.fixture
async def cron(rk_control_plane, rk_client, rk_reconcile, rk_namespace):
    await rk_control_plane.install(CronJob)
    return Cron(rk_client, rk_reconcile, rk_namespace)


async def test_a_job_starts_once_for_each_run_and_the_next_pass_is_on_time(cron):
    await cron.create()
    assert await cron.run_at(0, 20) == rk.Poll(after=40, jitter=0)
    await cron.run_at(0, 59)
    await cron.run_at(5)
    assert await cron.minutes() == [0, 5]
    status = (await cron.get()).status
    assert (len(status.active), status.last_schedule_time) == (2, START + timedelta(minutes=5))


@pytest.mark.parametrize(("policy", "left"), [("Forbid", [0]), ("Replace", [1])])
async def test_the_concurrency_policy(cron, policy, left):
    await cron.create(concurrencyPolicy=policy)
    await cron.run_at(0)
    await cron.run_at(1)
    assert await cron.minutes() == left


async def test_only_the_newest_jobs_of_each_outcome_are_kept(cron):
    await cron.create(successfulJobsHistoryLimit=2)
    for minute, outcome in enumerate(["Complete", "Failed", "Complete", "Failed", "Complete"]):
        await cron.run_at(minute)
        await cron.end(minute, outcome)
    await cron.run_at(4, 30)
    assert await cron.minutes() == [2, 3, 4]
    assert (await cron.get()).status.active == []


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"suspend": True}, "Suspended"),
        ({"schedule": {"minute": "whenever"}}, "InvalidSchedule"),
        ({"startingDeadlineSeconds": 10}, "OnSchedule"),
    ],
)
async def test_no_job_starts(cron, spec, reason):
    await cron.create(**spec)
    await cron.run_at(0, 30)
    assert await cron.minutes() == []
    assert [one.reason for one in (await cron.get()).status.conditions] == [reason]


async def test_a_pod_without_containers_is_refused(cron):
    with pytest.raises(rk.Invalid, match="containers: Required"):
        await cron.create(jobTemplate={"spec": {"template": {"spec": {}}}})


async def test_a_schedule_is_read_in_its_time_zone(cron):
    await cron.create(schedule={"minute": "5", "hour": "9"}, timeZone="Asia/Tokyo")
    await cron.run_at(6)
    assert await cron.minutes() == [5]


def test_the_versions_convert_without_loss():
    check_round_trips(manager, examples=20)
