"""Sums up what a running Manager is doing."""

import collections
import heapq
import itertools
import time
from typing import TYPE_CHECKING

from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.controller.controller import Controller
from reconcilekit.runtime.debug.reports import (
    MOST_ROWS,
    ControllerReport,
    FailureReport,
    GroupReport,
    LeaseReport,
    RunReport,
    Snapshot,
)
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.sharding.handover import Handover
from reconcilekit.scheduling.policy import Lane
from reconcilekit.scheduling.priority_queue import SCOPE_END
from reconcilekit.scheduling.stats import Backlog

if TYPE_CHECKING:
    from reconcilekit.runtime.debug.members import Members

_OTHER_GROUPS = "(other)"
_LANES = [str(lane) for lane in Lane]


def snapshot(runtime: ManagerRuntime) -> Snapshot:
    now = time.monotonic()
    groups = {controller: groups_of(controller) for controller in runtime.controllers}
    named = [group for reports in groups.values() for group in reports[:MOST_ROWS]]
    runs = [
        RunReport(
            controller=controller.name,
            key=str(run.subject.key),
            cause=str(run.job.cause),
            lane=str(run.job.lane),
            seconds=now - run.began,
            cluster=run.subject.cluster,
        )
        for controller in groups
        for run in controller.running()
    ]
    failures = (
        FailureReport(
            controller=controller.name, key=str(request.key), error=error, cluster=request.cluster
        )
        for controller in groups
        for request, error in controller.errors().items()
    )
    return Snapshot(
        identity=runtime.identity,
        uptime=now - runtime.began,
        controllers=[
            summary_of(one, groups[one], passes=runtime.histories[one.name].passes)
            for one in groups
        ],
        groups=heapq.nlargest(MOST_ROWS, named, key=_busyness),
        running=heapq.nlargest(MOST_ROWS, runs, key=lambda run: run.seconds),
        failures=list(itertools.islice(failures, MOST_ROWS)),
        lease=lease_of(runtime.handover) if runtime.handover else None,
        fleet=members_of(runtime).summary() if runtime.fleet else None,
    )


def members_of(runtime: ManagerRuntime) -> "Members":
    """Raises SetupError without a fleet. Only an operator that has one imports its code."""
    if runtime.fleet is None:
        raise SetupError(
            "This operator is still starting."
            if runtime.spec.fleet
            else "This operator has no fleet. A Manager gets one with fleet=rk.Fleet(...)."
        )
    from reconcilekit.runtime.debug.members import Members

    return Members(runtime, runtime.fleet)


def split_group(controller: Controller, group: str) -> tuple[str, str]:
    """Its cluster and its name. The queue knows a batch in a member by both."""
    if controller.spec.declaration.in_fleet and controller.needs_all_objects:
        cluster, _, name = group.partition(SCOPE_END)
        return cluster, name
    return "", group


def groups_of(controller: Controller) -> list[GroupReport]:
    """Those with work running or due, the busiest first. Beyond `MOST_ROWS` they are merged."""
    running = collections.Counter(run.group for run in controller.running())
    backlogs = {name: Backlog() for name in running} | controller.stats.backlogs()

    def report(cluster: str, title: str, names: list[str]) -> GroupReport:
        merged = [backlogs[name] for name in names]
        return GroupReport(
            controller=controller.name,
            name=title,
            running=sum(running.get(name, 0) for name in names),
            depth={str(lane): sum(one.waiting[lane] for one in merged) for lane in Lane},
            longest_wait={
                str(lane): max(one.longest_wait[lane] for one in merged) for lane in Lane
            },
            held_by=merged[0].limit,
            cluster=cluster,
        )

    ranked = sorted(
        sorted(backlogs), key=lambda name: -running.get(name, 0) - sum(backlogs[name].waiting)
    )
    held = [name for name in ranked[MOST_ROWS:] if backlogs[name].limit]
    free = [name for name in ranked[MOST_ROWS:] if not backlogs[name].limit]
    busiest = [report(*split_group(controller, name), [name]) for name in ranked[:MOST_ROWS]]
    return busiest + [report("", _OTHER_GROUPS, names) for names in (held, free) if names]


def summary_of(
    controller: Controller, groups: list[GroupReport], *, passes: int
) -> ControllerReport:
    return ControllerReport(
        name=controller.name,
        objects=sum(len(source.deps.primary.store) for source in controller.sources.values()),
        workers=controller.spec.workers,
        running=len(controller.running()),
        depth={lane: sum(group.depth[lane] for group in groups) for lane in _LANES},
        passes=passes,
        failing=len(controller.errors()),
    )


def lease_of(handover: Handover) -> LeaseReport:
    sharding = handover.config.sharding
    slots = sharding.slots if sharding else 1
    holders = collections.Counter(filter(None, map(handover.holder_of, range(slots))))
    return LeaseReport(
        name=handover.config.name,
        is_election=sharding is None,
        is_fresh=handover.is_in_touch(),
        slots=slots,
        held=sum(map(handover.holds, range(slots))),
        served=len(handover.served),
        unowned=slots - holders.total(),
        holders=dict(sorted(holders.items())),
    )


def _busyness(group: GroupReport) -> int:
    return group.running + sum(group.depth.values())
