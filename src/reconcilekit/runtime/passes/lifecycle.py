"""Runs passes: the one lifecycle of an object's pass and of a batch's call."""

import asyncio
import contextvars
import functools
import math
import reprlib
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping
from typing import Any, Generic, Protocol, TypeVar, cast

import anyio
import attrs
import msgspec

from reconcilekit.api.errors import LeaseLost, NotFound
from reconcilekit.cache.client import CachedClient
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.cache.store import Entry
from reconcilekit.cache.writes import WriteSource
from reconcilekit.concurrency import Notifier, scope_class
from reconcilekit.model.errors import as_exception
from reconcilekit.runtime.cluster import Cluster
from reconcilekit.runtime.events import Event
from reconcilekit.runtime.passes.deps import ControllerDeps, Request
from reconcilekit.runtime.passes.failures import (
    ChildTerminating,
    Failures,
    PassTimeout,
    describe_error,
    is_expected,
    log_failure,
)
from reconcilekit.runtime.passes.turns import TaskTurns, Turns
from reconcilekit.scheduling.key_queue import ActiveJob
from reconcilekit.scheduling.loop_share import LONG_STEP_SECONDS
from reconcilekit.scheduling.policy import Outcome, Poll, Requeue, current_lane
from reconcilekit.scheduling.priority_queue import PriorityQueue
from reconcilekit.telemetry.logs import Logger

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
T_contra = TypeVar("T_contra", contravariant=True)

# A task that has been cancelled this many times in a row is cancelled again only so often.
_CANCELLATIONS_AT_ONCE = 20
_CANCEL_SECONDS = 0.05


class ActivePass(msgspec.Struct, eq=False, dict=True):
    """A pass that is running, on one object or on a batch."""

    deps: ControllerDeps
    subject: Request
    jobs: Mapping[Request, ActiveJob[Any]]
    """The objects that are due in it."""
    job: ActiveJob[Any]
    """The most urgent of `jobs`, which gives the pass its cause and lane."""
    group: str
    slot: int
    scope: anyio.CancelScope
    is_batch: bool = False
    began: float = 0.0
    task: "asyncio.Task[Any] | None" = None
    applies_sent: int = 0
    applies_skipped: int = 0
    is_revoked: bool = False
    """The Lease was lost, so the pass may write no more."""
    error: Exception | None = None
    """What it failed with as a whole, and not for one object."""
    outcomes: dict[Request, Outcome] = msgspec.field(default_factory=dict)
    """What was returned or raised for each object. One that is left out succeeded."""
    results: dict[Request, Outcome] = msgspec.field(default_factory=dict)
    """The outcomes as the queue gets them, where a write conflict is a requeue."""
    warnings: dict[Request, str] = msgspec.field(default_factory=dict)
    copies: dict[int, Any] = msgspec.field(default_factory=dict)
    """Its working copies, by the `id` of their objects."""

    @functools.cached_property
    def log(self) -> Logger:
        cause, lane = str(self.job.cause), str(self.job.lane)
        return self.deps.log.bind(key=str(self.subject.key), cause=cause, lane=lane)

    def client(
        self, namespace: str = "", job: ActiveJob[Any] | None = None, cluster: Cluster | None = None
    ) -> CachedClient:
        """The events of its writes take the lane of `job`, which in a batch is one object's."""
        deps = self.deps
        cluster = cluster or deps.cluster
        live = cluster.client
        return CachedClient(
            live.connection,
            live.discovery,
            live.schemas,
            deps.name,
            namespace or live.namespace,
            self.guard,
            informers=cluster.informers.by_kind,
            origin=WriteSource(deps, job or self.job),
        )

    def guard(self) -> None:
        """Refuses a write without the Lease. After a freeze, one can come before any timer."""
        if self.is_revoked or not self.deps.holds_lease():
            raise LeaseLost("This replica has lost its Lease, so the write was not sent.")

    def record_event(self, about: Entry, reason: str, message: str, *, warning: bool) -> None:
        deps = self.deps
        subject = deps.codec.api_version, deps.codec.kind, about.key, about.uid
        event = Event(deps.name, *subject, "Warning" if warning else "Normal", reason, message)
        deps.cluster.recorder.record(event, self.guard)

    def held_loop(self, seconds: float) -> None:
        """Warns of a reconciler whose passes keep the event loop for long, again and again."""
        if self.deps.long_steps.is_due_a_warning(time.monotonic()):
            self.log.warning(
                "passes are blocking the event loop",
                seconds=round(seconds, 2),
                hint="Changes and probes wait meanwhile. Use `await ctx.run_blocking(fn, ...)`.",
            )

    def fail(self, error: Exception) -> None:
        """Fails every object that is due and has no outcome of its own."""
        self.error = error
        for request in self.jobs:
            if self.outcomes.get(request) is None:
                self.outcomes[request] = error


