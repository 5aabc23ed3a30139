"""Turns what a mutator changed into a JSON patch on the object that the API server sent."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from reconcilekit.model.codec import Codec
from reconcilekit.model.errors import DecodeError
from reconcilekit.model.patch import is_same, rebased

Json = dict[str, Any]


def edited(codec: Codec[Any], before: Json, after: Json, sent: Json) -> Json:
    """`sent` with the changes from `before` to `after`, which are as the class sees it."""
    with_parents = _with_parents(before, after, sent)
    if with_parents is not sent:
        # A new parent gets only what changed in it, unless it would then read as something else.
        least: Json = rebased(before, after, with_parents)
        with contextlib.suppress(DecodeError):
            if is_same(codec.encode(codec.decode(msgspec.json.encode(least))), after):
                return least
    whole: Json = rebased(before, after, sent)
    return whole


def _with_parents(before: Json, after: Json, sent: Json) -> Json:
    """Adds the changed objects that only the class's defaults supplied, as empty ones."""
    for name, new in after.items():
        old, held = before.get(name), sent.get(name)
        if isinstance(old, dict) and isinstance(new, dict) and not is_same(old, new):
            filled = _with_parents(old, new, held if isinstance(held, dict) else {})
            if filled is not held:
                sent = {**sent, name: filled}
    return sent


def json_patch(old: Any, new: Any, path: str = "") -> Iterator[Json]:
    """RFC 6902 operations. None has a path whose parent `old` lacks."""
    if is_same(old, new):
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            inner = f"{path}/{name.replace('~', '~0').replace('/', '~1')}"
            if name not in new:
                yield {"op": "remove", "path": inner}
            elif name not in old:
                yield {"op": "add", "path": inner, "value": new[name]}
            else:
                yield from json_patch(old[name], new[name], inner)
    elif isinstance(old, list) and isinstance(new, list):
        yield from _list_patch(old, new, path)
    else:
        yield {"op": "replace", "path": path, "value": new}


def _list_patch(old: list[Any], new: list[Any], path: str) -> Iterator[Json]:
    old_end, new_end = len(old), len(new)
    while old_end and new_end and is_same(old[old_end - 1], new[new_end - 1]):
        old_end, new_end = old_end - 1, new_end - 1
    shared = min(old_end, new_end)
    for index in range(shared):
        yield from json_patch(old[index], new[index], f"{path}/{index}")
    for index in reversed(range(shared, old_end)):
        yield {"op": "remove", "path": f"{path}/{index}"}
    for index in range(shared, new_end):
        yield {"op": "add", "path": f"{path}/{index}", "value": new[index]}
