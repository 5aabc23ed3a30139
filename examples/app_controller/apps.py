"""The App reconciler. Start reading here."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime

import reconcilekit as rk

from .deploy.access import Targets, own_user_name
from .deploy.apply import apply
from .deploy.plan import plan
from .deploy.prune import leave_to_namespace, prune
from .deploy.rollout import Rollout
from .deploy.target import Target
from .inputs import WATCHES, by_input, inputs_of
from .packages import by_ref_name, choose_package
from .problems import Problem
from .quotas import follow_quotas
from .render.pipeline import render_app
from .resources import GROUP, App, Package, TenantQuota, seconds_in
from .settings import Settings
from .status import report_paused, report_problem, report_ready, report_waiting, reporting

Namespace = rk.Untyped.of("v1", "Namespace")


class AppReconciler(rk.Reconciler[App]):
    watches = WATCHES
    indexes = (by_input, by_ref_name)
    when = (rk.generation_changed,)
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
        self._rollouts: dict[rk.Key, Rollout] = {}

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        client = self._manager.client
        self._targets = Targets(self._settings, controller=await own_user_name(client))
        quotas = follow_quotas(client, self._tenants, default_workers=self._settings.tenant_workers)
        async with quotas, contextlib.aclosing(self._targets):
            yield

    async def reconcile(self, app: App, ctx: rk.Context) -> rk.Result | None:
        # Only a pass that ends in a wait puts it back.
        rollout = self._rollouts.pop(rk.Key.of(app), None)
        if app.spec.paused:
            report_paused(app)
            return None
        with reporting(app, ctx, seconds=self._settings.run_seconds):
            async with self._targets.open(app, ctx) as target:
                return await self._sync(app, target, rollout, ctx)

    async def _sync(
        self, app: App, target: Target, rollout: Rollout | None, ctx: rk.Context
    ) -> rk.Result:
        period = max(seconds_in(app.spec.sync_period), self._settings.min_sync_seconds)
        package: Package | None = None
        if app.spec.package_ref:
            package = choose_package(app.spec.package_ref, app.status, ctx.cache)
        inputs = inputs_of(app, package, ctx.cache)

        if rollout is None or not rollout.is_current(inputs, period=period):
            manifests = await render_app(app, package, target.namespace, ctx, self._settings)
            steps = await plan(manifests, app.status.inventory, target)
            if blocked := await apply(steps, app, target, ctx):
                what = f"the CRD of {blocked.item} to serve {blocked.item.api_version}"
                report_waiting(app, what, deployed=False)
                return _look_again(waited=_seconds_undeployed(app), at_most=period)
            app.status.ref_name = package.spec.ref_name if package else None
            app.status.version = package.spec.version if package else None
            rollout = Rollout.of(steps, inputs)

        wait = await rollout.advance(app.status, target)
        if wait is None:
            report_ready(app)
            return rk.Poll(after=period)
        if wait.problem:
            report_problem(app, wait.problem, ctx, deployed=True)
        else:
            report_waiting(app, wait.what, deployed=True)
        self._rollouts[rk.Key.of(app)] = rollout
        return _look_again(waited=rollout.age, at_most=period)

    async def finalize(self, app: App, ctx: rk.Context) -> rk.Result | None:
        if app.spec.noop_delete or not app.status.inventory:
            return None
        with reporting(app, ctx, seconds=self._settings.run_seconds):
            if not app.spec.cluster and await _is_terminating(app.metadata.namespace, ctx):
                leave_to_namespace(app.status, app.metadata.namespace)
            try:
                async with self._targets.open(app, ctx) as target:
                    leaving = await prune(app.status, target)
            except Problem as problem:
                way_out = "To leave the objects where they are, set noopDelete."
                raise Problem(problem.reason, f"{problem} {way_out}") from None
        if leaving is None:
            return None
        report_waiting(app, f"{leaving} to be deleted", deployed=False)
        return _look_again(waited=_seconds_since(app.metadata.deletion_timestamp))

    async def deleted(self, key: rk.Key, ctx: rk.Context) -> None:
        await self.released([key])

    async def released(self, keys: Sequence[rk.Key]) -> None:
        for key in keys:
            self._rollouts.pop(key, None)
            self._targets.forget(key)


def _look_again(*, waited: float, at_most: float = 30) -> rk.Requeue:
    """Soon at first, and less often the longer it takes. No worker is held meanwhile."""
    return rk.Requeue(after=min(max(waited / 4, 0.25), at_most, 30))


def _seconds_undeployed(app: App) -> float:
    deployed = rk.find_condition(app.status.conditions, "Deployed")
    return _seconds_since(deployed.last_transition_time if deployed else None)


def _seconds_since(moment: datetime | None) -> float:
    return (datetime.now(UTC) - moment).total_seconds() if moment else 0


async def _is_terminating(namespace: str, ctx: rk.Context) -> bool:
    return "deletionTimestamp" in (await ctx.client.get(Namespace, namespace))["metadata"]
