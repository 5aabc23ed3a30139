"""Sums up what a running Manager is doing."""

import collections
import heapq
import itertools
import time

from reconcilekit.runtime.controllers.controller import Controller
from reconcilekit.runtime.observing.reports import (
    ControllerReport,
    FailureReport,
    GroupReport,
    LeaseReport,
    RunReport,
    Snapshot,
)
from reconcilekit.runtime.operating.handover import Handover
from reconcilekit.runtime.operating.operation import Operation
from reconcilekit.scheduling.lanes import Lane
from reconcilekit.scheduling.survey import Backlog

MOST_ROWS = 20
_OTHER_GROUPS = "(other)"
_LANES = [str(lane) for lane in Lane]


def snapshot(operation: Operation) -> Snapshot:
    now = time.monotonic()
    groups = {controller: groups_of(controller) for controller in operation.controllers}
    named = [group for reports in groups.values() for group in reports[:MOST_ROWS]]
    runs = [
        RunReport(
            controller=controller.name,
            key=str(run.subject),
            cause=str(run.first.cause),
            lane=str(run.first.lane),
            seconds=now - run.began,
        )
        for controller in groups
        for run in controller.work.journal.running
    ]
    failures = (
        FailureReport(controller=controller.name, key=str(key), error=error)
        for controller in groups
        for key, error in controller.work.failures().items()
    )
    return Snapshot(
        identity=operation.identity,
        uptime=now - operation.began,
        controllers=[summary_of(controller, groups[controller]) for controller in groups],
        groups=heapq.nlargest(MOST_ROWS, named, key=_busyness),
        running=heapq.nlargest(MOST_ROWS, runs, key=lambda run: run.seconds),
        failures=list(itertools.islice(failures, MOST_ROWS)),
        lease=lease_of(operation.handover) if operation.handover else None,
    )


def groups_of(controller: Controller) -> list[GroupReport]:
    """Those with work running or due, the busiest first. Beyond `MOST_ROWS` they are merged."""
    running = collections.Counter(run.group for run in controller.work.journal.running)
    backlogs = {name: Backlog() for name in running} | controller.work.survey.backlogs()

    def report(title: str, names: list[str]) -> GroupReport:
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
        )

    ranked = sorted(
        sorted(backlogs), key=lambda name: -running.get(name, 0) - sum(backlogs[name].waiting)
    )
    held = [name for name in ranked[MOST_ROWS:] if backlogs[name].limit]
    free = [name for name in ranked[MOST_ROWS:] if not backlogs[name].limit]
    busiest = [report(name, [name]) for name in ranked[:MOST_ROWS]]
    return busiest + [report(_OTHER_GROUPS, names) for names in (held, free) if names]


def summary_of(controller: Controller, groups: list[GroupReport]) -> ControllerReport:
    return ControllerReport(
        name=controller.name,
        objects=len(controller.workplace.primary.store),
        workers=controller.options.workers,
        running=len(controller.work.journal.running),
        depth={lane: sum(group.depth[lane] for group in groups) for lane in _LANES},
        passes=controller.work.journal.passes,
        failing=len(controller.work.failures()),
    )


def lease_of(handover: Handover) -> LeaseReport:
    sharding = handover.membership.sharding
    slots = sharding.slots if sharding else 1
    holders = collections.Counter(filter(None, map(handover.holder_of, range(slots))))
    return LeaseReport(
        name=handover.membership.name,
        is_election=sharding is None,
        is_fresh=handover.is_in_touch(),
        slots=slots,
        held=sum(map(handover.holds, range(slots))),
        served=len(handover.territory.served),
        unowned=slots - holders.total(),
        holders=dict(sorted(holders.items())),
    )


def _busyness(group: GroupReport) -> int:
    return group.running + sum(group.depth.values())
