"""The metrics that are read from a Manager's state at each scrape."""

import collections
import time
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.registry import Collector

from reconcilekit.api.throttle import Priority
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.cache.reflector import Reflector
from reconcilekit.runtime.controller.controller import Controller
from reconcilekit.runtime.debug.reports import CLUSTER_STATES, MOST_ROWS, GroupReport
from reconcilekit.runtime.debug.snapshot import groups_of, lease_of, members_of, summary_of
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.sharding.handover import Handover

_HELP = {
    "controller_runtime_max_concurrent_reconciles": "Workers.",
    "controller_runtime_active_workers": "Passes running.",
    "workqueue_depth": "Keys that are due and waiting.",
    "workqueue_adds_total": "Keys that became due.",
    "workqueue_unfinished_work_seconds": "The summed ages of the passes that are running.",
    "workqueue_longest_running_processor_seconds": "The age of the oldest running pass.",
    "rest_client_requests_total": "Requests to the API server, apart from those for Leases.",
    "reconcilekit_client_delay_seconds_total": "Time that requests waited after refusals.",
    "reconcilekit_client_concurrency_limit": "Requests allowed at once, while that is limited.",
    "leader_election_master_status": "1 on the leader, 0 on a standby.",
    "reconcilekit_failing_objects": "Objects whose last pass failed.",
    "reconcilekit_group_depth": "Keys that are due and waiting, in the busiest groups.",
    "reconcilekit_group_wait_seconds": "How long the first key in line has waited.",
    "reconcilekit_group_active_workers": "Passes running, in the busiest groups.",
    "reconcilekit_group_throttled_objects": "Objects that wait in a group that is at a quota.",
    "reconcilekit_cache_objects": "Objects stored.",
    "reconcilekit_watches": "Watches, by whether their last attempt worked.",
    "reconcilekit_watch_errors_total": "Lists and watches that failed.",
    "reconcilekit_lists_total": "Full lists.",
    "reconcilekit_lease_fresh": "1 while this replica is in touch with its Lease.",
    "reconcilekit_slots_held": "Slots that this replica holds.",
    "reconcilekit_slots_idle": "Slots that this replica holds and does not serve.",
    "reconcilekit_slots_unowned": "Slots that no replica holds.",
    "reconcilekit_slots_moved_total": "Slots that this replica began or ceased to serve.",
}
_FLEET_HELP = {
    "reconcilekit_clusters": "Members of the fleet, by their state on this replica.",
    "reconcilekit_cluster_unavailable": "1 for a member that is down, refused or a duplicate.",
    "reconcilekit_parked_objects": "Objects whose pass waits for their member to be back.",
}
# As controller-runtime's queue would have them.
_PRIORITIES = {"change": "0", "catch_up": "-50", "background": "-100"}
_LABEL_CHARACTERS = 128

Sample = tuple[str, dict[str, str], float]


