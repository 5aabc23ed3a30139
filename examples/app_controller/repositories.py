"""The PackageRepository reconciler: the App's steps again, for a bundle of Packages."""

import reconcilekit as rk

from .deploy.apply import apply
from .deploy.plan import plan
from .deploy.prune import prune
from .deploy.target import Target
from .problems import Problem, Waiting
from .render.manifests import Manifest
from .render.pipeline import render_bundle
from .resources import GROUP, Package, PackageRepository, seconds_in
from .settings import Settings
from .status import report_paused, report_ready, report_waiting, reporting


class RepositoryReconciler(rk.Reconciler[PackageRepository]):
    when = (rk.generation_changed,)
    finalizer = f"{GROUP}/delete"
    permissions = (rk.Permission(Package, verbs=["get", "create", "patch", "delete"]),)

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def reconcile(self, repository: PackageRepository, ctx: rk.Context) -> rk.Result | None:
        if repository.spec.paused:
            report_paused(repository)
            return None
        settings, target = self._settings, _target(repository, ctx)
        with reporting(repository, ctx, seconds=settings.run_seconds):
            manifests = await render_bundle(repository, ctx, settings)
            packages = [_as_package(manifest) for manifest in manifests]
            steps = await plan(packages, repository.status.inventory, target)
            await apply(steps, repository, target, ctx)
            await prune(repository.status, target, keep={step.item.identity for step in steps})
        report_ready(repository)
        period = seconds_in(repository.spec.sync_period)
        return rk.Poll(after=max(period, settings.min_sync_seconds))

    async def finalize(self, repository: PackageRepository, ctx: rk.Context) -> rk.Result | None:
        with reporting(repository, ctx, seconds=self._settings.run_seconds):
            leaving = await prune(repository.status, _target(repository, ctx))
        if leaving is None:
            return None
        report_waiting(repository, Waiting(f"{leaving} to be deleted"), ctx, deployed=False)
        return rk.Requeue(after=2)


def _target(repository: PackageRepository, ctx: rk.Context) -> Target:
    inlines = [source.inline for source in repository.spec.fetch if source.inline]
    return Target(
        client=ctx.client,
        owner=f"PackageRepository {repository.metadata.name}",
        is_confidential=any(entry.secret_ref for one in inlines for entry in one.paths_from),
    )


def _as_package(manifest: Manifest) -> Manifest:
    """A bundle is applied with the controller's own rights, so it may hold nothing else."""
    kind, metadata = manifest["kind"], manifest["metadata"]
    if (manifest["apiVersion"], kind) != (f"{GROUP}/v1", "Package"):
        raise Problem(
            "InvalidManifest",
            f"{kind} {metadata['name']} is not a Package of {GROUP}/v1. Take it out of the bundle.",
        )
    kept = {field: metadata[field] for field in metadata.keys() & {"name", "labels", "annotations"}}
    return manifest | {"metadata": kept}
