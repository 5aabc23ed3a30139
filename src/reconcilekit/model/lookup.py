"""Reads single fields by their wire names, from any sort of object, without encoding it.

A custom resource's status can have any shape, so a missing part or a wrong type reads as empty.
"""

import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from reconcilekit.model.builtin import is_model
from reconcilekit.model.fields import wire_name


def value_at(value: Any, *path: str) -> Any:
    """What lies at `path` under nested dicts, models and attrs classes, or None."""
    for name in path:
        if value is None:
            return None
        if isinstance(value, dict):
            value = value.get(name)
        elif attribute := attributes_of(value.__class__).get(name):
            # A salvaged object lacks the attributes that did not fit.
            value = getattr(value, attribute, None)
        else:
            return None
    return value


def text_at(value: Any, *path: str) -> str:
    found = value_at(value, *path)
    if type(found) is not str and isinstance(found, enum.Enum):
        found = found.value
    return found if isinstance(found, str) else ""


def number_at(value: Any, *path: str, default: int = 0) -> int:
    found = value_at(value, *path)
    return found if type(found) is int else default


def items_at(value: Any, *path: str) -> Sequence[Any]:
    found = value_at(value, *path)
    return found if isinstance(found, (list, tuple)) else ()


@functools.cache
def attributes_of(cls: Any) -> Mapping[str, str]:
    """The attribute behind each wire name of an attrs class or a model. Other types have none."""
    if attrs.has(cls):
        return {wire_name(one): one.name for one in attrs.fields(cls) if one.init}
    if is_model(cls):
        return {name: attribute for attribute, name in cls.attribute_map.items()}
    return {}
