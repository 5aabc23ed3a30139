"""The parts of CRDs and OpenAPI schemas that decide a class."""

import re
from typing import Annotated, Any, Literal

import attrs
import msgspec

from reconcilekit.model.errors import SetupError

_LABEL = r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?"
_Word = Annotated[str, msgspec.Meta(pattern=rf"^{_LABEL}\Z")]
_KindName = Annotated[str, msgspec.Meta(pattern=rf"(?ai)^{_LABEL}\Z")]
_PART = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_Group = Annotated[str, msgspec.Meta(pattern=rf"^{_PART}(\.{_PART})+\Z", max_length=253)]


class Schema(msgspec.Struct, rename="camel"):
    """A `JSONSchemaProps`. `anyOf` and the like only validate, and never add a field."""

    type: Literal["", "array", "boolean", "integer", "number", "object", "string"] | None = None
    format: str | None = None
    description: str | None = None
    properties: "dict[str, Schema] | None" = None
    additional_properties: "Schema | bool | None" = None
    items: "Schema | None" = None
    required: list[str] | None = None
    enum: list[Any] | None = None
    default: Any = None
    nullable: bool | None = None
    all_of: "list[Schema] | None" = None
    ref: str | None = msgspec.field(default=None, name="$ref")
    int_or_string: bool | None = msgspec.field(default=None, name="x-kubernetes-int-or-string")
    embedded: bool | None = msgspec.field(default=None, name="x-kubernetes-embedded-resource")
    preserves: bool | None = msgspec.field(
        default=None, name="x-kubernetes-preserve-unknown-fields"
    )
    kinds: list[dict[str, str]] = msgspec.field(default=[], name="x-kubernetes-group-version-kind")

    @property
    def target(self) -> str | None:
        """The name of the schema that this one refers to."""
        refs = (part.ref for part in (self, *(self.all_of or ())) if part.ref)
        return next((ref.rpartition("/")[2] for ref in refs), None)


@attrs.frozen(kw_only=True)
class Kind:
    """One served version of a kind."""

    group: str
    version: str
    kind: str
    plural: str
    namespaced: bool
    is_main: bool
    """Whether it is the storage version, or else the one that the server prefers."""
    schema: Schema
    named: dict[str, Schema] = attrs.Factory(dict)
    """The targets of `$ref`. Only a cluster's OpenAPI has them."""
    source: str = attrs.field(eq=False)

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}".removeprefix("/")


class _Validation(msgspec.Struct):
    """A `CustomResourceValidation`."""

    root: dict[str, Any] = msgspec.field(name="openAPIV3Schema")


class _Version(msgspec.Struct):
    """A `CustomResourceDefinitionVersion`."""

    name: _Word
    served: bool
    storage: bool
    schema: _Validation


class _Names(msgspec.Struct):
    """A `CustomResourceDefinitionNames`."""

    kind: _KindName
    plural: _Word


class _Spec(msgspec.Struct):
    """A `CustomResourceDefinitionSpec`."""

    group: _Group
    names: _Names
    scope: Literal["Cluster", "Namespaced"]
    versions: Annotated[list[_Version], msgspec.Meta(min_length=1)]


class _Crd(msgspec.Struct):
    """A `CustomResourceDefinition`."""

    spec: _Spec


def kinds_of(crd: dict[str, Any], source: str) -> list[Kind]:
    broken = f"{source}: the CRD {crd['metadata']['name']!r} is broken"
    try:
        spec = msgspec.convert(crd, _Crd).spec
        schemas = [_schema_of(version.schema.root, version.name) for version in spec.versions]
    except msgspec.ValidationError as error:
        problem = re.sub(r"`str` matching regex .* - at", "a valid name - at", str(error))
        problem = problem.replace(" - at `$.", " at `")
        raise SetupError(f"{broken}: {problem}. Correct it, or get the file again.") from None
    return [
        Kind(
            group=spec.group,
            version=version.name,
            kind=spec.names.kind,
            plural=spec.names.plural,
            namespaced=spec.scope == "Namespaced",
            is_main=version.storage,
            schema=schema,
            source=source,
        )
        for version, schema in zip(spec.versions, schemas, strict=True)
        if version.served
    ]


def _schema_of(wire: dict[str, Any], path: str) -> Schema:
    try:
        schema = msgspec.convert(wire, Schema)
    except msgspec.ValidationError:
        raise msgspec.ValidationError(_misfit_in(wire, path)) from None
    if problem := _problem_in(schema, path):
        raise msgspec.ValidationError(problem)
    return schema


def _misfit_in(wire: Any, path: str) -> str:
    """Finds the innermost part that is no schema, since msgspec does not name a map's keys."""
    try:
        msgspec.convert(wire, Schema)
    except msgspec.ValidationError as error:
        fields = wire if isinstance(wire, dict) else {}
        named = fields["properties"] if isinstance(fields.get("properties"), dict) else {}
        items = [fields.get("items"), fields.get("additionalProperties")]
        parts = [*named.items(), *(("*", one) for one in items if isinstance(one, dict))]
        misfits = (_misfit_in(part, f"{path}.{repr(name)[1:-1]}") for name, part in parts)
        return next(filter(None, misfits), f"{path}: {error}")
    return ""


def _problem_in(schema: Schema, path: str) -> str:
    """What the API server would refuse too. It is how a file that was cut short often ends."""
    if schema.target:
        return f"{path} has a $ref, which a CRD cannot have"
    if not (schema.type or schema.int_or_string or schema.preserves):
        return f"{path} has no type"
    if schema.type == "array" and not schema.items:
        return f"{path} is an array without items"
    parts = [
        *(schema.properties or {}).items(),
        ("*", schema.items),
        ("*", schema.additional_properties),
    ]
    problems = (
        _problem_in(part, f"{path}.{repr(name)[1:-1]}")
        for name, part in parts
        if isinstance(part, Schema)
    )
    return next(filter(None, problems), "")
