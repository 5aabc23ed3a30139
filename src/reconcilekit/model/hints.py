"""Reads the type hints of attrs classes, for decoding and for CRDs alike."""

import enum
import functools
import inspect
import operator
import sys
import types
import typing
from collections import abc
from typing import Any, Literal, Self

import attrs

from reconcilekit.model.errors import SetupError
from reconcilekit.model.fields import extra_attribute, omits_empty, wire_name

SUPPORTED = (
    "Use str, int, float, bool, bytes, datetime, int | str, rk.Quantity, an Enum, a Literal, "
    "an attrs class, a list or dict of those, or Any."
)
_COLLECTIONS: dict[Any, type] = {
    list: list,
    abc.Sequence: list,
    abc.MutableSequence: list,
    tuple: tuple,
    set: set,
    frozenset: frozenset,
    dict: dict,
    abc.Mapping: dict,
    abc.MutableMapping: dict,
}


@attrs.frozen(eq=False)
class TypeResolver:
    """Turns annotations that are held as text into types, by the names around a class statement.

    `sys.modules` is not enough: it lacks a function's classes, and files run with `runpy`.
    """

    module_names: dict[str, Any] = attrs.Factory(dict)
    local_names: dict[str, Any] = attrs.Factory(dict)

    @classmethod
    def of(cls, frame: types.FrameType) -> Self:
        # Keep only what an annotation can name, so that a function's data can be freed.
        local_names = {
            name: value
            for name, value in frame.f_locals.items()
            if isinstance(value, type | types.ModuleType | types.UnionType | types.GenericAlias)
            or type(value).__module__ == "typing"
        }
        return cls(frame.f_globals, local_names)

    def resolve(self, annotation: Any, owner: type, *, extras: bool = False) -> Any:
        if owner.__module__ == self.module_names.get("__name__"):
            module_names = self.module_names
            local_names = self.local_names if "<locals>" in owner.__qualname__ else {}
        else:
            module_names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
            local_names = {}
        nested = {name: value for name, value in vars(owner).items() if isinstance(value, type)}
        holder = types.SimpleNamespace(__annotations__={"it": annotation})
        names = {**local_names, owner.__name__: owner, **nested}
        return typing.get_type_hints(holder, module_names, names, include_extras=extras)["it"]


@attrs.frozen
class WireField:
    """A field of an attrs class, with its wire name and its type. `where` names it in errors."""

    attribute: "attrs.Attribute[Any]"
    name: str
    hint: Any
    where: str

    @property
    def required(self) -> bool:
        return self.attribute.default is attrs.NOTHING and not unwrap(self.hint)[1]

    @property
    def nullable(self) -> bool:
        """Whether None is a value of the field that leaving it out would not give."""
        hint, optional = unwrap(self.hint)
        if self.attribute.default is attrs.NOTHING:
            return hint is Any and not optional
        return self.attribute.default is not None and (optional or hint is Any)


def wire_fields(cls: type, resolver: TypeResolver) -> list[WireField]:
    """The fields of an attrs class that go on the wire."""
    fields: dict[str, WireField] = {}
    extra = extra_attribute(cls)
    if extra and collection_of(hint_of(cls, extra, resolver, extra.name)) != (dict, str, Any):
        raise SetupError(f"{cls.__name__}.{extra.name} has extra=True. Make it a dict[str, Any].")
    for attribute in attrs.fields(cls):
        if not attribute.init or attribute is extra:
            continue
        where, name = f"{cls.__name__}.{attribute.name}", wire_name(attribute)
        if name in fields:
            raise SetupError(
                f"{fields[name].where} and {where} are both {name!r} on the wire. "
                "Rename one with field(name=...)."
            )
        if not isinstance(attribute.default, abc.Hashable | attrs.Factory):
            raise SetupError(
                f"{where} has a mutable default, which all objects would share. "
                f"Use attrs.Factory({type(attribute.default).__name__})."
            )
        if omits_empty(attribute) and not _defaults_to_empty(attribute):
            raise SetupError(
                f"{where} has omit_empty=True, so an empty value would read back as its default. "
                "Give it an empty default, such as factory=list."
            )
        fields[name] = WireField(attribute, name, hint_of(cls, attribute, resolver, where), where)
    return list(fields.values())


