"""Deletes what is in the inventory and no longer wanted."""

import itertools
from collections.abc import Container

from ..resources import Item, Status
from .marks import may_delete
from .order import stage_of
from .target import Target


async def prune(
    status: Status, target: Target, *, keep: Container[tuple[str, ...]] = ()
) -> Item | None:
    """Returns an object that is still on its way out, if one is. Call it again until none is."""
    stale = [item for item in status.inventory if item.identity not in keep]
    for _, stage in itertools.groupby(sorted(stale, key=stage_of, reverse=True), key=stage_of):
        lingering = []
        for item in stage:
            if await _remove(item, target):
                status.inventory.remove(item)
            else:
                lingering.append(item)
        if lingering:
            return lingering[0]
    return None


async def _remove(item: Item, target: Target) -> bool:
    """Tells whether the object is gone, or is no longer ours."""
    live = await target.read(item)
    if live and may_delete(item, live, target) and not live["metadata"].get("deletionTimestamp"):
        await target.delete(item, live)
        live = await target.read(item)
    return live is None or not may_delete(item, live, target)
