"""Applies a plan."""

import reconcilekit as rk

from ..problems import Problem
from ..render.manifests import Manifest
from ..resources import Item
from ..status import Owner
from .handover import without_dropped
from .marks import applied_fields, check_claim, is_up_to_date
from .plan import Step
from .target import NOT_SERVED, Target


async def apply(steps: list[Step], owner: Owner, target: Target, ctx: rk.Context) -> Step | None:
    """Applies what differs. Returns the step that has to wait for its CRD, if one does."""
    await _record(steps, owner, target, ctx)
    inventory = {item.identity: item for item in owner.status.inventory}
    for step in steps:
        item = inventory[step.item.identity]
        if step.is_settled or (step.live and is_up_to_date(item, step.manifest, step.live, target)):
            continue
        try:
            step.live = await apply_object(step.item, step.manifest, step.live, target)
        except Problem as problem:
            if problem.reason == NOT_SERVED and step.has_own_crd:
                return step
            raise
        item.uid, item.fields = step.item.uid, step.item.fields
    return None


async def _record(steps: list[Step], owner: Owner, target: Target, ctx: rk.Context) -> None:
    """Stores the inventory before anything is made, so that a crash leaves nothing unlisted."""
    wanted = {step.item.identity: step.item for step in steps}
    # What an earlier attempt never made is dropped, or failed attempts would pile up.
    items = {
        item.identity: item
        for item in owner.status.inventory
        if item.identity in wanted or item.uid or await target.read(item)
    }
    items |= wanted
    if (inventory := list(items.values())) != owner.status.inventory:
        owner.status.inventory = inventory
        await ctx.save(owner)


async def apply_object(
    item: Item, manifest: Manifest, live: Manifest | None, target: Target
) -> Manifest:
    """Returns the object as stored, and notes its UID and fields in `item`."""
    if live and (entries := without_dropped(live, manifest, target.field_manager)):
        await target.patch(item, live, {"metadata": {"managedFields": entries}})
    # Without force, the owner annotation is a lock: if another App has made the object since it
    # was read, the server reports a conflict.
    stored = await target.apply(item, manifest, force=False)
    if stored is None:
        if live := await target.read(item):
            check_claim(item, live, target)
        stored = await target.apply(item, manifest, force=True)
    assert stored is not None
    item.uid, item.fields = stored["metadata"]["uid"], applied_fields(stored, target)
    return stored
