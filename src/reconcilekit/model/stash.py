"""Keeps in annotations what a version cannot hold, and puts it back.

They are a stored format. One holds `{"version": 1, "lost": {API_VERSION: [LOSS, ...]}}`, where a
loss is a place at which converting there and back does not give the original.

Each kept field also has a mark, an empty annotation, and is put back only if that is still there.
To remove a field, server-side apply converts the object with it and without it to each manager's
version, and deletes the keys that only the first has. Without a mark, the field would return.
"""

import collections
import hashlib
import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec

from reconcilekit.model.constraints import Schema
from reconcilekit.model.fields import LIST_KEYS, LIST_TYPE, MAP_TYPE
from reconcilekit.model.patch import is_same
from reconcilekit.model.structural import ANYTHING, field_schema, item_schema, misfit, pruned

ANNOTATION = "reconcilekit/conversion-data"
MARK_PREFIX = "conversion.reconcilekit/"
# The outermost fields get them. It is part of the format, since a reader must expect the same ones.
_MOST_MARKS = 64

Step = str | tuple[str, int]
"""A field's name, or a list item: the digest of its identity, and how many like it come before."""

_ABSENT: Any = msgspec.UNSET


class Loss(msgspec.Struct, frozen=True, omit_defaults=True):
    """One place that a round trip changes."""

    path: tuple[Step, ...]
    value: Any = _ABSENT
    """What the original had there, if anything."""
    over: str = ""
    """The digest of what the round trip left there, if anything. Anything else is a newer edit."""


class _Stash(msgspec.Struct):
    """The annotation's text."""

    version: Literal[1]
    lost: dict[str, list[Loss]]


Lost = dict[str, list[Loss]]
"""By apiVersion."""
Schemas = Mapping[str, Schema]
"""By apiVersion."""
_Path = tuple[Step, ...]


def take_stash(annotations: dict[str, str], schemas: Schemas) -> Lost:
    """Removes it from `annotations`. Users can edit those, so what cannot be read is ignored."""
    text = annotations.pop(ANNOTATION, "")
    marks = {name for name in annotations if name.startswith(MARK_PREFIX)}
    for name in marks:
        del annotations[name]
    try:
        found = msgspec.json.decode(text, type=_Stash).lost if text else {}
    except (ValueError, msgspec.DecodeError, RecursionError):
        return {}
    lost = {version: some for version, some in found.items() if version in schemas}
    gone = {place for place in _marked_places(lost, schemas) if _mark(*place) not in marks}
    for version, some in lost.items():
        paths = {path for its_version, path in gone if its_version == version}
        some[:] = [
            Loss(path, _without(paths, one.value, path, _at(path, schemas[version])), one.over)
            for one in some
            if (path := one.path) not in paths
        ]
    return lost


def stash_annotations(lost: Lost, schemas: Schemas) -> dict[str, str]:
    if not (lost := {version: some for version, some in lost.items() if some}):
        return {}
    # The same text each time, or an unchanged object would be stored anew.
    text = msgspec.json.encode(_Stash(1, lost), order="deterministic").decode()
    return {ANNOTATION: text} | {_mark(*place): "" for place in _marked_places(lost, schemas)}


def _mark(version: str, path: _Path) -> str:
    return MARK_PREFIX + _digest([version, path])


def _marked_places(lost: Lost, schemas: Schemas) -> Iterator[tuple[str, _Path]]:
    """The shortest paths first, so that removing one field takes no other's mark away."""
    waiting: list[tuple[Any, ...]] = []
    counter = itertools.count()

    def add(version: str, path: _Path, value: Any, schema: Schema) -> None:
        order = len(path), _mark(version, path), next(counter)
        heapq.heappush(waiting, (order, version, path, value, schema))

    for version, some in lost.items():
        for loss in some:
            if loss.value is not _ABSENT:
                add(version, loss.path, loss.value, _at(loss.path, schemas[version]))
    for _ in range(_MOST_MARKS):
        if not waiting:
            return
        _, version, path, value, schema = heapq.heappop(waiting)
        yield version, path
        for step, part, inner in _parts(value, schema):
            add(version, (*path, step), part, inner)


