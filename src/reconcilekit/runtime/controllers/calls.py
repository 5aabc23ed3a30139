"""One call of a BatchReconciler: finalizers before it, statuses and removals after."""

import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import anyio

from reconcilekit.api.errors import KindNotServed, NotFound
from reconcilekit.cache.entry import Entry
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.failures import as_exception, text_of
from reconcilekit.model.key import Key
from reconcilekit.runtime.authoring.batch import Batch, BatchReconciler
from reconcilekit.runtime.controllers.record import Record
from reconcilekit.runtime.controllers.roster import NO_BATCH, Roster
from reconcilekit.runtime.passes.attempts import (
    UnattributedError,
    attempt,
    checked_outcome,
    failure_from,
    newest_entry,
    save_status,
)
from reconcilekit.runtime.passes.context import Context
from reconcilekit.runtime.passes.draft import Draft
from reconcilekit.scheduling.batching import Call
from reconcilekit.scheduling.results import Outcome, TerminalError

# Stands in a call's jobs for the batch itself, which can be woken while it has no members.
WHOLE_BATCH = Key("", "")
_WRITES_AT_ONCE = 16


class BatchCall:
    def __init__(
        self,
        call: Call[Key],
        ctx: Context,
        roster: Roster,
        record: Record | None,
        reclassify: Callable[[Entry], None],
    ) -> None:
        self._reclassify = reclassify
        self.outcomes: dict[Key, Outcome] = {}
        self.error: Exception | None = None
        """What the call as a whole failed with."""
        self._call = call
        self._ctx = ctx
        self._roster = roster
        self._record = record
        self._primary = ctx._workplace.primary
        self._drafts: dict[Key, Draft[Any]] = {}
        self._removed: dict[Key, Draft[Any]] = {}
        self._members: dict[Key, Entry] = {}
        # Nothing may be made for these: without the finalizer, nobody might clean it up.
        self._unheld: set[Key] = set()

    async def run(self, reconciler: BatchReconciler[Any], timeout: float | None) -> None:
        await self._prepare()
        batch = self._gather()
        has_work = batch.due or batch.removed or WHOLE_BATCH in self._call.jobs
        try:
            if has_work and batch.key != NO_BATCH:
                self._note(
                    await attempt(lambda: reconciler.reconcile_batch(batch, self._ctx), timeout)
                )
        finally:
            await self._save_statuses()
        done = [key for key in self._removed if self.outcomes.get(key) is None]
        await self._for_each(done, self._finish_removal)

    async def _prepare(self) -> None:
        doubted = [key for key in self._call.jobs if key in self._primary.store.doubts]
        await self._for_each(doubted, functools.partial(newest_entry, self._ctx))
        # Every member, due or not, is about to be shown to the call. More may come meanwhile.
        tried: set[Key] = set()
        while record := self._record:
            fresh = self._roster.members.get(self._call.batch, set()) - tried
            if not fresh:
                return
            tried |= fresh
            await self._for_each(fresh, functools.partial(self._hold, record))

    async def _hold(self, record: Record, key: Key) -> None:
        batch, entry = self._call.batch, self._primary.store.get(key)
        if entry and not record.covers(decode_metadata(entry.body), batch):
            writer = self._ctx._writer(entry, self._call.jobs.get(key))
            try:
                await writer.rebase_metadata(lambda metadata: record.patch_to_join(metadata, batch))
            finally:
                known = decode_metadata(writer.body)
                if record.finalizer not in known.finalizers and not record.batches(known):
                    self._unheld.add(key)

    def _gather(self) -> Batch[Any]:
        """Does not await, so that `due`, `removed` and `members()` agree."""
        name, roster = self._call.batch, self._roster
        for key in list(roster.members.get(name, ())):
            # Our own last writes may be ahead of the watch.
            if newest := self._primary.store.get(key):
                self._reclassify(newest)
        members = self._members = {
            key: roster.placements[key].entry
            for key in sorted(roster.members.get(name, set()) - self._unheld)
        }
        unreadable = {key for key, batch in roster.unreadable.items() if batch == name}

        def check_out(key: Key, entry: Entry, drafts: dict[Key, Draft[Any]]) -> bool:
            """A validator can refuse a state that it took before. That fails only its object."""
            try:
                if key not in drafts and key not in unreadable:
                    drafts[key] = self._ctx._check_out(entry, self._call.jobs.get(key))
            except BaseException as error:
                self.outcomes[key] = as_exception(error)
                if key in members:
                    unreadable.add(key)
                    batch.unreadable[:] = sorted(unreadable)
            return key in drafts

        def read(keys: Iterable[Key]) -> list[Any]:
            drafts = self._drafts
            return [drafts[key].obj for key in keys if check_out(key, members[key], drafts)]

        batch: Batch[Any] = Batch(
            key=name,
            due=[],
            removed=[],
            members=lambda: read(members),
            unreadable=sorted(unreadable),
        )
        batch.due += read(k for k in self._call.jobs if k in members and k not in self.outcomes)
        for key in self._call.jobs:
            entry = roster.leavers.get(key, {}).get(name)
            if entry and check_out(key, entry, self._removed):
                batch.removed.append(self._removed[key].obj)
        return batch

    def fail(self, error: Exception) -> None:
        """Fails the call as a whole."""
        involved = self._call.jobs.keys() | self._drafts.keys()
        if isinstance(error, TerminalError) and len(involved) > 1:
            error = UnattributedError(text_of(error))
        self.error = error
        for key in self._call.jobs:
            if self.outcomes.get(key) is None:
                self.outcomes[key] = error

    def _note(self, returned: object) -> None:
        if isinstance(returned, Mapping) and all(isinstance(key, Key) for key in returned):
            known = self._call.jobs.keys() | self._members.keys()
            for key in returned.keys() & known:
                self.outcomes.setdefault(key, checked_outcome(returned[key]))
            if strangers := [str(key) for key in returned if key not in known]:
                self._ctx.log.warning("results name objects outside the call", keys=strangers[:5])
        elif isinstance(returned, Exception):
            self.fail(returned)
        elif returned is not None:
            self.fail(
                TypeError(
                    "reconcile_batch returns None, or a mapping from rk.Key to a result or an "
                    f"exception; not this {type(returned).__name__}."
                )
            )

    async def _save_statuses(self) -> None:
        # The status of one that has moved is its new batch's to write.
        orphans = {k: d for k, d in self._removed.items() if k not in self._roster.placements}
        drafts = orphans | self._drafts

        async def save(key: Key) -> None:
            self.outcomes[key] = await save_status(self._ctx, drafts[key], self.outcomes.get(key))

        await self._for_each(drafts, save)

    async def _finish_removal(self, key: Key) -> None:
        batch, entry = self._call.batch, self._removed[key].entry
        if record := self._record:
            await self._release(record, entry)
        self._roster.left(key, batch, entry.uid)

    async def _release(self, record: Record, entry: Entry) -> None:
        key, primary = entry.key, self._primary
        if primary.store.get(key) is None:
            if not primary.may_have_left_scope(key):
                return
            try:
                # It may only have left the scope, and then nobody else would release it.
                live = primary.parse(await self._ctx.client._read(primary.resource, key, live=True))
            except KindNotServed:
                raise
            except NotFound:
                return
            entry = live if live.uid == entry.uid else entry
        await self._ctx._writer(entry, self._call.jobs[key]).rebase_metadata(
            lambda metadata: record.patch_to_leave(
                metadata,
                self._call.batch,
                is_wanted=key in self._roster.placements,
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
