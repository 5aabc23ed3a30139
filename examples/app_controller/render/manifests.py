"""Finds the Kubernetes objects in YAML documents."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..problems import Problem

Manifest = dict[str, Any]

_SHAPES = {
    "apiVersion": re.compile(r"([a-z0-9][-a-z0-9.]{0,252}/)?[a-z][-a-z0-9]{0,62}"),
    "kind": re.compile(r"[A-Za-z][-A-Za-z0-9]{0,62}"),
    "metadata.name": re.compile(r"(?!\.\.?$)[^/%\x00-\x1f]{1,253}"),
    "metadata.namespace": re.compile(r"[a-z0-9][-a-z0-9]{0,62}"),
}


class Hook(NamedTuple):
    """A chart's hook, with its annotations as helm has read them."""

    manifest: Manifest
    events: list[str]
    weight: int
    policies: list[str]


def manifests_in(documents: Iterable[Any], source: str) -> Iterator[Manifest]:
    for number, document in enumerate(documents, 1):
        yield from _objects(document, f"{source}, document {number}")


def _objects(document: Any, place: str) -> Iterator[Manifest]:
    if not isinstance(document, dict):
        raise _invalid(place, "it must have apiVersion, kind and metadata at its top level")
    kind, items = document.get("kind"), document.get("items", False)
    if isinstance(kind, str) and kind.endswith("List") and isinstance(items, list | None):
        for number, item in enumerate(items or (), 1):
            yield from _objects(item, f"{place}, item {number}")
    elif document:
        _check(document, place)
        yield document


def _check(manifest: Manifest, place: str) -> None:
    metadata = manifest.get("metadata")
    metadata = metadata if isinstance(metadata, dict) else {}
    found = {
        "apiVersion": manifest.get("apiVersion"),
        "kind": manifest.get("kind"),
        "metadata.name": metadata.get("name"),
        "metadata.namespace": metadata.get("namespace") or "default",
    }
    for field, value in found.items():
        if value is None:
            raise _invalid(place, f"{field} is missing")
        if not isinstance(value, str):
            raise _invalid(place, f"{field} must be text, so it may need quotes")
        if not _SHAPES[field].fullmatch(value):
            raise _invalid(place, f"{field} is not valid")
    if not isinstance(metadata.get("annotations") or {}, dict):
        raise _invalid(place, "metadata.annotations must be a mapping")


def _invalid(place: str, problem: str) -> Problem:
    return Problem(
        "InvalidManifest", f"{place}: {problem}. Correct it, or put the file in excludePaths."
    )
