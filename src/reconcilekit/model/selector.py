"""Label selectors, read and matched as the API server does."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import attrs

from reconcilekit.model.encoding import extra_of, to_json
from reconcilekit.model.errors import SetupError
from reconcilekit.model.lookup import attributes_of, value_at

if TYPE_CHECKING:
    from kubernetes_asyncio.client import V1LabelSelector


class LabelSelector(Protocol):
    """An imported class for a label selector."""

    @property
    def match_labels(self) -> Mapping[str, str] | None: ...


SelectorLike: TypeAlias = "str | Mapping[str, str] | V1LabelSelector | LabelSelector | None"

_SPEC_FIELDS = frozenset({"matchLabels", "matchExpressions"})
_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
LABEL_KEY = re.compile(rf"((?=[^/]{{1,253}}/){_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_NAME}")
_VALUE = re.compile(f"({_NAME})?")
_NAME_ADVICE = "up to 63 letters, digits, '-', '_' or '.', with a letter or digit at each end"
_TOKEN = re.compile(r"==|!=|[=!(),<>]|[^=!(),<> \t\r\n]+")
_SYMBOLS = frozenset(["==", "!=", *"=!(),<>", ""])
_SPEC_OPERATORS = {"In": "in", "NotIn": "notin", "Exists": "exists", "DoesNotExist": "absent"}
_OPERATORS = {"=": "in", "==": "in", "!=": "notin", "<": "<", ">": ">"}
# No object both has and lacks a label.
_NOTHING = "nothing,!nothing"


class _Requirement(NamedTuple):
    """One requirement of a selector, such as `tier in (a,b)`."""

    key: str
    operator: str  # in, notin, exists, absent, < or >
    values: tuple[str, ...] = ()

    def accepts(self, value: str | None) -> bool:
        match self.operator:
            case "in":
                return value in self.values
            case "notin":
                return value not in self.values
            case "exists":
                return value is not None
            case "absent":
                return value is None
        number, bound = _integer(value), int(self.values[0])
        return number is not None and (number < bound if self.operator == "<" else number > bound)

    def implies(self, other: "_Requirement") -> bool:
        if self.key != other.key:
            return False
        match self.operator, other.operator:
            case "in", _:
                return all(map(other.accepts, self.values))
            case "absent", _:
                return other.accepts(None)
            case _, "notin":
                return not any(map(self.accepts, other.values))
            case _, "exists":
                return not self.accepts(None)
        return self == other

    def __str__(self) -> str:
        match self.operator, self.values:
            case "exists", _:
                return self.key
            case "absent", _:
                return f"!{self.key}"
            case operator, (value,):
                return self.key + {"in": "=", "notin": "!="}.get(operator, operator) + value
        return f"{self.key} {self.operator} ({','.join(self.values)})"


@attrs.frozen(repr=False)
class Selector:
    """Picks objects by their labels. An empty selector is falsy, and matches everything."""

    terms: frozenset[_Requirement] = frozenset()

    @staticmethod
    def parse(value: "SelectorLike | Selector") -> "Selector":
        """Reads kubectl's syntax, labels that must all be equal, or a spec's label selector."""
        if value is None or isinstance(value, Selector):
            return value or Selector()
        if isinstance(value, str):
            return Selector(frozenset(_Parser(value).terms()))
        if isinstance(value, Mapping):
            return Selector(frozenset(_equality(key, text) for key, text in value.items()))
        if _is_label_selector(value):
            expressions = to_json(value_at(value, "matchExpressions"))
            return _label_selector(value_at(value, "matchLabels"), expressions)
        raise SetupError(
            f"A selector cannot be a {type(value).__name__}. "
            "Give text such as 'app=web,tier in (a,b)', a dict of labels, or a V1LabelSelector."
        )

    def matches(self, labels: Mapping[str, str] | None) -> bool:
        labels = labels or {}
        return all(term.accepts(labels.get(term.key)) for term in self.terms)

    def required_labels(self) -> list[tuple[str, tuple[str, ...]]]:
        """The labels that every match has, each with its possible values if those are limited."""
        return [
            (term.key, term.values if term.operator == "in" else ())
            for term in self.terms
            if not term.accepts(None)
        ]

    def as_label_selector(self) -> dict[str, Any]:
        """The wire form of a `V1LabelSelector`, which has no < or >."""
        operators = {ours: theirs for theirs, ours in _SPEC_OPERATORS.items()}
        if unfit := [term for term in self.terms if term.operator not in operators]:
            raise SetupError(f"A webhook cannot select by {min(unfit)}. Use `in`, not < or >.")
        expressions = [
            {"key": key, "operator": operators[operator]}
            | ({"values": [*values]} if values else {})
            for key, operator, values in sorted(self.terms)
        ]
        return {"matchExpressions": expressions} if expressions else {}

    def implies(self, other: "Selector") -> bool:
        """True only if `other` matches all that this does. False may also mean "cannot tell"."""
        return all(any(mine.implies(term) for mine in self.terms) for term in other.terms)

    def __and__(self, other: "Selector") -> "Selector":
        return Selector(self.terms | other.terms)

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __str__(self) -> str:
        return ",".join(map(str, sorted(self.terms)))

    def __repr__(self) -> str:
        return f"Selector.parse({str(self)!r})"


def as_selector(value: "V1LabelSelector | LabelSelector | Mapping[str, Any] | None", /) -> str:
    """A spec's label selector as text for `selector=`, as Go's `LabelSelectorAsSelector` reads it.

    `None` selects nothing, and an empty selector everything. A dict is the wire form, with
    `matchLabels` and `matchExpressions`.
    """
    if value is None:
        return _NOTHING
    if _is_label_selector(value):
        return str(Selector.parse(value))
    # Ignoring a key that is misspelt would select too much.
    if not isinstance(value, Mapping) or value.keys() - _SPEC_FIELDS:
        raise SetupError(
            "as_selector takes None, a V1LabelSelector, or a dict with no keys but matchLabels "
            "and matchExpressions. Give plain labels as {'matchLabels': labels}."
        )
    return str(_label_selector(value.get("matchLabels"), to_json(value.get("matchExpressions"))))


def _is_label_selector(value: Any) -> bool:
    """Not of a class with further fields, since ignoring those would select too much."""
    fields = attributes_of(value.__class__).keys()
    return bool(fields) and fields <= _SPEC_FIELDS and not extra_of(value)


def _label_selector(labels: Any, expressions: Any) -> Selector:
    if not isinstance(labels, Mapping | None) or not isinstance(expressions, list | None):
        raise SetupError("Bad selector: give a dict as matchLabels and a list as matchExpressions.")
    return Selector(frozenset(map(_expression, expressions or ()))) & Selector.parse(labels)


def _integer(text: str | None) -> int | None:
    if text and re.fullmatch("[0-9]{1,63}", text) and int(text) < 2**63:
        return int(text)
    return None


def _equality(key: object, value: object) -> _Requirement:
    if not isinstance(key, str) or not LABEL_KEY.fullmatch(key):
        raise SetupError(
            f"Bad selector: {key!r} is not a label key. "
            f"Use {_NAME_ADVICE}, after an optional prefix such as 'example.com/'."
        )
    if not isinstance(value, str) or not _VALUE.fullmatch(value):
        raise SetupError(
            f"Bad selector: {value!r}, given for {key!r}, is not a label value. "
            f"Use a string of {_NAME_ADVICE}."
        )
    return _Requirement(key, "in", (value,))


def _expression(requirement: Any) -> _Requirement:
    fields = requirement if isinstance(requirement, dict) else {}
    key, operator, values = fields.get("key"), fields.get("operator"), fields.get("values", [])
    if not (isinstance(key, str) and isinstance(operator, str) and isinstance(values, list)):
        raise SetupError(
            "Bad selector: each of matchExpressions needs a key and an operator, "
            "and its values must be a list."
        )
    if operator not in _SPEC_OPERATORS or bool(values) != operator.endswith("In"):
        raise SetupError(
            f"Bad selector: {key!r} has the operator {operator!r} and {len(values)} values. "
            "Use In or NotIn with values, or Exists or DoesNotExist with none."
        )
    for value in values or [""]:
        _equality(key, value)
    return _Requirement(key, _SPEC_OPERATORS[operator], tuple(sorted(set(values))))


class _Parser:
    """A recursive-descent parser of kubectl's selector syntax, with one token of lookahead."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = _TOKEN.finditer(text)
        self._advance()

    def terms(self) -> Iterator[_Requirement]:
        if not self._token:
            return
        yield self._term()
        while self._skip(","):
            yield self._term()
        if self._token:
            raise self._fault("a comma or the end")

    def _term(self) -> _Requirement:
        if self._skip("!"):
            return _Requirement(self._key(), "absent")
        key = self._key()
        operator = self._token
        if operator in ("", ","):
            return _Requirement(key, "exists")
        if self._skip("in") or self._skip("notin"):
            return _Requirement(key, operator, self._value_set())
        if operator not in _OPERATORS:
            raise self._fault("one of =, ==, !=, in, notin, < and >")
        self._advance()
        if operator in ("<", ">") and _integer(self._token) is None:
            raise self._fault("a whole number")
        return _Requirement(key, _OPERATORS[operator], (self._value(),))

    def _key(self) -> str:
        key = self._token
        if not LABEL_KEY.fullmatch(key):
            raise self._fault(f"a label key (an optional 'example.com/', then {_NAME_ADVICE})")
        self._advance()
        return key

    def _value(self) -> str:
        value = self._token
        if value in _SYMBOLS:
            return ""
        if not _VALUE.fullmatch(value):
            raise self._fault(f"a label value ({_NAME_ADVICE})")
        self._advance()
        return value

    def _value_set(self) -> tuple[str, ...]:
        if not self._skip("("):
            raise self._fault("'('")
        values = {self._value()}
        while self._skip(","):
            values.add(self._value())
        if not self._skip(")"):
            raise self._fault("a comma or ')'")
        return tuple(sorted(values))

    def _skip(self, token: str) -> bool:
        found = self._token == token
        if found:
            self._advance()
        return found

    def _advance(self) -> None:
        match = next(self._tokens, None)
        self._token: str = match[0] if match else ""
        self._position: int = match.start() if match else len(self._text)

    def _fault(self, expected: str) -> SetupError:
        found = repr(self._token) if self._token else "the end"
        return SetupError(
            f"Bad selector {self._text!r}: found {found} at character {self._position + 1}, "
            f"but expected {expected}. A selector looks like 'app=web,tier in (a,b),!legacy'."
        )
