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

from reconcilekit.model import hints, quantity
from reconcilekit.model.builtin import is_model, schema_hints
from reconcilekit.model.conditions import CONDITION_SCHEMA, Condition
from reconcilekit.model.encoding import to_json
from reconcilekit.model.errors import SetupError
from reconcilekit.model.fields import schema_keywords
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.resource import definition_of
from reconcilekit.model.storable import FREE_FORM, INT_OR_STRING, Shape

Schema = dict[str, Any]

_RULES = "x-kubernetes-validations"
_TEXT_MAP = {"type": "object", "additionalProperties": {"type": "string"}}
_NUMBER_OR_TEXT = {INT_OR_STRING: True, "anyOf": [{"type": "integer"}, {"type": "string"}]}
_BYTES_FOR_RULES = {"type": "string", "format": "byte"}
_FIXED: dict[Any, Schema] = {
    Any: {FREE_FORM: True},
    str: {"type": "string"},
    int: {"type": "integer", "format": "int64"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    # The format alone refuses empty text.
    bytes: {"type": "string", "anyOf": [{"format": "byte"}, {"maxLength": 0}]},
    datetime: {"type": "string", "format": "date-time"},
    int | str: _NUMBER_OR_TEXT,
    quantity.Quantity: {**_NUMBER_OR_TEXT, "pattern": quantity.PATTERN},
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
class SchemaBuilder:
    """Builds the schema of a type at one place in a CRD.

    `parents` are the classes that enclose the place, and `rules` is the text of their CEL rules.
    `is_ruled` tells that a rule may read the value.
    """

    resolver: hints.TypeResolver
    parents: tuple[type, ...] = ()
    rules: str = ""
    is_ruled: bool = False

    def of(self, hint: Any, where: str) -> Schema:
        hint, _ = hints.unwrap(hint)
        if hint is bytes and self.is_ruled:
            return dict(_BYTES_FOR_RULES)  # The format is what makes it bytes to CEL.
        if hint in _FIXED:
            return copy.deepcopy(_FIXED[hint])
        if choices := hints.choices_of(hint):
            classes = {type(value) for value in choices}
            if len(classes) == 1 and classes <= {str, int, float, bool}:
                return {**_FIXED[classes.pop()], "enum": list(choices)}
        elif collection := hints.collection_of(hint):
            container, _, item = collection
            if container is dict:
                return self._map(item, where)
            return self._array(container, item, where)
        elif hints.is_attrs_class(hint) or is_model(hint):
            return self._object(hint, where)
        raise hints.unsupported(where, hint)

    def _item(self, hint: Any, where: str) -> Schema:
        schema = self.of(hint, where)
        return _nullable(schema) if hints.unwrap(hint)[1] else schema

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
            return {"type": "object", FREE_FORM: True}
        return {"type": "object", "additionalProperties": self._item(item, where)}

    def _object(self, cls: type, where: str) -> Schema:
        if cls in self.parents:
            raise SetupError(
                f"{where} makes {cls.__name__} contain itself, which a CRD cannot express. "
                "Use dict[str, Any] there, or a flat list whose items name each other."
            )
        definition = definition_of(cls)
        rules = " ".join(rule.expression for rule in definition.rules) if definition else ""
        inner = SchemaBuilder(self.resolver, (*self.parents, cls), f"{self.rules} {rules}")
        if is_model(cls):
            properties = {
                name: inner.of(hint, f"{where}.{name}") for name, hint in schema_hints(cls).items()
            }
            return {"type": "object", "properties": properties}
        fields, docs = hints.wire_fields(cls, self.resolver), _field_docstrings(cls)
        schema = {
            "type": "object",
            "description": inspect.cleandoc(cls.__doc__ or ""),
            "required": [field.name for field in fields if field.required],
            "properties": {f.name: inner._field(f, docs.get(f.attribute.name)) for f in fields},
        }
        return {keyword: value for keyword, value in schema.items() if value}

    def _field(self, field: hints.WireField, docstring: str | None) -> Schema:
        own_rules = " ".join(r["rule"] for r in schema_keywords(field.attribute).get(_RULES, ()))
        is_named = field.name in re.findall(r"\w+", self.rules)
        inner = attrs.evolve(
            self, rules=f"{self.rules} {own_rules}", is_ruled=is_named or bool(own_rules)
        )
        schema = inner.of(field.hint, field.where)
        # A rule that counts on the field's default would fail on a null. A status is never null.
        is_status = field.name == "status" and len(self.parents) == 1
        if field.nullable and not is_named and not is_status:
            schema = _nullable(schema)
        if docstring:
            schema["description"] = docstring
        for keyword, value in schema_keywords(field.attribute).items():
            _check_keyword(keyword, value, schema, field.where)
            on_object = schema.get("type") == "object"
            schema[_MAP_LIMITS.get(keyword, keyword) if on_object else keyword] = to_json(value)
        default = Shape(schema).without_stray_nulls(_default(field, schema))
        return schema if default is None else {**schema, "default": default}


def _nullable(schema: Schema) -> Schema:
    # The server checks a null against `enum`, but not against `allOf`.
    choices = {"allOf": [{"enum": schema.pop("enum")}]} if "enum" in schema else {}
    return {**schema, **choices, "nullable": True}


def _check_keyword(keyword: str, value: Any, schema: Schema, where: str) -> None:
    if keyword in _LIMITS:
        option, bounded = _LIMITS[keyword]
        actual = {"integer", "string"} if INT_OR_STRING in schema else {schema.get("type")}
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


def _default(field: hints.WireField, schema: Schema) -> Any:
    """The value for the server to fill in, or None if there is no constant one."""
    default: Any = field.attribute.default
    if default is attrs.NOTHING:
        return None
    if not isinstance(default, attrs.Factory):  # type: ignore[arg-type]
        return to_json(default, nulls=True)
    if default.takes_self or schema.get("format") == "date-time":
        return None
    own_class = default.factory is hints.unwrap(field.hint)[0] and attrs.has(default.factory)
    if own_class and any(
        a.init and a.default is attrs.NOTHING for a in attrs.fields(default.factory)
    ):
        raise SetupError(
            f"{field.where} defaults to {default.factory.__name__}(), which needs arguments. "
            "Give each of its fields a default, or remove this one."
        )
    # The server checks rules against a default before it fills in the defaults inside.
    if own_class and _RULES not in schema:
        return {}
    value = to_json(default.factory(), nulls=True)
    return value if value == to_json(default.factory(), nulls=True) else None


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
