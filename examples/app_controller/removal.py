"""Removes what an App has deployed, between its chart's delete hooks."""

from .deploy.hooks import run_hooks
from .deploy.order import CRD
from .deploy.prune import leave_to_namespace, prune
from .journal import REVISION, Journal
from .packages import choose_package
from .problems import Problem, Waiting
from .render.manifests import Hook
from .resources import GROUP, App
from .supply import Supply

SKIP_HOOKS = f"{GROUP}/skip-delete-hooks"
_WAY_OUT = f"To go on without delete hooks, set the annotation {SKIP_HOOKS}=true."


def has_anything_to_remove(app: App) -> bool:
    revision = app.status.revision
    may_have_hooks = revision.delete_events if revision else REVISION in app.metadata.annotations
    return bool(app.status.inventory or may_have_hooks)


async def remove(journal: Journal, supply: Supply, *, is_namespace_ending: bool) -> None:
    """Raises Waiting until all has gone."""
    app, revision = journal.app, journal.revision
    if is_namespace_ending:
        leave_to_namespace(app.status, app.metadata.namespace)
    is_as_released = revision is None or (revision.is_taken_over and not revision.is_applied)
    if is_as_released and (app.spec.helm_template or app.spec.package_ref):
        # An earlier controller listed the CRDs of crds/ like any others.
        app.status.inventory = [item for item in app.status.inventory if item.group_kind != CRD]
    # Nothing can be made in a namespace that is ending.
    if revision and (is_namespace_ending or app.metadata.annotations.get(SKIP_HOOKS) == "true"):
        revision.delete_events = []

    await _run_hooks("pre-delete", journal, supply)
    if leaving := await prune(app.status, supply.target):
        raise Waiting(f"{leaving} to be deleted")
    await _run_hooks("post-delete", journal, supply)


async def _run_hooks(event: str, journal: Journal, supply: Supply) -> None:
    if not journal.revision or event not in journal.revision.delete_events:
        return
    try:
        await run_hooks(event, await _hooks(journal, supply), journal, supply.target)
    except Problem as problem:
        raise Problem(problem.reason, f"{problem} {_WAY_OUT}") from None
    except Waiting as waiting:
        if waiting.problem:
            waiting.problem = Problem(waiting.problem.reason, f"{waiting.problem} {_WAY_OUT}")
        raise
    journal.revision.delete_events.remove(event)


async def _hooks(journal: Journal, supply: Supply) -> list[Hook]:
    rendered = await supply.last_good(journal.current)
    if rendered is None:
        reference, status = journal.app.spec.package_ref, journal.app.status
        package = choose_package(reference, status, journal.ctx.cache) if reference else None
        rendered = await supply.for_deletion(package, journal.current)
    supply.target.is_confidential |= rendered.has_read_secrets
    return rendered.hooks
