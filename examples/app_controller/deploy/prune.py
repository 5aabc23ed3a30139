"""Deletes what is in the inventory and no longer wanted."""

import itertools
from collections.abc import Collection

from ..render.manifests import Manifest
from ..resources import Identity, Item, Status
from .keeping import disown_kept, holds_any, holds_others_kept, is_kept
from .marks import may_delete
from .order import NAMESPACE, stage_of
from .target import Target


async def prune(status: Status, target: Target, *, keep: Collection[Identity] = ()) -> Item | None:
    """Returns an object that is still on its way out, if one is. Call it again until none is.

    What is to be kept stays in the inventory, so that its Namespace or CRD stays later too.
    """
    stale = [item for item in status.inventory if item.identity not in keep]
    staying, going = set(keep), []
    for item in stale:
        live = await target.read(item)
        if live is None:
            status.inventory.remove(item)
        elif is_kept(live):
            staying.add(item.identity)
        else:
            going.append((item, live))
    going = [(item, live) for item, live in going if not holds_any(item, live, staying)]
    leaving = {
        live["metadata"]["uid"]
        for item, live in going
        if may_delete(item, live, target) and not live["metadata"].get("deletionTimestamp")
    }
    if leaving:
        await disown_kept([i for i in status.inventory if i.identity in staying], leaving, target)
    going.sort(key=lambda pair: stage_of(pair[0]), reverse=True)
    for _, stage in itertools.groupby(going, key=lambda pair: stage_of(pair[0])):
        lingering = []
        for item, live in stage:
            if await holds_others_kept(item, live, target):
                continue
            if await _remove(item, live, target):
                status.inventory.remove(item)
            else:
                lingering.append(item)
        if lingering:
            return lingering[0]
    return None


def leave_to_namespace(status: Status, namespace: str) -> None:
    """Strikes a Namespace that is being deleted, and what is in it, from the inventory.

    Its RoleBindings may be gone already, and it cannot end before the Apps in it do.
    """
    status.inventory = [
        item
        for item in status.inventory
        if item.namespace != namespace and item.identity != (*NAMESPACE, "", namespace)
    ]


async def _remove(item: Item, live: Manifest, target: Target) -> bool:
    """Tells whether the object is gone, or is not ours to delete."""
    if not may_delete(item, live, target):
        return True
    if live["metadata"].get("deletionTimestamp"):
        return False
    await target.delete(item, live)
    after = await target.read(item)
    return after is None or not may_delete(item, after, target)
