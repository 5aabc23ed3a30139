"""An operator that starts a Job on a schedule, and keeps a few of the old ones.

It validates schedules, and serves two versions.
It needs `pip install cronsim`, and reconcilekit's extra `webhooks`.
Try it: reconcilekit dev examples/cronjob.py --apply examples/cronjob.yaml
"""

import itertools
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo, available_timezones

import attrs
from cronsim import CronSim, CronSimError
from kubernetes_asyncio import client as k8s

import reconcilekit as rk

OWNER_LABEL = "batch.example.com/cronjob-uid"
MOST_ACTIVE_SHOWN = 10
CRON_FIELDS = ("minute", "hour", "dayOfMonth", "month", "dayOfWeek")
TIME_ZONES = available_timezones()

Count = Annotated[int, rk.field(minimum=0, format="int32")]


@attrs.define(kw_only=True)
class Schedule:
    """Each field is written as in a crontab."""

    minute: str = "*"
    hour: str = "*"
    day_of_month: str = "*"
    month: str = "*"
    day_of_week: str = "*"

    def __str__(self) -> str:
        return " ".join(attrs.astuple(self))


@attrs.define(kw_only=True)
class CommonSpec:
    job_template: k8s.V1JobTemplateSpec
    concurrency_policy: Literal["Allow", "Forbid", "Replace"] = "Allow"
    """What to do when a Job is due while another still runs."""
    starting_deadline_seconds: int | None = rk.field(default=None, minimum=0)
    """A run that is later than this is left out."""
    suspend: bool = False
    successful_jobs_history_limit: Count = 3
    failed_jobs_history_limit: Count = 1


@attrs.define(kw_only=True)
class CronJobSpecV1(CommonSpec):
    schedule: str
    """Five cron fields, in UTC."""


@attrs.define(kw_only=True)
class CronJobSpec(CommonSpec):
    schedule: Schedule
    time_zone: str | None = None
    """A name such as Europe/Paris. Without one, the schedule is in UTC."""


@attrs.define(kw_only=True)
class CronJobStatus:
    active: list[k8s.V1ObjectReference] = rk.field(
        factory=list, min_items=1, max_items=MOST_ACTIVE_SHOWN, omit_empty=True
    )
    last_schedule_time: datetime | None = None
    conditions: list[rk.Condition] = rk.field(factory=list, omit_empty=True)


LAST = rk.Column("Last", ".status.lastScheduleTime")
# A Job's name has at most 63 characters, and the time takes some.
SHORT_NAME = rk.Rule("size(self.metadata.name) <= 52", message="the name is over 52 characters")


@rk.resource(
    group="batch.example.com",
    version="v1",
    kind="CronJob",
    deprecated=True,
    strict=True,
    columns=[rk.Column("Schedule", ".spec.schedule"), LAST],
    rules=[SHORT_NAME],
)
class CronJobV1(rk.Resource):
    """A Job that runs on a schedule."""

    spec: CronJobSpecV1
    status: CronJobStatus = attrs.Factory(CronJobStatus)


@rk.resource(
    group="batch.example.com",
    version="v2",
    storage=True,
    strict=True,
    columns=[rk.Column("Zone", ".spec.timeZone"), LAST],
    rules=[SHORT_NAME],
)
class CronJob(rk.Resource):
    """A Job that runs on a schedule."""

    spec: CronJobSpec
    status: CronJobStatus = attrs.Factory(CronJobStatus)


def up(wire: dict[str, Any]) -> None:
    spec = wire.get("spec", {})
    if "schedule" in spec:
        # v1 may hold any text. A bad schedule must convert too, and stay bad.
        parts = [*" ".join(spec["schedule"].split()).split(maxsplit=4), *[""] * 5]
        spec["schedule"] = dict(zip(CRON_FIELDS, parts, strict=False))


def down(wire: dict[str, Any]) -> None:
    """v1 has no room for `timeZone`, which the library keeps for the way back."""
    spec = wire.get("spec", {})
    if "schedule" in spec:
        line = " ".join(spec["schedule"].get(name, "*") for name in CRON_FIELDS)
        spec["schedule"] = " ".join(line.split())


class CronJobWebhook(rk.Webhook[CronJob]):
    async def validate(self, cron: CronJob, request: rk.Admission[CronJob]) -> None:
        spec, old = cron.spec, request.old.spec if request.old else None
        # Only what changes is checked, so that an old mistake blocks no other edit.
        if old is None or spec.schedule != old.schedule:
            for field, problem in problems_with(spec.schedule).items():
                request.deny(problem, field=field)
        is_new_zone = old is None or spec.time_zone != old.time_zone
        if is_new_zone and spec.time_zone and spec.time_zone not in TIME_ZONES:
            request.deny("must be a name such as Europe/Paris", field="spec.timeZone")


