"""Puts a field's constraints into its schema, and refuses those that the server would ignore."""

import re
from collections.abc import Mapping
from typing import Any

from reconcilekit.model.encoding import to_json
from reconcilekit.model.errors import SetupError
from reconcilekit.model.fields import LIST_KEYS, LIST_TYPE, MAP_TYPE, RULES
from reconcilekit.model.storable import INT_OR_STRING

Schema = dict[str, Any]

_NUMBERS, _TEXT = {"integer", "number"}, {"string"}
# Each keyword's option in `field`, and the types that it applies to.
_OPTIONS = {
    "minimum": ("minimum", _NUMBERS),
    "maximum": ("maximum", _NUMBERS),
    "multipleOf": ("multiple_of", _NUMBERS),
    "minLength": ("min_length", _TEXT),
    "maxLength": ("max_length", _TEXT),
    "pattern": ("pattern", _TEXT),
    "minItems": ("min_items", {"array", "object"}),
    "maxItems": ("max_items", {"array", "object"}),
    LIST_TYPE: ("list_type", {"array"}),
    MAP_TYPE: ("map_type", {"object"}),
}
_MAP_LIMITS = {"minItems": "minProperties", "maxItems": "maxProperties"}
# The server ignores any other format.
FORMATS = {
    "integer": ("int32", "int64"),
    "number": ("float", "double"),
    "string": (
        *("bsonobjectid", "byte", "cidr", "creditcard", "date", "date-time", "duration", "email"),
        *("hexcolor", "hostname", "ipv4", "ipv6", "isbn", "isbn10", "isbn13", "mac", "password"),
        *("rgbcolor", "ssn", "uri", "uuid", "uuid3", "uuid4", "uuid5"),
    ),
}
# The later branches consume escapes and character classes, in which these mean nothing.
_BEYOND_RE2 = re.compile(
    r"""(?P<lacking>
        \(\?(?:<?[=!]|[>#(]|P=|[ims]*[auxL])  # lookaround, atomic groups, conditions, flags
      | \\[1-9](?![0-7]) | \\[ZuUN]           # backreferences, Python's own escapes
      | [*+?}]\+                              # possessive repeats
      | \{(?:\d*,)?(?!1000\b)[1-9]\d{3,},?\d*\}  # more than 1000 repeats
    ) | \\[pPx]\{[^}]*\} | \\. | \[\^?\]?(?:\[:\w+:\]|\\.|[^]\\])*\]""",
    re.VERBOSE,
)


def constrain(schema: Schema, keywords: Mapping[str, Any], where: str) -> None:
    """Adds the keywords. Rules add up, and any other replaces what was there."""
    for keyword, value in keywords.items():
        _check(keyword, value, schema, where)
        if keyword in ("minimum", "maximum"):
            schema.pop(f"exclusive{keyword.capitalize()}", None)
        if keyword == LIST_TYPE:
            schema.pop(LIST_KEYS, None)
        name = _MAP_LIMITS.get(keyword, keyword) if schema.get("type") == "object" else keyword
        schema[name] = [*schema.get(RULES, ()), *value] if keyword == RULES else to_json(value)


def _check(keyword: str, value: Any, schema: Schema, where: str) -> None:
    if keyword in _OPTIONS:
        option, fitting = _OPTIONS[keyword]
        actual = {"integer", "string"} if INT_OR_STRING in schema else {schema.get("type")}
        if not actual & fitting:
            raise SetupError(
                f"{where}: {option}= has no effect on this type. Numbers take minimum and maximum; "
                "strings min_length, max_length and pattern; collections min_items and max_items. "
                "For the items of a collection, write list[Annotated[T, rk.field(...)]]."
            )
    if keyword == "pattern":
        _check_pattern(value, where)
    elif keyword == "format" and value not in (known := FORMATS.get(schema.get("type", ""), ())):
        advice = f"Use one of {', '.join(known)}, or" if known else "Remove it, or use"
        raise SetupError(
            f"{where}: the API server would ignore format={value!r} on this type. "
            f"{advice} a pattern or a CEL rule."
        )
    elif keyword == LIST_KEYS:
        _check_list_keys(value, schema["items"], where)
    elif (keyword, value) == (LIST_TYPE, "set") and not _is_atomic(schema["items"]):
        raise SetupError(
            f"{where}: list_type='set' is for scalars. Give list_map_keys= for a list of objects."
        )


def _check_pattern(pattern: str, where: str) -> None:
    for match in _BEYOND_RE2.finditer(pattern):
        if match["lacking"]:
            raise SetupError(
                f"{where}: the pattern uses {match[0]}, which the API server's RE2 syntax "
                "lacks. Rewrite it, or check this with a CEL rule."
            )


def _check_list_keys(keys: list[str], item: Schema, where: str) -> None:
    fields = item.get("properties", {})
    for key in keys:
        if key not in fields:
            known = f"Use one of the wire names {', '.join(fields)}." if fields else "Remove it."
            raise SetupError(
                f"{where}: its items have no field {key!r} for list_map_keys=. {known}"
            )
        is_present = key in item.get("required", ()) or "default" in fields[key]
        if not is_present or fields[key].get("nullable") or not is_scalar(fields[key]):
            raise SetupError(
                f"{where}: {key!r} cannot be in list_map_keys=. A key must be a scalar that is "
                "required or has a default. A built-in model's fields are so under strict=True."
            )
    if item.get("nullable"):
        raise SetupError(f"{where}: a list with list_map_keys= cannot hold None. Remove `| None`.")


def is_scalar(schema: Schema) -> bool:
    return INT_OR_STRING in schema or schema.get("type") not in ("object", "array", None)


def _is_atomic(schema: Schema) -> bool:
    return is_scalar(schema) or "atomic" in (schema.get(MAP_TYPE), schema.get(LIST_TYPE))