def _defaults_to_empty(attribute: "attrs.Attribute[Any]") -> bool:
    default: Any = attribute.default
    if hasattr(default, "factory"):
        is_class = attrs.has(default.factory) or hasattr(default.factory, "openapi_types")
        return not default.takes_self and (is_class or not default.factory())
    return default is not attrs.NOTHING and not default


def hint_of(
    cls: type,
    attribute: "attrs.Attribute[Any]",
    resolver: TypeResolver,
    where: str,
    *,
    extras: bool = False,
) -> Any:
    """With `extras`, it keeps what `Annotated` adds."""
    if attribute.type is None:
        raise SetupError(f"{where} has no type annotation. {SUPPORTED}")
    owners = (base for base in cls.__mro__ if attribute.name in inspect.get_annotations(base))
    try:
        return resolver.resolve(attribute.type, next(owners, cls), extras=extras)
    except (NameError, AttributeError, TypeError, SyntaxError) as error:
        raise SetupError(
            f"The annotation of {where} cannot be resolved: {error}. Define or import the type "
            "at the top level of its module, outside `if TYPE_CHECKING`."
        ) from None


def unwrap(hint: Any) -> tuple[Any, bool]:
    """The type behind aliases and `| None`, and whether None was allowed."""
    if isinstance(hint, typing.NewType):
        return unwrap(hint.__supertype__)
    if type(hint).__name__ == "TypeAliasType":
        return unwrap(hint.__value__)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return unwrap(arguments[0])
    if origin is Literal and None in arguments:
        return Literal[tuple(value for value in arguments if value is not None)], True
    if origin not in (typing.Union, types.UnionType):
        return (Any if hint is object else hint), False
    options, nullable = zip(*(unwrap(a) for a in arguments if a is not types.NoneType), strict=True)
    optional = types.NoneType in arguments or any(nullable)
    if all(typing.get_origin(option) is Literal for option in options):
        return Literal[tuple(v for option in options for v in typing.get_args(option))], optional
    union = functools.reduce(operator.or_, options)
    return (float if union == int | float else union), optional


def is_attrs_class(hint: Any) -> bool:
    return isinstance(hint, type) and attrs.has(hint)


def collection_of(hint: Any) -> tuple[type, Any, Any] | None:
    """The container, key type and item type, if `hint` is a JSON array or a map with text keys."""
    container = _COLLECTIONS.get(typing.get_origin(hint) or hint)
    arguments = typing.get_args(hint)
    if container is None or (container is tuple and arguments and arguments[1:] != (...,)):
        return None
    if container is not dict:
        return container, None, arguments[0] if arguments else Any
    key, item = arguments or (str, Any)
    key, optional = unwrap(key)
    is_text = key is str or {type(value) for value in choices_of(key) or ()} == {str}
    return (dict, key, item) if is_text and not optional else None


def choices_of(hint: Any) -> dict[Any, Any] | None:
    """For an Enum or Literal, each wire value with its Python value."""
    if isinstance(hint, enum.EnumType):
        choices: tuple[Any, ...] = tuple(hint)
    elif typing.get_origin(hint) is Literal:
        choices = typing.get_args(hint)
    else:
        return None
    return {c.value if isinstance(c, enum.Enum) else c: c for c in choices}


def unsupported(where: str, hint: Any) -> SetupError:
    name = hint.__name__ if isinstance(hint, type) else str(hint)
    return SetupError(f"{where} uses the type {name}, which a CRD cannot express. {SUPPORTED}")
