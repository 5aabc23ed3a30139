"""Makes the CEL rules that keep a field from changing.

`self == oldSelf` alone is not checked when the field is absent, so removing it, or an object around
it, and adding it again would get past. Each object on the way to the field gets a rule for that.
"""

import math
import re
from collections.abc import Callable, Iterator

from reconcilekit.model.constraints import Schema
from reconcilekit.model.errors import SetupError
from reconcilekit.model.fields import IMMUTABLE, LIST_TYPE, RULES
from reconcilekit.model.storable import FREE_FORM, INT_OR_STRING

_ESCAPES = {"__": "__underscores__", ".": "__dot__", "-": "__dash__", "/": "__slash__"}
_RESERVED = re.compile(
    "true|false|null|in|as|break|const|continue|else|for|function|if|import|let|loop|package|"
    "namespace|return|var|void|while"
)
_LIMITS = {"maxLength", "maxItems", "maxProperties", "enum"}
# The server's budget for one rule covers this many comparisons of text that has no limit.
_MOST_UNLIMITED = 30


def add_immutability_rules(
    schema: Schema, where: str, warn: Callable[[str], None], repeats: float = 1
) -> list[list[str]]:
    """Replaces each mark with rules. Returns the paths of the marked fields, through objects.

    `repeats` is how often the place can occur in one object.
    """
    paths: list[list[str]] = []
    for name, inner in schema.get("properties", {}).items():
        found = add_immutability_rules(inner, f"{where}.{name}", warn, repeats)
        below = [[name, *path] for path in found]
        paths += below
        is_present = name in schema.get("required", ()) or "default" in inner
        if inner.get("nullable") or not is_present:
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
            most = schema.get("maxItems" if part == "items" else "maxProperties", math.inf)
            add_immutability_rules(schema[part], where, warn, repeats * most)
    if not schema.pop(IMMUTABLE, False):
        return paths
    if any(FREE_FORM in one for one in _all_in(schema)):
        raise SetupError(
            f"{where}: CEL cannot see into free-form values, so immutable= would not hold. "
            "Give it a type other than Any."
        )
    if _is_costly(schema, repeats):
        warn(
            f"{where}: the API server may refuse the CRD, for what immutable= could cost here. "
            "Give max_items= to each list or dict around it, and max_length= or max_items= to it."
        )
    _add_rule(schema, "self == oldSelf", "is immutable")
    return [[]]


def _is_costly(schema: Schema, repeats: float) -> bool:
    is_text = schema.get("type") == "string" and schema.get("format") != "date-time"
    if not (is_text or schema.keys() & {INT_OR_STRING, "items", "additionalProperties"}):
        return False
    return repeats == math.inf if schema.keys() & _LIMITS else repeats > _MOST_UNLIMITED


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
    # The metadata of every template has these, and nobody sets them there.
    fields = (one for name, one in schema.get("properties", {}).items() if name != "fieldsV1")
    for inner in filter(None, (*fields, *parts)):
        yield from _all_in(inner)
