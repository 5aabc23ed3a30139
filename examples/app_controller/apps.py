"""The App reconciler. Start reading here."""

import contextlib
from collections.abc import AsyncIterator, Sequence

import reconcilekit as rk

from .cache import RevisionCache
from .deploy.access import Targets, own_user_name
from .inputs import WATCHES, by_input, inputs_of
from .journal import Journal, Journals
from .metrics import States
from .packages import by_ref_name, choose_package
from .problems import Problem, Waiting
from .quotas import follow_quotas
from .removal import has_anything_to_remove, remove
from .resources import GROUP, App, TenantQuota, seconds_in
from .settings import Settings
from .status import report_paused, report_problem, report_ready, report_waiting, reporting
from .supply import Supply
from .sync import Sync
from .waits import Wait

Namespace = rk.Untyped.of("v1", "Namespace")
RETRY_SECONDS = 120


class AppReconciler(rk.Reconciler[App]):
    watches = WATCHES
    indexes = (by_input, by_ref_name)
    when = (rk.generation_changed, rk.annotations_changed)
    finalizer = f"{GROUP}/delete"
    permissions = (
        rk.Permission("serviceaccounts", verbs=["impersonate"]),
        rk.Permission(TenantQuota, verbs=["list", "watch"]),
        rk.Permission(Namespace, verbs=["get"]),
    )

    def __init__(self, settings: Settings, manager: rk.Manager, tenants: rk.Fairness) -> None:
        self._settings = settings
        self._manager = manager
        self._tenants = tenants
        self._journals = Journals()
        self._cache = RevisionCache(settings.cache_bytes)
        self._states = States(manager.registry)
        self._waits: dict[rk.Key, Wait] = {}

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        client = self._manager.client
        self._targets = Targets(self._settings, controller=await own_user_name(client))
        quotas = follow_quotas(client, self._tenants, default_workers=self._settings.tenant_workers)
        async with quotas, contextlib.aclosing(self._targets):
            yield

    async def reconcile(self, app: App, ctx: rk.Context) -> rk.Result | None:
        # Only a pass that ends in a wait puts it back.
        wait = self._waits.pop(rk.Key.of(app), None) or Wait()
        with self._states.counting(app), reporting(app, ctx, seconds=self._settings.run_seconds):
            if app.spec.paused:
                report_paused(app)
                return None
            async with self._open(app, ctx) as (journal, supply):
                return await self._sync(journal, supply, wait)

    async def _sync(self, journal: Journal, supply: Supply, wait: Wait) -> rk.Result:
        app, ctx, key = journal.app, journal.ctx, rk.Key.of(journal.app)
        period = max(seconds_in(app.spec.sync_period), self._settings.min_sync_seconds)
        reference = app.spec.package_ref
        package = choose_package(reference, app.status, ctx.cache) if reference else None
        inputs = inputs_of(app, package, ctx.cache)
        wait.drop_if_outdated(inputs, period=period)
        sync, outage, waiting = Sync(app, journal, supply.target, ctx), None, None
        try:
            if wait.rollout is None:
                rendered, outage = await supply.best(
                    package, journal.revision, inputs, period=period
                )
                wait.rollout = await sync.deploy(rendered)
                if not outage:
                    app.status.ref_name = package.spec.ref_name if package else None
                    app.status.version = package.spec.version if package else None
            await sync.finish(wait.rollout)
        except Waiting as raised:
            waiting = raised

        if outage:
            report_problem(app, outage, ctx, deployed=False)
            self._waits[key], wait.rollout = wait, None
            # Not a retry, whose backoff could put off the next repair for longer than the period.
            return rk.Poll(after=min(max(wait.seconds_on(outage.reason), 1), period, RETRY_SECONDS))
        if waiting:
            report_waiting(app, waiting, ctx, deployed=wait.rollout is not None)
            self._waits[key] = wait
            return wait.look_again(waiting.what, at_most=period)
        report_ready(app)
        return rk.Poll(after=period)

    async def finalize(self, app: App, ctx: rk.Context) -> rk.Result | None:
        if app.spec.noop_delete or not has_anything_to_remove(app):
            return None
        with self._states.counting(app), reporting(app, ctx, seconds=self._settings.run_seconds):
            is_ending = not app.spec.cluster and await _is_terminating(app.metadata.namespace, ctx)
            try:
                async with self._open(app, ctx) as (journal, supply):
                    await remove(journal, supply, is_namespace_ending=is_ending)
            except Problem as problem:
                way_out = "To leave the objects where they are, set noopDelete."
                raise Problem(problem.reason, f"{problem} {way_out}") from None
            except Waiting as waiting:
                report_waiting(app, waiting, ctx, deployed=False)
                return self._waits.setdefault(rk.Key.of(app), Wait()).look_again(waiting.what)
        return None

    async def deleted(self, key: rk.Key, ctx: rk.Context) -> None:
        await self.released([key])

    async def released(self, keys: Sequence[rk.Key]) -> None:
        for key in keys:
            self._waits.pop(key, None)
            for keeper in (self._targets, self._cache, self._states):
                keeper.forget(key)

    @contextlib.asynccontextmanager
    async def _open(self, app: App, ctx: rk.Context) -> AsyncIterator[tuple[Journal, Supply]]:
        async with self._journals.open(app, ctx) as journal, self._targets.open(app, ctx) as target:
            yield journal, Supply(app, target, self._cache, ctx, self._settings)


async def _is_terminating(namespace: str, ctx: rk.Context) -> bool:
    return "deletionTimestamp" in (await ctx.client.get(Namespace, namespace))["metadata"]
