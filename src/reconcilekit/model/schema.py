"""Describes Python types as the structural OpenAPI schemas that CRDs take."""

import ast
import copy
import functools
import inspect
import itertools
import re
import textwrap
import threading
import typing
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import attrs
import msgspec

from reconcilekit.model import annotated, hints, quantity
from reconcilekit.model.builtin import is_model, schema_hints
from reconcilekit.model.conditions import CONDITION_SCHEMA, Condition
from reconcilekit.model.constraints import Schema, constrain, is_scalar, limit_broken_by
from reconcilekit.model.encoding import to_json
from reconcilekit.model.errors import SetupError
from reconcilekit.model.fields import (
    IMMUTABLE,
    LIST_KEYS,
    LIST_TYPE,
    RULES,
    extra_attribute,
    omits_empty,
    schema_keywords,
)
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.resource import definition_of
from reconcilekit.model.storable import FREE_FORM, INT_OR_STRING, Shape

# On Python 3.11, `ast.parse` raises SystemError if another thread calls it meanwhile.
_PARSING = threading.Lock()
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
    quantity.QuantityText: {**_NUMBER_OR_TEXT, "pattern": quantity.PATTERN},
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
_STRICT_CONDITION = {
    **CONDITION_SCHEMA,
    "required": ["lastTransitionTime", "message", "reason", "status", "type"],
}


@attrs.frozen
class SchemaBuilder:
    """Builds the schema of a type at one place in a CRD.

    `parents` are the classes that enclose the place, and `rules` is the text of their CEL rules.
    `is_ruled` tells that a rule may read the value. `warn` hears of what cannot go into the CRD.
    """

    resolver: hints.TypeResolver
    strict: bool
    warn: Callable[[str], None]
    parents: tuple[type, ...] = ()
    rules: str = ""
    is_ruled: bool = False

    def of(self, hint: Any, where: str) -> Schema:
        builder = self.under(annotated.rules_in(hint))
        schema = builder.of_type(hints.unwrap(hint)[0], where)
        for marker in annotated.markers_of(hint):
            schema = self._marked(schema, marker, where)
        return schema

    def _marked(self, schema: Schema, marker: object, where: str) -> Schema:
        """Only `strict` raises, since a class with any marker once had a CRD."""
        marked = dict(schema)
        try:
            found = annotated.keywords_of(marker, schema, where, strict=self.strict, warn=self.warn)
            constrain(marked, found, where)
        except SetupError as error:
            if self.strict:
                raise
            self.warn(f"{error} Until then, this marker is left out of the CRD.")
            return schema
        return marked

    def under(self, rules: list[dict[str, str]]) -> "SchemaBuilder":
        text = " ".join(rule["rule"] for rule in rules)
        return attrs.evolve(self, rules=f"{self.rules} {text}", is_ruled=True) if text else self

    def of_type(self, hint: Any, where: str) -> Schema:
        if collection := hints.collection_of(hint):
            container, key, item = collection
            if container is not dict:
                return self._array(container, item, where)
            if key is not str or any(annotated.markers_of((*typing.get_args(hint), str)[0])):
                self.warn(
                    f"{where}: a CRD cannot limit the keys of a dict. "
                    "Add a rule such as self.all(key, key in ['a', 'b'])."
                )
            return self._map(item, where)
        if hint is bytes and self.is_ruled:
            return dict(_BYTES_FOR_RULES)  # The format is what makes it bytes to CEL.
        if hint in _FIXED:
            is_strict_condition = self.strict and hint is Condition
            return copy.deepcopy(_STRICT_CONDITION if is_strict_condition else _FIXED[hint])
        if choices := hints.choices_of(hint):
            classes = {type(value) for value in choices}
            if len(classes) == 1 and classes <= {str, int, float, bool}:
                return {**_FIXED[classes.pop()], "enum": list(choices)}
        elif hints.is_attrs_class(hint) or is_model(hint):
            return self._object(hint, where)
        raise hints.unsupported(where, hint)

    def _item(self, hint: Any, where: str) -> Schema:
        schema = self.of(hint, where)
        return _nullable(schema) if hints.unwrap(hint)[1] else schema

    def _array(self, container: type, item: Any, where: str) -> Schema:
        schema: Schema = {"type": "array", "items": self._item(item, where)}
        # Behind a NewType or an alias, a list of conditions once could have repeats.
        bare = typing.get_args(item)[0] if typing.get_origin(item) is typing.Annotated else item
        if bare is Condition or (self.strict and hints.unwrap(item) == (Condition, False)):
            schema |= {LIST_TYPE: "map", LIST_KEYS: ["type"]}
        elif container in (set, frozenset):
            if not is_scalar(schema["items"]):
                raise SetupError(f"{where}: a set in a CRD holds only scalars. Use a list.")
            constrain(schema, {LIST_TYPE: "set"}, where)
        elif self.strict:
            schema[LIST_TYPE] = "atomic"
        return schema

    def _map(self, item: Any, where: str) -> Schema:
        values = self._item(item, where)
        if values.keys() - {"nullable"} == {FREE_FORM}:
            return {"type": "object", FREE_FORM: True}
        return {"type": "object", "additionalProperties": values}

    def _object(self, cls: type, where: str) -> Schema:
        if cls in self.parents:
            raise SetupError(
                f"{where} makes {cls.__name__} contain itself, which a CRD cannot express. "
                "Use dict[str, Any] there, or a flat list whose items name each other."
            )
        definition = definition_of(cls)
        rules = " ".join(rule.expression for rule in definition.rules) if definition else ""
        if rules and self.parents:
            self.warn(
                f"{where}: the rules of {cls.__name__} hold only for objects of that kind. "
                "Repeat them in rk.field(rules=) here."
            )
        inner = attrs.evolve(
            self, parents=(*self.parents, cls), rules=f"{self.rules} {rules}", is_ruled=False
        )
        return inner.of_model(cls, where) if is_model(cls) else inner.of_attrs_class(cls)

    def of_model(self, cls: type, where: str) -> Schema:
        properties = {
            name: self.of(hint, f"{where}.{name}") for name, hint in schema_hints(cls).items()
        }
        schema = {"type": "object", "properties": properties}
        if self.strict:
            _overlay(schema, model_schemas().get(cls.__name__, {}))
        return schema

    def of_attrs_class(self, cls: type) -> Schema:
        fields, docs = hints.wire_fields(cls, self.resolver), _field_docstrings(cls)
        schema = {
            "type": "object",
            "description": inspect.cleandoc(cls.__doc__ or ""),
            "required": [field.name for field in fields if field.required],
            "properties": {f.name: self._field(cls, f, docs.get(f.attribute.name)) for f in fields},
            FREE_FORM: extra_attribute(cls) is not None,
        }
        return {keyword: value for keyword, value in schema.items() if value}

    def _field(self, owner: type, field: hints.WireField, docstring: str | None) -> Schema:
        attribute, keywords = field.attribute, schema_keywords(field.attribute)
        is_named = field.name in re.findall(r"\w+", self.rules)
        inner = attrs.evolve(self, is_ruled=is_named).under(keywords.get(RULES, []))
        hint = hints.hint_of(owner, attribute, self.resolver, field.where, extras=True)
        schema = inner.of(hint, field.where)
        # A rule that counts on the field's default would fail on a null. A status is never null.
        is_status = field.name == "status" and len(self.parents) == 1
        is_never_null = is_named or is_status or omits_empty(attribute) or IMMUTABLE in keywords
        if field.nullable and not is_never_null:
            schema = _nullable(schema)
        if docstring:
            schema["description"] = docstring
        constrain(schema, keywords, field.where)
        if attribute.validator:
            self.warn(
                f"{field.where}: a validator cannot go into the CRD. The API server admits what it "
                "refuses, and then the pass fails. Use the limits of rk.field, or a rule."
            )
        default = None if omits_empty(attribute) else _default(field, schema)
        default = Shape(schema).without_stray_nulls(default)
        if not is_status and (limit := limit_broken_by(default, schema)):
            self.warn(
                f"{field.where}: its default breaks its {limit}, so the API server will refuse the "
                "CRD. Use a default that fits, or None, or for an empty one add omit_empty=True."
            )
        return schema if default is None else {**schema, "default": default}


