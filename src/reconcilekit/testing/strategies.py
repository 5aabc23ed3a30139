"""hypothesis strategies for the values that a CRD's schema allows. CEL rules are not heeded."""

import base64
import math
from datetime import datetime
from typing import Any

from hypothesis import strategies as st

from reconcilekit.model.constraints import Schema
from reconcilekit.model.fields import LIST_KEYS, LIST_TYPE
from reconcilekit.model.storable import INT_OR_STRING
from reconcilekit.model.structural import ANYTHING, item_schema, misfit

Values = st.SearchStrategy[Any]

_MOST_EXTRA_ITEMS = 3
# A pod's template has thousands of fields. A few in each object keep examples small and quick.
_MOST_OPTIONAL_FIELDS = 4
_LETTERS = st.characters(codec="utf-8")
_SCALARS = st.booleans() | st.integers(-(2**53), 2**53) | st.text(_LETTERS, max_size=8)
_TIMES = st.datetimes(datetime(1970, 1, 1), datetime(2200, 1, 1))  # noqa: DTZ001
_FORMATS: dict[str, Values] = {
    "date-time": _TIMES.map(lambda time: f"{time:%Y-%m-%dT%H:%M:%S}Z"),
    "date": _TIMES.map(lambda time: f"{time:%Y-%m-%d}"),
    "byte": st.binary(max_size=8).map(lambda data: base64.b64encode(data).decode()),
    "uuid": st.uuids().map(str),
    "ipv4": st.ip_addresses(v=4).map(str),
    "ipv6": st.ip_addresses(v=6).map(str),
}


def values_of(schema: Schema, *, partial: bool) -> Values:
    """In a `partial` value, any field but the key of a list's item may be missing."""
    return st.deferred(lambda: _values(schema, partial, keys=()))


def _values(schema: Schema, partial: bool, keys: Any) -> Values:
    for one in (schema, *schema.get("allOf", ())):
        if "enum" in one:
            return st.sampled_from(one["enum"])
    match schema.get("type"):
        case "object":
            return _objects(schema, partial, keys)
        case "array":
            return _arrays(schema, partial)
        case "boolean":
            return st.booleans()
        case "string":
            values = _texts(schema)
        case "integer" | "number":
            values = _numbers(schema)
        case _ if schema.get(INT_OR_STRING):
            values = st.integers(0, 2**31 - 1) | _texts(schema)
        case _:
            return _SCALARS | st.lists(_SCALARS, max_size=2)
    return values.filter(lambda value: misfit(value, schema) is None)


def _objects(schema: Schema, partial: bool, keys: Any) -> Values:
    if "properties" not in schema:
        return st.dictionaries(
            st.text(_LETTERS, max_size=8),
            values_of(schema.get("additionalProperties", ANYTHING), partial=partial),
            min_size=(least := schema.get("minProperties", 0)),
            max_size=schema.get("maxProperties", least + _MOST_EXTRA_ITEMS),
        )
    properties = schema["properties"]
    fields = {name: values_of(one, partial=partial) for name, one in properties.items()}
    # The API server fills in defaults before it converts a whole object.
    whole = [*schema.get("required", ()), *(n for n, one in properties.items() if "default" in one)]
    always = {*keys, *(() if partial else whole)}
    optional = sorted(fields.keys() - always)
    chosen = st.sets(st.sampled_from(optional), max_size=_MOST_OPTIONAL_FIELDS)

    @st.composite
    def objects(draw: st.DrawFn) -> dict[str, Any]:
        names = always | (draw(chosen) if optional else set())
        return {name: draw(fields[name]) for name in sorted(names)}

    return objects()


def _arrays(schema: Schema, partial: bool) -> Values:
    keys, least = schema.get(LIST_KEYS, ()), schema.get("minItems", 0)

    def identity(item: Any) -> str:
        return repr([item[key] for key in keys] if keys else item)

    return st.lists(
        # Apply takes any other list whole or not at all.
        _values(item_schema(schema), partial and bool(keys), keys),
        min_size=least,
        max_size=min(schema.get("maxItems", math.inf), least + _MOST_EXTRA_ITEMS),
        unique_by=identity if schema.get(LIST_TYPE) in ("set", "map") else None,
    )


def _texts(schema: Schema) -> Values:
    for one in (schema, *schema.get("anyOf", ())):
        if one.get("format") in _FORMATS:
            return _FORMATS[one["format"]]
    if pattern := schema.get("pattern"):
        # In Go, \d and \w are ASCII, and $ does not match before a last newline.
        return st.from_regex(pattern, alphabet=st.characters(min_codepoint=32, max_codepoint=126))
    return st.text(_LETTERS, min_size=schema.get("minLength", 0), max_size=schema.get("maxLength"))


def _numbers(schema: Schema) -> Values:
    bits = 31 if schema.get("format") == "int32" else 63
    low, high = schema.get("minimum", -(2**bits)), schema.get("maximum", 2**bits - 1)
    if schema["type"] == "number" and "multipleOf" not in schema:
        return st.floats(float(low), float(high))
    step = schema.get("multipleOf", 1)
    return st.integers(-int(-low // step), int(high // step)).map(lambda count: count * step)
