"""Keeps in an annotation what a version cannot hold, and puts it back.

The annotation is a stored format: `{"version": 1, "lost": {API_VERSION: [LOSS, ...]}}`. A loss is
a place at which converting there and back does not give the original.
"""

import collections
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from reconcilekit.model.constraints import Schema
from reconcilekit.model.fields import LIST_KEYS
from reconcilekit.model.patch import is_same
from reconcilekit.model.structural import ANYTHING, field_schema, item_schema, misfit, pruned

ANNOTATION = "reconcilekit/conversion-data"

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


def read_stash(text: object) -> dict[str, list[Loss]]:
    """The losses of each version. Users can edit the text, so what cannot be read is ignored."""
    try:
        return msgspec.json.decode(text, type=_Stash).lost if isinstance(text, str) else {}
    except (ValueError, msgspec.DecodeError, RecursionError):
        return {}


def write_stash(lost: dict[str, list[Loss]]) -> str:
    # The same text each time, or an unchanged object would be stored anew.
    return msgspec.json.encode(_Stash(1, lost), order="deterministic").decode()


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
