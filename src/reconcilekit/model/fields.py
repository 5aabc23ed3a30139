"""Declares what a field is called on the wire, and what its CRD accepts."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

_WIRE_NAME = "reconcilekit.name"
_KEYWORDS = "reconcilekit.schema"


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
    description: str | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    min_items: int | None = None,
    max_items: int | None = None,
    pattern: str | None = None,
    rules: Sequence[Rule] = (),
    **attrs_options: Any,
) -> Any:
    """Like `attrs.field`, which gets any other options, plus a wire `name` and limits.

    The limits go into the CRD. The API server enforces them; Python does not.
    """
    keywords = {
        "description": description,
        "minimum": minimum,
        "maximum": maximum,
        "minLength": min_length,
        "maxLength": max_length,
        "minItems": min_items,
        "maxItems": max_items,
        "pattern": pattern,
        "x-kubernetes-validations": validations(rules) or None,
    }
    metadata = {
        **(attrs_options.pop("metadata", None) or {}),
        _WIRE_NAME: name,
        _KEYWORDS: {keyword: value for keyword, value in keywords.items() if value is not None},
    }
    return attrs.field(default=default, factory=factory, metadata=metadata, **attrs_options)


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


def schema_keywords(attribute: "attrs.Attribute[Any]") -> dict[str, Any]:
    """What `field` adds to the attribute's schema."""
    return dict(attribute.metadata.get(_KEYWORDS, {}))
