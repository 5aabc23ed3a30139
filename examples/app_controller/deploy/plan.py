"""Works out what a deploy has to do. It only reads, so a refusal here has changed nothing."""

from collections.abc import Callable, Iterable, Sequence

import attrs

from ..problems import Problem
from ..render.manifests import Manifest
from ..resources import Identity, Item
from .marks import check_claim, marked
from .order import CRD, stage_of
from .target import NOT_SERVED, Target


@attrs.define
class Step:
    item: Item
    manifest: Manifest = attrs.field(repr=False)
    live: Manifest | None = attrs.field(repr=False)
    has_own_crd: bool
    is_settled: bool = False
    """It is not to be applied, whatever its manifest says."""


async def plan(manifests: list[Manifest], inventory: Sequence[Item], target: Target) -> list[Step]:
    known = {item.identity: item for item in inventory}
    own_kinds = _kinds_defined_in(manifests)
    steps: dict[Identity, Step] = {}
    for manifest in manifests:
        item = await item_for(manifest, target, own_kinds)
        if item.identity in steps:
            raise Problem("InvalidManifest", f"{item} is defined twice. Remove or rename one.")
        if live := await target.read(item):
            before = known.get(item.identity, item)
            item.uid, item.fields = before.uid, before.fields
            check_claim(item, live, target)
            item.uid = live["metadata"]["uid"]
        has_own_crd = item.group_kind in own_kinds
        steps[item.identity] = Step(item, marked(manifest, item, target), live, has_own_crd)
    return sorted(steps.values(), key=lambda step: stage_of(step.item))


def find_in(inventory: Iterable[Item], target: Target) -> Callable[[Manifest], Item | None]:
    """Gives a manifest's item, without asking the cluster whether its kind has namespaces."""
    items = {item.identity: item for item in inventory}

    def find(manifest: Manifest) -> Item | None:
        metadata, group = manifest["metadata"], manifest["apiVersion"].rpartition("/")[0]
        namespace = metadata.get("namespace") or target.namespace
        identity = Identity(group, manifest["kind"], namespace, metadata["name"])
        return items.get(identity) or items.get(identity._replace(namespace=""))

    return find


async def item_for(
    manifest: Manifest, target: Target, own_kinds: dict[tuple[str, str], bool] | None = None
) -> Item:
    metadata = manifest["metadata"]
    item = Item(api_version=manifest["apiVersion"], kind=manifest["kind"], name=metadata["name"])
    is_namespaced = await target.is_namespaced(item)
    if is_namespaced is None and own_kinds:
        is_namespaced = own_kinds.get(item.group_kind)
    if is_namespaced is None:
        raise Problem(
            NOT_SERVED,
            f"The cluster does not serve {item.kind} in {item.api_version}. "
            "Install its CRD, or correct the apiVersion and kind.",
        )
    if is_namespaced:
        item.namespace = metadata.get("namespace") or target.namespace
    return item


def _kinds_defined_in(manifests: list[Manifest]) -> dict[tuple[str, str], bool]:
    """Whether each is namespaced, by its group and kind."""
    kinds = {}
    for manifest in manifests:
        if (manifest["apiVersion"].partition("/")[0], manifest["kind"]) == CRD:
            match manifest.get("spec"):
                case {"group": str(group), "names": {"kind": str(kind)}, "scope": scope}:
                    kinds[group, kind] = scope == "Namespaced"
    return kinds
