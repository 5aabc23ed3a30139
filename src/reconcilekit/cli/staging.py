"""Puts samples on the local control plane, and shows what became of them."""

import itertools
import json
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import yaml

from reconcilekit.cli.samples import Sample
from reconcilekit.model.errors import SetupError
from reconcilekit.testing import ControlPlane, KubectlError

_CRD = "CustomResourceDefinition"


def apply_samples(
    plane: ControlPlane, samples: Sequence[Sample], *, namespaces: Sequence[str]
) -> None:
    """Samples that name no namespace go to the first of `namespaces`, where they are watched."""
    if namespaces:
        plane.kubectl("config", "set-context", "--current", f"--namespace={namespaces[0]}")
        _create_namespaces(plane, namespaces)
    crds_first = sorted(samples, key=lambda sample: sample.kind != _CRD)
    for (source, are_crds), group in itertools.groupby(
        crds_first, key=lambda sample: (sample.source, sample.kind == _CRD)
    ):
        batch = list(group)
        manifests = [sample.manifest for sample in batch]
        try:
            if are_crds:
                plane._install_crds(manifests)
            else:
                _create_namespaces(plane, [each.namespace for each in batch if each.namespace])
                _apply(plane, manifests)
        except KubectlError as error:
            refusal = str(error).replace('"STDIN"', f'"{source}"')
            raise SetupError(
                f"The API server refused {source}. Correct the file or the class.\n{refusal}"
            ) from None


def describe(plane: ControlPlane, samples: Sequence[Sample]) -> str:
    """kubectl's table of the samples, then the status of each that has one."""
    shown = [sample.manifest for sample in samples if sample.kind not in (_CRD, "Namespace")]
    if not shown:
        return ""
    get = ("get", "--filename=-", "--ignore-not-found")
    text = plane.kubectl(*get, input=_as_list(shown))
    found = json.loads(plane.kubectl(*get, "--output=json", input=_as_list(shown)) or "{}")
    for obj in found.get("items", [found]):
        if status := obj.get("status"):
            key = "/".join(filter(None, map(obj["metadata"].get, ("namespace", "name"))))
            details = textwrap.indent(yaml.safe_dump(status, allow_unicode=True), "  ")
            text += f"\nStatus of {obj['kind']} {key}:\n{details}"
    return text


def _create_namespaces(plane: ControlPlane, names: Iterable[str]) -> None:
    manifests = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}} for name in set(names)
    ]
    if manifests:
        # Server-side, so that labels which a sample gives the namespace stay.
        _apply(plane, manifests, "--server-side")


def _apply(plane: ControlPlane, manifests: list[dict[str, Any]], *flags: str) -> None:
    plane.kubectl("apply", "--filename=-", *flags, input=_as_list(manifests))


def _as_list(manifests: list[dict[str, Any]]) -> str:
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
