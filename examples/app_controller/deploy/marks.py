"""Tells whose an object is, and whether it is still as it was applied."""

import base64
import hashlib
import json

from ..problems import Problem
from ..render.manifests import Manifest
from ..resources import GROUP, Item
from .target import Target

OWNER = f"{GROUP}/owner"
# On the object, not in the inventory: the hash of a Secret is for those who may read the Secret.
DIGEST = f"{GROUP}/digest"


def marked(manifest: Manifest, item: Item, target: Target) -> Manifest:
    """The manifest as it is sent."""
    metadata = manifest["metadata"] | {"namespace": item.namespace}
    manifest = _without_string_data(manifest) | {"metadata": metadata}
    marks = {OWNER: target.owner, DIGEST: _hash(manifest)}
    metadata["annotations"] = (metadata.get("annotations") or {}) | marks
    return manifest


def annotation(obj: Manifest, name: str) -> str | None:
    value: str | None = (obj["metadata"].get("annotations") or {}).get(name)
    return value


def check_claim(item: Item, live: Manifest, target: Target) -> None:
    """Refuses an object that is not the target's to change."""
    owner = annotation(live, OWNER)
    has_lost_its_mark = owner is None and item.uid == live["metadata"]["uid"]
    if owner == target.owner or has_lost_its_mark:
        return
    raise Problem(
        "NotOwned",
        f"{item} belongs to {owner[:400]}. Rename it, or remove it there."
        if owner
        else f"{item} exists already. Rename it, or hand it over with the annotation "
        f"{OWNER}={target.owner!r}.",
    )


def may_delete(item: Item, live: Manifest, target: Target) -> bool:
    """Neither an edited inventory nor a copied annotation is enough by itself."""
    return annotation(live, OWNER) == target.owner and item.uid in (None, live["metadata"]["uid"])


def applied_fields(live: Manifest, target: Target) -> str | None:
    """A hash of which fields the server counts as ours.

    Whoever changes or removes a field takes it out of that set. So this shows drift without
    comparing values, which the server defaults and normalises.
    """
    for entry in live["metadata"].get("managedFields") or ():
        if (entry.get("manager"), entry.get("operation")) == (target.field_manager, "Apply"):
            return _hash(entry.get("fieldsV1"))
    return None


def has_drifted(item: Item, live: Manifest, target: Target) -> bool:
    return not item.fields or item.fields != applied_fields(live, target)


def is_up_to_date(item: Item, manifest: Manifest, live: Manifest, target: Target) -> bool:
    is_same_manifest = annotation(live, DIGEST) == annotation(manifest, DIGEST)
    return is_same_manifest and not has_drifted(item, live, target)


def _without_string_data(manifest: Manifest) -> Manifest:
    """The server moves a Secret's stringData to data, and then tracks nobody's claim to it."""
    if (manifest["apiVersion"], manifest["kind"]) != ("v1", "Secret"):
        return manifest
    texts, data = manifest.get("stringData"), manifest.get("data") or {}
    if not (isinstance(texts, dict) and isinstance(data, dict)):
        return manifest
    if not all(isinstance(text, str) for text in texts.values()):
        return manifest  # The server will say what is wrong with it.
    encoded = {key: base64.b64encode(text.encode()).decode() for key, text in texts.items()}
    rest = {field: value for field, value in manifest.items() if field != "stringData"}
    return rest | {"data": data | encoded}


def _hash(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:20]
