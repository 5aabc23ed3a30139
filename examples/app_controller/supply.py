"""Gets an App's manifests with as little fetching and rendering as will do."""

import time

import attrs

import reconcilekit as rk

from .cache import Entry, Packed, RevisionCache
from .deploy.target import UNREACHABLE, Target
from .problems import Problem
from .render.pipeline import Fetched, Rendered, fetch_app, render_app
from .resources import App, Package
from .revisions import Revision, number_for
from .settings import Settings


@attrs.frozen
class Supply:
    app: App
    target: Target
    cache: RevisionCache
    ctx: rk.Context
    settings: Settings

    async def best(
        self, package: Package | None, last: Revision | None, inputs: object, *, period: float
    ) -> tuple[Rendered, Problem | None]:
        """The newest revision. Or else the last good one, to repair drift, and what went wrong."""
        try:
            return await self._newest(package, last, inputs, period=period), None
        except Problem as problem:
            if problem.reason != UNREACHABLE and (good := await self.last_good(last)):
                return good, problem
            raise

    async def _newest(
        self, package: Package | None, last: Revision | None, inputs: object, *, period: float
    ) -> Rendered:
        """Fetches once in a period, unless `inputs` change. Renders once for each revision."""
        key = rk.Key.of(self.app)
        entry = self.cache.get(key, self.app.metadata.uid)
        is_fresh = entry.inputs == inputs and time.monotonic() - entry.fetched_at < period
        if is_fresh and entry.fetched:
            fetched = await self.ctx.run_blocking(entry.fetched.open)
        elif is_fresh and entry.rendered:
            return await self.ctx.run_blocking(entry.rendered.open)
        else:
            entry = entry._replace(inputs=inputs, fetched_at=time.monotonic())
            fetched = await self._fetch(package)
        sources = (package.spec if package else self.app.spec).fetch or ()
        if not (fetched.tool or any(source.remote for source in sources)):
            self.cache.forget(key)  # It is as quick to read again, and has no outages.
            return await self._render(fetched, last)

        if last and last.digest == fetched.digest and (same := await self.last_good(last)):
            rendered = attrs.evolve(same, source=fetched.source)
        else:
            self.cache.put(
                key, entry._replace(fetched=await self.ctx.run_blocking(Packed, fetched))
            )
            rendered = await self._render(fetched, last)
        packed = await self.ctx.run_blocking(Packed, rendered)
        self.cache.put(key, entry._replace(fetched=None, rendered=packed))
        return rendered

    async def last_good(self, revision: Revision | None) -> Rendered | None:
        """That revision's manifests, if they are still here."""
        packed = self.cache.get(rk.Key.of(self.app), self.app.metadata.uid).rendered
        if not (packed and revision):
            return None
        rendered = await self.ctx.run_blocking(packed.open)
        return rendered if rendered.digest == revision.digest else None

    async def for_deletion(self, package: Package | None, last: Revision) -> Rendered:
        """Renders what the sources hold now, in place of a revision that is no longer here."""
        rendered = await self._render(await self._fetch(package), last)
        rendered = attrs.evolve(rendered, digest=last.digest)
        packed = await self.ctx.run_blocking(Packed, rendered)
        self.cache.put(rk.Key.of(self.app), Entry(self.app.metadata.uid, rendered=packed))
        return rendered

    async def _fetch(self, package: Package | None) -> Fetched:
        return await fetch_app(self.app, package, self.target.namespace, self.ctx, self.settings)

    async def _render(self, fetched: Fetched, last: Revision | None) -> Rendered:
        is_leaving = bool(self.app.metadata.deletion_timestamp)
        number = last.number if last and is_leaving else number_for(fetched.digest, last)
        return await render_app(
            fetched, number, self.target, self.ctx, self.settings, is_leaving=is_leaving
        )
