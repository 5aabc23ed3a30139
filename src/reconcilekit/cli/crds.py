"""Collects the CRDs of an operator, and warns of those that may be another project's."""

from types import ModuleType
from typing import Any

import click

from reconcilekit.cli.loading import reconciled_kinds_of, resource_classes_of
from reconcilekit.model.crd import crds_for
from reconcilekit.model.resource import Definition, require_definition


def crds_of(module: ModuleType) -> list[dict[str, Any]]:
    """Leaves out the external classes. Warnings go to stderr."""
    classes = [cls for cls in resource_classes_of(module) if not require_definition(cls).external]
    crds = crds_for(classes)
    reconciled = reconciled_kinds_of(module)
    for cls in classes:
        definition = require_definition(cls)
        if doubt := _doubt_about(definition, reconciled):
            click.echo(
                f"Warning: this prints the CRD {definition.crd_name}, but {doubt}. If another "
                "project defines that kind, applying this can replace its CRD and erase fields of "
                f"its objects: add external=True to the @rk.resource of {cls.__name__}. "
                "If the kind is yours, add external=False.",
                err=True,
            )
    return crds


def _doubt_about(definition: Definition, reconciled: set[tuple[str, str]]) -> str | None:
    if definition.external is False:
        return None
    # A module that reconciles nothing is a list of types, which says nothing of whose they are.
    if reconciled and (definition.group, definition.kind) not in reconciled:
        return f"the operator does not reconcile {definition.kind}"
    if definition.is_in_protected_group:
        return "its group belongs to Kubernetes"
    return None
