"""Finds what the API server cannot store in JSON data: most nulls, and a few numbers and texts."""

import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import attrs
import msgspec

from reconcilekit.model import quantity

Path = tuple[str | int, ...]
"""The keys and indexes that lead to a value in JSON data."""

FREE_FORM = "x-kubernetes-preserve-unknown-fields"
INT_OR_STRING = "x-kubernetes-int-or-string"

# msgspec writes NaN and infinity as null, and an integer beyond 64 bits has 19 digits or more.
_SUSPECT = (b"null", b"0" * 19)
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_EMPTY: dict[Any, type] = {"array": list, "object": dict, "string": str, "boolean": bool}
_SURROGATE = re.compile("[\ud800-\udfff]")


@attrs.frozen
class Shape:
    """A kind's OpenAPI schema, which tells what it can store. `named` are the targets of `$ref`."""

    schema: Any
    named: dict[str, Any] = attrs.Factory(dict)

    def without_stray_nulls(self, value: Any) -> Any:
        """`value` less each null in an object that the schema has no room for.

        There, None means "leave it out". Apply would refuse it, or take the field from its manager.
        """

        def is_stray(item: Any, schema: Any) -> bool:
            # The server checks a null against `enum` too, and it never matches.
            return item is None and not (schema.get("nullable") and "enum" not in schema)

        return self._without(is_stray, value, self.schema)

    def made_to_fit(self, value: Any) -> Any:
        """`value` less what a looser schema once let in, so that it can be written once more.

        Bad quantities go, and so do list items that are incomplete or repeated. Any
        other required field that is missing gets an empty value.
        """

        def is_bad(item: Any, schema: Any) -> bool:
            if isinstance(item, str) and schema.get("pattern") == quantity.PATTERN:
                return not re.fullmatch(quantity.PATTERN, item)
            return INT_OR_STRING in schema and item is not None and type(item) not in (int, str)

        kept = self._without(is_bad, value, self.schema)
        return {
            name: self._complete(one, self._field(self.schema, name)) for name, one in kept.items()
        }

    def _complete(self, value: Any, schema: Any) -> Any:
        if schema and isinstance(value, list):
            item = self._resolved(schema.get("items")) or {}
            required, keys = item.get("required", ()), schema.get("x-kubernetes-list-map-keys")
            whole = [one for one in value if all(name in (one or ()) for name in required)]
            if keys or schema.get("x-kubernetes-list-type") == "set":
                named = {
                    repr([one.get(key) for key in keys] if keys else one): one for one in whole
                }
                whole = list(named.values())
            return [self._complete(one, item) for one in whole]
        if not (schema and isinstance(value, dict)):
            return value
        empty = {
            name: _EMPTY.get((self._field(schema, name) or {}).get("type"), int)()
            for name in schema.get("required", ())
        }
        fields = (empty | value).items()
        return {name: self._complete(one, self._field(schema, name)) for name, one in fields}

    def _without(self, is_unwanted: Callable[[Any, Any], bool], value: Any, schema: Any) -> Any:
        """A `schema` of None stands for any JSON."""
        if schema is None or not isinstance(value, dict | list):
            return value
        if isinstance(value, list):
            items = self._resolved(schema.get("items"))
            return [self._without(is_unwanted, item, items) for item in value]
        kept = {}
        for name, item in value.items():
            inner = self._field(schema, name)
            if inner is None or not is_unwanted(item, inner):
                # Nothing is known of what lies under a field that the schema lacks.
                kept[name] = self._without(is_unwanted, item, inner or None)
        return kept

    def _field(self, schema: Any, name: str) -> Any:
        """The schema of a field: None if it is free-form, and empty if it is undeclared."""
        declared = schema.get("properties", {}).get(name, schema.get("additionalProperties"))
        if isinstance(declared, dict):
            return self._resolved(declared)
        return None if declared or schema.get(FREE_FORM) else {}

    def _resolved(self, schema: Any) -> Any:
        for part in (schema, *schema.get("allOf", ())) if schema else ():
            if name := part.get("$ref", "").rpartition("/")[2]:
                # These hold any JSON, though their schemas do not say so.
                is_free_form = name.endswith((".RawExtension", ".JSON"))
                return {FREE_FORM: True} if is_free_form else self.named.get(name, {})
        return schema


def has_nulls(value: Any) -> bool:
    """Whether an object in `value` has a null. One in a list does not count."""
    if isinstance(value, dict):
        return any(item is None or has_nulls(item) for item in value.values())
    return isinstance(value, list) and any(map(has_nulls, value))


def check_storable(value: Any) -> None:
    """Raises ValueError for what would be stored as something else. It names the path alone."""
    try:
        text = msgspec.json.encode(value).translate(_DIGITS_AS_ZERO)
        if not any(mark in text for mark in _SUSPECT):
            return
    except UnicodeEncodeError:
        pass
    for _, message in _problems(value, (), ""):
        raise ValueError(message)


def discard_unstorable(*documents: Any) -> bool:
    """Removes from all documents each field that is unstorable in one. False if there is none."""
    paths = [path for document in documents for path, _ in _problems(document, (), "")]
    for path in paths:
        while isinstance(path[-1], int):  # A list cannot have a gap, so all of it goes.
            path = path[:-1]
        discard(path, *documents)
    return bool(paths)


def value_at(document: Any, path: Path) -> Any:
    return functools.reduce(operator.getitem, path, document)


def discard(path: Path, *documents: Any) -> None:
    """Removes a field from each document that has it."""
    for document in documents:
        with contextlib.suppress(LookupError, TypeError):
            del value_at(document, path[:-1])[path[-1]]


def _problems(value: Any, path: Path, where: str) -> Iterator[tuple[Path, str]]:
    """The path of each unstorable value, with a message. `where` is `path` as text."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _problems(name, (*path, name), f".A key of {where[1:] or 'the object'}")
            yield from _problems(item, (*path, name), f"{where}.{name}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _problems(item, (*path, index), f"{where}[{index}]")
    elif problem := _problem(value):
        yield path, f"{where.removeprefix('.')} {problem}"


def _problem(value: Any) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return "is NaN or infinite, which JSON cannot hold. Use None, or text."
    if isinstance(value, str) and _SURROGATE.search(value):
        return "has a lone surrogate, which UTF-8 cannot hold. Decode it with errors='replace'."
    if isinstance(value, int) and not -(2**63) <= value < 2**63 and not _survives_as_float(value):
        return "is an integer beyond 64 bits, which the API server would round. Use text."
    return None


def _survives_as_float(number: int) -> bool:
    """The server writes a large float without an exponent, so it is read as such an integer."""
    return number.bit_length() < 1024 and Decimal(repr(float(number))) == number
