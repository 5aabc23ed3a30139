"""Sees to it that an object which is to be kept does not go with another that we delete."""

import json
from collections.abc import Collection, Iterable

from ..problems import Problem
from ..render.manifests import Manifest
from ..resources import Identity, Item
from ..settings import MIB
from .marks import annotation, may_delete
from .order import CRD, NAMESPACE
from .reads import open_reader
from .target import Target

_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_HOLD_DATA = "persistentvolumeclaims", "secrets", "configmaps"


def is_kept(obj: Manifest) -> bool:
    """Charts put this on the claims and Secrets that hold data."""
    return str(annotation(obj, "helm.sh/resource-policy")).strip().lower() == "keep"


def holds_any(item: Item, live: Manifest, others: Collection[Identity]) -> bool:
    """Deleting a Namespace or CRD deletes what is in it."""
    if item.group_kind == CRD:
        defined = live["spec"]["group"], live["spec"]["names"]["kind"]
        return any((one.group, one.kind) == defined for one in others)
    return item.group_kind == NAMESPACE and any(one.namespace == item.name for one in others)


async def holds_others_kept(item: Item, live: Manifest, target: Target) -> bool:
    """Looks for kept objects that are not in the inventory, as far as the App may list them."""
    if item.group_kind == CRD:
        spec = live["spec"]
        served = [one["name"] for one in spec["versions"] if one["served"]]
        paths = [f"/apis/{spec['group']}/{name}/{spec['names']['plural']}" for name in served[:1]]
    elif item.group_kind == NAMESPACE:
        paths = [f"/api/v1/namespaces/{item.name}/{plural}" for plural in _HOLD_DATA]
    else:
        return False
    async with open_reader(target, limit=32 * MIB) as reader:
        for path in paths:
            status, body = await reader.get(path, _METADATA)
            if status not in (200, 403, 404):
                raise Problem(
                    "DeployFailed", f"Cannot see what is in {item}: the server answered {status}."
                )
            if status == 200 and any(map(is_kept, json.loads(body)["items"] or ())):
                return True
    return False


async def disown_kept(items: Iterable[Item], leaving: Collection[str], target: Target) -> None:
    """Takes the owners with these UIDs off each kept object, or it would be collected with them."""
    for item in items:
        live = await target.read(item)
        if live and is_kept(live) and may_delete(item, live, target):
            owners = live["metadata"].get("ownerReferences") or []
            if (staying := [one for one in owners if one["uid"] not in leaving]) != owners:
                await target.patch(item, live, {"metadata": {"ownerReferences": staying}})
