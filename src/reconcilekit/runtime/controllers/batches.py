"""Queues and runs the calls of a BatchReconciler."""

import collections
import contextlib
import random
from collections.abc import Iterable
from typing import Any

import anyio

from reconcilekit.cache.entry import Entry
from reconcilekit.model.failures import as_exception
from reconcilekit.model.key import Key
from reconcilekit.runtime.authoring.batch import BatchReconciler
from reconcilekit.runtime.authoring.declaration import Declaration
from reconcilekit.runtime.controllers.calls import WHOLE_BATCH, BatchCall
from reconcilekit.runtime.controllers.dispatcher import Dispatcher
from reconcilekit.runtime.controllers.options import Options
from reconcilekit.runtime.controllers.record import Record
from reconcilekit.runtime.controllers.roster import NO_BATCH, Roster
from reconcilekit.runtime.passes.attempts import (
    Conflicts,
    call_hook,
    describe,
    failure_from,
    log_failure,
)
from reconcilekit.runtime.passes.context import Context, Workplace
from reconcilekit.runtime.passes.journal import Journal
from reconcilekit.scheduling.agenda import Job
from reconcilekit.scheduling.batching import Batcher, Call
from reconcilekit.scheduling.delays import Backoff
from reconcilekit.scheduling.lanes import Cause, Lane, LanePolicy
from reconcilekit.scheduling.results import Outcome
from reconcilekit.scheduling.scheduler import Scheduler
from reconcilekit.scheduling.survey import Place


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
        self._calls: Scheduler[str] = Scheduler(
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
        self._territory = workplace.territory
        self._slot_of = workplace.territory.partition.slot_of_batch
        self._unreleased: dict[int, set[str]] = collections.defaultdict(set)
        self.dispatcher = Dispatcher(self._calls, self._batcher, self._run)
        self.journal = Journal(declaration.name, workplace.metrics)
        self.survey = self._batcher.survey()

    def place_of(self, key: Key) -> Place | None:
        places = (self.survey.place_of((one, key)) for one in sorted(self._roster.batches_of(key)))
        return next(filter(None, places), None)

    def slot_of(self, entry: Entry) -> int | None:
        placement = self._roster.placements.get(entry.key)
        batch = (
            placement.batch if placement else min(self._roster.batches_of(entry.key), default=None)
        )
        batch = NO_BATCH if batch is None and entry.key in self._unplaceable else batch
        return None if batch is None else self._slot_of(batch)

    def failures(self) -> dict[Key, str]:
        failed = {
            Key("", batch) if key == WHOLE_BATCH else key: error
            for key, errors in self._failed.items()
            for batch, error in errors.items()
        }
        # Every replica fails on those, and one of them should say so.
        return failed | (self._unplaceable if self._territory.serves_batch(NO_BATCH) else {})

    def add(self, entry: Entry, cause: Cause, lane: Lane, after: float = 0.0) -> None:
        for batch in self._place(entry):
            self._batcher.add(batch, entry.key, cause, lane, after)
            if lane is Lane.CHANGE and not after:
                self.journal.changed(entry.key)

    def add_echo(self, entry: Entry, cause: Cause, origin: Job[Any]) -> None:
        for batch in self._place(entry):
            self._batcher.add_echo(batch, entry.key, cause, origin)

    def wake_batch(
        self, batch: str, cause: Cause, lane: Lane, after: float, origin: Job[Any] | None
    ) -> None:
        if not self._territory.serves_batch(batch):
            return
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

    def gone(self, last: Entry, origin: Job[Any] | None, *, has_moved: bool) -> None:
        self._unplaceable.pop(last.key, None)
        self._roster.remove(last.key)
        self._leave_to_others(last.key, None)
        for batch in self._roster.batches_of(last.key):
            self._batcher.add(batch, last.key, Cause.DELETE, origin.lane if origin else Lane.CHANGE)

    def follow_move(self, old: Entry, new: Entry) -> None:
        """An object has no slot of its own here. Its batches have."""

    def gathering(self) -> contextlib.AbstractContextManager[None]:
        return self._batcher.paused()

    def gain(self, entry: Entry, lane: Lane, slots: set[int]) -> None:
        for batch in self._served(self._roster.batches_of(entry.key)):
            if self._slot_of(batch) in slots:
                self._batcher.add(batch, entry.key, Cause.INITIAL, lane)

    def close_slots(self, slots: set[int]) -> None:
        queued = list(self._batcher.agenda.items)
        known = {*self._roster.members, *(batch for batch, _ in queued)} - {NO_BATCH}
        for batch in known:
            if (slot := self._slot_of(batch)) in slots:
                self._unreleased[slot].add(batch)
        for batch, key in queued:
            if not self._territory.serves_batch(batch):
                self._forget(batch, key)
                self._leave_to_others(key, self._workplace.primary.store.get(key))

    async def release_slots(self, slots: set[int]) -> None:
        if batches := sorted(one for slot in slots for one in self._unreleased.pop(slot, ())):
            log = self._workplace.log
            await call_hook(log, self._reconciler, "released", batches, timeout=self._timeout)

    def close(self) -> None:
        self._calls.close()

    def is_settled(self) -> bool:
        return self._batcher.agenda.is_settled()

    def _place(self, entry: Entry) -> set[str]:
        """The batches of ours that the object concerns."""
        self._leave_to_others(entry.key, entry)
        try:
            self._roster.place(entry)
        except BaseException as raised:
            error = as_exception(raised)
            if self._unplaceable.get(entry.key) != describe(error):
                self._unplaceable[entry.key] = describe(error)
                log = self._workplace.log.bind(key=str(entry.key))
                log_failure(log, "cannot find the object's batch", error, None)
            return self._served(self._roster.leavers.get(entry.key, ()))
        self._unplaceable.pop(entry.key, None)
        return self._served(self._roster.batches_of(entry.key))

    def _served(self, batches: Iterable[str]) -> set[str]:
        return set(filter(self._territory.serves_batch, batches))

    def _leave_to_others(self, key: Key, newest: Entry | None) -> None:
        """Of other replicas' removals, keeps only those that the newest state asks for."""
        for batch, last in list(self._roster.leavers.get(key, {}).items()):
            if last is not newest and not self._territory.serves_batch(batch):
                self._roster.left(key, batch, last.uid)

    async def _run(self, call: Call[Key], scope: anyio.CancelScope) -> None:
        slot, first = self._slot_of(call.batch), next(iter(call.jobs.values()))
        if not self._territory.may_start(slot):
            self._batcher.finish(call, {}, failed_whole=False)
            return
        is_measured = first.cause is not Cause.INITIAL
        hold = self._territory.hold(slot, call.batch, scope, is_measured=is_measured)
        ctx = Context(self._workplace, first, subject=call.batch, hold=hold)
        try:
            await self._call(call, ctx, scope)
        finally:
            self._territory.release(hold)
            ctx._close()

    async def _call(self, call: Call[Key], ctx: Context, scope: anyio.CancelScope) -> None:
        run = self.journal.begin(call.batch, call.batch, call.jobs)
        running = BatchCall(call, ctx, self._roster, self._record, self.reclassify)
        try:
            await running.run(self._reconciler, self._timeout)
        except BaseException as raised:
            running.fail(failure_from(raised))
        finally:
            others = {k for k, outcome in running.outcomes.items() if outcome is not None}
            outcomes = {
                key: self._conflicts.judge((call.batch, key), running.outcomes.get(key))
                for key in (*call.jobs, *sorted(others - call.jobs.keys()))
            }
            self.journal.end(run, None if scope.cancel_called else outcomes, ctx._warnings)
            # A conflict that is only requeued has not failed the call.
            has_failed = any(outcome is running.error for outcome in outcomes.values())
            error = running.error if has_failed else None
            self._batcher.finish(call, outcomes, failed_whole=error is not None)
        if error is not None:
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
        self.journal.forget(key)
        errors = self._failed.pop(key, {})
        errors.pop(batch, None)
        if errors:
            self._failed[key] = errors

    def _report(
        self, ctx: Context, batch: str, key: Key, outcome: Outcome, *, is_logged: bool
    ) -> None:
        errors = self._failed.pop(key, {})
        errors.pop(batch, None)
        has_left = key != WHOLE_BATCH and batch not in self._roster.batches_of(key)
        if has_left or not self._territory.serves_batch(batch):
            self._forget(batch, key)
        elif isinstance(outcome, Exception):
            errors[batch] = describe(outcome)
            if not is_logged:
                wait = self._batcher.seconds_until(batch, key)
                log_failure(ctx.log.bind(key=str(key), batch=batch), "pass failed", outcome, wait)
        if errors:
            self._failed[key] = errors
