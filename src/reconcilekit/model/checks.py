"""Checks the options that a user gives at set-up. Each error names what is wrong."""

import math
import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import attrs

from reconcilekit.model.errors import SetupError

Check = Callable[[str, object], None]
"""Takes an option's name and its value, and raises `SetupError` if the value will not do."""

_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


def positive(name: str, value: object) -> None:
    if not _number(value) > 0:
        raise SetupError(f"{name} must be a finite number above 0, not {_shown(value)}.")


def not_negative(name: str, value: object) -> None:
    if not _number(value) >= 0:
        raise SetupError(f"{name} must be a finite number, 0 or more, not {_shown(value)}.")


def whole(least: int) -> Check:
    def check(name: str, value: object) -> None:
        if type(value) is not int or value < least:
            raise SetupError(f"{name} must be a whole number, {least} or more, not {value!r}.")

    return check


def instance_of(cls: type) -> Check:
    def check(name: str, value: object) -> None:
        if not isinstance(value, cls):
            raise SetupError(f"{name} must be an rk.{cls.__name__}, not {value!r}.")

    return check


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def checked(check: Check, default: Any = attrs.NOTHING) -> Any:
    """An attrs field whose error names the class and the field."""

    def validate(owner: object, field: "attrs.Attribute[Any]", value: object) -> None:
        check(f"{type(owner).__name__}({field.name}=)", value)

    return attrs.field(default=default, validator=validate)


def checked_namespaces(names: Iterable[str] | None) -> tuple[str, ...] | None:
    """The names without repeats. None stands for all namespaces."""
    if names is None:
        return None
    unique = (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
    if not unique:
        raise SetupError("The list of namespaces is empty. Name one, or pass None for all of them.")
    for name in unique:
        if not isinstance(name, str) or not _NAMESPACE.fullmatch(name):
            raise SetupError(
                f"{name!r} cannot be a namespace. "
                "Use at most 63 lower-case letters, digits and hyphens."
            )
    return unique


def _shown(value: object) -> str:
    return "a timedelta. Times are seconds" if isinstance(value, timedelta) else repr(value)


def _number(value: object) -> float:
    """NaN, which fails every comparison, for all but finite numbers."""
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return value
    return math.nan
