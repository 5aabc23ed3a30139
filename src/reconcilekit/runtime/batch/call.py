"""One call of a BatchReconciler: finalizers before it, statuses and removals after."""

import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import anyio

from reconcilekit.api.errors import KindNotServed, NotFound
from reconcilekit.cache.store import Entry
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.errors import as_exception, text_of
from reconcilekit.model.key import Key
from reconcilekit.runtime.batch.membership import NO_BATCH, BatchAnnotation, BatchMembership
from reconcilekit.runtime.passes.context import Context
from reconcilekit.runtime.passes.failures import ChildTerminating, UnattributedError
from reconcilekit.runtime.passes.lifecycle import ActivePass, attempt, checked_outcome, failure_from
from reconcilekit.runtime.passes.working_copy import ObjectWriter, WorkingCopy, newest_entry
from reconcilekit.runtime.reconciler.base import Batch, BatchReconciler
from reconcilekit.scheduling.policy import Outcome, Requeue, TerminalError

# The key under which a batch itself is queued, since it can be woken while it has no members.
WHOLE_BATCH = Key("", "")
_WRITES_AT_ONCE = 16


class BatchCall:
    """One call of `reconcile_batch`, with the writes that go before and after it."""

    def __init__(
        self,
        active: ActivePass,
        membership: BatchMembership,
        annotation: BatchAnnotation | None,
        reclassify: Callable[[Entry], None],
    ) -> None:
        self.outcomes: dict[Key, Outcome] = {}
        self._active = active
        self._name = active.subject.key.name
        self._jobs = {request.key: job for request, job in active.jobs.items()}
        self._membership = membership
        self._annotation = annotation
        self._reclassify = reclassify
        self._primary = active.deps.primary
        self._copies: dict[Key, WorkingCopy[Any]] = {}
        self._removed: dict[Key, WorkingCopy[Any]] = {}
        self._members: dict[Key, Entry] = {}
        # Left out of the call: nothing would clean up what it made for them.
        self._without_finalizer: set[Key] = set()

    async def run(self, reconciler: BatchReconciler[Any], timeout: float | None) -> None:
        await self._prepare()
        batch = self._gather()
        has_work = batch.due or batch.removed or WHOLE_BATCH in self._jobs
        try:
            if has_work and batch.key != NO_BATCH:
                self._note(
                    await attempt(
                        lambda: reconciler.reconcile_batch(batch, Context(self._active)), timeout
                    )
                )
        finally:
            await self._save_statuses()
        done = [key for key in self._removed if self.outcomes.get(key) is None]
        await self._for_each(done, self._finish_removal)

    async def _prepare(self) -> None:
        stale = [key for key in self._jobs if key in self._primary.store.stale_keys]
        await self._for_each(stale, functools.partial(newest_entry, self._active))
        # Every member, due or not, is about to be shown to the call. More may come meanwhile.
        tried: set[Key] = set()
        while annotation := self._annotation:
            fresh = self._membership.members.get(self._name, set()) - tried
            if not fresh:
                return
            tried |= fresh
            await self._for_each(fresh, functools.partial(self._add_finalizer, annotation))

    async def _add_finalizer(self, annotation: BatchAnnotation, key: Key) -> None:
        batch, entry = self._name, self._primary.store.get(key)
        if entry and not annotation.covers(decode_metadata(entry.body), batch):
            writer = ObjectWriter(self._active, entry, self._jobs.get(key))
            try:
                await writer.rebase_metadata(
                    lambda metadata: annotation.patch_to_join(metadata, batch)
                )
            finally:
                known = decode_metadata(writer.body)
                if annotation.finalizer not in known.finalizers and not annotation.batches(known):
                    self._without_finalizer.add(key)

    def _gather(self) -> Batch[Any]:
        """Builds the user's `Batch`. It never awaits, so that its lists agree with each other."""
        name, membership = self._name, self._membership
        for key in list(membership.members.get(name, ())):
            # Our own last writes may be ahead of the watch.
            if newest := self._primary.store.get(key):
                self._reclassify(newest)
        members = self._members = {
            key: membership.placements[key].entry
            for key in sorted(membership.members.get(name, set()) - self._without_finalizer)
        }
        unreadable = {key for key, batch in membership.unreadable.items() if batch == name}

        def check_out(key: Key, entry: Entry, copies: dict[Key, WorkingCopy[Any]]) -> bool:
            """A validator can refuse a state that it took before. That fails only its object."""
            try:
                if key not in copies and key not in unreadable:
                    copies[key] = WorkingCopy(self._active, entry, self._jobs.get(key))
            except BaseException as error:
                self.outcomes[key] = as_exception(error)
                if key in members:
                    unreadable.add(key)
                    batch.unreadable[:] = sorted(unreadable)
            return key in copies

        def read(keys: Iterable[Key]) -> list[Any]:
            copies = self._copies
            return [copies[key].obj for key in keys if check_out(key, members[key], copies)]

        batch: Batch[Any] = Batch(
            key=name,
            due=[],
            removed=[],
            members=lambda: read(members),
            unreadable=sorted(unreadable),
        )
        batch.due += read(k for k in self._jobs if k in members and k not in self.outcomes)
        for key in self._jobs:
            entry = membership.pending_removals.get(key, {}).get(name)
            if entry and check_out(key, entry, self._removed):
                batch.removed.append(self._removed[key].obj)
        return batch

    def _fail(self, error: Exception) -> None:
        """Fails the call as a whole."""
        if isinstance(error, TerminalError) and len(self._jobs.keys() | self._copies.keys()) > 1:
            error = UnattributedError(text_of(error))
        self._active.error = error
        for key in self._jobs:
            self.outcomes.setdefault(key, error)

    def _note(self, returned: object) -> None:
        if isinstance(returned, Mapping) and all(isinstance(key, Key) for key in returned):
            known = self._jobs.keys() | self._members.keys()
            for key in returned.keys() & known:
                self.outcomes.setdefault(key, checked_outcome(returned[key]))
            if strangers := [str(key) for key in returned if key not in known]:
                self._active.log.warning(
                    "results name objects outside the call", keys=strangers[:5]
                )
        elif isinstance(returned, ChildTerminating):
            # The call was cut short, so the other objects may not have had their turn.
            for key in self._jobs:
                self.outcomes.setdefault(
                    key, checked_outcome(returned) if key == returned.owner else Requeue(after=1)
                )
        elif isinstance(returned, Exception):
            self._fail(returned)
        elif returned is not None:
            self._fail(
                TypeError(
                    "reconcile_batch returns None, or a mapping from rk.Key to a result or an "
                    f"exception; not this {type(returned).__name__}."
                )
            )

    async def _save_statuses(self) -> None:
        # An object that has moved to another batch gets its status from that batch's call.
        orphans = {k: d for k, d in self._removed.items() if k not in self._membership.placements}
        copies = orphans | self._copies

        async def save(key: Key) -> None:
            self.outcomes[key] = await copies[key].save_at_end(self.outcomes.get(key))

        await self._for_each(copies, save)

    async def _finish_removal(self, key: Key) -> None:
        batch, entry = self._name, self._removed[key].entry
        if annotation := self._annotation:
            await self._remove_finalizer(annotation, entry)
        self._membership.left(key, batch, entry.uid)

    async def _remove_finalizer(self, annotation: BatchAnnotation, entry: Entry) -> None:
        key, primary = entry.key, self._primary
        if primary.store.get(key) is None:
            if not primary.may_have_left_scope(key):
                return
            try:
                # It may live on outside the scope, where nobody else would remove our finalizer.
                live = primary.parse(
                    await self._active.client().read(primary.resource, key, live=True)
                )
            except KindNotServed:
                raise
            except NotFound:
                return
            entry = live if live.uid == entry.uid else entry
        await ObjectWriter(self._active, entry, self._jobs[key]).rebase_metadata(
            lambda metadata: annotation.patch_to_leave(
                metadata,
                self._name,
                is_wanted=key in self._membership.placements,
                in_scope=primary.is_in_scope(metadata),
            )
        )

    async def _for_each(self, keys: Iterable[Key], step: Callable[[Key], Awaitable[Any]]) -> None:
        """A step that raises fails only its object."""
        pending = list(keys)

        async def work() -> None:
            while pending:
                key = pending.pop()
                try:
                    await step(key)
                except BaseException as error:
                    self.outcomes[key] = failure_from(error)

        async with anyio.create_task_group() as tasks:
            for _ in range(min(_WRITES_AT_ONCE, len(pending))):
                tasks.start_soon(work)
