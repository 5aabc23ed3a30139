"""Generates the CustomResourceDefinition of a resource class."""

import re
from collections.abc import Iterable
from typing import Any

from reconcilekit.model.errors import SetupError
from reconcilekit.model.fields import validations
from reconcilekit.model.resource import Column, Definition, require_definition
from reconcilekit.model.schema import Schema, SchemaBuilder

_AGE = Column("Age", ".metadata.creationTimestamp", type="date")


def crd_for(cls: type) -> dict[str, Any]:
    """The CRD as JSON data. Raises `SetupError` for a field that no CRD can express."""
    definition = require_definition(cls)
    if definition.external:
        raise SetupError(f"{cls.__name__} is external. Its CRD comes from its own project.")
    schema = _root_schema(cls, definition)
    version = {
        "name": definition.version,
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": schema},
    }
    if "status" in schema["properties"]:
        version["subresources"] = {"status": {}}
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
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": definition.crd_name},
        "spec": {
            "group": definition.group,
            "names": names,
            "scope": "Namespaced" if definition.namespaced else "Cluster",
            "versions": [version],
        },
    }


def crds_for(classes: Iterable[type]) -> list[dict[str, Any]]:
    """Each CRD once. Raises `SetupError` if two classes disagree about one."""
    crds: dict[str, dict[str, Any]] = {}
    sources: dict[str, type] = {}
    for cls in classes:
        crd = crd_for(cls)
        name = crd["metadata"]["name"]
        if crds.setdefault(name, crd) != crd:
            raise SetupError(
                f"{sources[name].__name__} and {cls.__name__} both define the CRD {name}, and one "
                "would overwrite the other. Keep one, give them different groups or plurals, or "
                "add external=True to one that only views the kind."
            )
        sources[name] = cls
    return list(crds.values())


def _root_schema(cls: type, definition: Definition) -> Schema:
    schema = SchemaBuilder(definition.resolver).of(cls, cls.__name__)
    schema["properties"] = {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        **schema["properties"],
        "metadata": {"type": "object"},
    }
    # A defaulted status would look like a report from a controller that has not run yet.
    schema["properties"].get("status", {}).pop("default", None)
    if definition.rules:
        schema["x-kubernetes-validations"] = validations(definition.rules)
    return schema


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
