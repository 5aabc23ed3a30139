"""Turns Python values into fresh JSON data.

Goes by each value's class and not by annotations, so dicts, models and attrs classes can nest.
"""

import base64
import enum
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import attrs

from reconcilekit.model.builtin import is_model, model_fields
from reconcilekit.model.conditions import Condition
from reconcilekit.model.fields import wire_name
from reconcilekit.model.hints import SUPPORTED
from reconcilekit.model.metadata import ObjectMeta, OwnerReference
from reconcilekit.model.untyped import Untyped

Writer = Callable[[Any], Any]

_PLAIN = frozenset({str, int, float, bool, type(None)})
# The API server parses these as MicroTime, which needs exactly six decimals.
_MICRO_TIMES = frozenset({"acquireTime", "eventTime", "lastObservedTime", "pingTime", "renewTime"})
_OMITTED_WHEN_EMPTY = {
    ObjectMeta: set(attrs.fields_dict(ObjectMeta)),
    OwnerReference: {"controller", "block_owner_deletion"},
    Condition: {"reason"},
}
_writers: dict[type, Writer] = {}


def to_json(value: Any) -> Any:
    """`value` as dicts, lists and scalars, without the fields and map entries that are None."""
    cls = type(value)
    if cls in _PLAIN:
        return value
    writer = _writers.get(cls)
    if writer is None:
        if isinstance(value, Untyped):  # In `_writers`, its class would be kept for ever.
            return _write_mapping(value)
        writer = _writers[cls] = _writer_for(cls)
    return writer(value)


def _writer_for(cls: type) -> Writer:
    if attrs.has(cls):
        return _attrs_writer(cls)
    if is_model(cls):
        return _model_writer(cls)
    by_base: list[tuple[Any, Writer]] = [
        (enum.Enum, lambda member: to_json(member.value)),
        (Mapping, _write_mapping),
        (list | tuple, _write_items),
        (set | frozenset, lambda items: sorted(_write_items(items), key=repr)),
        (datetime, _write_time),
        (bytes | bytearray, lambda data: base64.b64encode(data).decode()),
        (str, str.__str__),
        (int, int),
        (float, float),
    ]
    for base, writer in by_base:
        if issubclass(cls, base):
            return writer
    raise TypeError(f"A {cls.__name__} cannot be sent to the API server. {SUPPORTED}")


def _attrs_writer(cls: type) -> Writer:
    omitted = _OMITTED_WHEN_EMPTY.get(cls, set())
    fields = [(a.name, wire_name(a), a.name in omitted) for a in attrs.fields(cls) if a.init]

    def write(obj: Any) -> dict[str, Any]:
        data = {}
        for attribute, name, omit_empty in fields:
            value = getattr(obj, attribute)
            if value is not None and (value or not omit_empty):
                data[name] = value if type(value) in _PLAIN else _write_field(name, value)
        return data

    return write


def _model_writer(cls: type) -> Writer:
    names = {field.slot: field.name for field in model_fields(cls)}

    def write(obj: Any) -> dict[str, Any]:
        return {
            name: value if type(value) in _PLAIN else _write_field(name, value)
            for slot, value in vars(obj).items()
            if value is not None and (name := names.get(slot))
        }

    return write


def _write_mapping(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        key if type(key) is str else str(to_json(key)): (
            value if type(value) in _PLAIN else _write_field(key, value)
        )
        for key, value in mapping.items()
        if value is not None
    }


def _write_items(items: Iterable[Any]) -> list[Any]:
    return [item if type(item) in _PLAIN else to_json(item) for item in items]


def _write_field(name: str, value: Any) -> Any:
    if name in _MICRO_TIMES and isinstance(value, datetime):
        return _write_time(value, "microseconds")
    try:
        return to_json(value)
    except TypeError as error:
        error.add_note(f"in the field {name}")
        raise


def _write_time(time: datetime, precision: str = "auto") -> str:
    return time.astimezone(UTC).isoformat(timespec=precision).removesuffix("+00:00") + "Z"
