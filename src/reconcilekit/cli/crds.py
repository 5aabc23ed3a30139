"""Collects the CRDs of an operator."""

from types import ModuleType
from typing import Any

import yaml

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


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # kubectl reads more bare words as booleans or numbers than PyYAML does: y, n, 1e3, 0o7.
        is_ambiguous = data.lower() in ("y", "n") or data.startswith(tuple("+-.0123456789"))
        style = '"' if is_ambiguous else "|" if "\n" in data else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=style)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(manifests: list[dict[str, Any]]) -> bytes:
    return yaml.dump_all(
        manifests, Dumper=_Dumper, sort_keys=False, allow_unicode=True, encoding="utf-8"
    )
