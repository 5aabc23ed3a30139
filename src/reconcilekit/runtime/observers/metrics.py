"""The metrics that are counted as things happen, with controller-runtime's names and buckets.

Each pass updates six. prometheus-client's own take locks and walk the buckets in Python, so these
are plain values for the event loop's thread.
"""

import itertools
import operator
import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from prometheus_client import (
    CollectorRegistry,
    GCCollector,
    Metric,
    PlatformCollector,
    ProcessCollector,
)
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from reconcilekit.runtime.passes.deps import Request
from reconcilekit.runtime.passes.failures import PassTimeout
from reconcilekit.runtime.passes.lifecycle import ActivePass, Observer
from reconcilekit.scheduling.policy import Lane, Outcome, Poll, TerminalError


class CounterValue:
    """One series of a counter."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0


class HistogramValue:
    """One series of a histogram."""

    __slots__ = ("_bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.sum += value


class Counter:
    """A counter with labels, which a registry can collect."""

    def __init__(self, name: str, text: str, labels: Sequence[str]) -> None:
        self._name, self._text, self._labels = name, text, labels
        self._series: dict[tuple[str, ...], CounterValue] = {}

    def labels(self, *values: str) -> CounterValue:
        return self._series.setdefault(values, CounterValue())

    def collect(self) -> list[Metric]:
        family = CounterMetricFamily(self._name, self._text, labels=self._labels)
        for values, count in list(self._series.items()):
            family.add_metric(values, count.value)
        return [family]


class Histogram:
    """A histogram with labels, which a registry can collect."""

    def __init__(
        self, name: str, text: str, labels: Sequence[str], bounds: Sequence[float]
    ) -> None:
        self._name, self._text, self._labels, self._bounds = name, text, labels, bounds
        self._series: dict[tuple[str, ...], HistogramValue] = {}

    def labels(self, *values: str) -> HistogramValue:
        return self._series.setdefault(values, HistogramValue(self._bounds))

    def collect(self) -> list[Metric]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        bounds = [*map(floatToGoString, self._bounds), "+Inf"]
        for values, spread in list(self._series.items()):
            buckets = zip(bounds, itertools.accumulate(spread.counts), strict=True)
            family.add_metric(values, list(buckets), spread.sum)
        return [family]


RESULTS = ("success", "error", "requeue", "requeue_after")

_RECONCILE_BUCKETS = (
    *(0.005, 0.01, 0.025),
    *(step / 100 for step in range(5, 51, 5)),
    *(0.6, 0.7, 0.8, 0.9, 1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 4.5, 5),
    *(6, 7, 8, 9, 10, 15, 20, 25, 30, 40, 50, 60),
)
# Multiplied up as Go does it: `le` is text, so its rounding errors must be the same.
_WORKQUEUE_BUCKETS = tuple(itertools.accumulate([10] * 11, operator.mul, initial=1e-8))
_WAIT_BUCKETS = (0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 900, 3600)
_LAG_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
# What would be a panic in Go.
_BUGS = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError)
_BATCH_BUCKETS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 5000)


class Metrics:
    """One Manager's metrics. Nothing is global, so two Managers can share a process."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry(auto_describe=True)
        for collector in (ProcessCollector, PlatformCollector, GCCollector):
            collector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            registry.register(made := Counter(name, text, ("controller", *labels)))
            return made

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            registry.register(made := Histogram(name, text, ("controller", *labels), buckets))
            return made

        self.passes = counter("controller_runtime_reconcile", "Passes, by result.", "result")
        self.errors = counter("controller_runtime_reconcile_errors", "Passes that failed.")
        self.terminal_errors = counter(
            "controller_runtime_terminal_reconcile_errors", "Passes that raised TerminalError."
        )
        self.panics = counter(
            "controller_runtime_reconcile_panics", "Passes that raised what only a bug raises."
        )
        self.timeouts = counter("controller_runtime_reconcile_timeouts", "Passes that timed out.")
        self.pass_seconds = histogram(
            "controller_runtime_reconcile_time_seconds", "Length of a pass.", _RECONCILE_BUCKETS
        )
        self.retries = counter("workqueue_retries", "Retries, requeues and polls set.", "name")
        self.queue_seconds = histogram(
            "workqueue_queue_duration_seconds", "From due to started.", _WORKQUEUE_BUCKETS, "name"
        )
        self.work_seconds = histogram(
            "workqueue_work_duration_seconds", "Length of a pass.", _WORKQUEUE_BUCKETS, "name"
        )
        self.lane_wait_seconds = histogram(
            "reconcilekit_wait_seconds", "From due to started, by lane.", _WAIT_BUCKETS, "lane"
        )
        self.settle_seconds = histogram(
            "reconcilekit_settle_seconds",
            "From seeing a change to the end of the pass that settles it.",
            _WAIT_BUCKETS,
        )
        self.applies = counter(
            "reconcilekit_applies", "Calls of ctx.apply, by whether they were sent.", "result"
        )
        self.batch_size = histogram(
            "reconcilekit_batch_size", "Objects that were due or removed in a call.", _BATCH_BUCKETS
        )
        loop_lag = Histogram(
            "reconcilekit_event_loop_lag_seconds",
            "How late a timer on the event loop fires.",
            (),
            _LAG_BUCKETS,
        )
        registry.register(loop_lag)
        self.loop_lag_seconds = loop_lag.labels()


