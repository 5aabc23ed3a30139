"""Semantic versions, and ranges of them such as ">=1.2 <2 || ^3.1"."""

import operator
import re
from collections.abc import Callable
from typing import NamedTuple

from .problems import Problem

_WORDS = r"[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*"
_SUFFIXES = rf"(?:-({_WORDS}))?(?:\+{_WORDS})?"
VERSION = rf"v?([0-9]+)\.([0-9]+)\.([0-9]+){_SUFFIXES}"
_PART = r"([0-9]+|[xX*])"
_CONSTRAINT = re.compile(rf"(>=|<=|!=|[=<>^~])?v?{_PART}(?:\.{_PART})?(?:\.{_PART}{_SUFFIXES})?")
_COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Version(NamedTuple):
    """Sorts by the precedence that semver.org defines."""

    numbers: tuple[int, ...]
    is_release: bool = True
    prerelease: tuple[tuple[bool, int, str], ...] = ()


Test = Callable[[Version], bool]


def parse_version(text: str) -> Version:
    if not (match := re.fullmatch(VERSION, text)):
        raise Problem("InvalidVersion", f"{text!r} is not a version. Write it like 1.2.3.")
    return _version(tuple(map(int, match.groups()[:3])), match[4])


def parse_range(text: str) -> Test:
    """Spaces and commas mean "and", and `||` means "or"."""
    alternatives = [
        re.sub(r"(?<=[=<>^~])\s+", "", alternative).replace(",", " ").split() or [""]
        for alternative in (text.strip() or "*").split("||")
    ]
    tests = [[_constraint(word) for word in words] for words in alternatives]
    return lambda version: any(all(test(version) for test in each) for each in tests)


def _version(numbers: tuple[int, ...], prerelease: str | None) -> Version:
    words = prerelease.split(".") if prerelease else []
    keys = [(False, int(word), word) if word.isdigit() else (True, 0, word) for word in words]
    return Version(numbers, not words, tuple(keys))


def _constraint(word: str) -> Test:
    match = _CONSTRAINT.fullmatch(word)
    parts = [part or "*" for part in match.groups()[1:4]] if match else []
    given = tuple(int(part) for part in parts if part.isdigit())
    if not match or not all(part.isdigit() for part in parts[: len(given)]):
        raise Problem(
            "InvalidVersion",
            f"{word!r} is not a version constraint. Write it like 1.2.3, 1.x, ^1.2 or >=1.2 <2.",
        )
    sign = match[1] or "="
    named = _version((*given, 0, 0, 0)[:3], match[5])
    if sign in ("^", "~"):
        first_nonzero = next((at for at, number in enumerate(given) if number), 2)
        fixed = given[: first_nonzero + 1 if sign == "^" else 2]
        return lambda version: version >= named and version.numbers[: len(fixed)] == fixed
    compare = _COMPARISONS[sign]
    # Whoever writes <2.0.0 does not want 2.0.0-rc.1.
    if len(given) < 3 or (sign == "<" and named.is_release):
        return lambda version: compare(version.numbers[: len(given)], given)
    return lambda version: compare(version, named)