@functools.cache
def model_schemas() -> dict[str, Schema]:
    """What Kubernetes' OpenAPI adds to each model. scripts/generate_model_table.py writes it."""
    table = msgspec.json.decode(
        Path(__file__).with_name("model_schemas.json").read_bytes(), type=dict[str, Schema]
    )
    # Its name up to kubernetes-asyncio 33.
    return table | {"V1ResourceClaim": table["CoreV1ResourceClaim"]}


def _overlay(schema: Schema, facts: Schema) -> None:
    """The installed models may have other fields than the table."""
    fields = schema.get("properties", {})
    for keyword, value in facts.items():
        if keyword == "properties":
            for name in value.keys() & fields.keys():
                _overlay(fields[name], value[name])
        elif keyword in ("items", "additionalProperties"):
            _overlay(schema[keyword], value)
        elif keyword == "required":
            schema[keyword] = [name for name in value if name in fields]
        else:
            schema[keyword] = copy.deepcopy(value)


def _nullable(schema: Schema) -> Schema:
    # The server checks a null against `enum`, but not against `allOf`.
    if "enum" in schema:
        schema["allOf"] = [*schema.get("allOf", ()), {"enum": schema.pop("enum")}]
    return {**schema, "nullable": True}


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
    if own_class and RULES not in schema:
        return {}
    value = to_json(default.factory(), nulls=True)
    return value if value == to_json(default.factory(), nulls=True) else None


def _field_docstrings(cls: type) -> dict[str, str]:
    """The strings that follow fields in the source, where there is source."""
    docstrings = {}
    for base in filter(attrs.has, reversed(cls.__mro__)):
        try:
            with _PARSING:
                statement = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        except (OSError, TypeError, SyntaxError):
            continue
        for pair in itertools.pairwise(getattr(statement, "body", ())):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = inspect.cleandoc(text)
    return docstrings
