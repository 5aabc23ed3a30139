"""Queues and runs the calls of a BatchReconciler."""

import collections
import contextlib
import random
from collections.abc import Awaitable
from typing import Any, cast

import anyio

from reconcilekit.cache.store import Entry
from reconcilekit.model.errors import as_exception, encodable
from reconcilekit.model.key import Key
from reconcilekit.runtime.batch.call import WHOLE_BATCH, BatchCall
from reconcilekit.runtime.batch.membership import NO_BATCH, BatchAnnotation, BatchMembership
from reconcilekit.runtime.controller.controller import (
    Controller,
    ControllerSpec,
    Watched,
    call_released,
)
from reconcilekit.runtime.controller.source import Origin, Source
from reconcilekit.runtime.passes.deps import ControllerDeps, Request
from reconcilekit.runtime.passes.failures import (
    describe_error,
    log_failure,
)
from reconcilekit.runtime.passes.lifecycle import (
    ActivePass,
    Dispatcher,
    PassLifecycle,
    Slots,
)
from reconcilekit.runtime.reconciler.base import BatchReconciler
from reconcilekit.scheduling.batching import Batcher, Call
from reconcilekit.scheduling.key_queue import ActiveJob
from reconcilekit.scheduling.policy import (
    Backoff,
    Cause,
    Lane,
)
from reconcilekit.scheduling.priority_queue import SCOPE_END
from reconcilekit.scheduling.stats import KeyStatus


class BatchController(Controller):
    """The controller of a `BatchReconciler`. Its queue holds calls, which a `Batcher` fills."""

    # A call that lacked some members could remove them from the shared thing.
    needs_all_objects = True

    def __init__(self, spec: ControllerSpec, lifecycle: PassLifecycle) -> None:
        super().__init__(spec, lifecycle)
        reconciler = cast(BatchReconciler[Any], self.spec.reconciler)
        self.batcher: Batcher[Request] = Batcher(
            self.queue,
            limit=reconciler.batch_limit,
            window=reconciler.batch_window,
            lanes=self.queue.policy,
            backoff=self.spec.backoff or Backoff(),
            debounce=self.spec.debounce,
            rng=random.Random(),
        )
        self.dispatcher = Dispatcher(self.queue, self.batcher, self._run_pass)
        self.stats = self.batcher.stats()

    def forget(self, subject: Request, request: Request) -> None:
        self.batcher.forget(_queue_name(request.cluster, subject.key.name), request)
        self.lifecycle.forget(subject, request)

    def requeue(
        self, subject: Request, request: Request, cause: Cause, lane: Lane, group: str
    ) -> None:
        self.batcher.add(_queue_name(request.cluster, subject.key.name), request, cause, lane)

    def _new_source(self, deps: ControllerDeps, watched: Watched, slots: Slots) -> Source:
        return BatchSource(deps, self.spec.declaration, BatchRunner(self, deps, slots), watched)

    def _run_pass(self, work: Call[Request], scope: anyio.CancelScope) -> Awaitable[None]:
        source = self.sources.get(next(iter(work.jobs)).cluster)
        return self.lifecycle.run(source.steps, work, scope) if source else self._drop(work)

    async def _drop(self, work: Call[Request]) -> None:
        """Its cluster has left the fleet, or gone to another replica."""
        self.batcher.finish(work, {}, failed_whole=False)


class BatchSource(Source):
    """A source for which a watch or `enqueue` can also give a batch key, as a `str`."""

    runner: "BatchRunner"

    def _checked(self, key: object) -> Any:
        return encodable(key) if isinstance(key, str) else super()._checked(key)

    def _wake(
        self,
        key: Key | str,
        cause: Cause,
        origin: Origin,
        after: float = 0.0,
        is_fan_out: bool = False,
    ) -> None:
        if isinstance(key, Key):
            super()._wake(key, cause, origin, after, is_fan_out)
        elif self._open:
            self.runner.add_batch(key, cause, Lane.CHANGE, after, origin)

    def _request(self, key: Key | str, cause: Cause, lane: Lane, after: float = 0.0) -> None:
        if isinstance(key, Key):
            super()._request(key, cause, lane, after)
        else:
            cause = Cause.WATCH if cause is Cause.INITIAL else cause  # A batch is never listed.
            self.runner.add_batch(key, cause, lane, after, None)

    def _fight_delay(self, fought_over: str, key: Key) -> float:
        return self.fights.delay(fought_over, None)

    def _object_of(self, job: ActiveJob[tuple[str, Request]]) -> Key:
        return job.key[1].key

    def _is_ready_for(self, target: object) -> bool:
        """A batch may have no members to bring it back, so its request waits for its slot."""
        return not isinstance(target, str) or self.runner.serves(target)

    def _may_open(self, synced: int) -> bool:
        """The first call waits for every namespace."""
        is_whole = bool(self._open) or synced == len(self._primary.scope.stays)
        return is_whole and super()._may_open(synced)


