"""Reads the sample objects that `dev` applies."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs

from reconcilekit.api.files import SUFFIXES, documents_in, files_at
from reconcilekit.model.errors import SetupError


@attrs.frozen
class Sample:
    """One object, and the file that it was read from."""

    source: str
    manifest: dict[str, Any]
    kind: str
    name: str
    namespace: str | None


def read_samples(paths: Iterable[Path]) -> list[Sample]:
    """Every object in these files, and in the YAML and JSON files directly in these folders."""
    samples = []
    for path in paths:
        try:
            found = [sample for file in files_at(path) for sample in _read(file)]
        except OSError as error:
            raise SetupError(
                f"Cannot read {error.filename}: {error.strerror}. Check the path after --apply."
            ) from None
        if not found:
            raise SetupError(
                f"{path} holds no objects. Give --apply a YAML file of Kubernetes objects, "
                f"or a folder of {', '.join(SUFFIXES)} files."
            )
        samples += found
    return samples


def _read(file: Path) -> Iterator[Sample]:
    for number, document in enumerate(documents_in(file), 1):
        yield from _objects(document, file, f"{file}, document {number}")


def _objects(document: object, file: Path, place: str) -> Iterator[Sample]:
    if not isinstance(document, dict):
        raise SetupError(
            f"{place} is not a Kubernetes object. Each needs apiVersion, kind and metadata at its "
            "top level, and a line of --- before the next."
        )
    items = document.get("items")
    if str(document.get("kind")).endswith("List") and isinstance(items, list):
        for number, item in enumerate(items, 1):
            yield from _objects(item, file, f"{place}, item {number}")
        return
    metadata = document.get("metadata")
    required = {
        "apiVersion": document.get("apiVersion"),
        "kind": document.get("kind"),
        "metadata.name": metadata.get("name") if isinstance(metadata, dict) else None,
    }
    for field, value in required.items():
        if value is None or value == "":
            raise SetupError(f"{place} has no {field}. Add it, or check its indentation.")
        if not isinstance(value, str):
            raise SetupError(f"{place}: {field} must be text. Put it in quotes.")
    try:
        json.dumps(document, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise SetupError(
            f"{place} holds a value that Kubernetes cannot store ({error}). "
            "Remove YAML tags such as !!binary, or put the value in quotes."
        ) from None
    name, namespace = document["metadata"]["name"], document["metadata"].get("namespace")
    yield Sample(str(file), document, document["kind"], name, str(namespace) if namespace else None)