class Gauges(Collector):
    """Reads the queues, caches and slots of a Manager when its metrics are scraped."""

    def __init__(self, runtime: ManagerRuntime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        """Samples with the same labels are merged, which is what bounds the series."""
        texts = _HELP | _FLEET_HELP if self._runtime.spec.fleet else _HELP
        merged: dict[str, dict[tuple[tuple[str, str], ...], float]] = {name: {} for name in texts}
        for name, labels, value in self._samples():
            series, key = merged[name], tuple(labels.items())
            earlier = series.get(key, 0.0)
            series[key] = max(earlier, value) if name.endswith("wait_seconds") else earlier + value
        for name, series in merged.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            metric = Metric(name.removesuffix("_total"), texts[name], kind)
            for key, value in series.items():
                metric.add_sample(name, dict(key), value)
            yield metric

    def _samples(self) -> Iterator[Sample]:
        runtime = self._runtime
        for client in [cluster.client for cluster in runtime.clusters.values()]:
            host = urllib.parse.urlsplit(client.connection.server).netloc.rpartition("@")[2]
            flow_control = client.connection.flow_control
            yield from _of_requests(host, client.connection.replies, flow_control.delayed_seconds)
            seats = flow_control.throttle.seats("")
            yield "reconcilekit_client_concurrency_limit", {"host": host}, seats
        yield from _of_caches(runtime.all_informers())
        for controller in runtime.controllers:
            yield from _of_controller(controller)
        if runtime.handover:
            yield from _of_lease(runtime.handover)
        if runtime.fleet:
            yield from _of_members(runtime)
            yield from _of_fleet_traffic(runtime)


def _of_requests(
    host: str, replies: Mapping[tuple[str, str], int], delayed: Mapping[Priority, float]
) -> Iterator[Sample]:
    for (code, method), count in list(replies.items()):
        yield "rest_client_requests_total", {"code": code, "method": method, "host": host}, count
    for priority, seconds in delayed.items():
        labels = {"host": host, "lane": priority.name.lower()}
        yield "reconcilekit_client_delay_seconds_total", labels, seconds


def _of_controller(controller: Controller) -> Iterator[Sample]:
    own, queue = {"controller": controller.name}, {"name": controller.name}
    groups = groups_of(controller)
    summary = summary_of(controller, groups, passes=0)
    ages = [time.monotonic() - run.began for run in controller.running()]
    yield "controller_runtime_max_concurrent_reconciles", own, summary.workers
    yield "controller_runtime_active_workers", own, summary.running
    yield "reconcilekit_failing_objects", own, summary.failing
    yield "workqueue_adds_total", own | queue, controller.stats.key_queue.readied
    yield "workqueue_unfinished_work_seconds", own | queue, sum(ages)
    yield "workqueue_longest_running_processor_seconds", own | queue, max(ages, default=0)
    for lane, depth in summary.depth.items():
        yield "workqueue_depth", own | queue | {"priority": _PRIORITIES[lane]}, depth
    for group in groups:
        name = f"{group.name}@{group.cluster}" if group.cluster else group.name
        yield from _of_group(group, own | {"group": name[:_LABEL_CHARACTERS]})


def _of_group(group: GroupReport, labels: dict[str, str]) -> Iterator[Sample]:
    held = sum(group.depth.values()) if group.held_by else 0
    yield "reconcilekit_group_active_workers", labels, group.running
    yield "reconcilekit_group_throttled_objects", labels, held
    for lane, depth in group.depth.items():
        if depth:
            yield "reconcilekit_group_depth", labels | {"lane": lane}, depth
            wait = group.longest_wait[lane]
            yield "reconcilekit_group_wait_seconds", labels | {"lane": lane}, wait


def _of_caches(
    informers: Iterable[SharedInformer], counts: Callable[[Reflector], bool] | None = None
) -> Iterator[Sample]:
    """`counts` says which watches to count, if not all."""
    for informer in informers:
        kind = {"kind": informer.kind, "api_version": informer.api_version}
        states = collections.Counter(map(_state_of, filter(counts, informer.reflectors.values())))
        yield "reconcilekit_cache_objects", kind, len(informer.store)
        for state in ("up", "down", "absent") if informer.is_optional else ("up", "down"):
            yield "reconcilekit_watches", kind | {"state": state}, states[state]
        yield "reconcilekit_watch_errors_total", kind, informer.list_watch.errors
        yield "reconcilekit_lists_total", kind, informer.lists


def _state_of(reflector: Reflector) -> str:
    if reflector.error or not reflector.has_synced:
        return "down"
    return "absent" if reflector.is_absent else "up"


def _of_members(runtime: ManagerRuntime) -> Iterator[Sample]:
    """The label is `name`, because Prometheus often sets `cluster` to where it runs itself."""
    clusters = members_of(runtime).report().clusters
    states = collections.Counter(one.state for one in clusters)
    for state in CLUSTER_STATES:
        yield "reconcilekit_clusters", {"state": state.replace(" ", "_")}, states[state]
    yield "reconcilekit_parked_objects", {}, sum(one.parked for one in clusters)
    # The longest first, so that a new outage does not take the series of an alert that is firing.
    clusters.sort(key=lambda one: -(one.seconds or 0))
    unavailable = {
        "down": [one.name for one in clusters if one.state == "down"],
        "refused": [one.name for one in clusters if one.state == "refused"],
        "duplicate": sorted(one.name for one in clusters if one.duplicates),
    }
    for state, names in unavailable.items():
        for place, name in enumerate(names):
            label = name[:_LABEL_CHARACTERS] if place < MOST_ROWS else "(other)"
            yield "reconcilekit_cluster_unavailable", {"name": label, "state": state}, 1


def _of_fleet_traffic(runtime: ManagerRuntime) -> Iterator[Sample]:
    """No label tells members apart, so that no series comes or goes with one."""
    assert runtime.fleet
    deps = runtime.fleet.deps
    yield from _of_requests("(fleet)", deps.replies, deps.delayed_seconds)
    yield from _of_caches(runtime.fleet.provider.informers)
    for cache in (cache for one in runtime.fleet.engagements.values() for cache in one.caches):
        # A member's outage has an alert of its own, and its first list is no outage.
        yield from _of_caches(cache.informers(), (lambda _: False) if cache.problem else _has_tried)
    for name, counts in (
        ("reconcilekit_lists_total", deps.past_lists),
        ("reconcilekit_watch_errors_total", deps.past_watch_errors),
    ):
        for (api_version, kind), count in counts.items():
            yield name, {"kind": kind, "api_version": api_version}, count


def _has_tried(reflector: Reflector) -> bool:
    return reflector.has_synced or reflector.error is not None


def _of_lease(handover: Handover) -> Iterator[Sample]:
    lease = lease_of(handover)
    name = {"name": lease.name}
    yield "reconcilekit_lease_fresh", name, lease.is_fresh
    yield "reconcilekit_slots_idle", name, max(0, lease.held - lease.served)
    if lease.is_election:
        yield "leader_election_master_status", name, lease.served
        return
    yield "reconcilekit_slots_held", name, lease.held
    yield "reconcilekit_slots_unowned", name, lease.unowned
    yield "reconcilekit_slots_moved_total", name | {"direction": "in"}, handover.slots_opened
    moved_out = handover.slots_opened - lease.served
    yield "reconcilekit_slots_moved_total", name | {"direction": "out"}, moved_out
