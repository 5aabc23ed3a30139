"""Turns JSON data into typed values, strictly, and says where it does not fit."""

import base64
import contextlib
import functools
from collections.abc import Callable
from datetime import datetime
from typing import Any

import attrs

from reconcilekit.model import hints
from reconcilekit.model.builtin import blank_state, is_model, is_quantity, model_fields
from reconcilekit.model.conditions import Condition
from reconcilekit.model.encoding import MICRO_TIMES, write_time
from reconcilekit.model.fields import extra_attribute
from reconcilekit.model.quantity import NUMBERS, Quantity, QuantityText, numbers_in
from reconcilekit.model.resource import definition_of
from reconcilekit.model.verbatim import AbsentMessage, EmptyReason, SpelledTime

Reader = Callable[[Any], Any]
"""Takes JSON data and returns the typed value, or raises `FieldError`."""

_JSON_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "a boolean",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


class FieldError(Exception):
    """The value at `path` does not fit its type. Never holds the value, which may be a secret."""

    def __init__(self, problem: str, path: str = "") -> None:
        self.problem = problem
        self.path = path

    def under(self, step: str) -> "FieldError":
        """The same error, as seen from the list or object that holds the value."""
        return FieldError(self.problem, step + self.path)


def _expected(what: str, value: Any) -> FieldError:
    return FieldError(f"must be {what}, but is {_JSON_NAMES[type(value)]}")


def _refused(cls: type, error: Exception) -> FieldError:
    """Leaves out the text of the error, which usually quotes the value."""
    culprit = f"a validator or converter of {cls.__name__}"
    return FieldError(f"was refused by {culprit} ({type(error).__name__})")


def _exactly(*classes: type) -> Reader:
    def read(value: Any) -> Any:
        if type(value) in classes:
            return value
        # JSON has one sort of number, and 2.0 is 2.
        if int in classes and type(value) is float and value.is_integer():
            return int(value)
        raise _expected(" or ".join(_JSON_NAMES[cls] for cls in classes), value)

    return read


def _converted(cls: type, what: str, *classes: type) -> Reader:
    def read(value: Any) -> Any:
        if type(value) in classes:
            return cls(value)
        raise _expected(what, value)

    return read


def _read_time(value: Any) -> datetime:
    try:
        # RFC 3339 allows a lowercase "z", and Python does not.
        time = datetime.fromisoformat(str.upper(value))
        if time.tzinfo:
            return time
    except (TypeError, ValueError):
        pass
    raise FieldError("must be a time with a zone, such as 2030-01-02T03:04:05Z")


def _read_spelled_time(value: Any, field: str | None = None) -> datetime:
    time = _read_time(value)
    if not field and not time.utcoffset() and write_time(time) == value:
        return time
    spelled = SpelledTime.combine(time.date(), time.timetz())
    spelled.text, spelled.field = value, field
    return spelled


def _read_exact_number(value: Any) -> Any:
    return value if type(value) is int and abs(value) > 2**53 else _SCALARS[float](value)


def _read_bytes(value: Any) -> bytes:
    try:
        return base64.b64decode(value, validate=True)
    except (TypeError, ValueError):
        raise FieldError("must be base64 text") from None


def _read_quantity(value: Any) -> Quantity:
    try:
        return Quantity(value)
    except (TypeError, ValueError):
        raise FieldError("must be a quantity, such as 2, 500m or 1Gi") from None


_SCALARS: dict[Any, Reader] = {
    Any: lambda value: value,
    str: _exactly(str),
    int: _exactly(int),
    bool: _exactly(bool),
    int | str: _exactly(int, str),
    float: _converted(float, "a number", float, int),
    datetime: _read_time,
    bytes: _read_bytes,
    Quantity: _read_quantity,
    QuantityText: _converted(str, "a quantity", str, int, float),
}
_VERBATIM: dict[Any, Reader] = {datetime: _read_spelled_time, float: _read_exact_number}


