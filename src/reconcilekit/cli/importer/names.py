"""Finds Python names for classes and fields."""

import builtins
import itertools
import keyword
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from reconcilekit.cli.importer.classes import Class, Use

EXTRA = "extra_fields"

_WORD = re.compile(r"[A-Z]{2,}(?:s(?![a-z])|v[46])|[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+")
_TAKEN_IN_MODULE = {*dir(builtins), *keyword.kwlist, "Any", "Literal", "I", "O"}
# In a class's body, a field would hide these from the lines below it. Linters refuse `l`.
_TAKEN_IN_CLASS = {
    *keyword.kwlist,
    *("attrs", "bool", "bytes", "datetime", "dict", "float", "int", "list", "rk", "str"),
    *("l", "mro", "self", EXTRA),
}
_LONGEST_CLASS_NAME = 44
# CRDs spell these out wherever they use them, under names that say nothing of the type.
_WELL_KNOWN = {
    frozenset({"matchExpressions", "matchLabels"}): "LabelSelector",
    frozenset({"key", "operator", "values"}): "SelectorRequirement",
    frozenset({"key", "name", "optional"}): "KeySelector",
    frozenset({"key", "mode", "path"}): "KeyToPath",
    frozenset({"matchExpressions", "matchFields"}): "NodeSelectorTerm",
    frozenset({"nodeSelectorTerms"}): "NodeSelector",
    frozenset({"preference", "weight"}): "PreferredSchedulingTerm",
    frozenset({"podAffinityTerm", "weight"}): "WeightedPodAffinityTerm",
    frozenset({"configMap", "secret"}): "SecretOrConfigMap",
    frozenset({"exec", "httpGet", "sleep", "tcpSocket"}): "LifecycleHandler",
}


def camel_case(attribute: str) -> str:
    """The wire name of an attribute that declares none."""
    first, *rest = attribute.strip("_").split("_")
    return first + "".join(word[:1].upper() + word[1:] for word in rest)


def attribute_names(cls: Class) -> dict[str, str]:
    """The attribute for each wire name."""
    reserved = _TAKEN_IN_CLASS | ({"metadata"} if cls.kind else set())
    wanted = {}
    for field in cls.fields:
        name = "_".join(_words(field.name)).lower() or "field"
        name = f"field_{name}" if name[0].isdigit() else name
        wanted[field.name] = f"{name}_" if name in reserved else name
    taken: set[str] = set()
    # In a clash, the name goes to the field that it would mean by itself.
    order = sorted(wanted, key=lambda wire: camel_case(wanted[wire]) != wire)
    return {wire: _first_free([wanted[wire]], taken, joint="_") for wire in order}


def name_classes(classes: Sequence[Class]) -> None:
    """A class gets a short name if no other wants it, and else its owner's in front of that."""
    taken = set(_TAKEN_IN_MODULE)
    for cls in classes:
        if kind := cls.kind:
            name = _pascal_case(kind.kind) + ("" if kind.is_main else _pascal_case(kind.version))
            group = _pascal_case(kind.group.partition(".")[0] or "core")
            cls.name = _first_free([name, group + name], taken)
    short = {cls: _short_name(cls) for cls in classes if not cls.kind}
    wanted_by = Counter(short.values())

    def name_of(cls: Class) -> str:
        if not cls.name:
            owner, own = cls.uses[0].owner, short[cls]
            prefix = name_of(owner)
            options = [prefix + own, short.get(owner, prefix) + own]
            options = [] if prefix.endswith(own) else options
            options = [one for one in options if len(one) <= _LONGEST_CLASS_NAME]
            if cls.given_version:
                options.append(own + _pascal_case(cls.given_version))
            is_shared = len({use.owner for use in cls.uses}) > 1
            is_short = cls.given_name or (not owner.kind and (wanted_by[own] == 1 or is_shared))
            cls.name = _first_free([own, *options] if is_short else [*options, own], taken)
        return cls.name

    # Kubernetes' own names come before those that are made up here.
    for cls in sorted(short, key=lambda cls: (not cls.given_name, -len(cls.uses))):
        name_of(cls)


def _short_name(cls: Class) -> str:
    if cls.given_name:
        return _pascal_case(cls.given_name)
    names = Counter(map(_name_in, cls.uses))
    fields = sorted(field.name for field in cls.fields)
    if known := _WELL_KNOWN.get(frozenset(fields)):
        is_secret = any("key of the secret" in field.description for field in cls.fields)
        return "Secret" * is_secret + known
    # One that holds a class would take that class's name.
    is_flat = all(isinstance(piece, str) for field in cls.fields for piece in field.hint)
    is_tiny = is_flat and 0 < len(fields) <= 2 and len(joined := " ".join(fields)) <= 12
    if len(names) > 1 and is_tiny:
        return _pascal_case(joined) + "Ref" * (fields == ["name"])
    if len(names) > 1 and (ending := _common_ending(names)):
        return _pascal_case(ending)
    # Either name alone would mislead, as in `permitted: Excluded`.
    if sorted(names.values()) == [1, 1] and len(either := "Or".join(names)) <= 24:
        return either
    # In a tie, the shorter is more likely to be the name of the type.
    return max(names, key=lambda name: (names[name], -len(name)))


def _name_in(use: Use) -> str:
    name = _pascal_case(textwrap.shorten(" ".join(_words(use.field)), 40, placeholder=""))
    if not use.is_item:
        return name
    # The description of an item is its Go type's, which starts with the type's name.
    if match := re.match(r"([A-Z]+[a-z]+[A-Z][A-Za-z0-9]{1,30}) [a-z]+s ", use.description):
        return match[1]
    for plural, singular in (
        ("ies", "y"),
        ("(ss|ch|sh|x|alias|status)es", r"\1"),
        ("([^su])s", r"\1"),
    ):
        if re.search(f"(?i).{plural}$", name):
            return re.sub(f"(?i){plural}$", singular, name)
    return name


def _common_ending(names: Iterable[str]) -> str:
    columns = zip(*(reversed(_words(name)) for name in names), strict=False)
    shared = itertools.takewhile(lambda column: len(set(column)) == 1, columns)
    return "".join(reversed([column[0] for column in shared]))


def _words(text: str) -> list[str]:
    unaccented = "".join(
        c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c)
    )
    return _WORD.findall(unaccented)


def _pascal_case(text: str) -> str:
    name = "".join(word[0].upper() + word[1:] for word in _words(text))
    return name if name[:1].isalpha() else f"Part{name}"


def _first_free(options: list[str], taken: set[str], *, joint: str = "") -> str:
    def candidates() -> Iterator[str]:
        yield from options
        yield from (f"{options[0].rstrip('_')}{joint}{number}" for number in itertools.count(2))

    name = next(one for one in candidates() if one not in taken)
    taken.add(name)
    return name
