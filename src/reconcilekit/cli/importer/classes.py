"""Decides which classes the schemas need, and the type of each field."""

from collections.abc import Hashable
from typing import NamedTuple

import attrs

from reconcilekit.cli.importer.kinds import Kind, Schema
from reconcilekit.cli.importer.text import literal
from reconcilekit.model.conditions import CONDITION_SCHEMA

_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}
_FORMATS = {"date-time": "datetime", "byte": "bytes", "int-or-string": "int | str"}
_HEADER = {
    "apiVersion": Schema(type="string"),
    "kind": Schema(type="string"),
    "metadata": Schema(type="object"),
}
_LONGEST_INLINE_CHOICES = 32


class Use(NamedTuple):
    """A field that holds a class. `is_item` if it does so in a list or a map."""

    owner: "Class"
    field: str
    is_item: bool = False
    description: str = ""


@attrs.define(eq=False, kw_only=True)
class Class:
    """A class of the module. One with `choices` is an alias of a `Literal`."""

    fields: list["Field"] = attrs.Factory(list)
    choices: tuple[str, ...] = ()
    is_open: bool = False
    """Whether it may have fields that the schema does not name."""
    kind: Kind | None = None
    name: str = ""
    given_name: str = ""
    """What a cluster's OpenAPI calls it."""
    given_version: str = ""
    uses: list[Use] = attrs.Factory(list)


Hint = tuple[str | Class, ...]
"""An annotation in pieces, since its classes have no names yet."""

_FREE_FORM: Hint = ("dict[str, Any]",)


class Field(NamedTuple):
    """A field by its wire name. Its `hint` lacks the `| None`."""

    name: str
    hint: Hint
    is_required: bool
    is_nullable: bool
    description: str


