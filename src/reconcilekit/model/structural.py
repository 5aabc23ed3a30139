"""What the API server does with a CRD's schema, for data that it takes on trust."""

import operator
import re
from collections.abc import Callable
from typing import Any

from reconcilekit.model.constraints import Schema
from reconcilekit.model.fields import LIST_KEYS, LIST_TYPE
from reconcilekit.model.storable import FREE_FORM, INT_OR_STRING

HEADER = ("apiVersion", "kind", "metadata")
ANYTHING: Schema = {FREE_FORM: True, "nullable": True}

_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
}
_SIZES: dict[type, str] = {str: "Length", list: "Items", dict: "Properties"}
_BITS = {"int32": 31, "int64": 63}


def field_schema(schema: Schema, name: str) -> Schema | None:
    """None for a field that would be pruned."""
    found: Schema | None = schema.get("properties", {}).get(name)
    if found is None:
        found = schema.get("additionalProperties")
    return ANYTHING if found is None and schema.get(FREE_FORM) else found


def item_schema(schema: Schema) -> Schema:
    items: Schema = schema.get("items", ANYTHING)
    return items


def body_of(wire: dict[str, Any]) -> dict[str, Any]:
    """All of an object that its version decides."""
    return {name: value for name, value in wire.items() if name not in HEADER}


def pruned(value: Any, schema: Schema) -> Any:
    """A copy, less the fields and nulls that the schema has no room for."""
    if isinstance(value, list):
        return [pruned(item, item_schema(schema)) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: pruned(item, inner)
        for name, item in value.items()
        if (inner := field_schema(schema, name)) is not None
        and (item is not None or inner.get("nullable"))
    }


def pruned_path(schema: Schema, by: Schema, path: str = "") -> str | None:
    """The path of a field of `schema` that the other schema has no room for, if there is one."""
    if "type" in by and by["type"] != schema.get("type"):
        return path
    if schema.get(FREE_FORM) and not by.get(FREE_FORM):
        return path
    parts = [
        (inner, field_schema(by, name), f"{path}.{name}")
        for name, inner in schema.get("properties", {}).items()
    ]
    if "items" in schema:
        parts.append((schema["items"], item_schema(by), f"{path}[]"))
    if isinstance(values := schema.get("additionalProperties"), dict):
        parts.append((values, field_schema(by, "*"), f"{path}.*"))
    for ours, theirs, place in parts:
        if (found := place if theirs is None else pruned_path(ours, theirs, place)) is not None:
            return found
    return None


def misfit(value: Any, schema: Schema, path: str = "") -> str | None:
    """The path of a value of the wrong type or beyond a limit. Missing fields and rules pass."""
    if value is None:
        return None if schema.get("nullable") else path
    if not (_has_type(value, schema) and _is_within_limits(value, schema)):
        return path
    if isinstance(value, list):
        parts = [(item, item_schema(schema), f"{path}[{at}]") for at, item in enumerate(value)]
    elif isinstance(value, dict):
        parts = []
        for name, item in value.items():
            if (inner := field_schema(schema, name)) is None:
                return f"{path}.{name}"
            parts.append((item, inner, f"{path}.{name}"))
    else:
        return None
    return next((found for part in parts if (found := misfit(*part)) is not None), None)


def _has_type(value: Any, schema: Schema) -> bool:
    if schema.get(INT_OR_STRING):
        return type(value) in (int, str)
    return "type" not in schema or type(value) in _TYPES[schema["type"]]


def _is_within_limits(value: Any, schema: Schema) -> bool:
    if any(value not in one["enum"] for one in (schema, *schema.get("allOf", ())) if "enum" in one):
        return False
    if type(value) in (int, float):
        return _is_in_range(value, schema)
    if (size := _SIZES.get(type(value))) is None:
        return True
    if not schema.get(f"min{size}", 0) <= len(value) <= schema.get(f"max{size}", len(value)):
        return False
    if isinstance(value, list) and schema.get(LIST_TYPE) in ("set", "map"):
        keys = schema.get(LIST_KEYS)
        names = [
            [one.get(key) for key in keys] if keys and isinstance(one, dict) else one
            for one in value
        ]
        return len(set(map(repr, names))) == len(names)
    try:
        return not isinstance(value, str) or bool(re.search(schema.get("pattern", ""), value))
    except re.error:
        return True  # Go's syntax, which Python lacks.


def _is_in_range(number: float, schema: Schema) -> bool:
    above: Callable[..., bool] = operator.gt if schema.get("exclusiveMinimum") else operator.ge
    below: Callable[..., bool] = operator.lt if schema.get("exclusiveMaximum") else operator.le
    bits, step = _BITS.get(schema.get("format", "")), schema.get("multipleOf")
    return (
        ("minimum" not in schema or above(number, schema["minimum"]))
        and ("maximum" not in schema or below(number, schema["maximum"]))
        and (bits is None or -(2**bits) <= number < 2**bits)
        and not (isinstance(step, int) and number % step)
    )
