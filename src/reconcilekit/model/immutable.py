"""Makes the CEL rules that keep a field from changing.

`self == oldSelf` alone is not checked when the field is absent, so removing it, or an object around
it, and adding it again would get past. Each object on the way to the field gets a rule for that.
"""

import re
from collections.abc import Iterator

from reconcilekit.model.constraints import Schema
from reconcilekit.model.errors import SetupError
from reconcilekit.model.fields import IMMUTABLE, LIST_TYPE, RULES
from reconcilekit.model.storable import FREE_FORM

_ESCAPES = {"__": "__underscores__", ".": "__dot__", "-": "__dash__", "/": "__slash__"}
_RESERVED = re.compile(
    "true|false|null|in|as|break|const|continue|else|for|function|if|import|let|loop|package|"
    "namespace|return|var|void|while"
)


def add_immutability_rules(schema: Schema, where: str) -> list[list[str]]:
    """Replaces each mark with rules. Returns the paths of the marked fields, through objects."""
    paths: list[list[str]] = []
    for name, inner in schema.get("properties", {}).items():
        below = [[name, *path] for path in add_immutability_rules(inner, f"{where}.{name}")]
        paths += below
        if name not in schema.get("required", ()) and "default" not in inner:
            for path in below:
                _add_rule(schema, _stays(path, where), f"{'.'.join(path)} cannot be removed")
    for part in ("items", "additionalProperties"):
        if part in schema:
            is_matched = part != "items" or schema.get(LIST_TYPE) == "map"
            if not is_matched and any(IMMUTABLE in one for one in _all_in(schema[part])):
                raise SetupError(
                    f"{where}: the API server cannot match this list's items with their old "
                    "selves, so immutable= cannot hold in them. Give the list list_map_keys=."
                )
            add_immutability_rules(schema[part], where)
    if not schema.pop(IMMUTABLE, False):
        return paths
    if any(FREE_FORM in one for one in _all_in(schema)):
        raise SetupError(
            f"{where}: CEL cannot see into free-form values, so immutable= would not hold. "
            "Give it a type other than Any."
        )
    _add_rule(schema, "self == oldSelf", "is immutable")
    return [[]]


def _stays(path: list[str], where: str) -> str:
    names = [_in_cel(name, where) for name in path]
    was_set = " && ".join(f"has(oldSelf.{'.'.join(names[:at])})" for at in range(1, len(names) + 1))
    return f"!({was_set}) || has(self.{names[0]})"


def _in_cel(name: str, where: str) -> str:
    if not re.fullmatch(r"[A-Za-z_./-][A-Za-z0-9_./-]*", name):
        raise SetupError(f"{where}: CEL cannot name {name!r}, which immutable= needs. Rename it.")
    if _RESERVED.fullmatch(name):
        return f"__{name}__"
    return re.sub(r"__|[./-]", lambda match: _ESCAPES[match[0]], name)


def _add_rule(schema: Schema, rule: str, message: str) -> None:
    schema[RULES] = [*schema.get(RULES, ()), {"rule": rule, "message": message}]


def _all_in(schema: Schema) -> Iterator[Schema]:
    yield schema
    parts = (schema.get(part) for part in ("items", "additionalProperties"))
    for inner in filter(None, (*schema.get("properties", {}).values(), *parts)):
        yield from _all_in(inner)
