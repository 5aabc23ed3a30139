"""What one controller's passes are doing and have done, for metrics and for `why`."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from reconcilekit.model.key import Key
from reconcilekit.runtime.passes.attempts import PassTimeout, describe
from reconcilekit.scheduling.agenda import Job
from reconcilekit.scheduling.lanes import Cause, Lane
from reconcilekit.scheduling.results import Outcome, Poll, Requeue, TerminalError
from reconcilekit.telemetry.metrics import RESULTS, Metrics

_OBJECTS_REMEMBERED = 10_000
_PASSES_REMEMBERED = 5
_ERROR_CHARACTERS = 300
# What would be a panic in Go.
_BUGS = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError)


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class Run:
    """A pass, or a call of a batch, that is under way."""

    subject: Key | str
    group: str
    jobs: Mapping[Key, Job[Any]]
    began: float
    task: "asyncio.Task[Any] | None"
    changed_at: dict[Key, float]

    @property
    def first(self) -> Job[Any]:
        return next(iter(self.jobs.values()))


class PastPass(NamedTuple):
    ended: float
    seconds: float
    waited: float
    cause: Cause
    lane: Lane
    result: str


class Journal:
    def __init__(self, controller: str, metrics: Metrics) -> None:
        self.running: set[Run] = set()
        self.history: dict[Key, tuple[PastPass, ...]] = {}
        self.passes = 0
        self._changed_at: dict[Key, float] = {}
        self._controller = controller
        self._metrics = metrics
        # Bound once: it is faster, and each series is there at zero before its first event.
        self._results = {result: metrics.passes.labels(controller, result) for result in RESULTS}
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

    def changed(self, key: Key) -> None:
        self._changed_at.setdefault(key, time.monotonic())

    def forget(self, key: Key) -> None:
        self._changed_at.pop(key, None)
        for run in self.running:
            run.changed_at.pop(key, None)

    def begin(self, subject: Key | str, group: str, jobs: Mapping[Key, Job[Any]]) -> Run:
        now, pending = time.monotonic(), self._changed_at
        changed_at = {key: pending.pop(key) for key in jobs if key in pending}
        self.running.add(run := Run(subject, group, jobs, now, asyncio.current_task(), changed_at))
        for job in jobs.values():
            self._queue_seconds.observe(now - job._due)
            self._waits[job.lane].observe(now - job._due)
        if not isinstance(subject, Key):
            self._metrics.batch_size.labels(self._controller).observe(len(jobs))
        return run

    def end(self, run: Run, outcomes: Mapping[Key, Outcome] | None) -> None:
        """No `outcomes`: it was cancelled, which is neither a success nor a failure."""
        now = time.monotonic()
        self.running.remove(run)
        for key, job in run.jobs.items():
            result = "cancelled" if outcomes is None else _in_words(outcomes[key])
            past = PastPass(now, now - run.began, run.began - job._due, job.cause, job.lane, result)
            self._remember(key, past)
        if outcomes is not None:
            self._count(max(outcomes.values(), key=_severity), now - run.began)
            self._follow_changes(run, outcomes, now)

    def _remember(self, key: Key, past: PastPass) -> None:
        history = self.history
        history[key] = (past, *history.pop(key, ()))[:_PASSES_REMEMBERED]
        if len(history) > _OBJECTS_REMEMBERED * 1.1:
            self.history = dict(list(history.items())[-_OBJECTS_REMEMBERED:])

    def _count(self, outcome: Outcome, seconds: float) -> None:
        self.passes += 1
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

    def _follow_changes(self, run: Run, outcomes: Mapping[Key, Outcome], now: float) -> None:
        for key, changed_at in run.changed_at.items():
            outcome = outcomes[key]
            if outcome is None or isinstance(outcome, Poll):
                self._settle_seconds.observe(now - changed_at)
            elif not isinstance(outcome, TerminalError):
                self._changed_at[key] = changed_at


def _severity(outcome: Outcome) -> int:
    return 0 if outcome is None else 2 if isinstance(outcome, Exception) else 1


def _in_words(outcome: Outcome) -> str:
    if outcome is None:
        return "settled"
    if isinstance(outcome, Exception):
        return f"failed: {describe(outcome)[:_ERROR_CHARACTERS]}"
    return "requeued" if isinstance(outcome, Requeue) else "polling"
