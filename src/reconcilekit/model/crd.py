"""Generates the CustomResourceDefinition of a resource class."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from reconcilekit.model.constraints import Schema
from reconcilekit.model.errors import SetupError
from reconcilekit.model.fields import RULES, validations
from reconcilekit.model.immutable import add_immutability_rules
from reconcilekit.model.resource import Column, Definition, Scale, require_definition
from reconcilekit.model.schema import SchemaBuilder

_AGE = Column("Age", ".metadata.creationTimestamp", type="date")
# kubectl's client-side apply keeps a copy in an annotation, and all of those may take this much.
_MOST_ANNOTATION_BYTES = 256 * 1024
_MOST_SELECTABLE_FIELDS = 8

Warn = Callable[[str], None]


def crd_for(cls: type, warn: Warn = lambda _: None) -> dict[str, Any]:
    """The CRD as JSON data. Raises `SetupError` for a field that no CRD can express.

    `warn` hears of each constraint that had to be left out.
    """
    definition = require_definition(cls)
    if definition.external:
        raise SetupError(f"{cls.__name__} is external. Its CRD comes from its own project.")
    schema = _root_schema(cls, definition, warn)
    version: dict[str, Any] = {
        "name": definition.version,
        "served": definition.served,
        "storage": True,
        "schema": {"openAPIV3Schema": schema},
    }
    if definition.deprecated:
        version["deprecated"] = True
        if isinstance(definition.deprecated, str):
            version["deprecationWarning"] = definition.deprecated
    if "status" in schema["properties"]:
        version["subresources"] = {"status": {}}
    if definition.scale:
        version.setdefault("subresources", {})["scale"] = _scale(cls, definition.scale, schema)
    if paths := definition.selectable_fields:
        version["selectableFields"] = _selectable_fields(cls, paths, schema)
    if columns := definition.columns:
        # kubectl drops its own Age column as soon as there is any other.
        if all(column.name.lower() != "age" for column in columns):
            columns = (*columns, _AGE)
        version["additionalPrinterColumns"] = [_column(cls, c, schema) for c in columns]
    names: dict[str, Any] = {
        "kind": definition.kind,
        "listKind": f"{definition.kind}List",
        "plural": definition.plural,
        "singular": definition.kind.lower(),
    }
    if definition.short_names:
        names["shortNames"] = list(definition.short_names)
    if definition.categories:
        names["categories"] = list(definition.categories)
    metadata = {"labels": dict(definition.labels), "annotations": dict(definition.annotations)}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": definition.crd_name} | {k: v for k, v in metadata.items() if v},
        "spec": {
            "group": definition.group,
            "names": names,
            "scope": "Namespaced" if definition.namespaced else "Cluster",
            "versions": [version],
        },
    }


def crds_for(classes: Iterable[type], warn: Warn = lambda _: None) -> list[dict[str, Any]]:
    """Each CRD once, with all its versions. Raises `SetupError` if two classes disagree."""
    return [_crd_of_kind(kind, warn) for kind in by_crd_name(classes).values()]


def by_crd_name(classes: Iterable[type]) -> dict[str, list[type]]:
    kinds: dict[str, list[type]] = {}
    for cls in dict.fromkeys(classes):
        kinds.setdefault(require_definition(cls).crd_name, []).append(cls)
    return kinds


def storage_class(classes: Iterable[type]) -> type | None:
    """Of the classes of one CRD, that with `storage=True`. Without one, they are not versions."""
    stored = {one.version: cls for cls in classes if (one := require_definition(cls)).storage}
    if len(stored) > 1:
        names = " and ".join(cls.__name__ for cls in stored.values())
        raise SetupError(f"{names} have storage=True, but a kind is stored in one version.")
    return next(iter(stored.values()), None)


def schema_of(cls: type) -> Schema:
    return _root_schema(cls, require_definition(cls), lambda _: None)


def _crd_of_kind(classes: list[type], warn: Warn) -> dict[str, Any]:
    stored = storage_class(classes)
    crds: dict[str, dict[str, Any]] = {}
    sources: dict[str, type] = {}
    for cls in classes:
        crd = crd_for(cls, warn)
        version = require_definition(cls).version if stored else ""
        if crds.setdefault(version, crd) != crd:
            raise SetupError(
                f"{sources[version].__name__} and {cls.__name__} both define the CRD "
                f"{crd['metadata']['name']}, and one would overwrite the other. Keep one, give "
                "them different groups or plurals, or add external=True to one that only views "
                "the kind. If they are different versions of it, give one storage=True."
            )
        sources[version] = cls
    if stored is None:
        return crds[""]
    # What a CRD says once for all versions comes from the storage version.
    whole, versions = crds[require_definition(stored).version], []
    for version, crd in sorted(crds.items()):
        check_same_kind(sources[version], stored)
        versions.append(crd["spec"]["versions"][0] | {"storage": crd is whole})
    return whole | {"spec": whole["spec"] | {"versions": versions}}


def check_same_kind(one: type, other: type) -> None:
    for option in ("group", "kind", "plural", "namespaced"):
        ours, theirs = (getattr(require_definition(cls), option) for cls in (one, other))
        if ours != theirs:
            raise SetupError(
                f"{one.__name__} and {other.__name__} cannot be versions of one kind: one has "
                f"{option}={ours!r}, and the other {theirs!r}. Give both the same {option}=."
            )


def is_too_large_for_client_side_apply(crd: dict[str, Any]) -> bool:
    text = msgspec.json.encode(crd)
    escapes = 5 * sum(map(text.count, b"<>&"))  # Go writes each of these as six characters.
    own = msgspec.json.encode(crd["metadata"])
    return len(text) + escapes + len(own) + 100 > _MOST_ANNOTATION_BYTES


def _root_schema(cls: type, definition: Definition, warn: Warn) -> Schema:
    schema = SchemaBuilder(definition.resolver, definition.strict, warn).of(cls, cls.__name__)
    if schema["properties"]["metadata"].keys() - {"type", "properties", "default", "description"}:
        warn(
            f"{cls.__name__}.metadata: a CRD cannot constrain it. For the name, give "
            "@rk.resource a rule such as size(self.metadata.name) <= 52."
        )
    schema["properties"] = {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        **schema["properties"],
        "metadata": {"type": "object"},
    }
    # A defaulted status would look like a report from a controller that has not run yet.
    schema["properties"].get("status", {}).pop("default", None)
    if definition.rules:
        schema[RULES] = validations(definition.rules)
    add_immutability_rules(schema, cls.__name__, warn)
    return schema


def _scale(cls: type, scale: Scale, root: Schema) -> dict[str, str]:
    where = f"The scale of {cls.__name__}"
    paths = {
        "specReplicasPath": _plain_path(scale.spec, root, where, ["spec"], ["integer"]),
        "statusReplicasPath": _plain_path(scale.status, root, where, ["status"], ["integer"]),
    }
    if scale.selector:
        parts = ["spec", "status"]
        paths["labelSelectorPath"] = _plain_path(scale.selector, root, where, parts, ["string"])
    return paths


def _selectable_fields(cls: type, paths: Sequence[str], root: Schema) -> list[dict[str, str]]:
    if len(set(paths)) > _MOST_SELECTABLE_FIELDS:
        raise SetupError(f"{cls.__name__} may have {_MOST_SELECTABLE_FIELDS} selectable_fields.")
    where, types = f"A selectable field of {cls.__name__}", ["string", "integer", "boolean"]
    parts = [name for name in root["properties"] if name not in ("apiVersion", "kind", "metadata")]
    return [
        {"jsonPath": _plain_path(one, root, where, parts, types)} for one in dict.fromkeys(paths)
    ]


def _plain_path(path: str, root: Schema, where: str, parts: list[str], types: list[str]) -> str:
    """Checks that it leads into one of `parts`, through no list, to a field of one of `types`."""
    found = _target(path, root, where=where).get("type")
    if "[" in path or path.split(".")[1] not in parts or found not in types:
        raise SetupError(
            f"{where} cannot be {path}. Give a field of the type {' or '.join(types)} under "
            f".{' or .'.join(parts)}, outside any list."
        )
    return path


def _column(cls: type, column: Column, root: Schema) -> dict[str, Any]:
    target = _target(column.path, root, where=f"The column {column.name!r} of {cls.__name__}")
    inferred = "date" if target.get("format") == "date-time" else target.get("type")
    if inferred not in ("date", "integer", "number", "boolean"):
        inferred = "string"
    entry = {
        "name": column.name,
        "type": column.type or inferred,
        "jsonPath": column.path,
        "description": column.description,
        "priority": column.priority,
    }
    return {key: value for key, value in entry.items() if value}


def _target(path: str, schema: Schema, *, where: str) -> Schema:
    """The schema that a JSONPath leads to, or {} if that cannot be told."""
    if not path.startswith("."):
        raise SetupError(f"{where} needs a path that starts with a dot, such as '.spec.size'.")
    if path == _AGE.path:
        return {"format": "date-time"}
    for step in re.findall(r"\[[^]]*\]|\.[^.[]*", path):
        if step.startswith("["):
            schema = schema.get("items", {})
        elif "properties" not in schema or step in (".", ".*"):
            return {}
        elif step[1:] in schema["properties"]:
            schema = schema["properties"][step[1:]]
        else:
            raise SetupError(
                f"{where} would stay empty: {path} has no field {step[1:]!r}. "
                f"Use one of the wire names {', '.join(schema['properties'])}."
            )
    return schema
