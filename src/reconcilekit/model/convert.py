"""The wire form of objects and their parts, for users."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar, cast, get_origin

from reconcilekit.model.builtin import builtin_kind
from reconcilekit.model.codec import codec_for, decode_error
from reconcilekit.model.decoding import FieldError, Reader, ReaderBuilder
from reconcilekit.model.encoding import to_json
from reconcilekit.model.errors import DecodeError, SetupError
from reconcilekit.model.resource import definition_of
from reconcilekit.model.untyped import Untyped

T = TypeVar("T")


def to_dict(obj: object, /) -> dict[str, Any]:
    """An object, or a part such as its spec, as JSON data with the wire's names.

    The result shares nothing with `obj`. A whole object's has `apiVersion` and `kind`.
    """
    if isinstance(obj, type):
        raise SetupError(f"Expected an object, but got the class {obj.__name__}. Make one first.")
    data = codec_for(type(obj)).encode(obj) if _is_kind(type(obj)) else to_json(obj, nulls=True)
    if not isinstance(data, dict):
        raise TypeError(
            f"A {type(obj).__name__} is not a dict on the wire. Pass one object, or a part of one."
        )
    return data


def from_dict(cls: type[T], data: Mapping[str, Any], /) -> T:
    """A new object, or a part such as a spec, from JSON data with the wire's names.

    Raises `DecodeError` if the data does not fit the class, or names another apiVersion or kind.
    """
    if not (isinstance(cls, type) or get_origin(cls)):
        raise SetupError(
            f"from_dict takes a class first, not a {type(cls).__name__}: from_dict(Type, data)."
        )
    if cls is Untyped:
        raise SetupError("from_dict needs to know the kind. Pass Untyped.of(api_version, kind).")
    if not isinstance(data, Mapping):
        raise DecodeError(f"from_dict takes a dict, not a {type(data).__name__}. Parse it first.")
    copy = to_json(data, nulls=True)
    if not _is_kind(cls):
        try:
            return cast(T, _part_reader(cast(Any, cls))(copy))
        except FieldError as error:
            raise decode_error(cls.__name__, error) from None
    codec = codec_for(cls)
    for name, wanted in (("apiVersion", codec.api_version), ("kind", codec.kind)):
        if (copy.get(name) or wanted) != wanted:
            raise DecodeError(
                f"{name} must be {wanted} for the class {cls.__name__}. "
                "Use the class of the object's own apiVersion and kind."
            )
    return codec.read(copy)


def _is_kind(cls: Any) -> bool:
    is_untyped = isinstance(cls, type) and issubclass(cls, Untyped) and hasattr(cls, "kind")
    return is_untyped or bool(definition_of(cls) or builtin_kind(cls))


@functools.lru_cache(maxsize=256)
def _part_reader(cls: Any) -> Reader:
    return ReaderBuilder(verbatim=True).reader(cls, "from_dict")