class ReaderBuilder:
    """Builds a function that reads one type, out of one for each type in it.

    What is read `verbatim` is written back as it was spelled.
    """

    def __init__(
        self, resolver: hints.TypeResolver | None = None, *, verbatim: bool = False
    ) -> None:
        self._resolver = resolver or hints.TypeResolver()
        self._verbatim = verbatim
        self._classes: dict[type, Reader] = {}
        self.is_plain = True
        """Whether all classes so far have only public fields, and no code that fills them in.

        If so, decoding the same JSON twice gives equal objects that share nothing.
        """

    def reader(self, hint: Any, where: str) -> Reader:
        hint, optional = hints.unwrap(hint)
        read = self._not_null_reader(hint, where)
        return (lambda value: None if value is None else read(value)) if optional else read

    def salvage(self, hint: Any, data: Any) -> Any:
        """Reads what it can of an object that does not fit its class, so that it can be finalized.

        An attribute that does not fit is left unset, so reading it raises AttributeError. A default
        in its place could make `finalize` delete what the object says to keep.
        """
        try:
            return self.reader(hint, "")(data)
        except FieldError:
            cls = hints.unwrap(hint)[0]
            if not (hints.is_attrs_class(cls) and isinstance(data, dict)):
                raise
        obj = object.__new__(cls)
        fields = hints.wire_fields(cls, self._resolver)
        if extra := extra_attribute(cls):
            object.__setattr__(obj, extra.name, _extra_reader(cls, fields)(data))
        for field in fields:
            with contextlib.suppress(Exception):  # A converter or validator may raise anything.
                object.__setattr__(obj, field.attribute.name, self._salvage_field(obj, field, data))
        try:
            getattr(obj, "__attrs_post_init__", lambda: None)()
        except Exception as error:
            raise _refused(cls, error) from None
        return obj

    def _salvage_field(self, obj: Any, field: hints.WireField, data: dict[str, Any]) -> Any:
        """Does for one field what the class's `__init__` would do."""
        attribute: Any = field.attribute
        value, default = data.get(field.name), attribute.default
        is_given = value is not None or (field.nullable and field.name in data)
        if is_given or default is attrs.NOTHING:
            value = self.salvage(field.hint, value)
        elif hasattr(default, "factory"):
            value = default.factory(obj) if default.takes_self else default.factory()
        else:
            value = default
        if attribute.converter:
            value = attribute.converter(value)
        if attribute.validator:
            attribute.validator(obj, attribute, value)
        return value

    def _not_null_reader(self, hint: Any, where: str) -> Reader:
        if self._verbatim and hint in _VERBATIM:
            return _VERBATIM[hint]
        if self._verbatim and hint is Condition:
            return _verbatim_condition_reader(self._classes.get(hint) or self._attrs_reader(hint))
        if read := _SCALARS.get(hint) or self._classes.get(hint):
            return read
        if choices := hints.choices_of(hint):
            return _choice_reader(choices)
        if collection := hints.collection_of(hint):
            container, key, item = collection
            if container is not dict:
                return _array_reader(container, self.reader(item, where))
            read = _map_reader(self.reader(key, where), self.reader(item, where))
            return _time_map_reader(read) if self._is_spelled_time(item) else read
        if hints.is_attrs_class(hint):
            return self._attrs_reader(hint)
        if is_model(hint):
            return self._model_reader(hint)
        raise hints.unsupported(where, hint)

    def _attrs_reader(self, cls: type) -> Reader:
        def read(data: Any) -> Any:
            if type(data) is not dict:
                raise _expected("an object", data)
            values: dict[Any, Any] = {extra.alias: read_extra(data)} if extra else {}
            for name, argument, as_it_is, read_field, without_default in steps:
                if name in data and (value := data[name]) is not None:
                    try:
                        values[argument] = value if type(value) is as_it_is else read_field(value)
                    except FieldError as error:
                        raise error.under(f".{name}") from None
                elif name in nullable and name in data:
                    values[argument] = None
                elif without_default:
                    if without_default.required:
                        raise FieldError("is required", f".{name}")
                    # None is left off the wire, so an optional field may be absent.
                    values[argument] = None
            try:
                return cls(**values)
            except Exception as error:
                raise _refused(cls, error) from None

        self._classes[cls] = read  # before its fields, which may refer back to it
        fields = hints.wire_fields(cls, self._resolver)
        self.is_plain &= not hasattr(cls, "__attrs_post_init__") and all(map(_is_plain, fields))
        nullable = {field.name for field in fields if field.nullable}
        extra, read_extra = extra_attribute(cls), _extra_reader(cls, fields)
        steps = [
            (
                field.name,
                field.attribute.alias,
                _needing_no_reader(field.hint),
                self._field_reader(field),
                field if field.attribute.default is attrs.NOTHING else None,
            )
            for field in fields
        ]
        return read

    def _field_reader(self, field: hints.WireField) -> Reader:
        if field.name in MICRO_TIMES and self._is_spelled_time(field.hint):
            return functools.partial(_read_spelled_time, field=field.name)
        return self.reader(field.hint, field.where)

    def _is_spelled_time(self, hint: Any) -> bool:
        return self._verbatim and hints.unwrap(hint)[0] is datetime

    def _model_reader(self, cls: type) -> Reader:
        def read(data: Any) -> Any:
            if type(data) is not dict:
                raise _expected("an object", data)
            state = blank.copy()
            for name, value in data.items():
                if value is not None and name in fields:
                    key, read_field = fields[name]
                    try:
                        state[key] = read_field(value)
                    except FieldError as error:
                        raise error.under(f".{name}") from None
            for name in quantities:
                if numbers := numbers_in(data.get(name)):
                    state.setdefault(NUMBERS, {})[name] = numbers
            # Not through __init__, which is slow and refuses some of what the server sends.
            model: Any = object.__new__(cls)
            model.__dict__ = state
            return model

        self._classes[cls] = read
        blank = blank_state(cls)
        fields = {f.name: (f.key, self.reader(f.hint, f.name)) for f in model_fields(cls)}
        quantities = [name for name in fields if is_quantity(cls, name)]
        return read


