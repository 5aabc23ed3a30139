"""Puts a field's constraints into its schema, and refuses those that the server would ignore."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from reconcilekit.model import quantity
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
_EXCLUSIVE = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_SIZES: dict[type, str] = {str: "Length", list: "Items", dict: "Properties"}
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
    """Adds the keywords. Rules and limits add up, and any other replaces what was there."""
    for keyword, value in keywords.items():
        _check(keyword, value, schema, where)
        if keyword == LIST_TYPE:
            schema.pop(LIST_KEYS, None)
        name = _MAP_LIMITS.get(keyword, keyword) if schema.get("type") == "object" else keyword
        if name in schema and _is_limit(keyword, schema):
            earlier = {
                one: schema.pop(one) for one in (name, _EXCLUSIVE.get(name)) if one in schema
            }
            schema["allOf"] = [*schema.get("allOf", ()), earlier]
        schema[name] = [*schema.get(RULES, ()), *value] if keyword == RULES else to_json(value)


def _is_limit(keyword: str, schema: Schema) -> bool:
    if keyword == "format":
        return schema.get("type") == "string"
    return keyword in _OPTIONS and keyword not in (LIST_TYPE, MAP_TYPE)


def limit_broken_by(value: Any, schema: Schema) -> str | None:
    """The option of `field` whose bound, size or pattern `value` does not keep, if any."""
    if type(value) in (int, float):
        for name, sign in (("minimum", 1), ("maximum", -1)):
            room = sign * (value - schema[name]) if name in schema else 1
            if room < 0 or (room == 0 and schema.get(_EXCLUSIVE[name])):
                return name
    elif size := _SIZES.get(type(value)):
        option = "length" if size == "Length" else "items"
        if len(value) < schema.get(f"min{size}", 0):
            return f"min_{option}"
        if len(value) > schema.get(f"max{size}", len(value)):
            return f"max_{option}"
    # Python lacks some of RE2, such as [[:alpha:]] and \pL.
    if isinstance(value, str) and "[:" not in (pattern := schema.get("pattern", "")):
        with contextlib.suppress(re.error):
            return None if re.search(pattern, value) else "pattern"
    return None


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
    if keyword in ("minimum", "maximum", "multipleOf") and _is_quantity(schema):
        raise SetupError(
            f"{where}: a limit on a number would not hold for a quantity such as '500m'. Use a "
            "rule such as !quantity(string(self)).isLessThan(quantity('1'))."
        )
    if keyword == "pattern":
        _check_pattern(value, where)
    elif keyword == "format" and (own := _own_format(schema)) not in (None, value):
        raise SetupError(
            f"{where}: this type is written in the format {own}, so format={value!r} would "
            "refuse it. Use str."
        )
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
    elif (keyword, value) == (LIST_TYPE, "set") and schema["items"].get("nullable"):
        raise SetupError(f"{where}: a set in a CRD cannot hold None. Remove `| None`.")


def _is_quantity(schema: Schema) -> bool:
    return any(one.get("pattern") == quantity.PATTERN for one in (schema, *schema.get("allOf", ())))


def _own_format(schema: Schema) -> str | None:
    """That of a datetime or of bytes."""
    found: str | None = schema.get("anyOf", [schema])[0].get("format")
    return found if found in ("date-time", "byte") else None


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