class ClassBuilder:
    """Collects the classes of several kinds. Each comes after those that it holds, if it can."""

    def __init__(self) -> None:
        self.classes: list[Class] = []
        self._shared: dict[Hashable, Class] = {}
        self._named: dict[str, Schema] = {}

    def add(self, kind: Kind) -> None:
        self._named = kind.named
        root = Class(kind=kind)
        self._fill(root, kind.schema, is_open=False)
        self.classes.append(root)

    def _fill(self, cls: Class, schema: Schema, *, is_open: bool) -> None:
        properties = dict(schema.properties or {})
        if cls.kind:
            properties = {name: one for name, one in properties.items() if name not in _HEADER}
        elif schema.embedded:
            # The server keeps all metadata, whichever of its fields the schema names.
            properties = _HEADER | properties | {"metadata": _HEADER["metadata"]}
        # No attribute can stand for a field without a name.
        is_open |= properties.pop("", None) is not None
        cls.is_open = bool(is_open or schema.preserves or schema.additional_properties)
        # Sorted as a cluster serves them, so that no name depends on the order in a file.
        for name, part in sorted(properties.items()):
            hint = self._hint(part, Use(cls, name))
            is_required = name in (schema.required or ()) and not self._can_be_absent(part, hint)
            # A new object has no status, whatever the schema says.
            is_required &= not (cls.kind and name == "status")
            description = (part.description or "").strip()
            cls.fields.append(Field(name, hint, is_required, bool(part.nullable), description))

    def _can_be_absent(self, schema: Schema, hint: Hint) -> bool:
        """Whether a field can be, although the schema requires it."""
        if not self._named:
            return schema.default is not None
        # Go writes an empty list, map or time as null, also where the field is required.
        is_nil = isinstance(hint[0], str) and hint[0].startswith(
            ("list", "dict", "datetime", "Any")
        )
        return is_nil or bool(schema.default)

    def _hint(self, schema: Schema, use: Use, *, is_open: bool = False) -> Hint:
        if schema.target:
            return self._named_hint(schema.target, use)
        if choices := _choices(schema):
            if len(inline := ", ".join(choices)) <= _LONGEST_INLINE_CHOICES:
                return (f"Literal[{inline}]",)
            return (self._share(choices, Class(choices=choices), use),)
        if schema.int_or_string:
            return ("int | str",)
        if schema.type == "array":
            # The server prunes no item of a list that preserves unknown fields.
            is_open = is_open or bool(schema.preserves)
            return ("list[", *self._item_hint(schema.items or Schema(), use, is_open=is_open), "]")
        if schema.type == "object":
            return self._object_hint(schema, use, is_open=is_open)
        if schema.type == "string" or schema.format == "int-or-string":
            return (_FORMATS.get(schema.format or "", "str"),)
        return (_SCALARS.get(schema.type or "", "Any"),)

    def _item_hint(self, schema: Schema, use: Use, *, is_open: bool = False) -> Hint:
        hint = self._hint(schema, use._replace(is_item=True), is_open=is_open)
        may_be_null = schema.nullable or (self._named and schema.type == "array")
        return (*hint, " | None") if may_be_null and hint != ("Any",) else hint

    def _object_hint(self, schema: Schema, use: Use, *, is_open: bool) -> Hint:
        if not schema.properties:
            if isinstance(values := schema.additional_properties, Schema) and not schema.embedded:
                return ("dict[str, ", *self._item_hint(values, use), "]")
            return _FREE_FORM
        if not is_open and self._is_condition(schema):
            return ("rk.Condition",)
        cls = Class()
        self._fill(cls, schema, is_open=is_open)
        # With the fields' descriptions, which tell one Go type from another of the same shape.
        key = (frozenset(cls.fields), cls.is_open)
        return (self._share(key, cls, use._replace(description=schema.description or "")),)

    def _named_hint(self, target: str, use: Use) -> Hint:
        package, _, name = target.rpartition(".")
        schema, version = self._named.get(target, Schema()), package.rpartition(".")[2]
        if name == "Quantity":
            return ("str",)
        if name == "RawExtension":
            return ("Any",)
        if not schema.properties or self._is_condition(schema):
            return self._hint(schema, use)
        if target not in self._shared:
            # Known before its fields are, since they may refer back to it.
            cls = self._shared[target] = Class(given_name=name, given_version=version)
            cls.uses.append(use._replace(description=schema.description or ""))
            self._fill(cls, schema, is_open=False)
            self.classes.append(cls)
        return (self._shared[target],)

    def _share(self, key: Hashable, new: Class, use: Use) -> Class:
        cls = self._shared.setdefault(key, new)
        if cls is new:
            self.classes.append(cls)
        else:
            for part in {piece for field in new.fields for piece in field.hint}:
                if isinstance(part, Class):
                    part.uses = [one for one in part.uses if one.owner is not new]
        cls.uses.append(use)
        return cls

    def _is_condition(self, schema: Schema) -> bool:
        """Whether `rk.Condition` holds all of it, and it holds what `set_condition` always sets."""
        ours, theirs = CONDITION_SCHEMA["properties"], schema.properties or {}
        theirs = {name: self._named.get(one.target or "", one) for name, one in theirs.items()}
        return (
            ours.keys() - {"observedGeneration"} <= theirs.keys() <= ours.keys()
            and all(one.type == ours[name]["type"] for name, one in theirs.items())
            and theirs["lastTransitionTime"].format == "date-time"
            and {"type", "status"} <= set(schema.required or ())
            and not any(one.nullable for one in theirs.values())
            and not (schema.preserves or schema.additional_properties or schema.embedded)
        )


def _choices(schema: Schema) -> tuple[str, ...]:
    """The values of an enum as code, if a `Literal` can hold them."""
    values = [value for value in schema.enum or () if value is not None]
    by_type: dict[str | None, set[type]] = {"string": {str}, "integer": {int}}
    allowed = {int, str} if schema.int_or_string else by_type.get(schema.type, set())
    if not {type(value) for value in values} <= allowed:
        return ()
    return tuple(dict.fromkeys(literal(v) if isinstance(v, str) else str(v) for v in values))
