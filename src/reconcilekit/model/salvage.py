"""Reads what can be read of an object that does not fit its class, so that it can be finalized.

An attribute that does not fit is left unset, so reading it raises AttributeError. A default in its
place could make `finalize` delete what the object says to keep.
"""

import contextlib
from typing import Any

import attrs

from reconcilekit.model import hints
from reconcilekit.model.decoding import Misfit, Readers, refused


class Salvager:
    """Reads attrs classes field by field, where reading them whole fails."""

    def __init__(self, scope: hints.Scope) -> None:
        self._scope = scope
        self._readers = Readers(scope)

    def read(self, hint: Any, data: Any) -> Any:
        """Raises `Misfit` unless the value fits, or is an object that can lack attributes."""
        try:
            return self._readers.reader(hint, "")(data)
        except Misfit:
            cls = hints.unwrap(hint)[0]
            if not (isinstance(cls, type) and attrs.has(cls) and isinstance(data, dict)):
                raise
        obj = object.__new__(cls)
        for member in hints.members_of(cls, self._scope):
            with contextlib.suppress(Exception):  # A converter or validator may raise anything.
                object.__setattr__(obj, member.attribute.name, self._field(obj, member, data))
        try:
            getattr(obj, "__attrs_post_init__", lambda: None)()
        except Exception as error:
            raise refused(cls, error) from None
        return obj

    def _field(self, obj: Any, member: hints.Member, data: dict[str, Any]) -> Any:
        attribute: Any = member.attribute
        value, default = data.get(member.name), attribute.default
        is_given = value is not None or (member.nullable and member.name in data)
        if is_given or default is attrs.NOTHING:
            value = self.read(member.hint, value)
        elif hasattr(default, "factory"):
            value = default.factory(obj) if default.takes_self else default.factory()
        else:
            value = default
        if attribute.converter:
            value = attribute.converter(value)
        if attribute.validator:
            attribute.validator(obj, attribute, value)
        return value
