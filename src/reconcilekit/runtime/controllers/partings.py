"""Tells a Reconciler of the objects that are no longer its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from reconcilekit.api.errors import ApiError, NotFound
from reconcilekit.cache.entry import Entry
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.key import Key
from reconcilekit.runtime.authoring.declaration import overrides
from reconcilekit.runtime.authoring.reconciler import Reconciler
from reconcilekit.runtime.passes.attempts import call_hook, describe
from reconcilekit.runtime.passes.context import Context, Workplace


class Parting(NamedTuple):
    last: Entry
    has_moved: bool
    may_be_stranded: bool
    """It went with our finalizer on: was it deleted, or is it only out of scope?"""


class Partings:
    """One waits in `pending` for a turn in the queue, so that it follows the object's last pass."""

    def __init__(
        self, reconciler: Reconciler[Any], workplace: Workplace, timeout: float | None
    ) -> None:
        self.pending: dict[Key, Parting] = {}
        self._hears_of_releases = overrides(reconciler, Reconciler, "released")
        self._hears_of_deletions = overrides(reconciler, Reconciler, "deleted")
        self._reconciler = reconciler
        self._workplace = workplace
        self._timeout = timeout

    def note(self, last: Entry, *, has_moved: bool, was_finalized: bool) -> bool:
        """Says whether it needs a turn."""
        may_live = self._workplace.primary.may_have_left_scope(last.key)
        may_be_stranded = may_live and not (has_moved or was_finalized) and self.is_held(last)
        if may_be_stranded or (self._hears_of_releases if has_moved else self._hears_of_deletions):
            self.pending[last.key] = Parting(last, has_moved, may_be_stranded)
        return last.key in self.pending

    async def settle(self, key: Key, ctx: Context) -> None:
        parting = self.pending.pop(key)
        if parting.has_moved:
            await self.release([key])
        else:
            await call_hook(ctx.log, self._reconciler, "deleted", key, ctx, timeout=self._timeout)
        if parting.may_be_stranded:
            await self._warn_if_stranded(key, ctx)

    async def release(self, keys: Sequence[Key]) -> None:
        log = self._workplace.log
        await call_hook(log, self._reconciler, "released", keys, timeout=self._timeout)

    def is_held(self, entry: Entry) -> bool:
        finalizer = self._reconciler.finalizer
        return bool(finalizer) and finalizer in decode_metadata(entry.body).finalizers

    async def _warn_if_stranded(self, key: Key, ctx: Context) -> None:
        """Does not finalize it: another deployment may have taken it over."""
        primary = self._workplace.primary
        try:
            body = await ctx.client._read(primary.resource, key, live=True)
        except NotFound:
            return
        except ApiError as error:
            ctx.log.warning(
                "cannot tell if the object was deleted, or left the scope with its finalizer",
                error=describe(error),
            )
            return
        if self.is_held(primary.parse(body)) and not primary.is_in_scope(decode_metadata(body)):
            ctx.log.warning(
                "the object left the scope and keeps its finalizer",
                finalizer=self._reconciler.finalizer,
                scope=self._workplace.scope,
                hint="Unless another operator selects it, its deletion will hang. Restore the "
                "labels to have it finalized, or remove the finalizer to skip the cleanup.",
            )
