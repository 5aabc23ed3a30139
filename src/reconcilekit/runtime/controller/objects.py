"""Queues and runs the passes of a Reconciler, one object at a time."""

import collections
import contextlib
from collections.abc import Awaitable
from typing import Any, cast

import anyio

from reconcilekit.cache.store import Entry
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.errors import DecodeError, as_exception, encodable
from reconcilekit.model.key import Key
from reconcilekit.runtime.controller.controller import Controller, ControllerSpec, Watched
from reconcilekit.runtime.controller.source import Origin, Source
from reconcilekit.runtime.controller.tombstones import Tombstones
from reconcilekit.runtime.passes.children.ownership import Ownership, is_orphaning
from reconcilekit.runtime.passes.children.prune import (
    delete_marked_children,
    orphan_marked_children,
)
from reconcilekit.runtime.passes.context import Context
from reconcilekit.runtime.passes.deps import ControllerDeps, Request
from reconcilekit.runtime.passes.lifecycle import (
    ActivePass,
    Dispatcher,
    PassLifecycle,
    Slots,
    attempt,
    checked_outcome,
)
from reconcilekit.runtime.passes.working_copy import WorkingCopy, newest_entry
from reconcilekit.runtime.reconciler.base import Reconciler
from reconcilekit.scheduling.fairness import by_cluster, by_namespace
from reconcilekit.scheduling.key_queue import ActiveJob
from reconcilekit.scheduling.policy import Cause, Lane, Outcome, Requeue, TerminalError
from reconcilekit.scheduling.stats import KeyStatus, QueueStats


class ObjectController(Controller):
    """The controller of a `Reconciler`. Its queue holds a request for each object."""

    def __init__(self, spec: ControllerSpec, lifecycle: PassLifecycle) -> None:
        super().__init__(spec, lifecycle, backoff=spec.backoff, debounce=spec.debounce)
        self.dispatcher = Dispatcher(self.queue, self.queue, self._run_pass)
        self.stats = QueueStats(self.queue.key_queue, self.queue.arbiter)

    def forget(self, subject: Request, request: Request) -> None:
        self.queue.forget(request)
        self.lifecycle.forget(subject, request)

    def requeue(
        self, subject: Request, request: Request, cause: Cause, lane: Lane, group: str
    ) -> None:
        self.queue.add(request, cause, lane, group, 0.0)

    def _new_source(self, deps: ControllerDeps, watched: Watched, slots: Slots) -> Source:
        return Source(deps, self.spec.declaration, ObjectRunner(self, deps, slots), watched)

    def _run_pass(self, work: ActiveJob[Request], scope: anyio.CancelScope) -> Awaitable[None]:
        source = self.sources.get(work.key.cluster)
        return self.lifecycle.run(source.steps, work, scope) if source else self._drop(work)

    async def _drop(self, work: ActiveJob[Request]) -> None:
        """Its cluster has left the fleet, or gone to another replica."""
        self.queue.finish(work)


