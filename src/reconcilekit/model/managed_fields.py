"""Restates an object's managedFields in one version, so that they name no other.

Server-side apply converts an object to the version of each entry, and fails if that has gone.
"""

from typing import Any

import msgspec

from reconcilekit.model.constraints import Schema
from reconcilekit.model.fields import LIST_KEYS, LIST_TYPE, MAP_TYPE
from reconcilekit.model.patch import is_same
from reconcilekit.model.structural import ANYTHING, HEADER, body_of, field_schema, item_schema
from reconcilekit.model.versions import Versions, Wire, body_schema

Tree = dict[str, Any]
"""A `fieldsV1`. An empty one owns its whole value, and the key `.` owns the value's presence."""

_ABSENT: Any = object()


def restated(wire: Wire, schema: Schema, versions: Versions | None) -> list[dict[str, Any]]:
    """Its entries, all in its own version, whose schema is `schema`.

    A manager owns what the converter makes of its fields. Where there is no converter, it keeps
    the fields that have the same path in both versions.
    """
    entries: dict[tuple[Any, ...], dict[str, Any]] = {}
    for entry in wire["metadata"].get("managedFields") or ():
        tree = entry.get("fieldsV1") or {}
        if (theirs := entry.get("apiVersion")) != wire["apiVersion"]:
            shared = {key: node for key, node in tree.items() if key[2:] in HEADER}
            rest = {key: node for key, node in tree.items() if key not in shared}
            if versions and theirs in versions.classes:
                tree = shared | _converted(rest, wire, theirs, versions)
            else:
                tree = shared | _present(rest, wire, schema)
        # The entries of one manager's updates differed only in their version.
        identity = entry.get("manager"), entry.get("operation"), entry.get("subresource")
        if twin := entries.get(identity):
            tree = _union(tree, twin["fieldsV1"])
            entry = max(entry, twin, key=lambda one: one.get("time") or "")
        if tree:
            entries[identity] = entry | {"apiVersion": wire["apiVersion"], "fieldsV1": tree}
    return list(entries.values())


def _converted(tree: Tree, wire: Wire, api_version: str, versions: Versions) -> Tree:
    old = versions.convert(wire, api_version)
    old_schema = body_schema(versions.classes[api_version])
    header = {name: old[name] for name in HEADER}

    def made_of(part: Wire) -> Wire:
        return body_of(versions.convert(header | part, wire["apiVersion"], stash=False))

    owned = _extract(tree, body_of(old), old_schema) if tree else {}
    schema = body_schema(versions.classes[wire["apiVersion"]])
    before = tree, owned, old_schema
    return _claim(made_of(owned), made_of(_hollow(owned)), body_of(wire), schema, before) or {}


def _claim(
    made: Any, free: Any, live: Any, schema: Schema, before: tuple[Tree | None, Any, Schema]
) -> Tree | None:
    """The tree for what was `made` of a manager's fields, or None if it owns nothing there.

    `free` is what the converter makes of no fields at all. `before` is the tree, the owned value
    and the schema at the same path in the old version.
    """
    tree, owned, old_schema = before
    if tree is not None and is_same(made, owned) and _shape(schema) == _shape(old_schema):
        return _present(tree, live, schema)
    if not (parts := _parts(made, schema)):
        is_ours = tree is not None or not is_same(made, free)
        return {} if is_ours and not _parts(live, schema) else None
    frees, lives, olds = _parts(free, schema), _parts(live, schema), _parts(owned, old_schema)
    claimed: Tree = {}
    for key in parts.keys() & lives.keys():
        (value, inner), nothing = parts[key], (_ABSENT, ANYTHING)
        earlier = (tree or {}).get(key), *olds.get(key, nothing)
        found = _claim(value, frees.get(key, nothing)[0], lives[key][0], inner, earlier)
        if found is not None:
            is_new_item = key.startswith("k:") and earlier[0] is None and found
            claimed[key] = found | ({".": {}} if is_new_item else {})
    if tree is not None and "." in tree:
        return claimed | {".": {}} if claimed else {}
    return claimed or None


def _parts(value: Any, schema: Schema) -> dict[str, tuple[Any, Schema]]:
    """What can be owned separately in a value, by its key in a tree."""
    if isinstance(value, dict) and schema.get(MAP_TYPE) != "atomic":
        return {f"f:{k}": (item, field_schema(schema, k) or ANYTHING) for k, item in value.items()}
    if isinstance(value, list) and schema.get(LIST_TYPE) == "set":
        return {f"v:{_json(item)}": (item, item_schema(schema)) for item in value}
    if isinstance(value, list) and (keys := schema.get(LIST_KEYS)):
        return {
            f"k:{_json({key: item[key] for key in keys if key in item})}": (item, schema["items"])
            for item in value
        }
    return {}


def _owned_parts(tree: Tree, value: Any, schema: Schema) -> list[tuple[str, Tree, Any, Schema]]:
    parts = _parts(value, schema)
    # Go escapes some characters that we do not.
    nodes = {
        key[:2] + _json(msgspec.json.decode(key[2:])) if key[:2] in ("k:", "v:") else key: node
        for key, node in tree.items()
    }
    return [(key, nodes[key], *part) for key, part in parts.items() if key in nodes]


def _extract(tree: Tree, value: Any, schema: Schema) -> Any:
    """The part of `value` that `tree` owns, with the keys of its list items."""
    if not _parts(value, schema):
        return value
    parts = _owned_parts(tree, value, schema)
    if isinstance(value, dict):
        return {key[2:]: _extract(*rest) for key, *rest in parts}
    return [
        msgspec.json.decode(key[2:]) | _extract(node, item, inner) if key[0] == "k" else item
        for key, node, item, inner in parts
    ]


def _present(tree: Tree, value: Any, schema: Schema) -> Tree:
    """`tree` less what `value` lacks."""
    kept: Tree = {}
    for key, node, item, inner in _owned_parts(tree, value, schema):
        below = _present(node, item, inner)
        if below or not node or "." in node or not _parts(item, inner):
            kept[key] = below
    return kept | {".": {}} if kept and "." in tree else kept


def _hollow(value: dict[str, Any]) -> dict[str, Any]:
    """Its top-level objects, emptied."""
    return {name: {} for name, item in value.items() if isinstance(item, dict)}


def _shape(schema: Schema) -> Any:
    """All of a schema that decides how ownership is divided."""
    inner = {name: _shape(one) for name, one in schema.get("properties", {}).items()}
    nested = [_shape(schema[key]) for key in ("items", "additionalProperties") if key in schema]
    return [schema.get(key) for key in ("type", LIST_TYPE, LIST_KEYS, MAP_TYPE)], inner, nested


def _union(one: Tree, other: Tree) -> Tree:
    merged = one | other
    for key in one.keys() & other.keys():
        below = _union(one[key], other[key])
        merged[key] = below | {".": {}} if below and not (one[key] and other[key]) else below
    return merged


def _json(value: Any) -> str:
    return msgspec.json.encode(value, order="deterministic").decode()
