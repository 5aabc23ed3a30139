"""Lets an apply remove a field that the object's earlier author set too.

The server keeps a field while any manager owns it, and who set the same value before us still does.
"""

import json
from typing import Any

from ..render.manifests import Manifest

Fields = dict[str, Any]
"""A tree of `managedFields`, with keys such as "f:data" and 'k:{"name":"web"}'."""


def without_dropped(live: Manifest, manifest: Manifest, manager: str) -> list[Fields] | None:
    """`managedFields` in which nobody else owns what the manifest drops. None if nobody does."""
    entries: list[Fields] = live["metadata"].get("managedFields") or []
    ours = next((one for one in entries if one.get("manager") == manager), None)
    if ours is None:
        return None
    changed = [
        one
        if one is ours or one.get("subresource")
        else one | {"fieldsV1": _release(one["fieldsV1"], ours["fieldsV1"], manifest)}
        for one in entries
    ]
    return None if changed == entries else [one for one in changed if one["fieldsV1"]]


def _release(theirs: Fields, ours: Fields, value: Any) -> Fields:
    """What is left of theirs. `value` is the part of the manifest that both trees describe."""
    left = {}
    for key, inner in theirs.items():
        if key == "." or key not in ours:
            left[key] = inner
        elif (part := _find(key, value)) is not None:
            if (rest := _release(inner, ours[key], part)) or not inner:
                left[key] = rest
        # Otherwise all of it goes, with the defaults that the server filled in for its author.
        elif not _overlap(inner, ours[key]):
            left[key] = inner
    return left


def _overlap(theirs: Fields, ours: Fields) -> bool:
    return not ours or any(key in theirs and _overlap(theirs[key], ours[key]) for key in ours)


def _find(key: str, value: Any) -> Any:
    kind, name = key[0], key[2:]
    if kind == "f":
        return value.get(name) if isinstance(value, dict) else None
    wanted = json.loads(name)

    def is_it(one: Any) -> bool:
        if kind == "k" and isinstance(one, dict):
            # A manifest may leave out a key that has a default, such as a port's protocol.
            return all(one.get(field, given) == given for field, given in wanted.items())
        return bool(one == wanted)

    return next(filter(is_it, value if isinstance(value, list) else ()), None)
