"""Tells a Reconciler of the objects that are no longer its own."""

from collections.abc import Sequence
from typing import NamedTuple

from reconcilekit.api.errors import ApiError, NotFound
from reconcilekit.cache.store import Entry
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.key import Key
from reconcilekit.runtime.controller.controller import ControllerSpec, call_released
from reconcilekit.runtime.passes.context import Context
from reconcilekit.runtime.passes.deps import ControllerDeps
from reconcilekit.runtime.passes.failures import describe_error
from reconcilekit.runtime.passes.lifecycle import ActivePass, call_hook
from reconcilekit.runtime.reconciler.base import Reconciler
from reconcilekit.runtime.reconciler.declaration import overrides


class Tombstone(NamedTuple):
    """The last state of an object that was deleted, left the scope or moved to another replica."""

    last: Entry
    has_moved: bool
    may_be_stranded: bool
    """It still had our finalizer, so it may only have left the scope, and never be finalized."""


class Tombstones:
    """Calls `deleted` and `released`, each from the queue, so after the object's last pass."""

    def __init__(self, spec: ControllerSpec, deps: ControllerDeps) -> None:
        reconciler = spec.reconciler
        self.pending: dict[Key, Tombstone] = {}
        self._hears_of_releases = overrides(reconciler, Reconciler, "released")
        self._hears_of_deletions = overrides(reconciler, Reconciler, "deleted")
        self._reconciler = reconciler
        self._deps = deps
        self._spec = spec

    def add(self, last: Entry, *, has_moved: bool, was_finalized: bool) -> bool:
        """Returns whether a hook is to be called, for which the key must be queued."""
        may_live = self._deps.primary.may_have_left_scope(last.key)
        may_be_stranded = (
            may_live and not (has_moved or was_finalized) and self.has_our_finalizer(last)
        )
        if may_be_stranded or (self._hears_of_releases if has_moved else self._hears_of_deletions):
            self.pending[last.key] = Tombstone(last, has_moved, may_be_stranded)
        return last.key in self.pending

    async def call_hook(self, key: Key, active: ActivePass, ctx: Context) -> None:
        tombstone = self.pending.pop(key)
        if tombstone.has_moved:
            await self.call_released([key])
        else:
            timeout = self._spec.timeout
            await call_hook(ctx.log, self._reconciler, "deleted", key, ctx, timeout=timeout)
        if tombstone.may_be_stranded:
            await self._warn_if_stranded(key, active)

    async def call_released(self, keys: Sequence[Key]) -> None:
        await call_released(self._spec, self._deps, keys)

    def has_our_finalizer(self, entry: Entry) -> bool:
        finalizer = self._reconciler.finalizer
        return bool(finalizer) and finalizer in decode_metadata(entry.body).finalizers

    async def _warn_if_stranded(self, key: Key, active: ActivePass) -> None:
        """Warns, and leaves the finalizer on: another deployment may have taken the object over."""
        primary = self._deps.primary
        try:
            body = await active.client().read(primary.resource, key, live=True)
        except NotFound:
            return
        except ApiError as error:
            active.log.warning(
                "cannot tell if the object was deleted, or left the scope with its finalizer",
                error=describe_error(error),
            )
            return
        if self.has_our_finalizer(primary.parse(body)) and not primary.is_in_scope(
            decode_metadata(body)
        ):
            active.log.warning(
                "the object left the scope and keeps its finalizer",
                finalizer=self._reconciler.finalizer,
                scope=self._deps.scope,
                hint="Unless another operator selects it, its deletion will hang. Restore the "
                "labels to have it finalized, or remove the finalizer to skip the cleanup.",
            )