class ObjectRunner:
    """Queues the objects of one cluster, and runs `reconcile` or `finalize` on each."""

    def __init__(self, controller: ObjectController, deps: ControllerDeps, slots: Slots) -> None:
        self._controller = controller
        self._spec = spec = controller.spec
        self._reconciler = cast(Reconciler[Any], spec.reconciler)
        self._queue = controller.queue
        self._slots = slots
        self._deps = deps
        self._cluster, self._store = deps.cluster.name, deps.primary.store
        self._tombstones = Tombstones(spec, deps)
        self._fleet = deps.fleet if spec.declaration.fleet_children else None
        self._owns_anywhere = bool(self._fleet) or any(
            one.is_anywhere for one in deps.owned.values()
        )
        # The garbage collector takes its `orphan` finalizer off at once, perhaps before our pass.
        self._orphaning: set[Key] = set()
        self._unreleased: dict[int, list[Key]] = collections.defaultdict(list)

    def add(
        self,
        entry: Entry,
        cause: Cause,
        lane: Lane,
        after: float = 0.0,
        origin: Origin = None,
        is_fan_out: bool = False,
    ) -> None:
        if not self._serves(entry) or self._spec.only not in (None, entry.key):
            return
        request = Request(self._cluster, entry.key)
        if origin:
            self._queue.add_echo(request, cause, origin, self._group(entry), is_fan_out)
            self._controller.lifecycle.woken(request, origin)
            return
        self._queue.add(request, cause, lane, self._group(entry), after, is_fan_out)
        if lane is Lane.CHANGE and not after:
            self._controller.lifecycle.changed(request)

    def on_update(self, old: Entry, new: Entry) -> None:
        if self._owns_anywhere and (is_orphaning(new) or is_orphaning(old)):
            self._orphaning.add(new.key)
        if not self._slots.is_sharded:
            return
        was_ours, is_ours = self._serves(old), self._serves(new)
        if was_ours and not is_ours:
            self.on_delete(old, None, has_moved=True)
        elif is_ours and not was_ours:
            self.add(new, Cause.UPDATE, Lane.CHANGE)

    def reclassify(self, entry: Entry) -> None:
        if self._controller.group_by is not by_namespace:
            self._queue.regroup(Request(self._cluster, entry.key), self._group(entry))

    def on_delete(self, last: Entry, origin: Origin, *, has_moved: bool) -> None:
        self._forget(last.key)
        self._orphaning.discard(last.key)
        was_finalized = last.deleting and origin is not None
        if self._serves(last) and self._tombstones.add(
            last, has_moved=has_moved, was_finalized=was_finalized
        ):
            self.add(last, Cause.DELETE, origin.lane if origin else Lane.CHANGE)
            if origin:
                self._controller.lifecycle.woken(Request(self._cluster, last.key), origin)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def add_if_in(self, slots: set[int], entry: Entry, lane: Lane) -> None:
        if self.slot_of(entry) in slots:
            self.add(entry, Cause.INITIAL, lane)

    def close_slots(self, slots: set[int]) -> None:
        for entry in self._store.entries():
            if (slot := self.slot_of(entry)) in slots:
                self._forget(entry.key)
                self._unreleased[slot].append(entry.key)
        for key, tombstone in list(self._tombstones.pending.items()):
            if (slot := self.slot_of(tombstone.last)) in slots:
                del self._tombstones.pending[key]
                self._unreleased[slot].append(key)

    async def release_slots(self, slots: set[int]) -> None:
        if keys := {key for slot in slots for key in self._unreleased.pop(slot, ())}:
            await self._tombstones.call_released(sorted(keys))

    def slot_of(self, entry: Entry) -> int:
        return self._slots.slot_of(entry)

    def subjects_of(self, key: Key) -> list[Request]:
        return [Request(self._cluster, key)]

    def status_of(self, key: Key) -> KeyStatus | None:
        return self._controller.stats.status_of(Request(self._cluster, key))

    def errors(self) -> dict[Request, str]:
        return {}

    def begin(self, job: ActiveJob[Request], scope: anyio.CancelScope) -> ActivePass | None:
        request = job.key
        tombstone = self._tombstones.pending.get(request.key)
        entry = tombstone.last if tombstone else self._store.get(request.key)
        if entry is None:
            return None
        slot = self._slots.slot_of(entry)
        return ActivePass(self._deps, request, {request: job}, job, job.group, slot, scope)

    async def run(self, job: ActiveJob[Request], active: ActivePass) -> None:
        key, ctx, finalizer = job.key.key, Context(active), self._spec.declaration.finalizer
        if key in self._tombstones.pending:
            await self._tombstones.call_hook(key, active, ctx)
        entry = await newest_entry(active, key)
        # After a new tombstone, the next pass calls its hook and then sees any object of this name.
        if entry is None or key in self._tombstones.pending:
            return
        if self._slots.slot_of(entry) != active.slot:
            active.outcomes[job.key] = Requeue(after=0) if self._serves(entry) else None
            return
        if entry.deleting and not self._tombstones.has_our_finalizer(entry):
            return
        if not job.group and self._controller.group_by is not by_namespace:
            self._checked_group(entry)
        try:
            copy: WorkingCopy[Any] = WorkingCopy(active, entry, job, self._has_moved)
        except DecodeError as error:
            raise TerminalError(str(error)) from None
        if finalizer and not (copy.has_finalizer(finalizer) or await copy.add_finalizer(finalizer)):
            return
        if self._owns_anywhere and (put_off := await self._prepare_marked_children(active, copy)):
            active.outcomes[job.key] = put_off
            return
        method = self._reconciler.finalize if entry.deleting else self._reconciler.reconcile
        outcome: Outcome = None
        try:
            outcome = checked_outcome(
                await attempt(lambda: method(copy.obj, ctx), self._spec.timeout)
            )
        finally:
            outcome = await copy.save_at_end(outcome)
        if outcome is not None:
            active.outcomes[job.key] = outcome
        elif finalizer and entry.deleting:
            await self._end_marked_children(active, copy)
            await copy.remove_finalizer(finalizer)

    def _orphans_marked_children(self, entry: Entry) -> bool:
        return self._owns_anywhere and (is_orphaning(entry) or entry.key in self._orphaning)

    async def _prepare_marked_children(
        self, active: ActivePass, copy: WorkingCopy[Any]
    ) -> Requeue | None:
        orphans = self._orphans_marked_children(copy.entry)
        if orphans:  # Now: nothing would tell of it after a restart.
            await orphan_marked_children(Ownership(active, copy.entry))
        if self._fleet:
            return await self._fleet(active).prepare(copy, is_orphaning=orphans)
        return None

    async def _end_marked_children(self, active: ActivePass, copy: WorkingCopy[Any]) -> None:
        ownership, orphans = (
            Ownership(active, copy.entry),
            self._orphans_marked_children(copy.entry),
        )
        if orphans:  # `finalize` may have applied more.
            await orphan_marked_children(ownership)
        elif self._owns_anywhere:
            await delete_marked_children(ownership)
        if self._fleet:
            await self._fleet(active).end_children(copy, is_orphaning=orphans)

    def finish(self, job: ActiveJob[Request], active: ActivePass | None) -> None:
        self._queue.finish(job, active.results.get(job.key) if active else None)

    def is_ours(self, active: ActivePass, request: Request) -> bool:
        entry = self._store.get(request.key)
        return entry is not None and self._serves(entry)

    def retry_in(self, active: ActivePass, request: Request) -> float | None:
        return self._queue.key_queue.seconds_until(request, self._queue.clock())

    def _serves(self, entry: Entry) -> bool:
        return self._slots.serves(self._slots.slot_of(entry))

    def _has_moved(self, given: Entry, newer: Entry) -> bool:
        return not self._serves(newer) and self.slot_of(newer) != self.slot_of(given)

    def _forget(self, key: Key) -> None:
        request = Request(self._cluster, key)
        self._controller.forget(request, request)

    def _group(self, entry: Entry) -> str:
        """An object that cannot be grouped waits in `""`, and its pass fails with the reason."""
        if self._controller.group_by is by_namespace:
            return entry.key.namespace
        try:
            return self._checked_group(entry)
        except BaseException as error:
            as_exception(error)
            return ""

    def _checked_group(self, entry: Entry) -> str:
        if self._cluster and self._controller.group_by is by_cluster:
            return self._cluster
        group: object = self._controller.group_by(decode_metadata(entry.body))
        if not isinstance(group, str):
            raise TypeError(f"Fairness(by=) must give a str, not {type(group).__name__}.")
        return encodable(group)
