"""Declares what a field is called on the wire, and what its CRD accepts."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import attrs

from reconcilekit.model.errors import SetupError

_WIRE_NAME = "reconcilekit.name"
_KEYWORDS = "reconcilekit.schema"
_EXTRA = "reconcilekit.extra"
_OMIT_EMPTY = "reconcilekit.omit_empty"

RULES = "x-kubernetes-validations"
LIST_TYPE = "x-kubernetes-list-type"
LIST_KEYS = "x-kubernetes-list-map-keys"
MAP_TYPE = "x-kubernetes-map-type"
IMMUTABLE = "immutable"
"""Marks a schema until the rules that say so have been added."""


@attrs.frozen
class Rule:
    """A CEL expression that the API server enforces, such as `self.min <= self.max`."""

    expression: str
    message: str | None = attrs.field(default=None, kw_only=True)


def field(
    *,
    default: Any = attrs.NOTHING,
    factory: Callable[[], Any] | None = None,
    name: str | None = None,
    extra: bool = False,
    description: str | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
    exclusive_minimum: float | None = None,
    exclusive_maximum: float | None = None,
    multiple_of: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    min_items: int | None = None,
    max_items: int | None = None,
    pattern: str | None = None,
    format: str | None = None,  # noqa: A002
    list_type: Literal["atomic", "set", "map"] | None = None,
    list_map_keys: Sequence[str] = (),
    map_type: Literal["atomic", "granular"] | None = None,
    rules: Sequence[Rule] = (),
    immutable: bool = False,
    omit_empty: bool = False,
    **attrs_options: Any,
) -> Any:
    """Like `attrs.field`, which gets any other options, plus a wire `name` and limits.

    The limits go into the CRD. The API server enforces them; Python does not. For items, or for a
    type of your own, put them in `Annotated[T, field(...)]`.

    `extra=True` marks a dict for what the class's other fields cannot hold: the fields that it
    does not declare, and the nulls of those whose default is None.
    """
    list_type = list_type or ("map" if list_map_keys else None)
    _check_topology(list_type, list_map_keys, map_type)
    if None not in (minimum, exclusive_minimum) or None not in (maximum, exclusive_maximum):
        raise SetupError("A bound is either inclusive or exclusive. Give just one on each side.")
    if multiple_of is not None and multiple_of <= 0:
        raise SetupError(f"multiple_of= takes a number above 0, not {multiple_of!r}.")
    if omit_empty and default is None:
        raise SetupError(
            "With default=None, omit_empty=True would turn 0, False and '' into None. Remove it: "
            "None is left out anyway, like a nil pointer in Go."
        )
    keywords = {
        "description": description,
        "minimum": minimum if exclusive_minimum is None else exclusive_minimum,
        "maximum": maximum if exclusive_maximum is None else exclusive_maximum,
        "exclusiveMinimum": exclusive_minimum is not None or None,
        "exclusiveMaximum": exclusive_maximum is not None or None,
        "multipleOf": multiple_of,
        "minLength": min_length,
        "maxLength": max_length,
        "minItems": min_items,
        "maxItems": max_items,
        "pattern": pattern,
        "format": format,
        LIST_TYPE: list_type,
        LIST_KEYS: list(list_map_keys) or None,
        MAP_TYPE: map_type,
        RULES: validations(rules) or None,
        IMMUTABLE: immutable or None,
    }
    metadata = {
        **(attrs_options.pop("metadata", None) or {}),
        _WIRE_NAME: name,
        _OMIT_EMPTY: omit_empty,
        _EXTRA: extra,
        _KEYWORDS: {keyword: value for keyword, value in keywords.items() if value is not None},
    }
    return attrs.field(default=default, factory=factory, metadata=metadata, **attrs_options)


def _check_topology(list_type: str | None, keys: Sequence[str], map_type: str | None) -> None:
    if isinstance(keys, str):
        raise SetupError(f"list_map_keys= takes a list: [{keys!r}].")
    if list_type not in (None, "atomic", "set", "map"):
        raise SetupError(f"list_type= takes 'atomic', 'set' or 'map', not {list_type!r}.")
    if (list_type == "map") != bool(keys):
        raise SetupError("list_type='map' and list_map_keys= go together. Give the keys alone.")
    if map_type not in (None, "atomic", "granular"):
        raise SetupError(f"map_type= takes 'atomic' or 'granular', not {map_type!r}.")


def validations(rules: Sequence[Rule]) -> list[dict[str, str]]:
    """`rules` as a CRD spells them."""
    if isinstance(rules, Rule) or not all(isinstance(rule, Rule) for rule in rules):
        raise TypeError("rules= takes a list of rules, such as [Rule('self == oldSelf')].")
    return [
        {"rule": rule.expression} | ({"message": rule.message} if rule.message else {})
        for rule in rules
    ]


def wire_name(attribute: "attrs.Attribute[Any]") -> str:
    """The declared name, or else the attribute's in camelCase. `from_` becomes `from`."""
    first, *rest = attribute.name.strip("_").split("_")
    declared: str | None = attribute.metadata.get(_WIRE_NAME)
    return declared or first + "".join(word[:1].upper() + word[1:] for word in rest)


def extra_attribute(cls: type) -> "attrs.Attribute[Any] | None":
    """The attribute of an attrs class that was declared with `extra=True`."""
    return next((one for one in attrs.fields(cls) if one.metadata.get(_EXTRA)), None)


def schema_keywords(attribute: "attrs.Attribute[Any]") -> dict[str, Any]:
    """What `field` adds to the attribute's schema."""
    return dict(attribute.metadata.get(_KEYWORDS, {}))


def omits_empty(attribute: "attrs.Attribute[Any]") -> bool:
    return bool(attribute.metadata.get(_OMIT_EMPTY))


def is_only_constraints(declared: Any) -> bool:
    """Whether what `field` returned says nothing that needs a field of a class."""
    # Only a class makes the default and the validators readable.
    [attribute] = attrs.fields(attrs.make_class("Holder", {"it": declared}))
    is_bare = attribute.default is attrs.NOTHING and not (
        attribute.validator or attribute.converter
    )
    is_named = attribute.metadata.get(_WIRE_NAME) or omits_empty(attribute)
    return is_bare and not is_named and IMMUTABLE not in schema_keywords(attribute)
