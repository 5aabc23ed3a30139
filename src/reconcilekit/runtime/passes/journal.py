"""What one controller's passes are doing and have done, for metrics and for `why`."""

import asyncio
import struct
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from reconcilekit.model.key import Key
from reconcilekit.runtime.passes.attempts import PassTimeout, describe
from reconcilekit.scheduling.agenda import Job
from reconcilekit.scheduling.lanes import Cause, Lane
from reconcilekit.scheduling.results import Outcome, Poll, Requeue, TerminalError
from reconcilekit.telemetry.metrics import RESULTS, Metrics

_OBJECTS_REMEMBERED = 10_000
_PASSES_REMEMBERED = 5
_ERROR_CHARACTERS = 300
# A PastPass but for its result, which follows as text. As objects it takes three times the memory.
_PACKED = struct.Struct("=dffBB")
_CAUSES = tuple(Cause)
_CAUSE_NUMBERS = {cause: number for number, cause in enumerate(_CAUSES)}
# What would be a panic in Go.
_BUGS = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError)


class Run(msgspec.Struct, eq=False):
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
        self.passes = 0
        self._history: dict[Key, tuple[bytes, ...]] = {}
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

    def history(self, key: Key) -> list[PastPass]:
        """The newest first."""
        return [_unpacked(past) for past in self._history.get(key, ())]

    def begin(self, subject: Key | str, group: str, jobs: Mapping[Key, Job[Any]]) -> Run:
        now, pending = time.monotonic(), self._changed_at
        self.running.add(run := Run(subject, group, jobs, now, asyncio.current_task(), {}))
        for key, job in jobs.items():
            self._queue_seconds.observe(now - job._due)
            self._waits[job.lane].observe(now - job._due)
            if key in pending:
                run.changed_at[key] = pending.pop(key)
        if isinstance(subject, str):
            self._metrics.batch_size.labels(self._controller).observe(len(jobs))
        return run

    def end(
        self, run: Run, outcomes: Mapping[Key, Outcome] | None, warnings: Mapping[Key, str]
    ) -> None:
        """No `outcomes`: it was cancelled, which is neither a success nor a failure."""
        now, began, history = time.monotonic(), run.began, self._history
        self.running.remove(run)
        for key, job in run.jobs.items():
            cause = _CAUSE_NUMBERS[job.cause]
            past = _PACKED.pack(now, now - began, began - job._due, cause, job.lane)
            past += b"cancelled" if outcomes is None else _in_words(outcomes[key])
            if key in warnings:
                past += f"; warning: {warnings[key][:_ERROR_CHARACTERS]}".encode()
            history[key] = (past, *history.pop(key, ()))[:_PASSES_REMEMBERED]
        if len(history) > _OBJECTS_REMEMBERED * 1.1:
            self._history = dict(list(history.items())[-_OBJECTS_REMEMBERED:])
        if outcomes is not None:
            self._count(_worst(outcomes), now - began)
            if run.changed_at:
                self._follow_changes(run, outcomes, now)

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


def _worst(outcomes: Mapping[Key, Outcome]) -> Outcome:
    worst = None
    for outcome in outcomes.values():
        if isinstance(outcome, Exception):
            return outcome
        worst = worst or outcome
    return worst


def _in_words(outcome: Outcome) -> bytes:
    if outcome is None:
        return b"settled"
    if isinstance(outcome, Exception):
        return f"failed: {describe(outcome)[:_ERROR_CHARACTERS]}".encode(errors="backslashreplace")
    return b"requeued" if isinstance(outcome, Requeue) else b"polling"


def _unpacked(past: bytes) -> PastPass:
    ended, seconds, waited, cause, lane = _PACKED.unpack_from(past)
    result = past[_PACKED.size :].decode()
    return PastPass(ended, seconds, waited, _CAUSES[cause], Lane(lane), result)