class Observer:
    """Hears of one controller's passes. Override what you need, and neither raise nor block.

    `pass_started` and `pass_ended` are called in the pass's own task and context.
    """

    def changed(self, request: Request) -> None:
        """Somebody else changed the object, and it has been queued."""

    def woken(self, request: Request, origin: ActiveJob[Any]) -> None:
        """A write by that job's pass has queued the object, or the whole batch."""

    def forgotten(self, request: Request) -> None:
        """The object has gone, or is no longer this replica's."""

    def pass_started(self, active: ActivePass) -> None: ...

    def pass_ended(self, active: ActivePass) -> None:
        """If its `scope` was cancelled, it neither succeeded nor failed."""

    def slots_opened(self, slots: set[int]) -> None:
        """This replica serves them, and has queued their objects."""

    def slots_closed(self, slots: set[int]) -> None: ...


@attrs.define(eq=False)
class Term:
    """A leader's task, for one stretch of leadership. Like a pass, it holds its slot back."""

    slot: int
    scope: anyio.CancelScope
    is_revoked: bool = False


class Slots:
    """Says where passes may start, and holds those that run, for all of a Manager's controllers.

    Without a Lease there is one slot, and it is always served. `OwnedSlots` is for a Lease.
    """

    is_sharded = False

    def __init__(self) -> None:
        self.running: set[ActivePass] = set()
        self.terms: set[Term] = set()
        self.changed = Notifier()
        self.is_draining = False

    def occupants(self) -> list[ActivePass | Term]:
        """All that must end before its slot can go to another replica."""
        return [*self.running, *self.terms]

    def slot_of(self, entry: Entry) -> int:
        return 0

    def slot_of_batch(self, batch: str) -> int:
        return 0

    def serves(self, slot: int) -> bool:
        return not self.is_draining

    def may_start(self, slot: int) -> bool:
        return not self.is_draining

    def holds_lease(self) -> bool:
        return True

    def pass_ended(self, active: ActivePass) -> None:
        self.running.remove(active)
        if self.is_draining:
            self.changed.fire()

    def store_objects(
        self, informer: SharedInformer, *, everything: bool, owned_by: SharedInformer | None = None
    ) -> None:
        """Says what a controller needs stored: everything, or our slots' objects or children."""

    async def drain(self, *, cancel: bool = False) -> None:
        """Starts no more passes, and waits for those that run. Cancelled ones save their status."""
        self.is_draining = True
        for active in self.running if cancel else ():
            active.scope.cancel()
        await self.changed.until(lambda: not self.running)


class PassSteps(Protocol[T_contra]):
    """The steps of a pass that differ between objects and batches."""

    def begin(self, work: T_contra, scope: anyio.CancelScope) -> ActivePass | None:
        """`None` if there is nothing left to do."""

    async def run(self, work: T_contra, active: ActivePass) -> None:
        """Calls the reconciler, saves what it changed, and fills in `active.outcomes`."""

    def finish(self, work: T_contra, active: ActivePass | None) -> None:
        """Hands the work back to its queue, with the results if it ran."""

    def is_ours(self, active: ActivePass, request: Request) -> bool: ...

    def retry_in(self, active: ActivePass, request: Request) -> float | None: ...


