"""Names the owner of a child that cannot carry an owner reference.

The label has the owner's UID, so that the server can list its children. The annotation, format 1:
`{"v": 1, "group": "...", "kind": "...", "namespace": "...", "name": "...", "uid": "..."}`.
"""

from typing import Any, NamedTuple

import msgspec

LABEL = "reconcilekit/owner-uid"
ANNOTATION = "reconcilekit/owner"
_VERSION = 1


class Owner(NamedTuple):
    """The object that controls another."""

    group: str
    kind: str
    name: str
    uid: str
    namespace: str | None = None
    """Only from a mark. An owner reference points into the child's own namespace."""


class _Mark(msgspec.Struct):
    """The JSON in the annotation."""

    v: int
    group: str
    kind: str
    namespace: str
    name: str
    uid: str


class _Metadata(msgspec.Struct):
    """The part of an object's metadata that holds the annotation."""

    annotations: dict[str, str] | None = None


class _Object(msgspec.Struct):
    """Any object, for its metadata."""

    metadata: _Metadata


def add_mark(metadata: dict[str, Any], owner: Owner) -> None:
    mark = _Mark(_VERSION, owner.group, owner.kind, owner.namespace or "", owner.name, owner.uid)
    text = msgspec.json.encode(mark).decode()
    metadata["labels"] = {**metadata.get("labels", {}), LABEL: owner.uid}
    metadata["annotations"] = {**metadata.get("annotations", {}), ANNOTATION: text}


def marked_owner(body: bytes) -> Owner | None:
    """Users can edit the annotation, so one that cannot be read counts as none."""
    try:
        annotations = msgspec.json.decode(body, type=_Object).metadata.annotations or {}
        mark = msgspec.json.decode(annotations.get(ANNOTATION, ""), type=_Mark)
    except msgspec.MsgspecError:
        return None
    owner = Owner(mark.group, mark.kind, mark.name, mark.uid, mark.namespace)
    return owner if mark.v == _VERSION else None