def _parts(value: Any, schema: Schema) -> list[tuple[Step, Any, Schema]]:
    """What apply can remove from a value by itself."""
    if isinstance(value, dict) and schema.get(MAP_TYPE) != "atomic":
        return [(name, part, _at((name,), schema)) for name, part in value.items()]
    if isinstance(value, list) and schema.get(LIST_TYPE) in ("map", "set"):
        steps = zip(_steps(value, schema), value, strict=True)
        return [(step, item, item_schema(schema)) for step, item in steps]
    return []


def _without(paths: set[_Path], value: Any, path: _Path, schema: Schema) -> Any:
    """`value`, which is at `path`, less its parts at `paths`."""
    if not any(one[: len(path)] == path for one in paths) or not (parts := _parts(value, schema)):
        return value
    kept = {
        step: _without(paths, part, (*path, step), inner)
        for step, part, inner in parts
        if (*path, step) not in paths
    }
    return kept if isinstance(value, dict) else list(kept.values())


def _at(path: _Path, schema: Schema) -> Schema:
    for step in path:
        inner = field_schema(schema, step) if isinstance(step, str) else item_schema(schema)
        schema = inner or ANYTHING
    return schema


def losses(original: Any, back: Any, schema: Schema, path: tuple[Step, ...] = ()) -> Iterator[Loss]:
    """What it takes to make the original of `back`, which is its round trip."""
    if is_same(original, back):
        return
    if isinstance(original, dict) and isinstance(back, dict):
        for name in sorted(original.keys() | back.keys()):
            ours, theirs = original.get(name, _ABSENT), back.get(name, _ABSENT)
            yield from losses(ours, theirs, field_schema(schema, name) or ANYTHING, (*path, name))
    elif isinstance(original, list) and isinstance(back, list) and len(original) == len(back):
        for step, ours, theirs in zip(_steps(back, schema), original, back, strict=True):
            yield from losses(ours, theirs, item_schema(schema), (*path, step))
    else:
        yield Loss(path, original, _digest(back))


def restored(body: dict[str, Any], lost: Sequence[Loss], schema: Schema) -> dict[str, Any]:
    """A copy of `body` with each loss put back that fits, and whose place has not been edited."""
    result: dict[str, Any] = pruned(body, schema)
    indexes: dict[int, dict[Step, int]] = {}
    # All are found first, since a change to an item can change its identity.
    places = [(loss, _place(result, loss, schema, indexes)) for loss in lost]
    for loss, place in places:
        if place is None:
            continue
        holder, key = place
        if loss.value is not _ABSENT:
            holder[key] = loss.value
        elif isinstance(holder, dict):
            holder.pop(key, None)
    return result


def _place(
    value: Any, loss: Loss, schema: Schema, indexes: dict[int, dict[Step, int]]
) -> tuple[Any, Any] | None:
    """The object or list, and the key in it, at which a loss can be put back."""
    place: tuple[Any, Any] | None = None
    for step in loss.path:
        if isinstance(value, dict) and isinstance(step, str):
            if (inner := field_schema(schema, step)) is None:
                return None
            place, value, schema = (value, step), value.get(step, _ABSENT), inner
        elif isinstance(value, list):
            if id(value) not in indexes:
                indexes[id(value)] = {one: at for at, one in enumerate(_steps(value, schema))}
            if (at := indexes[id(value)].get(step)) is None:
                return None
            place, value, schema = (value, at), value[at], item_schema(schema)
        else:
            return None
    fits = loss.value is _ABSENT or misfit(loss.value, schema) is None
    return place if fits and _digest(value) == loss.over else None


def _steps(items: list[Any], schema: Schema) -> Iterator[Step]:
    """An item is known by its keys, or its name, or else by all of it. Never by its position."""
    keys = schema.get(LIST_KEYS, ["name"])
    seen: collections.Counter[str] = collections.Counter()
    for item in items:
        has_key = isinstance(item, dict) and any(key in item for key in keys)
        identity = _digest([item.get(key) for key in keys] if has_key else item)
        yield identity, seen[identity]
        seen[identity] += 1


def _digest(value: Any) -> str:
    if value is _ABSENT:
        return ""
    text = msgspec.json.encode(value, order="deterministic")
    return hashlib.blake2b(text, digest_size=8).hexdigest()
