"""Goes on from a controller that kept no revisions, and deployed hooks as ordinary objects."""

from collections.abc import Iterable

import reconcilekit as rk

from ..render.manifests import Manifest
from ..render.pipeline import Rendered
from ..resources import Item, Status
from ..revisions import Run, State
from .hooks import run_key
from .jobs import JOB, POD
from .marks import DIGEST, annotation, marked
from .plan import find_in
from .target import Target


def jobs_that_ran(status: Status) -> dict[str, Run]:
    ready = rk.find_condition(status.conditions, "Ready")
    reason = ready.reason if ready else "Reconciling"
    state = {"Reconciling": State.RUNNING, "RolloutFailed": State.FAILED}.get(
        reason, State.SUCCEEDED
    )
    jobs = [item for item in status.inventory if item.uid and item.group_kind == JOB]
    return {str(item): Run(state=state) for item in jobs}


async def hooks_that_ran(
    rendered: Rendered, inventory: Iterable[Item], target: Target
) -> dict[str, Run]:
    """All of them, unless the chart has changed meanwhile: a Job or Pod is new, or differs."""
    find, is_changed = find_in(inventory, target), False
    ran, others = dict[str, Run](), dict[str, Run]()
    for hook in rendered.hooks:
        events = [event for event in hook.events if event.endswith("-upgrade")]
        item = find(hook.manifest)
        if not events:
            continue
        runs = (
            {run_key(event, item): Run(state=State.SUCCEEDED) for event in events} if item else {}
        )
        if hook.manifest["kind"] not in (JOB[1], POD[1]):
            others |= runs
        elif item and item.uid and not await _differs(item, hook.manifest, target):
            ran |= runs
        else:
            is_changed = True
    return ran if is_changed else ran | others


async def _differs(item: Item, manifest: Manifest, target: Target) -> bool:
    live = await target.read(item)
    digest = annotation(marked(manifest, item, target), DIGEST)
    return live is not None and annotation(live, DIGEST) != digest