def _extra_reader(cls: type, fields: list[hints.WireField]) -> Reader:
    """Picks what the declared fields cannot hold."""
    declared = {field.name for field in fields}
    declared |= {"apiVersion", "kind"} if definition_of(cls) else set()
    optional = {field.name for field in fields if field.attribute.default is None}
    return lambda data: {
        name: value
        for name, value in data.items()
        if name not in declared or (value is None and name in optional)
    }


def _time_map_reader(read_map: Reader) -> Reader:
    def read(data: Any) -> Any:
        times = read_map(data)
        return times | {
            key: _read_spelled_time(data[key], key) for key in MICRO_TIMES if data.get(key)
        }

    return read


def _verbatim_condition_reader(read_fields: Reader) -> Reader:
    def read(data: Any) -> Any:
        condition = read_fields(data)
        if "message" not in data:
            condition.message = AbsentMessage()
        if data.get("reason") == "":
            condition.reason = EmptyReason()
        return condition

    return read


def _needing_no_reader(hint: Any) -> type | None:
    """The class whose values are taken as they are. A call for each would double the cost."""
    hint = hints.unwrap(hint)[0]
    return hint if hint in (str, int, bool, float) else None


def _is_plain(field: hints.WireField) -> bool:
    attribute = field.attribute
    factory = getattr(attribute.default, "factory", list)
    is_constant = factory in (list, dict, set, tuple) or factory is hints.unwrap(field.hint)[0]
    # A change to a default object would show in every copy.
    is_shared = attrs.has(type(attribute.default))
    return (
        is_constant
        and not is_shared
        and attribute.converter is None
        and not attribute.name.startswith("_")
    )


def _choice_reader(choices: dict[Any, Any]) -> Reader:
    classes = {type(value) for value in choices}
    if classes & {int, float}:
        classes |= {int, float}  # The server stores 1.0 as 1.

    def read(value: Any) -> Any:
        if type(value) in classes and value in choices:
            return choices[value]
        raise FieldError(f"must be one of {', '.join(map(repr, choices))}")

    return read


def _array_reader(container: type, read_item: Reader) -> Reader:
    def read(data: Any) -> Any:
        if type(data) is not list:
            raise _expected("a list", data)
        items = []
        try:
            for item in data:
                items.append(read_item(item))
        except FieldError as error:
            raise error.under(f"[{len(items)}]") from None
        return items if container is list else container(items)

    return read


def _map_reader(read_key: Reader, read_item: Reader) -> Reader:
    def read(data: Any) -> Any:
        if type(data) is not dict:
            raise _expected("an object", data)
        items = {}
        for key, item in data.items():
            try:
                items[read_key(key)] = read_item(item)
            except FieldError as error:
                raise error.under(f"[{key!r}]") from None
        return items

    return read
