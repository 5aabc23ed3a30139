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
from reconcilekit.model.fields import extra_attribute, omits_empty, wire_name
from reconcilekit.model.hints import SUPPORTED
from reconcilekit.model.metadata import ObjectMeta, OwnerReference
from reconcilekit.model.quantity import NUMBERS, Quantity, QuantityText, spelling_of, with_numbers
from reconcilekit.model.untyped import Untyped
from reconcilekit.model.verbatim import AbsentMessage, EmptyReason, SpelledTime

Writer = Callable[[Any, bool], Any]
"""`to_json` for the values of one class."""

_PLAIN = frozenset({str, int, float, bool, type(None)})
# The API server parses these as MicroTime, which needs exactly six decimals.
MICRO_TIMES = frozenset({"acquireTime", "eventTime", "lastObservedTime", "pingTime", "renewTime"})
_OMITTED_WHEN_EMPTY = {
    ObjectMeta: set(attrs.fields_dict(ObjectMeta)),
    OwnerReference: {"controller", "block_owner_deletion"},
    Condition: {"reason"},
}
_TYPED_MAPS = (dict[str, str | None], dict[str, QuantityText | None], dict[str, list[str] | None])
_writers: dict[type, Writer] = {}


def to_json(value: Any, nulls: bool = False) -> Any:
    """`value` as dicts, lists and scalars, without the fields and map entries that are None.

    With `nulls`, a None stays where it may be a value: in a map, and in a field that would
    otherwise take another default. Only the kind's schema knows which of those can be stored.
    """
    cls = type(value)
    if cls in _PLAIN:
        return value
    writer = _writers.get(cls)
    if writer is None:
        if isinstance(value, Untyped):  # In `_writers`, its class would be kept for ever.
            return _write_mapping(value, nulls)
        writer = _writers[cls] = _writer_for(cls)
    return writer(value, nulls)


def extra_of(obj: object) -> Mapping[str, Any]:
    """What an object holds in its field with `extra=True`."""
    extra = extra_attribute(type(obj)) if attrs.has(type(obj)) else None
    return (extra and getattr(obj, extra.name, None)) or {}


def _writer_for(cls: type) -> Writer:
    if cls is Condition:
        return _condition_writer(_attrs_writer(cls))
    if attrs.has(cls):
        write, extra = _attrs_writer(cls), extra_attribute(cls)
        return _extra_writer(cls, write, extra.name) if extra else write
    if is_model(cls):
        return _model_writer(cls)
    by_base: list[tuple[Any, Writer]] = [
        (enum.Enum, lambda member, nulls: to_json(member.value, nulls)),
        (Mapping, _write_mapping),
        (list | tuple, _write_items),
        (set | frozenset, lambda items, nulls: sorted(_write_items(items, nulls), key=repr)),
        (SpelledTime, lambda time, _: time.text or write_time(time)),
        (datetime, lambda time, _: write_time(time)),
        (Quantity, lambda quantity, _: spelling_of(quantity)),
        (bytes | bytearray, lambda data, _: base64.b64encode(data).decode()),
        (str, lambda text, _: str.__str__(text)),
        (int, lambda number, _: int(number)),
        (float, lambda number, _: float(number)),
    ]
    for base, writer in by_base:
        if issubclass(cls, base):
            return writer
    raise TypeError(f"A {cls.__name__} cannot be sent to the API server. {SUPPORTED}")


def _attrs_writer(cls: type) -> Writer:
    omitted = _OMITTED_WHEN_EMPTY.get(cls) or {a.name for a in attrs.fields(cls) if omits_empty(a)}
    declared = [a for a in attrs.fields(cls) if a.init and a is not extra_attribute(cls)]
    fields = [(a.name, wire_name(a), a.name in omitted) for a in declared]
    nullable = {a.name for a in attrs.fields(cls) if _may_be_null(a)} - omitted

    def write(obj: Any, nulls: bool) -> dict[str, Any]:
        data: dict[str, Any] = {}
        for attribute, name, omit_empty in fields:
            # A salvaged object lacks the attributes that did not fit.
            value = getattr(obj, attribute, None)
            if value is None:
                if nulls and attribute in nullable and hasattr(obj, attribute):
                    data[name] = None
            elif value or not omit_empty:
                data[name] = value if type(value) in _PLAIN else _write_field(name, value, nulls)
                if omit_empty and data[name] == {}:
                    del data[name]
        return data

    return write


def _extra_writer(cls: type, write_declared: Writer, extra: str) -> Writer:
    # Such a class tells null from absent, and a field without a default cannot be absent.
    always = [a for a in attrs.fields(cls) if a.init and a.default is attrs.NOTHING]
    required = {a.name: wire_name(a) for a in always if a.name != extra}

    def write(obj: Any, nulls: bool) -> dict[str, Any]:
        data: dict[str, Any] = write_declared(obj, nulls)
        rest = {name: None for attribute, name in required.items() if hasattr(obj, attribute)}
        rest.update(getattr(obj, extra, None) or {})
        return data | _write_mapping({k: v for k, v in rest.items() if k not in data}, nulls)

    return write


def _condition_writer(write_declared: Writer) -> Writer:
    def write(condition: Condition, nulls: bool) -> dict[str, Any]:
        data: dict[str, Any] = write_declared(condition, nulls)
        if type(getattr(condition, "message", None)) is AbsentMessage:
            del data["message"]
        if type(getattr(condition, "reason", None)) is EmptyReason:
            data["reason"] = ""
        return data

    return write


def _may_be_null(attribute: "attrs.Attribute[Any]") -> bool:
    if attribute.default is attrs.NOTHING:
        return attribute.type in (Any, object, "Any", "typing.Any", "object")
    return attribute.default is not None


def _model_writer(cls: type) -> Writer:
    names = {field.key: field.name for field in model_fields(cls)}
    # A null among labels or limits is no value, though a CRD lets it in.
    typed_maps = {field.name for field in model_fields(cls) if field.hint in _TYPED_MAPS}

    def write(obj: Any, nulls: bool) -> dict[str, Any]:
        data = {
            name: value
            if type(value) in _PLAIN
            else _write_field(name, value, nulls and name not in typed_maps)
            for key, value in vars(obj).items()
            if value is not None and (name := names.get(key))
        }
        if numbers := vars(obj).get(NUMBERS):
            for name in numbers.keys() & data.keys():
                data[name] = with_numbers(data[name], numbers[name])
        return data

    return write


def _write_mapping(mapping: Mapping[Any, Any], nulls: bool) -> dict[str, Any]:
    return {
        key if type(key) is str else str(to_json(key)): (
            value if type(value) in _PLAIN else _write_field(key, value, nulls)
        )
        for key, value in mapping.items()
        if nulls or value is not None
    }


def _write_items(items: Iterable[Any], nulls: bool) -> list[Any]:
    return [item if type(item) in _PLAIN else to_json(item, nulls) for item in items]


def _write_field(name: str, value: Any, nulls: bool) -> Any:
    if name in MICRO_TIMES and isinstance(value, datetime) and getattr(value, "field", "") != name:
        return write_time(value, "microseconds")
    try:
        return to_json(value, nulls)
    except TypeError as error:
        error.add_note(f"in the field {name}")
        raise


def write_time(time: datetime, precision: str = "auto") -> str:
    return time.astimezone(UTC).isoformat(timespec=precision).removesuffix("+00:00") + "Z"
