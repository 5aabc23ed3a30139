"""Queues and runs the passes of a Reconciler, one object at a time."""

import logging
import time
from typing import Any

import anyio

from reconcilekit.api.errors import ApiError, NotFound
from reconcilekit.cache.entry import Entry
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.key import Key
from reconcilekit.runtime.context import Context, Workplace
from reconcilekit.runtime.declaration import Declaration, overrides
from reconcilekit.runtime.options import Options
from reconcilekit.runtime.passes import (
    Conflicts,
    attempt,
    check_out,
    checked_outcome,
    describe,
    log_failure,
    newest_entry,
    save_status,
    speaks_for_itself,
)
from reconcilekit.runtime.reconciler import Reconciler
from reconcilekit.scheduling.agenda import Job
from reconcilekit.scheduling.grouping import by_namespace
from reconcilekit.scheduling.lanes import Cause, Lane
from reconcilekit.scheduling.results import Outcome
from reconcilekit.scheduling.workqueue import Workqueue


class ObjectWork:
    def __init__(
        self,
        reconciler: Reconciler[Any],
        declaration: Declaration,
        workplace: Workplace,
        options: Options,
    ) -> None:
        self._failures: dict[Key, str] = {}
        self._reconciler = reconciler
        self._finalizer = declaration.finalizer
        self._workplace = workplace
        self._timeout = options.timeout
        self._group_by = options.fairness._by if options.fairness else by_namespace
        self._queue: Workqueue[Key] = Workqueue(
            workers=options.workers,
            fairness=options.fairness,
            lanes=options.lanes,
            backoff=options.backoff,
            debounce=options.debounce,
        )
        self._hears_of_deletions = overrides(reconciler, Reconciler, "deleted")
        self._gone: set[Key] = set()
        # Gone from the cache with our finalizer on: deleted, or only outside the selector?
        self._maybe_stranded: set[Key] = set()
        self._conflicts = Conflicts()

    def failures(self) -> dict[Key, str]:
        return self._failures

    def add(self, entry: Entry, cause: Cause, lane: Lane, after: float = 0.0) -> None:
        self._queue.add(entry.key, cause=cause, lane=lane, group=self._group(entry), after=after)

    def add_echo(self, entry: Entry, cause: Cause, origin: Job[Any]) -> None:
        self._queue._add_echo(entry.key, cause, origin, self._group(entry))

    def reclassify(self, entry: Entry) -> None:
        if self._group_by is not by_namespace:
            self._queue._regroup(entry.key, self._group(entry))

    def gone(self, last: Entry, origin: Job[Any] | None) -> None:
        self._queue.forget(last.key)
        self._failures.pop(last.key, None)
        self._conflicts.forget(last.key)
        if self._hears_of_deletions:
            self._gone.add(last.key)
        was_finalized = last.deleting and origin is not None
        if self._workplace.primary.selector and not was_finalized and self._is_held(last):
            self._maybe_stranded.add(last.key)
        if last.key in self._gone or last.key in self._maybe_stranded:
            self.add(last, Cause.DELETE, origin.lane if origin else Lane.CHANGE)

    async def dispatch(self) -> None:
        async with anyio.create_task_group() as passes:
            async for job in self._queue:
                passes.start_soon(self._run, job)

    def close(self) -> None:
        self._queue.close()

    def is_settled(self) -> bool:
        return self._queue._agenda.is_settled()

    def _is_held(self, entry: Entry) -> bool:
        return bool(self._finalizer) and self._finalizer in decode_metadata(entry.body).finalizers

    def _group(self, entry: Entry) -> str:
        """An object that cannot be grouped waits in `""`, and its pass fails with the reason."""
        try:
            return self._checked_group(entry)
        except Exception:
            return ""

    def _checked_group(self, entry: Entry) -> str:
        if self._group_by is by_namespace:
            return entry.key.namespace
        group: object = self._group_by(decode_metadata(entry.body))
        if not isinstance(group, str):
            raise TypeError(f"Fairness(by=) must give a str, not {type(group).__name__}.")
        return group

    async def _run(self, job: Job[Key]) -> None:
        ctx = Context(self._workplace, job, subject=job.key)
        started = time.monotonic()
        outcome: Outcome = None
        try:
            outcome = await self._pass(job.key, ctx)
        except Exception as error:
            outcome = error
        finally:
            outcome = self._conflicts.judge(job.key, outcome)
            if self._workplace.primary.store.get(job.key) is None:
                self._conflicts.forget(job.key)
            self._queue.finish(job, outcome)
        self._report(job, ctx, outcome, time.monotonic() - started)

    async def _pass(self, key: Key, ctx: Context) -> Outcome:
        if key in self._gone:
            self._gone.remove(key)
            error = await attempt(lambda: self._reconciler.deleted(key, ctx), self._timeout)
            if isinstance(error, Exception):
                trace = None if speaks_for_itself(error) else error
                ctx.log.error("`deleted` failed", error=describe(error), exc_info=trace)
        if key in self._maybe_stranded:
            self._maybe_stranded.remove(key)
            await self._warn_if_stranded(key, ctx)

        entry = await newest_entry(ctx, key)
        # With `_gone`, this is a successor, and has a pass of its own coming after the hook.
        if entry is None or key in self._gone:
            return None
        finalizer = self._finalizer
        if entry.deleting and not self._is_held(entry):
            return None
        if not ctx._job.group:
            self._checked_group(entry)
        draft = check_out(ctx, entry)
        needs_finalizer = finalizer and not draft.has_finalizer(finalizer)
        if finalizer and needs_finalizer and not await draft.add_finalizer(finalizer):
            return None

        method = self._reconciler.finalize if entry.deleting else self._reconciler.reconcile
        outcome: Outcome = None
        try:
            outcome = checked_outcome(await attempt(lambda: method(draft.obj, ctx), self._timeout))
        finally:
            outcome = await save_status(ctx, draft, outcome)
        if finalizer and entry.deleting and outcome is None:
            await draft.remove_finalizer(finalizer)
        return outcome

    async def _warn_if_stranded(self, key: Key, ctx: Context) -> None:
        """Does not finalize it: another deployment may have taken it over."""
        primary = self._workplace.primary
        try:
            live = primary.parse(await ctx.client._read(primary.resource, key, live=True))
        except NotFound:
            return
        except ApiError as error:
            ctx.log.warning(
                "cannot tell if the object was deleted, or left the selector with its finalizer",
                error=describe(error),
            )
            return
        if self._is_held(live) and not primary.selects(live):
            ctx.log.warning(
                "the object left the selector and keeps its finalizer",
                finalizer=self._finalizer,
                selector=str(primary.selector),
                hint="Unless another operator selects it, its deletion will hang. Restore its "
                "labels to have it finalized, or remove the finalizer to skip the cleanup.",
            )

    def _report(self, job: Job[Key], ctx: Context, outcome: Outcome, seconds: float) -> None:
        if not isinstance(outcome, Exception):
            self._failures.pop(job.key, None)
            if self._workplace.log.is_enabled_for(logging.DEBUG):
                ctx.log.debug("pass ended", result=repr(outcome), seconds=round(seconds, 3))
            return
        if self._workplace.primary.store.get(job.key):
            self._failures[job.key] = describe(outcome)
        log_failure(ctx.log, "pass failed", outcome, self._queue._seconds_until(job.key))
