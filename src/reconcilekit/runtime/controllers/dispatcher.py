"""Runs each piece of work that a queue lets out in a task of its own."""

import asyncio
import contextvars
import math
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Protocol, TypeVar

import anyio

from reconcilekit.scheduling.scheduler import Scheduler
from reconcilekit.scheduling.signal import Signal
from reconcilekit.scheduling.tasks import scope_class

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Source(Protocol[T_co]):
    """A queue, or something that is built on one."""

    def take(self) -> T_co | None: ...
    def next_due(self) -> float | None: ...


class Dispatcher(Generic[T]):
    """Does a task group's job by hand: a group, and a task to feed it, are slow for each event.

    `run` is given the work and a cancel scope, which it is already inside.
    """

    def __init__(
        self,
        queue: Scheduler[Any],
        source: Source[T],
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
        self._changed = Signal()

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    async def run(self) -> None:
        """Until the queue is closed and the last task has ended. Cancelling it cancels them."""
        self._loop = asyncio.get_running_loop()
        # Otherwise a pass would inherit the context variables of the one that woke the queue.
        self._context = contextvars.copy_context()
        self._queue._pool.wake = self._wake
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
        return self._queue._closed and not self._tasks

    def _wake(self) -> None:
        # Nothing is taken yet: the rest of this read from the watch may be more urgent.
        if not (self._is_woken or self._is_cancelled):
            self._is_woken = True
            self._start(None)

    def _on_timer(self) -> None:
        self._timer_due = math.inf
        self._wake()

    def _start(self, work: T | None) -> None:
        self._tasks.add(self._loop.create_task(self._task(work), context=self._context.copy()))

    async def _task(self, work: T | None) -> None:
        """Given no work, it takes what is due and runs the first: a turn of the loop less."""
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
            if self._error or self._queue._closed:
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
            self._timer = self._loop.call_later(due - self._queue._clock(), self._on_timer)
        return first
