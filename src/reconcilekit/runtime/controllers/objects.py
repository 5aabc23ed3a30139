"""Queues and runs the passes of a Reconciler, one object at a time."""

import collections
import contextlib
import logging
import time
from typing import Any

import anyio

from reconcilekit.api.errors import NotFound
from reconcilekit.cache.entry import Entry
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.failures import as_exception, encodable
from reconcilekit.model.key import Key
from reconcilekit.runtime.authoring.declaration import Declaration
from reconcilekit.runtime.authoring.reconciler import Reconciler
from reconcilekit.runtime.controllers.dispatcher import Dispatcher
from reconcilekit.runtime.controllers.options import Options
from reconcilekit.runtime.controllers.partings import Partings
from reconcilekit.runtime.passes.attempts import (
    Conflicts,
    attempt,
    check_out,
    checked_outcome,
    describe,
    failure_from,
    log_failure,
    newest_entry,
    save_status,
)
from reconcilekit.runtime.passes.context import Context, Workplace
from reconcilekit.runtime.passes.journal import Journal
from reconcilekit.scheduling.agenda import Job
from reconcilekit.scheduling.grouping import by_namespace
from reconcilekit.scheduling.lanes import Cause, Lane
from reconcilekit.scheduling.results import Outcome, Requeue
from reconcilekit.scheduling.scheduler import Scheduler
from reconcilekit.scheduling.survey import Place, Survey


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
        self._queue: Scheduler[Key] = Scheduler(
            workers=options.workers,
            fairness=options.fairness,
            lanes=options.lanes,
            backoff=options.backoff,
            debounce=options.debounce,
        )
        self._territory = workplace.territory
        self._partings = Partings(reconciler, workplace, options.timeout)
        self._unreleased: dict[int, list[Key]] = collections.defaultdict(list)
        self._conflicts = Conflicts()
        self.dispatcher = Dispatcher(self._queue, self._queue, self._run)
        self.journal = Journal(declaration.name, workplace.metrics)
        self.survey = Survey(self._queue._agenda, self._queue._budget)

    def place_of(self, key: Key) -> Place | None:
        return self.survey.place_of(key)

    def slot_of(self, entry: Entry) -> int:
        return self._territory.partition.slot_of(entry)

    def failures(self) -> dict[Key, str]:
        return self._failures

    def add(self, entry: Entry, cause: Cause, lane: Lane, after: float = 0.0) -> None:
        if self._territory.serves(entry):
            group = self._group(entry)
            self._queue.add(entry.key, cause=cause, lane=lane, group=group, after=after)
            if lane is Lane.CHANGE and not after:
                self.journal.changed(entry.key)

    def add_echo(self, entry: Entry, cause: Cause, origin: Job[Any]) -> None:
        if self._territory.serves(entry):
            self._queue._add_echo(entry.key, cause, origin, self._group(entry))

    def reclassify(self, entry: Entry) -> None:
        if self._group_by is not by_namespace:
            self._queue._regroup(entry.key, self._group(entry))

    def gone(self, last: Entry, origin: Job[Any] | None, *, has_moved: bool) -> None:
        self._forget(last.key)
        was_finalized = last.deleting and origin is not None
        if self._territory.serves(last) and self._partings.note(
            last, has_moved=has_moved, was_finalized=was_finalized
        ):
            self.add(last, Cause.DELETE, origin.lane if origin else Lane.CHANGE)

    def follow_move(self, old: Entry, new: Entry) -> None:
        was_ours, is_ours = self._territory.serves(old), self._territory.serves(new)
        if was_ours and not is_ours:
            self.gone(old, None, has_moved=True)
        elif is_ours and not was_ours:
            self.add(new, Cause.UPDATE, Lane.CHANGE)

    def gathering(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def gain(self, entry: Entry, lane: Lane, slots: set[int]) -> None:
        if self.slot_of(entry) in slots:
            self.add(entry, Cause.INITIAL, lane)

    def close_slots(self, slots: set[int]) -> None:
        pending = self._partings.pending
        for entry in self._workplace.primary.store.entries():
            if (slot := self.slot_of(entry)) in slots:
                self._forget(entry.key)
                self._unreleased[slot].append(entry.key)
        for key, parting in list(pending.items()):
            if (slot := self.slot_of(parting.last)) in slots:
                del pending[key]
                self._unreleased[slot].append(key)

    async def release_slots(self, slots: set[int]) -> None:
        if keys := {key for slot in slots for key in self._unreleased.pop(slot, ())}:
            await self._partings.release(sorted(keys))

    def close(self) -> None:
        self._queue.close()

    def is_settled(self) -> bool:
        return self._queue._agenda.is_settled()

    def _forget(self, key: Key) -> None:
        self._queue.forget(key)
        self._failures.pop(key, None)
        self.journal.forget(key)
        self._conflicts.forget(key)

    def _is_ours(self, key: Key) -> bool:
        entry = self._workplace.primary.store.get(key)
        return entry is not None and self._territory.serves(entry)

    def _group(self, entry: Entry) -> str:
        """An object that cannot be grouped waits in `""`, and its pass fails with the reason."""
        try:
            return self._checked_group(entry)
        except BaseException as error:
            as_exception(error)
            return ""

    def _checked_group(self, entry: Entry) -> str:
        if self._group_by is by_namespace:
            return entry.key.namespace
        group: object = self._group_by(decode_metadata(entry.body))
        if not isinstance(group, str):
            raise TypeError(f"Fairness(by=) must give a str, not {type(group).__name__}.")
        return encodable(group)

    async def _run(self, job: Job[Key], scope: anyio.CancelScope) -> None:
        key = job.key
        parting = self._partings.pending.get(key)
        entry = parting.last if parting else self._workplace.primary.store.get(key)
        if entry is None or not self._territory.may_start(slot := self.slot_of(entry)):
            self._queue.finish(job)
            return
        hold = self._territory.hold(slot, key, scope, is_measured=job.cause is not Cause.INITIAL)
        ctx = Context(self._workplace, job, subject=key, hold=hold)
        run = self.journal.begin(key, job.group, {key: job})
        outcome: Outcome = None
        try:
            outcome = await self._pass(key, ctx, slot)
        except BaseException as error:
            outcome = failure_from(error)
        finally:
            self._territory.release(hold)
            outcome = self._conflicts.judge(key, outcome)
            self.journal.end(run, None if scope.cancel_called else {key: outcome}, ctx._warnings)
            if outcome is not None and not self._is_ours(key):
                self._conflicts.forget(key)
            self._queue.finish(job, outcome)
            ctx._close()
        self._report(job, ctx, outcome, hold.began)

    async def _pass(self, key: Key, ctx: Context, slot: int) -> Outcome:
        if key in self._partings.pending:
            await self._partings.settle(key, ctx)
        entry = await newest_entry(ctx, key)
        # With a parting, this is a successor, and has a pass of its own coming after the hook.
        if entry is None or key in self._partings.pending:
            return None
        if self.slot_of(entry) != slot:
            return Requeue(after=0) if self._territory.serves(entry) else None
        finalizer = self._finalizer
        if entry.deleting and not self._partings.is_held(entry):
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

    def _report(self, job: Job[Key], ctx: Context, outcome: Outcome, began: float) -> None:
        if not isinstance(outcome, Exception):
            self._failures.pop(job.key, None)
            if self._workplace.log.is_enabled_for(logging.DEBUG):
                seconds = round(time.monotonic() - began, 3)
                ctx.log.debug("pass ended", result=repr(outcome), seconds=seconds)
            return
        if self._is_ours(job.key):
            self._failures[job.key] = describe(outcome)
        entry = self._workplace.primary.store.get(job.key)
        if entry is None and isinstance(outcome, NotFound):
            ctx.log.info("the object went during its pass", error=describe(outcome))
            return
        wait = self._queue._seconds_until(job.key)
        is_stuck = entry is not None and entry.deleting and self._partings.is_held(entry)
        log_failure(ctx.log, "pass failed", outcome, wait, is_stuck=is_stuck)
