"""Reads the constraints in `Annotated[T, ...]`."""

import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

from reconcilekit.model.constraints import Schema
from reconcilekit.model.errors import SetupError
from reconcilekit.model.fields import (
    RULES,
    Rule,
    is_only_constraints,
    schema_keywords,
    validations,
)

# Libraries whose markers are constraints. They name them alike, and are never imported here.
_CONSTRAINT_PACKAGES = ("annotated_types", "msgspec", "pydantic")
_BOUNDS = {"ge": "minimum", "gt": "minimum", "le": "maximum", "lt": "maximum"}
_DESCRIPTIVE = ("Doc", "DocInfo", "Unit")


def markers_of(hint: Any) -> Iterator[object]:
    """Those of the type itself, behind aliases and `| None`, and not those of its items."""
    if isinstance(hint, typing.NewType):
        yield from markers_of(hint.__supertype__)
    elif type(hint).__name__ == "TypeAliasType":
        yield from markers_of(hint.__value__)
    elif typing.get_origin(hint) is typing.Annotated:
        inner, *markers = typing.get_args(hint)
        yield from markers_of(inner)
        yield from markers
    elif typing.get_origin(hint) in (typing.Union, types.UnionType):
        for option in typing.get_args(hint):
            yield from markers_of(option)


def rules_in(hint: Any) -> list[dict[str, str]]:
    return [rule for one in markers_of(hint) for rule in _own_keywords(one, "").get(RULES, ())]


def keywords_of(
    marker: object, schema: Schema, where: str, *, strict: bool, warn: Callable[[str], None]
) -> dict[str, Any]:
    """Another library's constraints count only under `strict`, since they once had no effect."""
    module = type(marker).__module__
    is_validator = module == "attr.validators"
    is_foreign = is_validator or module.partition(".")[0] in _CONSTRAINT_PACKAGES
    if not is_foreign or type(marker).__name__ in _DESCRIPTIVE:
        return _own_keywords(marker, where)
    if not (keywords := {} if is_validator else _foreign_keywords(marker, schema)):
        warn(
            f"{where}: {type(marker).__name__}(...) cannot go into the CRD, so nothing enforces "
            "it. Say it with rk.field(...) or rk.Rule(...)."
        )
    elif not strict:
        warn(
            f"{where}: {type(marker).__name__}(...) is left out of the CRD, so nothing enforces "
            "it. Add strict=True to @rk.resource."
        )
    return keywords if strict else {}


def _own_keywords(marker: Any, where: str) -> dict[str, Any]:
    if isinstance(marker, Rule):
        return {RULES: validations([marker])}
    if not type(marker).__module__.startswith("attr.") or not hasattr(marker, "metadata"):
        return {}
    if where and not is_only_constraints(marker):
        raise SetupError(
            f"{where}: inside Annotated, rk.field takes only constraints. Give a default, a name, "
            "immutable= and omit_empty= after the `=` of the field."
        )
    return schema_keywords(marker)


def _foreign_keywords(marker: object, schema: Schema) -> dict[str, Any]:
    """Empty unless all of it can be said."""
    size = "Length" if schema.get("type") == "string" else "Items"
    names = {
        **_BOUNDS,
        "multiple_of": "multipleOf",
        "min_length": f"min{size}",
        "max_length": f"max{size}",
        "pattern": "pattern",
    }
    given = {name: one for name in names if (one := getattr(marker, name, None)) is not None}
    # Python counts the bytes, and the server would count their base64 text.
    is_bytes = "anyOf" in schema or schema.get("format") == "byte"
    if is_bytes or not all(isinstance(value, int | float | str) for value in given.values()):
        return {}
    keywords = {names[name]: value for name, value in given.items()}
    return keywords | {
        f"exclusive{_BOUNDS[name].capitalize()}": True for name in ("gt", "lt") if name in given
    }
