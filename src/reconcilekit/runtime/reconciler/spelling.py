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

from reconcilekit.cache.index import Index
from reconcilekit.model.codec import codec_for
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.reconciler.base import BaseReconciler, BatchReconciler, Reconciler
from reconcilekit.runtime.reconciler.permissions import Permission
from reconcilekit.runtime.reconciler.watch import Watch
from reconcilekit.telemetry.logs import get_logger

Test = Callable[[Any], bool]

_OURS = (object, BaseReconciler, Reconciler, BatchReconciler)


def _is(*kinds: type) -> Test:
    return lambda value: isinstance(value, kinds)


def _one_or_more(test: Test) -> Test:
    def suits(value: Any) -> bool:
        items = value if isinstance(value, list | tuple | set | frozenset) else [value]
        return bool(items) and all(map(test, items))

    return suits


def _is_kind_or_watch(value: Any) -> bool:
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
    "name": _is(str),
    "owns": _one_or_more(_is_kind_or_watch),
    "prunes": _one_or_more(_is_kind_or_watch),
    "watches": _one_or_more(_is_kind_or_watch),
    "indexes": _one_or_more(_is(Index)),
    "when": _one_or_more(lambda value: callable(value) and not isinstance(value, type)),
    "finalizer": _one_or_more(lambda value: isinstance(value, str) and "/" in value),
    "takes_over": _one_or_more(_is(str)),
    "permissions": _one_or_more(_is(Permission)),
    "batch_limit": _is(int),
    "batch_window": _is(int, float),
    "batch_key": _method(1),
    "reconcile": _method(2),
    "reconcile_batch": _method(2),
    "finalize": _method(2),
    "deleted": _method(2, first="key"),
    "released": _method(1, first="keys"),
    "lifespan": _method(0),
}


def warn_of_misspellings(reconciler: BaseReconciler[Any]) -> None:
    classes = type(reconciler).__mro__
    known = {name for cls in classes if cls in _OURS for name in vars(cls)}
    scopes = [getattr(reconciler, "__dict__", {}), *(vars(c) for c in classes if c not in _OURS)]
    undeclared = known & _SUITS.keys()
    for scope in scopes:
        # What a base declares does not count: the subclass may have meant to override it.
        undeclared -= scope.keys()
        for name, value in scope.items():
            meant = None if name in known else _likely_word(name, value, undeclared)
            if meant and name not in _attributes_read(scopes):
                get_logger().warning(
                    f"{type(reconciler).__name__}.{name} declares nothing",
                    hint=f"Did you mean `{meant}`? If it is your own, start its name with `_`.",
                )


def _likely_word(name: str, value: object, words: set[str]) -> str | None:
    name = name.lower()
    near = [word for word in words if word[0] == name[:1] and abs(len(word) - len(name)) <= 2]
    close = difflib.get_close_matches(name, near, cutoff=0.65)
    return next((word for word in close if _SUITS[word](value)), None)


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
