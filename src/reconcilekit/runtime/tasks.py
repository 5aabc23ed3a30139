"""Runs the user's own tasks, as controller-runtime runs its Runnables."""

import contextlib
import inspect
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import anyio
import attrs
from prometheus_client import CollectorRegistry, Counter, Gauge

from reconcilekit.api.client import Client
from reconcilekit.api.errors import LeaseLost
from reconcilekit.cache.client import CachedClient
from reconcilekit.concurrency import background_tasks
from reconcilekit.model.codec import Codec
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.cluster import Cluster
from reconcilekit.runtime.passes.failures import describe_error, is_expected
from reconcilekit.runtime.passes.lifecycle import Slots, Term, attempt, stepped
from reconcilekit.runtime.reconciler.permissions import Grant, Permission, grant_of
from reconcilekit.scheduling.policy import Backoff, TerminalError, backoff_delay
from reconcilekit.telemetry.logs import get_logger

# An election has only this slot, and so has a Manager without a Lease.
LEADERS_SLOT = 0
BACKOFF = Backoff(first=1.0)
# A task that has run for this long no longer counts as failing.
STABLE_SECONDS = 60.0
SLOW_END_SECONDS = 3.0


@attrs.frozen(kw_only=True)
class TaskSpec:
    """What `Manager.add_task` was given."""

    name: str
    run: Callable[[Client], Awaitable[object]]
    need_leader_election: bool
    permissions: tuple[Grant, ...]

    def named_codecs(self) -> list[Codec[Any]]:
        return [one.codec for one in self.permissions if one.codec]


def task_spec_of(
    task: Callable[[Client], Awaitable[object]],
    others: Sequence[TaskSpec],
    *,
    name: str | None,
    need_leader_election: bool,
    permissions: Sequence[Permission],
) -> TaskSpec:
    _check_function(task)
    name = getattr(task, "__name__", type(task).__name__) if name is None else name
    if not (isinstance(name, str) and name and name.isprintable()):
        raise SetupError(f"{name!r} cannot name a task. Give name= a word, such as 'sweep'.")
    if any(name == other.name for other in others):
        raise SetupError(f"Two tasks are named {name!r}. Give this one its own with name=.")
    is_list = isinstance(permissions, list | tuple)
    if not (is_list and all(isinstance(one, Permission) for one in permissions)):
        raise SetupError("add_task(permissions=) takes a list of rk.Permission(...).")
    grants = tuple(map(grant_of, permissions))
    return TaskSpec(
        name=name, run=task, need_leader_election=need_leader_election, permissions=grants
    )


def _check_function(task: Callable[..., object]) -> None:
    try:
        inspect.signature(task).bind("client")
    except (TypeError, ValueError):
        way_out = (
            "It must take the client, and need no other argument."
            if callable(task)
            else "Pass it without calling it: manager.add_task(sweep)."
        )
        raise SetupError(
            f"A task is a function such as `async def sweep(client: rk.Client)`. {way_out}"
        ) from None
    # A lambda or a decorator may return a coroutine. Any other function would block the loop.
    is_async = any(map(inspect.iscoroutinefunction, (task, inspect.unwrap(task))))
    if inspect.isroutine(task) and not is_async and task.__name__ != "<lambda>":
        raise SetupError(
            f"The task {task.__name__} must be an `async def` without `yield`. "
            "Inside it, give blocking calls to anyio.to_thread.run_sync."
        )


class Tasks:
    """Keeps each task running for as long as this replica may run it."""

    def __init__(
        self, home: Cluster, slots: Slots, registry: CollectorRegistry, errors: dict[str, str]
    ) -> None:
        """It keeps the error of each task that is failing in `errors`."""
        self._home, self._slots, self._errors = home, slots, errors
        self._running = Gauge(
            "reconcilekit_task_running", "1 while it runs here.", ["task"], registry=registry
        )
        self._failures = Counter(
            "reconcilekit_task_errors", "Times that it failed.", ["task"], registry=registry
        )

    @contextlib.asynccontextmanager
    async def running(
        self, specs: Sequence[TaskSpec], is_stopping: Callable[[], bool]
    ) -> AsyncIterator[None]:
        async with background_tasks() as supervisors:
            for spec in specs:
                supervisors.start_soon(self._supervise, spec, is_stopping)
            yield

    async def _supervise(self, spec: TaskSpec, is_stopping: Callable[[], bool]) -> None:
        slots = self._slots

        def may_run() -> bool:
            is_allowed = not spec.need_leader_election or slots.may_start(LEADERS_SLOT)
            return is_allowed and not is_stopping()

        # So that each series is there at zero, on a standby too.
        self._running.labels(spec.name)
        self._failures.labels(spec.name)
        while True:
            await slots.changed.until(may_run)
            term = Term(LEADERS_SLOT, anyio.CancelScope())
            if spec.need_leader_election:
                slots.terms.add(term)
            try:
                async with background_tasks() as watchers:
                    watchers.start_soon(self._end_term, spec, term, may_run)
                    with term.scope:
                        await self._run_until_it_returns(spec, term)
                        await anyio.sleep_forever()
            finally:
                self._errors.pop(spec.name, None)
                slots.terms.discard(term)
                slots.changed.fire()

    async def _end_term(self, spec: TaskSpec, term: Term, may_run: Callable[[], bool]) -> None:
        await self._slots.changed.until(lambda: term.is_revoked or not may_run())
        term.scope.cancel()
        await anyio.sleep(SLOW_END_SECONDS)
        get_logger(task=spec.name).warning(
            "a task was cancelled, and has not ended",
            hint="Give a timeout to whatever it does in a thread or a shielded scope.",
        )

    async def _run_until_it_returns(self, spec: TaskSpec, term: Term) -> None:
        log, client = get_logger(task=spec.name), self._client(spec, term)
        failures = 0
        while True:
            log.info("starting a task")
            began = time.monotonic()
            error = await self._run_once(spec, client)
            if error is None:
                self._errors.pop(spec.name, None)
                log.info("a task has finished")
                return
            if isinstance(error, TerminalError) and not term.scope.cancel_called:
                error.add_note(f"The task {spec.name!r} raised this, which ends the Manager.")
                raise error
            failures = 1 if time.monotonic() - began >= STABLE_SECONDS else failures + 1
            delay = backoff_delay(BACKOFF, failures, random.Random())
            self._errors[spec.name] = describe_error(error)
            self._failures.labels(spec.name).inc()
            log.error(
                "a task failed",
                error=describe_error(error),
                retry=f"in {delay:.1f} s",
                exc_info=None if is_expected(error) else error,
            )
            await anyio.sleep(delay)

    async def _run_once(self, spec: TaskSpec, client: Client) -> Exception | None:
        async def call() -> None:
            await spec.run(client)

        async def forget_error_once_stable() -> None:
            await anyio.sleep(STABLE_SECONDS)
            self._errors.pop(spec.name, None)

        async with background_tasks() as timers:
            timers.start_soon(forget_error_once_stable)
            with self._running.labels(spec.name).track_inprogress():
                error: Exception | None = await stepped(attempt(call, None), None)
        return error

    def _client(self, spec: TaskSpec, term: Term) -> Client:
        def guard() -> None:
            is_over = term.is_revoked or term not in self._slots.terms
            if is_over or not self._slots.holds_lease():
                raise LeaseLost("This replica is no longer the leader, so the write was not sent.")

        live = self._home.client
        shared = live.connection, live.discovery, live.schemas, live.field_manager, live.namespace
        fence = guard if spec.need_leader_election else None
        return Client(CachedClient(*shared, fence, informers=self._home.informers.by_kind))
