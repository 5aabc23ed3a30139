"""Deletes what is in the inventory and no longer wanted."""

import itertools
from collections.abc import Collection

from ..render.manifests import Manifest
from ..resources import Identity, Item, Status
from .marks import may_delete
from .order import CRD, NAMESPACE, stage_of
from .target import Target


async def prune(status: Status, target: Target, *, keep: Collection[Identity] = ()) -> Item | None:
    """Returns an object that is still on its way out, if one is. Call it again until none is."""
    stale = [item for item in status.inventory if item.identity not in keep]
    for _, stage in itertools.groupby(sorted(stale, key=stage_of, reverse=True), key=stage_of):
        lingering = []
        for item in stage:
            live = await target.read(item)
            if live and _holds_any(item, live, keep):
                continue
            if live is None or await _remove(item, live, target):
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


def _holds_any(item: Item, live: Manifest, wanted: Collection[Identity]) -> bool:
    """Deleting a Namespace or CRD deletes what is in it."""
    if item.group_kind == CRD:
        defined = live["spec"]["group"], live["spec"]["names"]["kind"]
        return any((one.group, one.kind) == defined for one in wanted)
    return item.group_kind == NAMESPACE and any(one.namespace == item.name for one in wanted)


async def _remove(item: Item, live: Manifest, target: Target) -> bool:
    """Tells whether the object is gone, or is not ours to delete."""
    if not may_delete(item, live, target):
        return True
    if live["metadata"].get("deletionTimestamp"):
        return False
    await target.delete(item, live)
    after = await target.read(item)
    return after is None or not may_delete(item, after, target)