class PassMetrics(Observer):
    """Counts and times one controller's passes."""

    def __init__(self, controller: str, metrics: Metrics) -> None:
        self._controller = controller
        self._metrics = metrics
        # When the oldest change that is not settled was seen: of waiting objects, and running ones.
        self._changed_at: dict[Request, float] = {}
        self._running_changed_at: dict[Request, float] = {}
        # Bound once: it is faster, and each series is there at zero before its first event.
        self._results = {result: metrics.passes.labels(controller, result) for result in RESULTS}
        self._sent = metrics.applies.labels(controller, "sent")
        self._skipped = metrics.applies.labels(controller, "skipped")
        self._errors = metrics.errors.labels(controller)
        self._error_kinds = [
            (TerminalError, metrics.terminal_errors.labels(controller)),
            (PassTimeout, metrics.timeouts.labels(controller)),
            (_BUGS, metrics.panics.labels(controller)),
        ]
        self._pass_seconds = metrics.pass_seconds.labels(controller)
        self._settle_seconds = metrics.settle_seconds.labels(controller)
        self._retries = metrics.retries.labels(controller, controller)
        self._queue_seconds = metrics.queue_seconds.labels(controller, controller)
        self._work_seconds = metrics.work_seconds.labels(controller, controller)
        self._waits = [metrics.lane_wait_seconds.labels(controller, str(lane)) for lane in Lane]

    def changed(self, request: Request) -> None:
        self._changed_at.setdefault(request, time.monotonic())

    def forgotten(self, request: Request) -> None:
        self._changed_at.pop(request, None)
        self._running_changed_at.pop(request, None)

    def pass_started(self, active: ActivePass) -> None:
        for request, job in active.jobs.items():
            self._queue_seconds.observe(active.began - job.due)
            self._waits[job.lane].observe(active.began - job.due)
            if (changed_at := self._changed_at.pop(request, None)) is not None:
                self._running_changed_at[request] = changed_at
        if active.is_batch:
            self._metrics.batch_size.labels(self._controller).observe(len(active.jobs))

    def pass_ended(self, active: ActivePass) -> None:
        now, results, is_cancelled = time.monotonic(), active.results, active.scope.cancel_called
        self._sent.value += active.applies_sent
        self._skipped.value += active.applies_skipped
        if not is_cancelled:
            self._count(_worst(results.values()) if results else None, now - active.began)
        for request in active.jobs:
            changed_at, result = self._running_changed_at.pop(request, None), results.get(request)
            if changed_at is None or is_cancelled:
                continue
            if result is None or isinstance(result, Poll):
                self._settle_seconds.observe(now - changed_at)
            elif not isinstance(result, TerminalError):
                self._changed_at[request] = changed_at

    def _count(self, outcome: Outcome, seconds: float) -> None:
        self._pass_seconds.observe(seconds)
        self._work_seconds.observe(seconds)
        if outcome is None:
            self._results["success"].value += 1
            return
        if not isinstance(outcome, TerminalError):
            self._retries.value += 1
        if not isinstance(outcome, Exception):
            self._results["requeue_after" if outcome.after else "requeue"].value += 1
            return
        self._results["error"].value += 1
        self._errors.value += 1
        for kind, counter in self._error_kinds:
            if isinstance(outcome, kind):  # type: ignore[arg-type]
                counter.value += 1


def _worst(outcomes: Iterable[Outcome]) -> Outcome:
    unsettled = [outcome for outcome in outcomes if outcome is not None]
    return min(unsettled, key=lambda outcome: not isinstance(outcome, Exception), default=None)
