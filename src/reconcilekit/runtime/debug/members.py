"""Reads what this replica knows of the members of its fleet."""

import collections
import difflib
import time

from reconcilekit.api.errors import ClusterUnavailable
from reconcilekit.model.key import Key
from reconcilekit.runtime.controller.controller import Controller
from reconcilekit.runtime.controller.source import Source
from reconcilekit.runtime.debug.facts import Facts, in_state, where_else
from reconcilekit.runtime.debug.reports import (
    CLUSTER_STATES,
    MOST_ROWS,
    ClusterReport,
    ClusterState,
    FleetReport,
    FleetSummary,
)
from reconcilekit.runtime.fleet.engagement import Engagement
from reconcilekit.runtime.fleet.observer import FleetObserver
from reconcilekit.runtime.fleet.runtime import FleetRuntime
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.passes.deps import Request

# A member's server words its errors, and may do so at any length.
_ERROR_CHARACTERS = 1000


class Members:
    """A view for one moment. It keeps nothing, so nothing outlasts a member."""

    def __init__(self, runtime: ManagerRuntime, fleet: FleetRuntime) -> None:
        self._runtime = runtime
        self._fleet = fleet
        self._now = time.monotonic()
        self._serves_objects = any(one.spec.declaration.in_fleet for one in fleet.deps.controllers)

    def report(self) -> FleetReport:
        clusters = {name: self._report_of(name) for name in self._fleet.listings}
        for duplicate in self._fleet.duplicates:
            clusters[duplicate.name].duplicates.append(duplicate.origin)
        handover = self._runtime.handover
        return FleetReport(
            replicas=[self._runtime.identity],
            lease=handover.config.name if handover else None,
            clusters=list(clusters.values()),
        )

    def summary(self) -> FleetSummary:
        clusters = self.report().clusters
        states = collections.Counter(one.state for one in clusters)
        return FleetSummary(
            states={state: states[state] for state in CLUSTER_STATES},
            down=[one.name for one in clusters if one.state == "down"][:MOST_ROWS],
            refused=[one.name for one in clusters if one.state == "refused"][:MOST_ROWS],
            duplicates=len(self._fleet.duplicates),
            parked=sum(one.parked for one in clusters),
        )

    def state_of(self, name: str) -> str:
        if self._fleet.refusal_of(name):
            return "refused"
        engagement, elsewhere = self._engagement_of(name), self._elsewhere(name)
        has_objects = self._serves_objects and not elsewhere
        if engagement and (has_objects or engagement.children.is_wanted):
            if engagement.problem:
                return "down"
            is_coming = has_objects and not engagement.objects.is_wanted
            is_connecting = is_coming or any(one.is_connecting for one in engagement.caches)
            return "connecting" if is_connecting else "ready"
        if elsewhere:
            return str(elsewhere["state"])
        return "connecting" if has_objects else "unused"

    def obstacle_in(self, name: str) -> Facts | None:
        """What keeps this replica from serving the objects of a member, if anything does."""
        fleet = self._fleet
        if name not in fleet.listings:
            close = difflib.get_close_matches(name, fleet.listings, n=1)
            hint = f"Did you mean {close[0]}?" if close else "`reconcilekit clusters` lists them."
            return in_state("not in the fleet", f"No cluster has that name. {hint}")
        if refusal := fleet.refusal_of(name):
            return in_state("cluster refused", _cut(refusal))
        if elsewhere := self._elsewhere(name):
            return elsewhere
        engagement = self._engagement_of(name)
        objects = engagement.objects if engagement else None
        if objects and objects.problem:
            return in_state("cluster down", _cut(objects.problem))
        if objects and objects.is_wanted and not objects.is_connecting:
            return None
        return in_state("cluster connecting", "It has yet to answer, or its caches are filling.")

    def count_unseen(self) -> int:
        """How many members may have objects that this replica's caches lack."""
        return sum(self.obstacle_in(name) is not None for name in self._fleet.listings)

    def as_parked(self, controller: Controller, request: Request) -> Facts | None:
        engagement = self._engagement_of(request.cluster)
        if engagement is None:
            return None
        for (owner, _, parked), job in engagement.objects.parked.items():
            if owner is controller and parked == request:
                return in_state("parked", _cut(engagement.objects.problem)) | {
                    "cause": str(job.cause),
                    "lane": str(job.lane),
                    "group": job.group,
                }
        return None

    def unavailable_to(
        self, controller: Controller, source: Source, key: Key
    ) -> list[ClusterState]:
        """Those that an object's last pass used, or that hold its children, and are not ready."""
        entry = source.deps.primary.store.get(key)
        if entry is None or (slot := source.runner.slot_of(entry)) is None:
            return []
        subjects = source.runner.subjects_of(key)
        used = [
            target
            for observer in controller.lifecycle.observers
            if isinstance(observer, FleetObserver)
            for target, users in observer.dependents.by_target.items()
            if isinstance(target, str) and not users.isdisjoint(subjects)
        ]
        return list(filter(None, (self._as_unavailable(name, slot) for name in sorted(used))))

    def _as_unavailable(self, name: str, slot: int) -> ClusterState | None:
        fleet = self._fleet
        try:
            fleet.children_in(name, slot)
        except ClusterUnavailable as error:
            match error.reason:
                case "NotInFleet":
                    return ClusterState(name=name, state="not in the fleet")
                case "Refused":
                    detail = fleet.refusal_of(name)
                case "Down":
                    detail = fleet.engagements[name].children.problem
                case _:
                    detail = ""
            return ClusterState(name=name, state=error.reason.lower(), detail=_cut(detail))
        return None

    def _report_of(self, name: str) -> ClusterReport:
        fleet, listing = self._fleet, self._fleet.listings[name]
        report = ClusterReport(
            name=name,
            state=self.state_of(name),
            replica=self._runtime.identity,
            origin=listing.origin,
            labels=dict(listing.labels),
            holder=self._holder_of(name),
        )
        if refusal := fleet.refusal_of(name):
            report.seconds = self._now - fleet.refused_since[name]
            report.last_error = _cut(refusal)
        elif engagement := self._engagement_of(name):
            informers = (one for cache in engagement.caches for one in cache.informers())
            report.seconds = self._now - engagement.since
            report.objects = sum(len(one.store) for one in informers)
            # A request without a name stands for a whole batch.
            report.parked = sum(bool(one.key.name) for _, _, one in engagement.objects.parked)
            report.last_error = _cut(engagement.last_error) or None
        return report

    def _engagement_of(self, name: str) -> Engagement | None:
        engagement = self._fleet.engagements.get(name)
        return None if engagement is None or engagement.is_closed else engagement

    def _holder_of(self, name: str) -> str | None:
        handover, slot = self._runtime.handover, self._fleet.deps.slot_of(name)
        if handover is None:
            return self._runtime.identity
        return None if slot is None else handover.holder_of(slot)

    def _elsewhere(self, name: str) -> Facts | None:
        """`None` if this replica serves the member, or a share of it."""
        handover, deps = self._runtime.handover, self._fleet.deps
        slot = deps.slot_of(name)
        if handover is None or (bool(deps.served) if slot is None else slot in deps.served):
            return None
        if slot is None:
            return in_state("between replicas", "This replica serves no slots. Ask another.")
        return where_else(handover, slot)


def _cut(error: str) -> str:
    return error if len(error) <= _ERROR_CHARACTERS else f"{error[:_ERROR_CHARACTERS]}..."
