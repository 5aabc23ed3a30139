"""Field selectors, read, written and matched as the API server does."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import attrs

from reconcilekit.model.errors import SetupError

FieldSelectorLike: TypeAlias = str | Mapping[str, str] | None

_FIELD = r"[^\s\\,=!]+"
_TERM = re.compile(rf"\s*({_FIELD})(!=|==|=)((?:[^\\,=]|\\[\\,=])*)(?:,|\Z)")
# The built-in fields that are not named by their path. The first path with a value counts.
_PATHS = {
    ("batch/v1", "Job", "status.successful"): ("status.succeeded",),
    ("v1", "Event", "source"): ("source.component", "reportingComponent"),
    ("v1", "Namespace", "name"): ("metadata.name",),
    ("v1", "Pod", "spec.host"): ("spec.nodeName",),
}
# The built-in fields that are no text, and are left out of the JSON when they have this value.
_ZEROS = {
    ("batch/v1", "Job", "status.successful"): "0",
    ("v1", "Node", "spec.unschedulable"): "false",
    ("v1", "Pod", "spec.hostNetwork"): "false",
}


class _Requirement(NamedTuple):
    """One requirement of a selector, such as `status.phase!=Failed`."""

    field: str
    is_equal: bool
    value: str

    def __str__(self) -> str:
        return (
            self.field
            + ("=" if self.is_equal else "!=")
            + re.sub(r"[\\,=]", r"\\\g<0>", self.value)
        )


@attrs.frozen
class FieldSelector:
    """Picks objects by their fields. An empty selector is falsy, and matches everything.

    Only the server knows which fields a kind can be selected by.
    """

    terms: frozenset[_Requirement] = frozenset()

    @staticmethod
    def parse(value: "FieldSelectorLike | FieldSelector") -> "FieldSelector":
        """Reads kubectl's syntax, or fields that must all be equal, whose values are plain text."""
        if value is None or isinstance(value, FieldSelector):
            return value or FieldSelector()
        if isinstance(value, str):
            return FieldSelector(frozenset(_terms(value)))
        if isinstance(value, Mapping):
            return FieldSelector(frozenset(_equality(*pair) for pair in value.items()))
        raise SetupError(
            f"A field selector cannot be a {type(value).__name__}. "
            "Give text such as 'type!=helm.sh/release.v1', or a dict of fields and values."
        )

    def matches(self, document: Mapping[str, Any]) -> bool:
        """`document` is an object's JSON, with its apiVersion and kind."""
        return all(
            (_value_of(document, term.field) == term.value) is term.is_equal for term in self.terms
        )

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __str__(self) -> str:
        return ",".join(map(str, sorted(self.terms)))


def _terms(text: str) -> list[_Requirement]:
    terms, at = [], 0
    while text[at:].strip():
        if not (found := _TERM.match(text, at)):
            raise SetupError(
                f"Cannot read the field selector {text!r} from {text[at:]!r} on. Write "
                "field=value or field!=value, joined by commas. In a value, put a backslash before "
                "each backslash, comma and '=', or give a dict of fields and values."
            )
        terms.append(_Requirement(found[1], found[2] != "!=", re.sub(r"\\(.)", r"\1", found[3])))
        at = found.end()
    return terms


def _equality(field: object, value: object) -> _Requirement:
    if not (isinstance(field, str) and re.fullmatch(_FIELD, field) and isinstance(value, str)):
        raise SetupError(
            f"A field selector cannot hold {field!r}: {value!r}. "
            "Give a field's path and a string, such as {'spec.nodeName': 'node-1'}."
        )
    return _Requirement(field, True, value)


def _value_of(document: Mapping[str, Any], field: str) -> str:
    name = document.get("apiVersion", ""), document.get("kind", ""), field
    for path in _PATHS.get(name, (field,)):
        value: Any = document
        for step in path.split("."):
            value = value.get(step) if isinstance(value, Mapping) else None
        if value not in (None, ""):
            return str(value).lower() if isinstance(value, bool) else str(value)
    return _ZEROS.get(name, "")
