"""Stores an App's revision: in its status, or in an annotation while the CRD is an older one."""

import contextlib
import copy
import json
import time
from collections.abc import AsyncIterator

import attrs

import reconcilekit as rk

from .problems import Problem
from .resources import GROUP, App
from .revisions import FORMAT, Deployed, Revision

SYNC = f"{GROUP}/sync"
REVISION = f"{GROUP}/revision"
_ASK_AGAIN_SECONDS = 60


@attrs.define
class Journal:
    """Has its own copy of the revision, since a save replaces the objects in the status."""

    app: App
    ctx: rk.Context
    fits_status: bool
    revision: Revision | None

    @property
    def current(self) -> Revision:
        assert self.revision is not None
        return self.revision

    @property
    def requested_sync(self) -> str | None:
        return self.app.metadata.annotations.get(SYNC)

    def show_deployed(self, source: str) -> None:
        if self.fits_status:
            self.app.status.deployed = Deployed(number=self.current.number, source=source)

    def stage(self) -> None:
        """Lets the next save store it."""
        if self.fits_status:
            self.app.status.revision = copy.deepcopy(self.revision)
            self.app.metadata.annotations.pop(REVISION, None)
        elif self.revision:
            stored = {"uid": self.app.metadata.uid} | rk.to_dict(self.revision)
            self.app.metadata.annotations[REVISION] = json.dumps(stored, sort_keys=True)

    async def save(self) -> None:
        self.stage()
        await self.ctx.save(self.app)


class Journals:
    def __init__(self) -> None:
        self._fits_status = False
        self._ask_at = 0.0

    @contextlib.asynccontextmanager
    async def open(self, app: App, ctx: rk.Context) -> AsyncIterator[Journal]:
        revision = copy.deepcopy(app.status.revision) or _from_annotation(app)
        if revision and revision.v != FORMAT:
            raise Problem(
                "NewerFormat", "A newer controller deployed this App. Ask the administrator for it."
            )
        journal = Journal(app, ctx, await self._has_new_crd(app, ctx), revision)
        sync = journal.requested_sync
        try:
            yield journal
        finally:
            if journal.fits_status:
                app.status.last_handled_sync = sync
            before = app.metadata.annotations.get(REVISION)
            journal.stage()
            if app.metadata.annotations.get(REVISION) != before:
                await ctx.save(app)  # The end of a pass saves only the status.

    async def _has_new_crd(self, app: App, ctx: rk.Context) -> bool:
        """The controller may not read CRDs, so it asks whether a new field would be stored."""
        if app.status.revision:
            self._fits_status = True
        elif not self._fits_status and time.monotonic() >= self._ask_at:
            probe = {"status": {"lastHandledSync": "probe"}}
            stored = await ctx.client.patch(
                App, app.metadata.name, probe, subresource="status", dry_run=True
            )
            self._fits_status = stored.status.last_handled_sync is not None
            self._ask_at = time.monotonic() + _ASK_AGAIN_SECONDS
        return self._fits_status


def _from_annotation(app: App) -> Revision | None:
    # Users can edit it, and copy it to another App.
    with contextlib.suppress(KeyError, TypeError, ValueError):
        stored = json.loads(app.metadata.annotations[REVISION])
        if stored["uid"] == app.metadata.uid:
            return rk.from_dict(Revision, stored)
    return None
