"""Queues and runs the calls of a BatchReconciler."""

import random
from typing import Any

import anyio

from reconcilekit.cache.entry import Entry
from reconcilekit.model.key import Key
from reconcilekit.runtime.batch import BatchReconciler
from reconcilekit.runtime.calls import WHOLE_BATCH, BatchCall
from reconcilekit.runtime.context import Context, Workplace
from reconcilekit.runtime.declaration import Declaration
from reconcilekit.runtime.options import Options
from reconcilekit.runtime.passes import Conflicts, describe, log_failure
from reconcilekit.runtime.record import Record
from reconcilekit.runtime.roster import Roster
from reconcilekit.scheduling.agenda import Job
from reconcilekit.scheduling.batching import Batcher, Call
from reconcilekit.scheduling.delays import Backoff
from reconcilekit.scheduling.lanes import Cause, Lane, LanePolicy
from reconcilekit.scheduling.results import Outcome
from reconcilekit.scheduling.workqueue import Workqueue


class BatchWork:
    def __init__(
        self,
        reconciler: BatchReconciler[Any],
        declaration: Declaration,
        workplace: Workplace,
        options: Options,
    ) -> None:
        self._reconciler = reconciler
        self._workplace = workplace
        self._timeout = options.timeout
        finalizer = declaration.finalizer
        self._record = Record(finalizer, workplace.scope) if finalizer else None
        self._roster = Roster(declaration.codec, reconciler.batch_key, self._record)
        self._calls: Workqueue[str] = Workqueue(
            workers=options.workers, fairness=options.fairness, lanes=options.lanes
        )
        self._batcher: Batcher[Key] = Batcher(
            self._calls,
            limit=reconciler.batch_limit,
            window=reconciler.batch_window,
            lanes=options.lanes or LanePolicy(),
            backoff=options.backoff or Backoff(),
            debounce=options.debounce,
            rng=random.Random(),
        )
        self._failed: dict[Key, dict[str, str]] = {}
        self._unplaceable: dict[Key, str] = {}
        self._conflicts = Conflicts()

    def failures(self) -> dict[Key, str]:
        failed = {
            Key("", batch) if key == WHOLE_BATCH else key: error
            for key, errors in self._failed.items()
            for batch, error in errors.items()
        }
        return failed | self._unplaceable

    def add(self, entry: Entry, cause: Cause, lane: Lane, after: float = 0.0) -> None:
        for batch in self._place(entry):
            self._batcher.add(batch, entry.key, cause, lane, after)

    def add_echo(self, entry: Entry, cause: Cause, origin: Job[Any]) -> None:
        for batch in self._place(entry):
            self._batcher.add_echo(batch, entry.key, cause, origin)

    def wake_batch(
        self, batch: str, cause: Cause, lane: Lane, after: float, origin: Job[Any] | None
    ) -> None:
        for key in (WHOLE_BATCH, *sorted(self._roster.members.get(batch, ()))):
            if origin:
                self._batcher.add_echo(batch, key, cause, origin)
            else:
                self._batcher.add(batch, key, cause, lane, after)

    def reclassify(self, entry: Entry) -> None:
        """No predicate may hide a move."""
        before = self._roster.placements.get(entry.key)
        self._place(entry)
        after = self._roster.placements.get(entry.key)
        if (before and before.batch) != (after and after.batch):
            self.add(entry, Cause.UPDATE, Lane.CHANGE)

    def gone(self, last: Entry, origin: Job[Any] | None) -> None:
        self._unplaceable.pop(last.key, None)
        self._roster.remove(last.key)
        for batch in self._roster.batches_of(last.key):
            self._batcher.add(batch, last.key, Cause.DELETE, origin.lane if origin else Lane.CHANGE)

    async def dispatch(self) -> None:
        async with anyio.create_task_group() as calls:
            while call := await self._calls._next(self._batcher):
                calls.start_soon(self._run, call)

    def close(self) -> None:
        self._calls.close()

    def is_settled(self) -> bool:
        return self._batcher.agenda.is_settled()

    def _place(self, entry: Entry) -> set[str]:
        """The batches that the object concerns."""
        try:
            self._roster.place(entry)
        except Exception as error:
            if self._unplaceable.get(entry.key) != describe(error):
                self._unplaceable[entry.key] = describe(error)
                log = self._workplace.log.bind(key=str(entry.key))
                log_failure(log, "cannot find the object's batch", error, None)
            return set(self._roster.leavers.get(entry.key, ()))
        self._unplaceable.pop(entry.key, None)
        return self._roster.batches_of(entry.key)

    async def _run(self, call: Call[Key]) -> None:
        ctx = Context(self._workplace, next(iter(call.jobs.values())), subject=call.batch)
        running = BatchCall(call, ctx, self._roster, self._record, self.reclassify)
        try:
            await running.run(self._reconciler, self._timeout)
        finally:
            others = {k for k, outcome in running.outcomes.items() if outcome is not None}
            outcomes = {
                key: self._conflicts.judge((call.batch, key), running.outcomes.get(key))
                for key in (*call.jobs, *sorted(others - call.jobs.keys()))
            }
            # A conflict that is only requeued has not failed the call.
            error = running.error if running.error in outcomes.values() else None
            self._batcher.finish(call, outcomes, failed_whole=error is not None)
        if error:
            wait = self._batcher.seconds_until(call.batch, next(iter(call.jobs)))
            log_failure(ctx.log.bind(objects=len(call.jobs)), "call failed", error, wait)
        for key, outcome in outcomes.items():
            if key in call.jobs:
                self._report(ctx, call.batch, key, outcome, is_logged=outcome is error)
            elif isinstance(outcome, Exception):
                # Every call may say the same of a member that is not due.
                is_known = self._failed.get(key, {}).get(call.batch) == describe(outcome)
                self._report(ctx, call.batch, key, outcome, is_logged=is_known)

    def _forget(self, batch: str, key: Key) -> None:
        self._batcher.forget(batch, key)
        self._conflicts.forget((batch, key))

    def _report(
        self, ctx: Context, batch: str, key: Key, outcome: Outcome, *, is_logged: bool
    ) -> None:
        errors = self._failed.pop(key, {})
        errors.pop(batch, None)
        if key != WHOLE_BATCH and batch not in self._roster.batches_of(key):
            self._forget(batch, key)
        elif isinstance(outcome, Exception):
            errors[batch] = describe(outcome)
            if not is_logged:
                wait = self._batcher.seconds_until(batch, key)
                log_failure(ctx.log.bind(key=str(key), batch=batch), "pass failed", outcome, wait)
        if errors:
            self._failed[key] = errors