@attrs.frozen
class PassLifecycle:
    """Takes each pass of one controller from its start to its results.

    Whatever the pass raises stops here, and fails only that pass.
    """

    slots: Slots
    turns: Turns
    observers: list[Observer]
    failures: Failures = attrs.Factory(Failures)

    async def run(self, steps: PassSteps[T], work: T, scope: anyio.CancelScope) -> None:
        active = steps.begin(work, scope)
        if active is None or not self.slots.may_start(active.slot):
            steps.finish(work, None)
            return
        active.began, active.task = time.monotonic(), asyncio.current_task()
        self.slots.running.add(active)
        current_lane.set(active.job.lane)
        try:
            for observer in self.observers:
                observer.pass_started(active)
            await stepped(steps.run(work, active), self._turns_of(active), active.held_loop)
        except BaseException as error:
            active.fail(failure_from(error))
        finally:
            active.copies.clear()  # They refer back to the pass, and would wait for the collector.
            self.slots.pass_ended(active)
            if active.outcomes or self.failures:
                self._set_results(active)
            for observer in self.observers:
                try:
                    observer.pass_ended(active)
                except Exception:
                    active.log.exception("an observer failed")
            steps.finish(work, active)
        if active.results:
            self._report(steps, active)

    def changed(self, request: Request) -> None:
        for observer in self.observers:
            observer.changed(request)

    def woken(self, request: Request, origin: ActiveJob[Any]) -> None:
        for observer in self.observers:
            observer.woken(request, origin)

    def forget(self, subject: Request, request: Request) -> None:
        self.failures.pop((subject, request), None)
        for observer in self.observers:
            observer.forgotten(request)

    def _turns_of(self, active: ActivePass) -> TaskTurns | None:
        job = active.job
        if job.is_urgent and len(self.slots.running) == 1:
            return None
        return self.turns.of(active.group, job.is_urgent, job.lane)

    def _set_results(self, active: ActivePass) -> None:
        outcomes = active.outcomes
        others = sorted(one for one in outcomes.keys() - active.jobs if outcomes[one] is not None)
        active.results = {
            one: self.failures.requeue_on_conflict(active.subject, one, outcomes.get(one))
            for one in (*active.jobs, *others)
        }

    def _report(self, steps: PassSteps[Any], active: ActivePass) -> None:
        """Remembers and logs the failures, and forgets those that this pass has mended."""
        has_logged_call = False
        for request, result in active.results.items():
            is_due, is_news = request in active.jobs, False
            error = result if isinstance(result, Exception) else None
            if not steps.is_ours(active, request):
                self.failures.pop((active.subject, request), None)
            elif error is not None or is_due:
                text = None if error is None else describe_error(error)
                is_news = self.failures.set_error(active.subject, request, text)
            # The error of a batch's member that is not due is logged only when it changes.
            if error is None or not (is_due or is_news):
                continue
            if not (active.is_batch and error is active.error):
                _log_failed_object(active, request, error, steps.retry_in(active, request))
            elif not has_logged_call:
                has_logged_call, log = True, active.log.bind(objects=len(active.jobs))
                log_failure(log, "call failed", error, steps.retry_in(active, request))


def _log_failed_object(
    active: ActivePass, request: Request, error: Exception, retry_in: float | None
) -> None:
    log, entry = active.log, active.deps.primary.store.get(request.key)
    if active.is_batch:
        log = log.bind(key=str(request.key), batch=active.subject.key.name)
    if entry is None and isinstance(error, NotFound) and retry_in is None:
        log.info("the object went during its pass", error=describe_error(error))
    else:
        log_failure(log, "pass failed", error, retry_in, is_stuck=bool(entry and entry.deleting))


@types.coroutine
def stepped(
    coroutine: Coroutine[Any, Any, T],
    turns: TaskTurns | None,
    on_long_step: Callable[[float], None] | None = None,
) -> Generator[Any, None, T]:
    """Awaits a coroutine one step at a time, where a step ends at an `await` that waits.

    With `turns`, each step waits for its turn on the event loop. And a coroutine that outlasts
    its cancellation, as `asyncio.TaskGroup` does, is not cancelled again at once, which would spin.
    """
    error: BaseException | None = None
    cancellations = 0
    try:
        while True:
            if turns and error is None:
                try:
                    yield from turns.wait()
                except asyncio.CancelledError as cancelled:
                    error = cancelled
            began = time.monotonic()
            try:
                awaited = coroutine.send(None) if error is None else coroutine.throw(error)
            except StopIteration as stop:
                return cast(T, stop.value)
            finally:
                error, ended = None, time.monotonic()
                if turns:
                    turns.ran(began, ended)
                if ended - began >= LONG_STEP_SECONDS and on_long_step:
                    on_long_step(ended - began)
            try:
                if cancellations >= _CANCELLATIONS_AT_ONCE and awaited is not None:
                    with anyio.CancelScope(shield=True):
                        yield from asyncio.wait([awaited], timeout=_CANCEL_SECONDS).__await__()
                yield awaited
                cancellations = 0
            except GeneratorExit:
                raise
            except BaseException as thrown:
                error = thrown
                cancellations += isinstance(thrown, asyncio.CancelledError)
    finally:
        coroutine.close()
        if turns:
            turns.end()


async def attempt(call: Callable[[], Awaitable[Any]], timeout: float | None) -> Any:
    """What a user's `call` returns, or the exception that it ends with."""
    deadline = math.inf if timeout is None else asyncio.get_running_loop().time() + timeout
    try:
        with scope_class()(deadline=deadline):
            return await call()
    except BaseException as error:
        return failure_from(error)
    return PassTimeout(
        f"The pass took more than {timeout:g} s and was cancelled. "
        "Wait by returning rk.Requeue, or raise manager.add(timeout=)."
    )