def problems_with(schedule: Schedule) -> dict[str, str]:
    """By the path of the field."""
    problems = {}
    for at, (name, text) in enumerate(zip(CRON_FIELDS, attrs.astuple(schedule), strict=True)):
        alone = " ".join(text if other == at else "*" for other in range(5))
        if text.split() != [text] or not is_cron(alone):
            problems[f"spec.schedule.{name}"] = f"{text!r} is not valid in this field of a crontab"
    if not problems and not is_cron(str(schedule)):
        problems["spec.schedule"] = "there is no such day"
    return problems


def is_cron(line: str) -> bool:
    try:
        CronSim(line, datetime.now(UTC))
    except CronSimError:
        return False
    return True


@attrs.define
class CronJobReconciler(rk.Reconciler[CronJob]):
    owns = prunes = (k8s.V1Job,)

    clock: Callable[[], datetime] = lambda: datetime.now(UTC)

    async def reconcile(self, cron: CronJob, ctx: rk.Context) -> rk.Poll | None:
        spec, status, now = cron.spec, cron.status, self.clock()
        jobs = await jobs_of(cron, ctx)
        active = with_state(jobs, "progressing")
        history = [
            *with_state(jobs, "ready")[: spec.successful_jobs_history_limit],
            *with_state(jobs, "failed")[: spec.failed_jobs_history_limit],
        ]
        due, upcoming = runs_around(cron, now)
        is_blocked = spec.suspend or (bool(active) and spec.concurrency_policy == "Forbid")
        if due and not is_blocked:
            # Its name comes from the time, so a pass that is repeated makes no second Job.
            job = job_for(cron, due)
            if all(job.metadata.name != one.metadata.name for one in jobs):
                others = [] if spec.concurrency_policy == "Replace" else active
                active = [await ctx.apply(job), *others]
            status.last_schedule_time = due
        await ctx.prune(keep=[*active, *history])

        status.active = [reference_to(job) for job in active[:MOST_ACTIVE_SHOWN]]
        reason = (
            "InvalidSchedule" if not upcoming else "Suspended" if spec.suspend else "OnSchedule"
        )
        rk.set_condition(status.conditions, "Scheduled", reason == "OnSchedule", reason=reason)
        if spec.suspend or not upcoming:
            return None
        return rk.Poll(after=max((upcoming - self.clock()).total_seconds(), 0.01), jitter=0)


async def jobs_of(cron: CronJob, ctx: rk.Context) -> list[k8s.V1Job]:
    """The newest first."""
    meta = cron.metadata
    jobs = await ctx.client.list(
        k8s.V1Job, namespace=meta.namespace, selector={OWNER_LABEL: meta.uid}
    )
    jobs = [job for job in jobs if not job.metadata.deletion_timestamp]
    return sorted(jobs, key=lambda job: job.metadata.name, reverse=True)


def with_state(jobs: list[k8s.V1Job], state: str) -> list[k8s.V1Job]:
    return [job for job in jobs if rk.readiness(job).state == state]


def runs_around(cron: CronJob, now: datetime) -> tuple[datetime | None, datetime | None]:
    """The run that is due, if any, and the next. Of missed runs, only the last counts."""
    spec = cron.spec
    # An object may be older than the webhook.
    if not is_cron(line := str(spec.schedule)):
        return None, None
    zone = ZoneInfo(spec.time_zone) if spec.time_zone else UTC
    # Going backwards leaves out the starting second itself.
    past = CronSim(line, (now + timedelta(seconds=1)).astimezone(zone), reverse=True)
    upcoming = next(CronSim(line, now.astimezone(zone)), None)
    since = cron.status.last_schedule_time or cron.metadata.creation_timestamp or now
    due = next(itertools.takewhile(lambda run: run > since, past), None)
    deadline = spec.starting_deadline_seconds
    is_late = due and deadline is not None and (now - due).total_seconds() > deadline
    return None if is_late else due, upcoming


def job_for(cron: CronJob, due: datetime) -> k8s.V1Job:
    template = cron.spec.job_template
    given = template.metadata or k8s.V1ObjectMeta()
    metadata = k8s.V1ObjectMeta(
        name=f"{cron.metadata.name}-{int(due.timestamp())}",
        labels={**(given.labels or {}), OWNER_LABEL: cron.metadata.uid},
        annotations=given.annotations,
    )
    return k8s.V1Job(metadata=metadata, spec=template.spec)


def reference_to(job: k8s.V1Job) -> k8s.V1ObjectReference:
    meta = job.metadata
    return k8s.V1ObjectReference(
        api_version="batch/v1", kind="Job", namespace=meta.namespace, name=meta.name, uid=meta.uid
    )


manager = rk.Manager()
manager.add(CronJobReconciler())
manager.add_webhook(CronJobWebhook())
manager.add_conversion(CronJobV1, CronJob, up=up, down=down)

if __name__ == "__main__":
    manager.run()
