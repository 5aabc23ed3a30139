"""The metrics that are counted as things happen, with controller-runtime's names and buckets."""

import itertools
import operator

from prometheus_client import CollectorRegistry, GCCollector, PlatformCollector, ProcessCollector

from reconcilekit.telemetry.tallies import Counter, Histogram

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
_BATCH_BUCKETS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 5000)


class Metrics:
    """One Manager's. Nothing is global, so two Managers can share a process."""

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