async def call_hook(
    log: Logger, reconciler: object, hook: str, *args: object, timeout: float | None, **named: str
) -> None:
    """A hook is best effort: its failure is logged, and not retried."""
    method = getattr(reconciler, hook)
    error = await stepped(attempt(lambda: method(*args, **named), timeout), None)
    if isinstance(error, Exception):
        trace = None if is_expected(error) else error
        log.error(f"`{hook}` failed", error=describe_error(error), exc_info=trace)


def failure_from(error: BaseException) -> Exception:
    """For an `except BaseException` around an `await`. Our own cancellation is raised again."""
    # A GeneratorExit with no deeper frame means that Python is closing us. Others are a user's.
    is_closing = isinstance(error, GeneratorExit) and not getattr(
        error.__traceback__, "tb_next", None
    )
    if is_closing or (not isinstance(error, Exception) and is_cancelled()):
        raise error
    return as_exception(error)


def is_cancelled() -> bool:
    return anyio.current_effective_deadline() == -math.inf


def checked_outcome(value: object) -> Outcome:
    if isinstance(value, ChildTerminating):
        return Poll(after=60)  # The child's deletion wakes it sooner, if the child is watched.
    if value is None or isinstance(value, Requeue | Poll | Exception):
        return value
    shown = reprlib.repr(value)
    return TypeError(f"A pass returns None, rk.Requeue(...) or rk.Poll(...), not {shown}.")


class Dispatchable(Protocol[T_co]):
    """What a dispatcher takes its work from: a queue of objects, or of calls for batches."""

    def take(self) -> T_co | None: ...
    def next_due(self) -> float | None: ...


class Dispatcher(Generic[T]):
    """Runs each piece of work that a queue lets out in a task of its own.

    It owns its tasks by hand, because a task group and a task to feed it are slow for each event.
    `run` is given the work and a cancel scope, which it is already inside.
    """

    def __init__(
        self,
        queue: PriorityQueue[Any],
        source: Dispatchable[T],
        run: Callable[[T, anyio.CancelScope], Awaitable[None]],
    ) -> None:
        self._queue = queue
        self._source = source
        self._run = run
        self._tasks: set[asyncio.Task[None]] = set()
        self._scopes: set[anyio.CancelScope] = set()
        self._is_woken = self._is_cancelled = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._error: BaseException | None = None
        self._changed = Notifier()

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    async def run(self) -> None:
        """Until the queue is closed and the last task has ended. Cancelling it cancels them."""
        self._loop = asyncio.get_running_loop()
        # Otherwise a pass would inherit the context variables of the one that woke the queue.
        self._context = contextvars.copy_context()
        self._queue.wake = self._wake
        self._wake()
        try:
            await self._changed.until(lambda: self._error or self._is_done())
            if self._error:
                raise self._error
        finally:
            self._is_cancelled = True
            if self._timer:
                self._timer.cancel()
            for scope in self._scopes:
                scope.cancel()
            with anyio.CancelScope(shield=True):
                if self._tasks:
                    await asyncio.wait(self._tasks)

    def _is_done(self) -> bool:
        return self._queue.is_closed and not self._tasks

    def _wake(self) -> None:
        # Work is taken in the task and not here: more urgent events may follow in the same read.
        if not (self._is_woken or self._is_cancelled):
            self._is_woken = True
            self._start(None)

    def _on_timer(self) -> None:
        self._timer_due = math.inf
        self._wake()

    def _start(self, work: T | None) -> None:
        self._tasks.add(self._loop.create_task(self._task(work), context=self._context.copy()))

    async def _task(self, work: T | None) -> None:
        """Given no work, it takes all that is due and runs the first itself, to save a task."""
        scope = None
        try:
            if work := work or self._take_due():
                self._scopes.add(scope := scope_class()())
                if self._is_cancelled:
                    scope.cancel()
                with scope:
                    await self._run(work, scope)
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            self._error = self._error or error
        finally:
            self._scopes.discard(scope)
            self._tasks.discard(asyncio.current_task(self._loop))
            if self._error or self._queue.is_closed:
                self._changed.fire()

    def _take_due(self) -> T | None:
        self._is_woken = False
        if self._is_cancelled:
            return None
        first = self._source.take()
        while first and (work := self._source.take()):
            self._start(work)
        due = self._source.next_due()
        # A timer that is too early is left to run out, which is cheaper than moving it.
        if due is not None and due < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer_due = due
            self._timer = self._loop.call_later(due - self._queue.clock(), self._on_timer)
        return first
