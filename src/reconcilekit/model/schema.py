"""Describes Python types as the structural OpenAPI schemas that CRDs take."""

import ast
import copy
import inspect
import itertools
import re
import textwrap
from datetime import datetime
from typing import Any

import attrs

from reconcilekit.model import hints
from reconcilekit.model.builtin import is_model, model_fields
from reconcilekit.model.conditions import CONDITION_SCHEMA, Condition
from reconcilekit.model.encoding import to_json
from reconcilekit.model.errors import SetupError
from reconcilekit.model.fields import schema_keywords
from reconcilekit.model.metadata import ObjectMeta

Schema = dict[str, Any]

_FREE_FORM = "x-kubernetes-preserve-unknown-fields"
_INT_OR_STRING = "x-kubernetes-int-or-string"
_RULES = "x-kubernetes-validations"
_TEXT_MAP = {"type": "object", "additionalProperties": {"type": "string"}}
_FIXED: dict[Any, Schema] = {
    Any: {_FREE_FORM: True},
    str: {"type": "string"},
    int: {"type": "integer", "format": "int64"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    bytes: {"type": "string", "format": "byte"},
    datetime: {"type": "string", "format": "date-time"},
    int | str: {_INT_OR_STRING: True, "anyOf": [{"type": "integer"}, {"type": "string"}]},
    Condition: CONDITION_SCHEMA,
    # As part of a template, where only these make sense.
    ObjectMeta: {
        "type": "object",
        "properties": {
            "name": {"type": "string"},
            "generateName": {"type": "string"},
            "namespace": {"type": "string"},
            "labels": _TEXT_MAP,
            "annotations": _TEXT_MAP,
            "finalizers": {"type": "array", "items": {"type": "string"}},
        },
    },
}
# Each limit's option in `field`, and the types that it can bound.
_LIMITS = {
    "minimum": ("minimum", {"integer", "number"}),
    "maximum": ("maximum", {"integer", "number"}),
    "minLength": ("min_length", {"string"}),
    "maxLength": ("max_length", {"string"}),
    "pattern": ("pattern", {"string"}),
    "minItems": ("min_items", {"array", "object"}),
    "maxItems": ("max_items", {"array", "object"}),
}
_MAP_LIMITS = {"minItems": "minProperties", "maxItems": "maxProperties"}
# The later branches consume escapes and character classes, in which these mean nothing.
_BEYOND_RE2 = re.compile(
    r"""(?P<lacking>
        \(\?(?:<?[=!]|[>#(]|P=|[ims]*[auxL])  # lookaround, atomic groups, conditions, flags
      | \\[1-9](?![0-7]) | \\[ZuUN]           # backreferences, Python's own escapes
      | [*+?}]\+                              # possessive repeats
      | \{(?:\d*,)?(?!1000\b)[1-9]\d{3,},?\d*\}  # more than 1000 repeats
    ) | \\[pPx]\{[^}]*\} | \\. | \[\^?\]?(?:\[:\w+:\]|\\.|[^]\\])*\]""",
    re.VERBOSE,
)


@attrs.frozen
class Schemas:
    """Builds schemas. `parents` are the classes around the one at hand."""

    scope: hints.Scope
    parents: tuple[type, ...] = ()

    def of(self, hint: Any, where: str) -> Schema:
        hint, _ = hints.unwrap(hint)
        if hint in _FIXED:
            return copy.deepcopy(_FIXED[hint])
        if choices := hints.choices_of(hint):
            classes = {type(value) for value in choices}
            if len(classes) == 1 and classes <= {str, int, float, bool}:
                return {**_FIXED[classes.pop()], "enum": list(choices)}
        elif collection := hints.collection_of(hint):
            container, key, item = collection
            if container is not dict:
                return self._array(container, item, where)
            if hints.has_text_values(key):
                return self._map(item, where)
        elif isinstance(hint, type) and (attrs.has(hint) or is_model(hint)):
            return self._object(hint, where)
        raise hints.unsupported(where, hint)

    def _item(self, hint: Any, where: str) -> Schema:
        return self.of(hint, where) | ({"nullable": True} if hints.unwrap(hint)[1] else {})

    def _array(self, container: type, item: Any, where: str) -> Schema:
        schema: Schema = {"type": "array", "items": self._item(item, where)}
        if item is Condition:
            schema |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
        elif container in (set, frozenset):
            if schema["items"].get("type") in ("object", "array", None):
                raise SetupError(f"{where}: a set in a CRD holds only scalars. Use a list.")
            schema["x-kubernetes-list-type"] = "set"
        return schema

    def _map(self, item: Any, where: str) -> Schema:
        if hints.unwrap(item)[0] is Any:
            return {"type": "object", _FREE_FORM: True}
        return {"type": "object", "additionalProperties": self._item(item, where)}

    def _object(self, cls: type, where: str) -> Schema:
        if cls in self.parents:
            raise SetupError(
                f"{where} makes {cls.__name__} contain itself, which a CRD cannot express. "
                "Use dict[str, Any] there, or a flat list whose items name each other."
            )
        inner = Schemas(self.scope, (*self.parents, cls))
        if is_model(cls):
            fields = {f.name: inner.of(f.hint, f"{where}.{f.name}") for f in model_fields(cls)}
            return {"type": "object", "properties": fields}
        members, docs = hints.members_of(cls, self.scope), _field_docstrings(cls)
        schema = {
            "type": "object",
            "description": inspect.cleandoc(cls.__doc__ or ""),
            "required": [member.name for member in members if member.required],
            "properties": {m.name: inner._member(m, docs.get(m.attribute.name)) for m in members},
        }
        return {keyword: value for keyword, value in schema.items() if value}

    def _member(self, member: hints.Member, docstring: str | None) -> Schema:
        schema = self.of(member.hint, member.where)
        if docstring:
            schema["description"] = docstring
        for keyword, value in schema_keywords(member.attribute).items():
            _check_keyword(keyword, value, schema, member.where)
            on_object = schema.get("type") == "object"
            schema[_MAP_LIMITS.get(keyword, keyword) if on_object else keyword] = to_json(value)
        default = _default(member, schema)
        return schema if default is None else {**schema, "default": default}


def _check_keyword(keyword: str, value: Any, schema: Schema, where: str) -> None:
    if keyword in _LIMITS:
        option, bounded = _LIMITS[keyword]
        actual = {"integer", "string"} if _INT_OR_STRING in schema else {schema.get("type")}
        if not actual & bounded:
            raise SetupError(
                f"{where}: {option}= has no effect on this type. Numbers take minimum and maximum; "
                "strings min_length, max_length and pattern; collections min_items and max_items."
            )
    if keyword == "pattern":
        for match in _BEYOND_RE2.finditer(value):
            if match["lacking"]:
                raise SetupError(
                    f"{where}: the pattern uses {match[0]}, which the API server's RE2 syntax "
                    "lacks. Rewrite it, or check this with a CEL rule."
                )


def _default(member: hints.Member, schema: Schema) -> Any:
    """The value for the server to fill in, or None if there is no constant one."""
    default: Any = member.attribute.default
    if default is attrs.NOTHING:
        return None
    if not isinstance(default, attrs.Factory):  # type: ignore[arg-type]
        return to_json(default)
    if default.takes_self or schema.get("format") == "date-time":
        return None
    own_class = default.factory is hints.unwrap(member.hint)[0] and attrs.has(default.factory)
    if own_class and any(
        a.init and a.default is attrs.NOTHING for a in attrs.fields(default.factory)
    ):
        raise SetupError(
            f"{member.where} defaults to {default.factory.__name__}(), which needs arguments. "
            "Give each of its fields a default, or remove this one."
        )
    # The server checks rules against a default before it fills in the defaults inside.
    if own_class and _RULES not in schema:
        return {}
    value = to_json(default.factory())
    return value if value == to_json(default.factory()) else None


def _field_docstrings(cls: type) -> dict[str, str]:
    """The strings that follow fields in the source, where there is source."""
    docstrings = {}
    for base in filter(attrs.has, reversed(cls.__mro__)):
        try:
            statement = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        except (OSError, TypeError, SyntaxError):
            continue
        for pair in itertools.pairwise(getattr(statement, "body", ())):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = inspect.cleandoc(text)
    return docstrings
