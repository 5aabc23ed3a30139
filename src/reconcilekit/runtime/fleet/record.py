"""Notes on an owner which members may hold its children, before anything is written there.

The annotation has the finalizer's name. Format 1: `{"v": 1, "clusters": ["<name>"]}`, with
`"orphan": true` once the owner is being deleted and its children are to stay.
"""

from typing import Any

import msgspec

from reconcilekit.model.metadata import ObjectMeta

_VERSION = 1


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """The JSON in the annotation."""

    v: int
    clusters: frozenset[str]
    orphan: bool = False


EMPTY = Record(_VERSION, frozenset())


def read_record(metadata: ObjectMeta, finalizer: str) -> Record | None:
    """`None` if it cannot be read, as after an edit by hand."""
    if finalizer not in metadata.annotations:
        return EMPTY
    try:
        record = msgspec.json.decode(metadata.annotations[finalizer], type=Record)
    except msgspec.MsgspecError:
        return None
    return record if record.v == _VERSION else None


def patch_to(record: Record, metadata: ObjectMeta, finalizer: str) -> dict[str, Any]:
    if record == read_record(metadata, finalizer):
        return {}
    text = msgspec.json.encode(record, order="deterministic").decode() if record.clusters else None
    # With the finalizers in it, the patch counts as bookkeeping, which starts no other pass.
    return {"metadata": {"finalizers": metadata.finalizers, "annotations": {finalizer: text}}}
