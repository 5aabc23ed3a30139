"""A three-way merge: replays a pass's changes on the stored object, as a JSON merge patch."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import attrs

from reconcilekit.model.storable import has_nulls

_ABSENT: Any = object()
_NATURAL_KEYS = ("name", "type", "uid")
_SHARED_METADATA: dict[str, Any] = {
    "labels": {},
    "annotations": {},
    "finalizers": [],
    "ownerReferences": [],
}


class NullBearingPatch(dict[str, Any]):
    """A merge patch with a null that is meant as a value. The server would take it for a removal.

    `result` is what the patch should make of the stored state, to be sent in another way.
    """

    def __init__(self, patch: dict[str, Any], result: dict[str, Any]) -> None:
        super().__init__(patch)
        self.result = result


@attrs.frozen(eq=False)
class WeakDefault:
    """Wraps a default in `before`, so that its field is written if the stored state lacks it.

    If the stored state has the field, it is overwritten only if `after` differs from `value`.
    """

    value: Any


def merge_patch(
    before: dict[str, Any], after: dict[str, Any], stored: dict[str, Any]
) -> dict[str, Any]:
    """The patch that makes on `stored` only the changes from `before` to `after`.

    `stored` may have fields that the others lack, lack their defaults, and be newer. A patch
    replaces lists whole, so lock it on the resourceVersion of `stored`.
    """
    if "metadata" in before or "metadata" in after:
        before, after, stored = map(_with_shared_metadata, (before, after, stored))
    result = _rebase(before, after, stored)
    patch = _difference(stored, result)
    return NullBearingPatch(patch, result) if _sets_null(patch, result) else patch


def rebased(before: dict[str, Any], after: dict[str, Any], stored: dict[str, Any]) -> Any:
    """`stored` with only the changes from `before` to `after`, for a write of the whole object."""
    return _rebase(before, after, stored)


def _sets_null(patch: Any, result: Any) -> bool:
    """Whether `patch` has a null that stands for a value in `result`, and not for a removal."""
    if not isinstance(patch, dict):
        # The server drops nulls even from the objects in a list.
        return patch is None or has_nulls(patch)
    return any(_sets_null(patch[name], result[name]) for name in patch if name in result)


def _with_shared_metadata(obj: dict[str, Any]) -> dict[str, Any]:
    # Removing the last label removes `labels` from the wire. That must not take others' labels.
    metadata = obj.get("metadata") or {}
    shared = {name: metadata.get(name) or empty for name, empty in _SHARED_METADATA.items()}
    return {**obj, "metadata": {**metadata, **shared}}


def _difference(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    patch: dict[str, Any] = {name: None for name in old if name not in new}
    for name, value in new.items():
        previous = old.get(name, _ABSENT)
        if not is_same(previous, value):
            nested = isinstance(previous, dict) and isinstance(value, dict)
            patch[name] = _difference(previous, value) if nested else value
    return patch


def _rebase(before: Any, after: Any, stored: Any) -> Any:
    """What `stored` should become."""
    if isinstance(before, WeakDefault):
        return after if stored is _ABSENT else _rebase(before.value, after, stored)
    if is_same(before, after):
        return stored
    if isinstance(after, dict) and isinstance(stored, dict):
        return _rebase_fields(before if isinstance(before, dict) else {}, after, stored)
    if isinstance(after, list) and isinstance(stored, list):
        return _rebase_list(before if isinstance(before, list) else [], after, stored)
    return after


def _rebase_fields(
    before: dict[Any, Any], after: dict[Any, Any], stored: dict[Any, Any]
) -> dict[Any, Any]:
    merged = {}
    for name in stored | after:
        value = _rebase(
            before.get(name, _ABSENT), after.get(name, _ABSENT), stored.get(name, _ABSENT)
        )
        if value is not _ABSENT:
            merged[name] = value
    return merged


def _rebase_list(before: list[Any], after: list[Any], stored: list[Any]) -> list[Any]:
    if key := _natural_key(before, after, stored):
        old, new, held = ({item[key]: item for item in side} for side in (before, after, stored))
    else:
        old = dict(enumerate(before))
        new = _traced(after, before, edited_in_place=len(after) == len(before))
        held = _traced(stored, before, edited_in_place=False)
    merged = _rebase_fields(old, new, held)
    return [merged[identity] for identity in _order(old, new, held, merged)]


def _order(
    old: dict[Any, Any], new: dict[Any, Any], held: dict[Any, Any], merged: dict[Any, Any]
) -> list[Any]:
    """The stored order, with the moves and insertions of the pass."""
    order = [identity for identity in held if identity in merged]
    if [i for i in old if i in new] != [i for i in new if i in old]:
        moved = (identity for identity in new if identity in held)
        order = [next(moved) if identity in new else identity for identity in order]
    position = len(order)
    for identity in reversed(new):
        if identity in held:
            position = order.index(identity)
        elif identity in merged:
            order.insert(position, identity)
    return order


def _natural_key(*sides: list[Any]) -> str | None:
    """The field, if any, that tells the items apart in each of these lists."""

    def identifies(key: str, items: list[Any]) -> bool:
        values = [item.get(key) if isinstance(item, dict) else None for item in items]
        return all(isinstance(value, str) for value in values) and len(set(values)) == len(values)

    return next((k for k in _NATURAL_KEYS if all(identifies(k, side) for side in sides)), None)


def _traced(items: list[Any], originals: list[Any], *, edited_in_place: bool) -> dict[Any, Any]:
    """Identifies the items of a list that has no natural key.

    Each is keyed by the index of the original that it most resembles, or by content if it is new.
    """
    origins = _equal_originals(items, originals)
    unclaimed = {i for i, item in enumerate(originals) if isinstance(item, dict)}
    unclaimed -= set(origins.values())
    strays = [i for i, item in enumerate(items) if isinstance(item, dict) and i not in origins]
    candidates = [
        (-agreeing, differing, abs(index - origin), index, origin)
        for index in strays
        for origin in unclaimed
        for agreeing, differing in [_compare(items[index], originals[origin])]
        if agreeing or (index == origin and (edited_in_place or not differing))
    ]
    for *_, index, origin in sorted(candidates):
        if index not in origins and origin in unclaimed:
            origins[index] = origin
            unclaimed.remove(origin)

    traced: dict[Any, Any] = {}
    repeats: Counter[Hashable] = Counter()
    for index, item in enumerate(items):
        if index in origins:
            traced[origins[index]] = item
        else:
            content = _hashable(item)
            repeats[content] += 1
            traced[content, repeats[content]] = item
    return traced


def _equal_originals(items: list[Any], originals: list[Any]) -> dict[int, int]:
    """For each item that equals an original, the index of that one; its own index if it can."""
    origins = {i: i for i, pair in enumerate(zip(items, originals, strict=False)) if is_same(*pair)}
    spare: dict[Hashable, list[int]] = {}
    for index, original in enumerate(originals):
        if index not in origins:
            spare.setdefault(_hashable(original), []).append(index)
    for index, item in enumerate(items):
        if index not in origins and (equals := spare.get(_hashable(item))):
            origins[index] = equals.pop(0)
    return origins


def _compare(one: Any, other: Any) -> tuple[int, int]:
    """How many of the values that both have agree, and how many differ."""
    if isinstance(one, dict) and isinstance(other, dict):
        counts = [_compare(one[name], other[name]) for name in one.keys() & other.keys()]
    elif isinstance(one, list) and isinstance(other, list):
        counts = [_compare(*pair) for pair in zip(one, other, strict=False)]
    else:
        return (1, 0) if one == other else (0, 0 if isinstance(other, WeakDefault) else 1)
    return sum(count[0] for count in counts), sum(count[1] for count in counts)


def is_same(one: Any, other: Any) -> bool:
    """Whether two JSON values are equal."""
    if one is other or one != other:
        return one is other
    return repr(one) == repr(other) or _hashable(one) == _hashable(other)


def _hashable(value: Any) -> Hashable:
    """Equal for equal JSON, in which true is not 1."""
    if isinstance(value, dict):
        return frozenset((name, _hashable(item)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value
