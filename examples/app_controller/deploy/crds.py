"""Installs a chart's crds/ as helm does: what is missing is made, and never changed or deleted."""

import reconcilekit as rk

from ..problems import Waiting
from ..render.manifests import Manifest
from .marks import marked
from .plan import item_for
from .target import Target


async def install_crds(crds: list[Manifest], target: Target) -> None:
    pending = []
    for manifest in crds:
        item = await item_for(manifest, target)
        live = await target.read(item)
        if live is None:
            # A conflict means that another App has just made it.
            await target.apply(item, marked(manifest, item, target), force=False)
        if live is None or not rk.readiness(live):
            pending.append(item)
    for item in pending:
        if not ((live := await target.read(item)) and rk.readiness(live)):
            raise Waiting(f"{item} to be established")
