"""Turns JSON data into typed values, strictly, and says where it does not fit."""

import base64
from collections.abc import Callable
from datetime import datetime
from typing import Any

import attrs

from reconcilekit.model import hints
from reconcilekit.model.builtin import blank_state, is_model, is_quantity, model_fields
from reconcilekit.model.quantity import NUMBERS, Quantity, numbers_in

Reader = Callable[[Any], Any]

_JSON_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "a boolean",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


class Misfit(Exception):
    """A value does not fit. Never holds the value, which may be a secret."""

    def __init__(self, problem: str, path: str = "") -> None:
        self.problem = problem
        self.path = path

    def under(self, step: str) -> "Misfit":
        return Misfit(self.problem, step + self.path)


def _expected(what: str, value: Any) -> Misfit:
    return Misfit(f"must be {what}, but is {_JSON_NAMES[type(value)]}")


def refused(cls: type, error: Exception) -> Misfit:
    """Leaves out the text of the error, which usually quotes the value."""
    culprit = f"a validator or converter of {cls.__name__}"
    return Misfit(f"was refused by {culprit} ({type(error).__name__})")


def _exactly(*classes: type) -> Reader:
    def read(value: Any) -> Any:
        if type(value) in classes:
            return value
        # JSON has one sort of number, and 2.0 is 2.
        if int in classes and type(value) is float and value.is_integer():
            return int(value)
        raise _expected(" or ".join(_JSON_NAMES[cls] for cls in classes), value)

    return read


def _read_float(value: Any) -> float:
    if type(value) in (float, int):
        return float(value)
    raise _expected("a number", value)


def _read_quantity(value: Any) -> str:
    if type(value) in (str, int, float):
        return str(value)
    raise _expected("a quantity", value)


def _read_time(value: Any) -> datetime:
    try:
        # RFC 3339 allows a lowercase "z", and Python does not.
        time = datetime.fromisoformat(str.upper(value))
        if time.tzinfo:
            return time
    except (TypeError, ValueError):
        pass
    raise Misfit("must be a time with a zone, such as 2030-01-02T03:04:05Z")


def _read_bytes(value: Any) -> bytes:
    try:
        return base64.b64decode(value, validate=True)
    except (TypeError, ValueError):
        raise Misfit("must be base64 text") from None


_SCALARS: dict[Any, Reader] = {
    Any: lambda value: value,
    str: _exactly(str),
    int: _exactly(int),
    bool: _exactly(bool),
    int | str: _exactly(int, str),
    float: _read_float,
    datetime: _read_time,
    bytes: _read_bytes,
    Quantity: _read_quantity,
}


class Readers:
    """Builds the readers for one type and all the types in it."""

    def __init__(self, scope: hints.Scope | None = None) -> None:
        self._scope = scope or hints.Scope()
        self._classes: dict[type, Reader] = {}
        self.is_plain = True
        """Whether all classes so far have only public fields, and no code that fills them in."""

    def reader(self, hint: Any, where: str) -> Reader:
        hint, optional = hints.unwrap(hint)
        read = self._present(hint, where)
        return (lambda value: None if value is None else read(value)) if optional else read

    def _present(self, hint: Any, where: str) -> Reader:
        if read := _SCALARS.get(hint) or self._classes.get(hint):
            return read
        if choices := hints.choices_of(hint):
            return _choice_reader(choices)
        if collection := hints.collection_of(hint):
            container, key, item = collection
            if container is not dict:
                return _array_reader(container, self.reader(item, where))
            if hints.has_text_values(key):
                return _map_reader(self.reader(key, where), self.reader(item, where))
        elif isinstance(hint, type) and attrs.has(hint):
            return self._attrs_reader(hint)
        elif is_model(hint):
            return self._model_reader(hint)
        raise hints.unsupported(where, hint)

    def _attrs_reader(self, cls: type) -> Reader:
        def read(data: Any) -> Any:
            if type(data) is not dict:
                raise _expected("an object", data)
            values: dict[Any, Any] = {}
            for name, argument, as_it_is, read_field, member in fields:
                if name in data and (value := data[name]) is not None:
                    try:
                        values[argument] = value if type(value) is as_it_is else read_field(value)
                    except Misfit as misfit:
                        raise misfit.under(f".{name}") from None
                elif name in nullable and name in data:
                    values[argument] = None
                elif member:
                    if member.required:
                        raise Misfit("is required", f".{name}")
                    # None is left off the wire, so an optional field may be absent.
                    values[argument] = None
            try:
                return cls(**values)
            except Exception as error:
                raise refused(cls, error) from None

        self._classes[cls] = read  # before its fields, which may refer back to it
        members = hints.members_of(cls, self._scope)
        self.is_plain &= not hasattr(cls, "__attrs_post_init__") and all(map(_is_plain, members))
        nullable = {member.name for member in members if member.nullable}
        fields = [
            (
                member.name,
                member.attribute.alias,
                _needing_no_reader(member.hint),
                self.reader(member.hint, member.where),
                member if member.attribute.default is attrs.NOTHING else None,
            )
            for member in members
        ]
        return read

    def _model_reader(self, cls: type) -> Reader:
        def read(data: Any) -> Any:
            if type(data) is not dict:
                raise _expected("an object", data)
            state = blank.copy()
            for name, value in data.items():
                if value is not None and name in fields:
                    slot, read_field = fields[name]
                    try:
                        state[slot] = read_field(value)
                    except Misfit as misfit:
                        raise misfit.under(f".{name}") from None
            for name in quantities:
                if numbers := numbers_in(data.get(name)):
                    state.setdefault(NUMBERS, {})[name] = numbers
            # Not through __init__, which is slow and refuses some of what the server sends.
            model: Any = object.__new__(cls)
            model.__dict__ = state
            return model

        self._classes[cls] = read
        blank = blank_state(cls)
        fields = {f.name: (f.slot, self.reader(f.hint, f.name)) for f in model_fields(cls)}
        quantities = [name for name in fields if is_quantity(cls, name)]
        return read


def _needing_no_reader(hint: Any) -> type | None:
    """Most values are of these classes, and a call for each would double the cost of reading."""
    hint = hints.unwrap(hint)[0]
    return hint if hint in (str, int, bool, float) else None


def _is_plain(member: hints.Member) -> bool:
    attribute = member.attribute
    factory = getattr(attribute.default, "factory", list)
    is_constant = factory in (list, dict, set, tuple) or factory is hints.unwrap(member.hint)[0]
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
        raise Misfit(f"must be one of {', '.join(map(repr, choices))}")

    return read


def _array_reader(container: type, read_item: Reader) -> Reader:
    def read(data: Any) -> Any:
        if type(data) is not list:
            raise _expected("a list", data)
        items = []
        try:
            for item in data:
                items.append(read_item(item))
        except Misfit as misfit:
            raise misfit.under(f"[{len(items)}]") from None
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
            except Misfit as misfit:
                raise misfit.under(f"[{key!r}]") from None
        return items

    return read
