"""Warns of an attribute that looks like a misspelt declaration, such as `own` for `owns`.

A subclass may have any attribute of its own. So one is suspect only if its name is close to a
declaration's, its value would suit that declaration, and no method of the class reads it.
"""

import difflib
import dis
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any

import attrs

from reconcilekit.cache.index import Index
from reconcilekit.model.codec import codec_for
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.reconciler.base import BaseReconciler, BatchReconciler, Reconciler
from reconcilekit.runtime.reconciler.permissions import Permission
from reconcilekit.runtime.reconciler.watch import Watch
from reconcilekit.telemetry.logs import get_logger

Test = Callable[[Any], bool]


@attrs.frozen
class Vocabulary:
    """What the subclasses of some classes of ours can declare."""

    ours: tuple[type, ...]
    suits: Mapping[str, Test]
    """For each declaration, whether a value would suit it."""
    elsewhere: Mapping[str, str] = attrs.Factory(dict)
    """Our word for a name that other libraries use."""


def is_a(*kinds: type) -> Test:
    return lambda value: isinstance(value, kinds)


def one_or_more(test: Test) -> Test:
    def suits(value: Any) -> bool:
        items = value if isinstance(value, list | tuple | set | frozenset) else [value]
        return bool(items) and all(map(test, items))

    return suits


def is_kind_or_watch(value: Any) -> bool:
    try:
        return isinstance(value, Watch) or bool(codec_for(value))
    except SetupError:
        return False


def _method(count: int, *, first: str = "") -> Test:
    """`first` tells a hook from an everyday method, such as `delete(obj, ctx)`."""

    def suits(value: Any) -> bool:
        if not inspect.isfunction(value):
            return False
        names = list(inspect.signature(value).parameters)[1:]
        return len(names) == count and (not first or names[0] == first)

    return suits


_SUITS: dict[str, Test] = {
    "name": is_a(str),
    "owns": one_or_more(is_kind_or_watch),
    "prunes": one_or_more(is_kind_or_watch),
    "watches": one_or_more(is_kind_or_watch),
    "indexes": one_or_more(is_a(Index)),
    "when": one_or_more(lambda value: callable(value) and not isinstance(value, type)),
    "finalizer": one_or_more(lambda value: isinstance(value, str) and "/" in value),
    "takes_over": one_or_more(is_a(str)),
    "permissions": one_or_more(is_a(Permission)),
    "batch_limit": is_a(int),
    "batch_window": is_a(int, float),
    "batch_key": _method(1),
    "reconcile": _method(2),
    "reconcile_batch": _method(2),
    "finalize": _method(2),
    "deleted": _method(2, first="key"),
    "released": _method(1, first="keys"),
    "lifespan": _method(0),
}

_OF_RECONCILERS = Vocabulary((BaseReconciler, Reconciler, BatchReconciler), _SUITS)


def warn_of_misspellings(instance: object, vocabulary: Vocabulary = _OF_RECONCILERS) -> None:
    classes, ours = type(instance).__mro__, (object, *vocabulary.ours)
    known = {name for cls in classes if cls in ours for name in vars(cls)}
    scopes = [getattr(instance, "__dict__", {}), *(vars(c) for c in classes if c not in ours)]
    undeclared = known & vocabulary.suits.keys()
    for scope in scopes:
        # What a base declares does not count: the subclass may have meant to override it.
        undeclared -= scope.keys()
        for name, value in scope.items():
            meant = None if name in known else _likely_word(name, value, undeclared, vocabulary)
            if meant and name not in _attributes_read(scopes):
                get_logger().warning(
                    f"{type(instance).__name__}.{name} declares nothing",
                    hint=f"Did you mean `{meant}`? If it is your own, start its name with `_`.",
                )


def _likely_word(name: str, value: object, words: set[str], vocabulary: Vocabulary) -> str | None:
    name = name.lower()
    near = [word for word in words if word[0] == name[:1] and abs(len(word) - len(name)) <= 2]
    close = difflib.get_close_matches(name, near, cutoff=0.65)
    if name in vocabulary.elsewhere:
        close = [vocabulary.elsewhere[name]]
    return next((word for word in close if vocabulary.suits[word](value)), None)


def _attributes_read(scopes: list[Mapping[str, Any]]) -> Iterator[str]:
    for scope in scopes:
        for value in scope.values():
            function = value.fget if isinstance(value, property) else value
            if isinstance(function, classmethod | staticmethod) or inspect.isfunction(function):
                code = getattr(inspect.unwrap(function), "__code__", None)  # type: ignore[arg-type]
                yield from _read_by(code) if code else ()


def _read_by(code: CodeType) -> Iterator[str]:
    """Only those of `self` and `cls`, or `ctx.prune()` would excuse `prune = (...)`."""
    owner: object = None
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and owner in ("self", "cls"):
            yield step.argval
        if step.opname != "EXTENDED_ARG":
            # From Python 3.13, one instruction can load two variables.
            owner = step.argval[-1] if "FAST_LOAD_FAST" in step.opname else step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _read_by(constant)
