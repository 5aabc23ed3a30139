"""Collects the CRDs of an operator."""

from types import ModuleType
from typing import Any

from reconcilekit.cli.loading import resource_classes_of
from reconcilekit.model.crd import crd_for
from reconcilekit.model.errors import SetupError


def crds_of(module: ModuleType) -> list[dict[str, Any]]:
    crds: dict[str, dict[str, Any]] = {}
    classes: dict[str, type] = {}
    for cls in resource_classes_of(module):
        crd = crd_for(cls)
        name = crd["metadata"]["name"]
        if crds.setdefault(name, crd) != crd:
            raise SetupError(
                f"{classes[name].__name__} and {cls.__name__} both define the CRD {name}, and one "
                "would overwrite the other. Keep one, or give them different groups or plurals."
            )
        classes[name] = cls
    return list(crds.values())