class BatchRunner:
    """Sorts the objects of one cluster into batches, and runs a call for each batch that is due."""

    def __init__(self, controller: BatchController, deps: ControllerDeps, slots: Slots) -> None:
        self._controller = controller
        self._spec = spec = controller.spec
        self._reconciler = cast(BatchReconciler[Any], spec.reconciler)
        self._batcher = controller.batcher
        self._slots = slots
        self._deps = deps
        self._cluster = deps.cluster.name
        finalizer = spec.declaration.finalizer
        self._annotation = BatchAnnotation(finalizer, deps.scope) if finalizer else None
        self._membership = BatchMembership(deps.codec, self._reconciler.batch_key, self._annotation)
        # The error of each object whose batch cannot be found.
        self._unplaceable: dict[Key, str] = {}
        self._unreleased: dict[int, set[str]] = collections.defaultdict(set)

    def serves(self, batch: str) -> bool:
        return self._slots.serves(self._slots.slot_of_batch(batch))

    def has_members(self, batch: str) -> bool:
        return bool(self._membership.members.get(batch))

    def add(
        self,
        entry: Entry,
        cause: Cause,
        lane: Lane,
        after: float = 0.0,
        origin: Origin = None,
        is_fan_out: bool = False,
    ) -> None:
        for batch in self._place(entry):
            self._add(batch, entry.key, cause, lane, after, origin)
            if lane is Lane.CHANGE and not (after or origin):
                self._controller.lifecycle.changed(Request(self._cluster, entry.key))

    def add_batch(self, batch: str, cause: Cause, lane: Lane, after: float, origin: Origin) -> None:
        if batch != NO_BATCH and self.serves(batch):
            for key in (WHOLE_BATCH, *sorted(self._membership.members.get(batch, ()))):
                self._add(batch, key, cause, lane, after, origin)

    def on_update(self, old: Entry, new: Entry) -> None:
        """An object has no slot of its own here. Its batches have."""

    def reclassify(self, entry: Entry) -> None:
        """No predicate may hide a move to another batch."""
        before = self._membership.placements.get(entry.key)
        self._place(entry)
        after = self._membership.placements.get(entry.key)
        if (before and before.batch) != (after and after.batch):
            self.add(entry, Cause.UPDATE, Lane.CHANGE)

    def on_delete(self, last: Entry, origin: Origin, *, has_moved: bool) -> None:
        self._unplaceable.pop(last.key, None)
        self._membership.remove(last.key)
        self._drop_others_removals(last.key, None)
        for batch in self._membership.batches_of(last.key):
            self._add(batch, last.key, Cause.DELETE, origin.lane if origin else Lane.CHANGE)
            if origin:
                self._controller.lifecycle.woken(Request(self._cluster, last.key), origin)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self._batcher.paused()

    def add_if_in(self, slots: set[int], entry: Entry, lane: Lane) -> None:
        for batch in filter(self.serves, self._membership.batches_of(entry.key)):
            if self._slots.slot_of_batch(batch) in slots:
                self._add(batch, entry.key, Cause.INITIAL, lane)

    def close_slots(self, slots: set[int]) -> None:
        items = [item for item in self._batcher.key_queue.items if item[1].cluster == self._cluster]
        queued = [(_subject(name, self._cluster), request) for name, request in items]
        for batch in {*self._membership.members, *(one.key.name for one, _ in queued)} - {NO_BATCH}:
            if (slot := self._slots.slot_of_batch(batch)) in slots:
                self._unreleased[slot].add(batch)
        for subject, request in queued:
            if not self.serves(subject.key.name):
                self._controller.forget(subject, request)
                self._drop_others_removals(request.key, self._deps.primary.store.get(request.key))

    async def release_slots(self, slots: set[int]) -> None:
        if batches := sorted(one for slot in slots for one in self._unreleased.pop(slot, ())):
            await call_released(self._spec, self._deps, batches)

    def slot_of(self, entry: Entry) -> int | None:
        placement, key = self._membership.placements.get(entry.key), entry.key
        fallback = NO_BATCH if key in self._unplaceable else None
        batch = (
            placement.batch
            if placement
            else min(self._membership.batches_of(key), default=fallback)
        )
        return None if batch is None else self._slots.slot_of_batch(batch)

    def subjects_of(self, key: Key) -> list[Request]:
        batches = self._membership.batches_of(key)
        return [Request(self._cluster, Key("", batch)) for batch in batches]

    def status_of(self, key: Key) -> KeyStatus | None:
        request, status_of = Request(self._cluster, key), self._controller.stats.status_of
        names = [
            _queue_name(self._cluster, one) for one in sorted(self._membership.batches_of(key))
        ]
        return next(filter(None, (status_of((name, request)) for name in names)), None)

    def errors(self) -> dict[Request, str]:
        # Every replica fails on these, and one of them should say so.
        errors = self._unplaceable if self.serves(NO_BATCH) else {}
        return {Request(self._cluster, key): error for key, error in errors.items()}

    def begin(self, call: Call[Request], scope: anyio.CancelScope) -> ActivePass:
        subject, first = _subject(call.batch, self._cluster), next(iter(call.jobs.values()))
        slot = self._slots.slot_of_batch(subject.key.name)
        return ActivePass(self._deps, subject, call.jobs, first, call.batch, slot, scope, True)

    async def run(self, call: Call[Request], active: ActivePass) -> None:
        running = BatchCall(active, self._membership, self._annotation, self.reclassify)
        try:
            await running.run(self._reconciler, self._spec.timeout)
        finally:
            active.outcomes = {
                Request(self._cluster, key): one for key, one in running.outcomes.items()
            }

    def finish(self, call: Call[Request], active: ActivePass | None) -> None:
        results, error = (active.results, active.error) if active else ({}, None)
        # A conflict that is only requeued has not failed the call.
        has_failed = error is not None and any(result is error for result in results.values())
        self._batcher.finish(call, results, failed_whole=has_failed)
        for request in {*call.jobs, *results} if active else ():
            if active and not self.is_ours(active, request):
                self._controller.forget(active.subject, request)

    def is_ours(self, active: ActivePass, request: Request) -> bool:
        batch, key = active.subject.key.name, request.key
        is_member = key == WHOLE_BATCH or batch in self._membership.batches_of(key)
        return is_member and self.serves(batch)

    def retry_in(self, active: ActivePass, request: Request) -> float | None:
        return self._batcher.seconds_until(active.group, request)

    def _add(
        self,
        batch: str,
        key: Key,
        cause: Cause,
        lane: Lane,
        after: float = 0.0,
        origin: Origin = None,
    ) -> None:
        if self._spec.only not in (None, key):
            return
        name, request = _queue_name(self._cluster, batch), Request(self._cluster, key)
        if origin:
            self._batcher.add_echo(name, request, cause, origin)
            woken = _subject(name, self._cluster) if key == WHOLE_BATCH else request
            self._controller.lifecycle.woken(woken, origin)
        else:
            self._batcher.add(name, request, cause, lane, after)

    def _place(self, entry: Entry) -> set[str]:
        """Updates the object's membership, and returns the batches of ours that it concerns."""
        self._drop_others_removals(entry.key, entry)
        try:
            self._membership.place(entry)
        except BaseException as raised:
            error = as_exception(raised)
            if self._unplaceable.get(entry.key) != describe_error(error):
                self._unplaceable[entry.key] = describe_error(error)
                log = self._deps.log.bind(key=str(entry.key))
                log_failure(log, "cannot find the object's batch", error, None)
            return set(filter(self.serves, self._membership.pending_removals.get(entry.key, ())))
        self._unplaceable.pop(entry.key, None)
        return set(filter(self.serves, self._membership.batches_of(entry.key)))

    def _drop_others_removals(self, key: Key, newest: Entry | None) -> None:
        """Forgets pending removals from others' batches, except those of the newest state."""
        for batch, last in list(self._membership.pending_removals.get(key, {}).items()):
            if last is not newest and not self.serves(batch):
                self._membership.left(key, batch, last.uid)


def _queue_name(cluster: str, batch: str) -> str:
    """Batches are per cluster. At home, the queue and the quotas know one by its key alone."""
    return cluster + SCOPE_END + batch if cluster else batch


def _subject(queue_name: str, cluster: str) -> Request:
    return Request(cluster, Key("", queue_name.removeprefix(_queue_name(cluster, ""))))
