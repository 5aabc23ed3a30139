"""Describes a module's public names in lines, so that a compatible change only adds lines."""

import ast
import enum
import inspect
import textwrap
import types
import typing

import attrs

from docs.generate_api import MADE_BY_THE_LIBRARY

PROTOCOLS = {"__aenter__", "__aiter__", "__call__", "__enter__", "__iter__", "__len__"}


def module_lines(module, prefix):
    for name in module.__all__:
        value, title = getattr(module, name), f"{prefix}.{name}"
        if isinstance(value, type):
            yield from class_lines(title, value)
        elif isinstance(value, types.UnionType):
            yield f"{title} = {' | '.join(one.__name__ for one in typing.get_args(value))}"
        else:
            yield from call_lines(title, value)
            if not inspect.isfunction(value):
                yield from (f"{title}.{member}" for member in dir(value) if member[0] != "_")


def class_lines(title, cls):
    yield f"class {title}"
    if issubclass(cls, BaseException | enum.Enum | dict | tuple):
        bases = (base.__name__ for base in cls.__mro__[1:] if is_worth_naming(base))
        yield from (f"{title} subclasses {base}" for base in bases)
    if issubclass(cls, enum.Enum):
        yield from (f"{title}.{member.name} = {member.value!r}" for member in cls)
        return
    ours = [base for base in cls.__mro__ if base.__module__.startswith("reconcilekit")]
    if issubclass(cls, BaseException):
        ours = ours[:1]  # Its bases are described under their own names.
    is_made_by_users = (
        cls.__name__ not in MADE_BY_THE_LIBRARY and typing.Protocol not in cls.__mro__
    )
    if is_made_by_users and any({"__init__", "__new__"} & vars(base).keys() for base in ours):
        yield from call_lines(title, cls)
    for name in sorted({name for base in ours for name in members_of(base)}):
        if name[0] != "_" or name in PROTOCOLS:
            yield from member_lines(f"{title}.{name}", cls, name)


def is_worth_naming(base):
    return base not in (object, BaseException) and base.__module__ != "enum"


def members_of(cls):
    """With the attributes that only its methods set."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name
    yield from vars(cls)
    yield from inspect.get_annotations(cls)


def member_lines(title, cls, name):
    member = inspect.getattr_static(cls, name, ...)
    if name in PROTOCOLS:
        yield title
    elif isinstance(member, classmethod | staticmethod):
        yield from call_lines(f"static {title}", getattr(cls, name))
    elif inspect.isfunction(member):
        forms = typing.get_overloads(member) or [member]
        for number, form in enumerate(forms, 1):
            which = f" #{number}" if len(forms) > 1 else ""
            yield from call_lines(title + which, types.MethodType(form, cls))
    elif isinstance(member, str | int | float | tuple | None):
        yield f"{title} = {member!r}"
    else:
        yield title


def call_lines(title, function):
    """One line for what every call depends on, and one for each optional keyword."""
    if inspect.isasyncgenfunction(inspect.unwrap(function)):
        title = f"async with {title}"
    elif inspect.iscoroutinefunction(function):
        title = f"await {title}"
    parameters = [
        one.replace(annotation=one.empty, default=default_of(one, function))
        for one in inspect.signature(function).parameters.values()
    ]
    options = [
        one for one in parameters if one.kind is one.KEYWORD_ONLY and one.default is not one.empty
    ]
    yield f"{title}{inspect.Signature([one for one in parameters if one not in options])}"
    yield from (f"{title}(..., {one})" for one in options)


class Word(str):
    __repr__ = str.__str__


def default_of(parameter, function):
    default = parameter.default
    if default is attrs.NOTHING and isinstance(function, type):
        return Word(f"{attrs.fields_dict(function)[parameter.name].default.factory.__name__}()")
    if isinstance(default, enum.Enum):
        return Word(default.name)
    return Word(default.__name__) if inspect.isroutine(default) else default
