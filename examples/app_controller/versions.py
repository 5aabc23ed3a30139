"""Semantic versions, and ranges of them such as ">=1.2 <2 || ^3.1"."""

import operator
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from .problems import Problem

_WORDS = r"[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*"
_SUFFIXES = rf"(?:-({_WORDS}))?(?:\+({_WORDS}))?"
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


Words = tuple[tuple[bool, int, str], ...]


class Version(NamedTuple):
    """Sorts by the precedence that semver.org defines, and then by build metadata."""

    numbers: tuple[int, ...]
    is_release: bool = True
    prerelease: Words = ()
    build: Words = ()


Test = Callable[[Version], bool]


def is_version(text: str) -> bool:
    return bool(re.fullmatch(VERSION, text))


def parse_version(text: str) -> Version:
    if not (match := re.fullmatch(VERSION, text)):
        raise Problem("InvalidVersion", f"{text!r} is not a version. Write it like 1.2.3.")
    return _version(tuple(map(int, match.groups()[:3])), match[4], match[5])


def parse_range(text: str) -> Test:
    """Spaces and commas mean "and", and `||` means "or"."""
    alternatives = [
        re.sub(r"(?<=[=<>^~])\s+", "", alternative).replace(",", " ").split() or [""]
        for alternative in (text.strip() or "*").split("||")
    ]
    tests = [[_constraint(word) for word in words] for words in alternatives]
    return lambda version: any(all(test(version) for test in each) for each in tests)


def choose_chart_version(wanted: str, offered: Collection[str]) -> str | None:
    """As helm does: that very text, or else the highest in the range."""
    if wanted in offered:
        return wanted
    wanted = re.sub(r"(\S+) +- +(\S+)", r">=\1 <=\2", wanted)
    in_range, has_prereleases = parse_range(wanted), "-" in wanted
    versions = {parse_version(text): text for text in offered if is_version(text)}
    fitting = [one for one in versions if in_range(one) and (one.is_release or has_prereleases)]
    return versions[max(fitting)] if fitting else None


def _version(numbers: tuple[int, ...], prerelease: str | None, build: str | None) -> Version:
    return Version(numbers, not prerelease, _words(prerelease), _words(build))


def _words(text: str | None) -> Words:
    words = text.split(".") if text else []
    return tuple((False, int(word), word) if word.isdigit() else (True, 0, word) for word in words)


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
    named = _version((*given, 0, 0, 0)[:3], match[5], match[6])
    if sign in ("^", "~"):
        first_nonzero = next((at for at, number in enumerate(given) if number), 2)
        fixed = given[: first_nonzero + 1 if sign == "^" else 2]
        return lambda version: version >= named and version.numbers[: len(fixed)] == fixed
    compare = _COMPARISONS[sign]
    # Whoever writes <2.0.0 does not want 2.0.0-rc.1.
    if len(given) < 3 or (sign == "<" and named.is_release):
        return lambda version: compare(version.numbers[: len(given)], given)
    # A constraint without build metadata stands for every build of that version.
    return lambda version: compare(version if named.build else version._replace(build=()), named)
