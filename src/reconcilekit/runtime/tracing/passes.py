"""The spans of a pass: its wait and its work, under one that joins the trace of what caused it."""

import collections
import itertools
import time
import weakref
from typing import Any

import attrs
import structlog
from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, NonRecordingSpan, Span, SpanContext, Tracer

from reconcilekit.runtime.passes.deps import Request
from reconcilekit.runtime.passes.lifecycle import ActivePass, Observer
from reconcilekit.runtime.tracing.spans import Attributes, fail, key_attributes, log_fields
from reconcilekit.scheduling.key_queue import ActiveJob
from reconcilekit.scheduling.policy import Cause, Outcome, Poll, Requeue

# Passes can wake each other for ever. Past either limit, the next one starts a new trace.
MOST_PASSES = 50
LONGEST_SECONDS = 300.0
_MOST_LINKS = 32
_MOST_KEYS_NAMED = 32
_MOST_OBJECTS_WAITING = 50_000


@attrs.define(eq=False)
class _Trace:
    """How far one trace has grown."""

    began: float
    passes: int = 0

    def has_room(self, now: float) -> bool:
        return self.passes < MOST_PASSES and now - self.began < LONGEST_SECONDS


@attrs.frozen(eq=False)
class _Pass:
    """What a later pass needs of the one that caused it."""

    ids: SpanContext
    trace: _Trace


@attrs.define(eq=False)
class _Causes:
    """What has asked for an object's next pass."""

    changed_at: float | None = None
    """When the first change by somebody else came."""
    writers: list[_Pass] = attrs.Factory(list)
    unfinished: _Pass | None = None
    """Its last pass, if that failed or requeued."""


class Writers(weakref.WeakKeyDictionary[ActiveJob[Any], _Pass]):
    """The pass of each job, in all controllers. A job lives until its writes' events have come."""


class PassSpans(Observer):
    """Traces the passes of one controller."""

    def __init__(self, controller: str, tracer: Tracer, writers: Writers) -> None:
        self._name = f"reconcile {controller}"
        self._tracer = tracer
        self._writers = writers
        self._causes: collections.OrderedDict[Request, _Causes] = collections.OrderedDict()
        self._running: dict[ActivePass, tuple[Span, Span]] = {}

    def changed(self, request: Request) -> None:
        causes = self._causes_of(request)
        causes.changed_at = causes.changed_at or time.monotonic()

    def woken(self, request: Request, origin: ActiveJob[Any]) -> None:
        if writer := self._writers.get(origin):
            writers = self._causes_of(request).writers
            if writer not in writers and len(writers) < _MOST_LINKS:
                writers.append(writer)

    def forgotten(self, request: Request) -> None:
        self._causes.pop(request, None)

    def pass_started(self, active: ActivePass) -> None:
        now, now_ns, tracer = time.monotonic(), time.time_ns(), self._tracer
        changed_at, earlier = self._take_causes(active)
        # A change that was debounced came before it was due.
        dues = (job.due for job in active.jobs.values() if job.lane is active.job.lane)
        asked_at = min(now, changed_at or now, *dues)
        asked_ns = now_ns - round((now - asked_at) * 1e9)

        # Somebody else's change is a story of its own, even if a write of ours came with it.
        parent = None if changed_at else next((p for p in earlier if p.trace.has_room(now)), None)
        whole = tracer.start_span(
            self._name,
            _under(NonRecordingSpan(parent.ids)) if parent else Context(),
            attributes=_attributes_of(active),
            links=[Link(one.ids) for one in earlier],
            start_time=asked_ns,
        )
        lane = {"reconcilekit.lane": str(active.job.lane)}
        tracer.start_span("wait", _under(whole), attributes=lane, start_time=asked_ns).end(now_ns)
        work = tracer.start_span("pass", _under(whole), start_time=now_ns)
        self._running[active] = whole, work

        this = _Pass(work.get_span_context(), parent.trace if parent else _Trace(now))
        this.trace.passes += 1
        for job in active.jobs.values():
            self._writers[job] = this
        # Neither is undone: the task ends with the pass, after it has logged any failure.
        context.attach(_under(work))
        structlog.contextvars.bind_contextvars(**log_fields(work))

    def pass_ended(self, active: ActivePass) -> None:
        if not (spans := self._running.pop(active, None)):
            return
        whole, work = spans
        for request, result in active.results.items():
            if isinstance(result, Requeue | Exception):
                self._causes_of(_named(active, request)).unfinished = self._writers[active.job]
        errors = [one for one in active.results.values() if isinstance(one, Exception)]
        if active.scope.cancel_called:
            whole.set_attribute("reconcilekit.result", "cancelled")
        else:
            whole.set_attribute("reconcilekit.result", _in_a_word(list(active.results.values())))
            for span in spans if errors else ():
                fail(span, type(errors[0]).__name__)
        if active.is_batch:
            whole.set_attribute("reconcilekit.batch.failed", len(errors))
        if active.applies_skipped:
            work.set_attribute("reconcilekit.applies_skipped", active.applies_skipped)
        work.end()
        whole.end()

    def _causes_of(self, request: Request) -> _Causes:
        if (causes := self._causes.get(request)) is None:
            causes = self._causes[request] = _Causes()
            if len(self._causes) > _MOST_OBJECTS_WAITING:
                self._causes.popitem(last=False)
        return causes

    def _take_causes(self, active: ActivePass) -> tuple[float | None, list[_Pass]]:
        """When somebody else's first change came, if one did, and the passes that led to this."""
        changes: list[float] = []
        earlier: dict[_Pass, None] = {}
        for request, job in active.jobs.items():
            if causes := self._causes.pop(_named(active, request), None):
                if causes.changed_at:
                    changes.append(causes.changed_at)
                if causes.unfinished and job.cause in (Cause.REQUEUE, Cause.RETRY):
                    earlier[causes.unfinished] = None
                earlier |= dict.fromkeys(causes.writers)
        return min(changes, default=None), list(itertools.islice(earlier, _MOST_LINKS))


def _under(span: Span) -> Context:
    return trace.set_span_in_context(span, Context())


def _named(active: ActivePass, request: Request) -> Request:
    """A request without a name stands for the batch that it is in."""
    return request if request.key.name else active.subject


def _attributes_of(active: ActivePass) -> Attributes:
    job, subject, kind = active.job, active.subject, active.deps.codec.kind
    attributes: Attributes = {
        "reconcilekit.controller": active.deps.name,
        "reconcilekit.kind": kind,
        "reconcilekit.cause": str(job.cause),
        "reconcilekit.lane": str(job.lane),
    }
    if subject.cluster:
        attributes["k8s.cluster.name"] = subject.cluster
    if job.failures:
        attributes["reconcilekit.failures"] = job.failures
    if not active.is_batch:
        return attributes | key_attributes(subject.key)
    keys = [one.key for one in active.jobs if one.key.name]
    attributes["reconcilekit.batch.size"] = len(keys)
    attributes["reconcilekit.batch.objects"] = [str(key) for key in keys[:_MOST_KEYS_NAMED]]
    if kind != "Secret":  # `batch_key` may have made it from the data.
        attributes["reconcilekit.batch.key"] = subject.key.name
    return attributes


def _in_a_word(results: list[Outcome]) -> str:
    """As `why` says it. Of a batch's results, the worst counts."""
    for cls, word in ((Exception, "failed"), (Requeue, "requeued"), (Poll, "polling")):
        if any(isinstance(result, cls) for result in results):
            return word
    return "settled"
