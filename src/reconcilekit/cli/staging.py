"""Puts samples on the local control plane, and shows what became of them."""

import contextlib
import itertools
import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import yaml

from reconcilekit.cli.samples import Sample
from reconcilekit.model.errors import SetupError
from reconcilekit.testing import ControlPlane, KubectlError

_CRD = "CustomResourceDefinition"
_PREREQUISITES = (_CRD, "Namespace")


def install_sample_crds(plane: ControlPlane, samples: Sequence[Sample]) -> None:
    for source, manifests in _by_source(sample for sample in samples if sample.kind == _CRD):
        with _blaming(source):
            plane._crds.install_manifests(manifests)


def apply_samples(
    plane: ControlPlane, samples: Sequence[Sample], *, namespaces: Sequence[str]
) -> None:
    """All but the CRDs. Those that name no namespace go to the first of `namespaces`."""
    if namespaces:
        plane.kubectl("config", "set-context", "--current", f"--namespace={namespaces[0]}")
    needed = {*namespaces, *(sample.namespace for sample in samples if sample.namespace)}
    _create_namespaces(plane, needed - {each.name for each in samples if each.kind == "Namespace"})
    objects = [sample for sample in samples if sample.kind != _CRD]
    for source, manifests in _by_source(sorted(objects, key=lambda one: one.kind != "Namespace")):
        with _blaming(source):
            _apply(plane, manifests)


def describe(plane: ControlPlane, samples: Sequence[Sample]) -> str:
    """kubectl's table of the samples, then the status of each that has one."""
    shown = [sample.manifest for sample in samples if sample.kind not in _PREREQUISITES]
    if not shown:
        return ""
    get = ("get", "--filename=-", "--ignore-not-found")
    text = plane.kubectl(*get, input=_as_stream(shown))
    found = json.loads(plane.kubectl(*get, "--output=json", input=_as_stream(shown)) or "{}")
    for obj in found.get("items", [found]):
        if status := obj.get("status"):
            key = "/".join(filter(None, map(obj["metadata"].get, ("namespace", "name"))))
            details = textwrap.indent(yaml.safe_dump(status, allow_unicode=True), "  ")
            text += f"\nStatus of {obj['kind']} {key}:\n{details}"
    return text


def _by_source(samples: Iterable[Sample]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    for source, group in itertools.groupby(samples, key=lambda sample: sample.source):
        yield source, [sample.manifest for sample in group]


@contextlib.contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except KubectlError as error:
        refusal = str(error).replace('"STDIN"', f'"{source}"')
        raise SetupError(
            f"The API server refused {source}. Correct the file or the class.\n{refusal}"
        ) from None


def _create_namespaces(plane: ControlPlane, names: Iterable[str]) -> None:
    for name in names:
        manifest = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
        try:
            _apply(plane, [manifest])
        except KubectlError as error:
            raise SetupError(f"Cannot create the namespace {name!r}. Rename it.\n{error}") from None


def _apply(plane: ControlPlane, manifests: list[dict[str, Any]]) -> None:
    plane.kubectl("apply", "--filename=-", input=_as_stream(manifests))


def _as_stream(manifests: list[dict[str, Any]]) -> str:
    # Not a List: kubectl validates those itself, against schemas that lag behind a new CRD.
    return "\n".join(map(json.dumps, manifests))
