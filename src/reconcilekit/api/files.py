"""Reads manifests from files and folders, as `kubectl --filename` does."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs

from reconcilekit.model.errors import SetupError
from reconcilekit.model.yamltext import load_manifests

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

SUFFIXES = (".yaml", ".yml", ".json")
_CRD = "CustomResourceDefinition"
_API_VERSION = "apiextensions.k8s.io/v1"


@attrs.frozen
class CrdFile:
    """The CRDs of one file, by name."""

    source: str
    crds: dict[str, dict[str, Any]]


def files_at(path: Path) -> list[Path]:
    """The file itself, or the YAML and JSON files directly in a folder."""
    if not path.is_dir():
        return [path]
    # Hidden files are editors' and archivers' leftovers.
    return sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in SUFFIXES)


def documents_in(file: Path) -> list[Any]:
    data = file.read_bytes()
    if file.suffix.lower() != ".json" or not data.strip():
        return load_manifests(data, source=str(file))
    try:
        # Not as YAML, which forbids the tabs that JSON is often indented with.
        return [json.loads(data)]
    except ValueError as error:
        raise SetupError(f"{file}: broken JSON: {error}. Check the commas and quotes.") from None
    except RecursionError:
        raise SetupError(f"{file}: the JSON is nested too deeply. Flatten it.") from None


def read_crds(paths: Paths) -> list[CrdFile]:
    """Each path must have a CRD. Other objects, as in a project's whole release, are skipped."""
    found: list[CrdFile] = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        try:
            if not (files := files_at(path)):
                raise SetupError(
                    f"{path} has no {', '.join(SUFFIXES)} file, and subfolders are not read. "
                    "Name the folder that the CRDs are in."
                )
            found += crds_among({str(file): documents_in(file) for file in files}, str(path))
        except OSError as error:
            raise SetupError(
                f"Cannot read {error.filename}: {error.strerror}. Name a file or folder of CRDs."
            ) from None
    return found


def crds_among(documents: dict[str, list[Any]], where: str) -> list[CrdFile]:
    """`documents` are by their file's name. `where` names them all, if none is a CRD."""
    files = [CrdFile(source, _crds_in(some, source)) for source, some in documents.items()]
    if found := [file for file in files if file.crds]:
        return found
    held = "holds no CRD" if any(documents.values()) else "is empty"
    raise SetupError(f"{where} {held}. Give YAML or JSON with `kind: {_CRD}`.")


def _crds_in(documents: list[Any], source: str) -> dict[str, dict[str, Any]]:
    crds: dict[str, dict[str, Any]] = {}
    try:
        for crd in (_checked(one, source) for one in _objects(documents) if _is_crd(one)):
            name = crd["metadata"]["name"]
            if crds.setdefault(name, crd) != crd:
                raise SetupError(f"{source} has two different CRDs named {name!r}. Remove one.")
    except RecursionError:
        raise SetupError(f"{source} is nested too deeply. Flatten it.") from None
    return crds


def _objects(documents: list[Any]) -> Iterator[dict[str, Any]]:
    for document in documents:
        if isinstance(document, list):
            yield from _objects(document)
        elif isinstance(document, dict) and isinstance(items := document.get("items"), list):
            # The items in the API server's own list lack these.
            is_of_crds = document.get("kind") == f"{_CRD}List"
            header = {"apiVersion": document.get("apiVersion"), "kind": _CRD} if is_of_crds else {}
            yield from (header | item for item in _objects(items))
        elif isinstance(document, dict):
            yield document


def _is_crd(obj: dict[str, Any]) -> bool:
    """Also true of one with a damaged header, which must not be skipped without a word."""
    return obj.get("kind") == _CRD or str(obj.get("apiVersion")).startswith("apiextensions.k8s.io/")


def _checked(crd: dict[str, Any], source: str) -> dict[str, Any]:
    """The CRD without what a server added to it, which another server would refuse."""
    metadata = crd.get("metadata")
    if not isinstance(metadata, dict) or not isinstance(name := metadata.get("name"), str):
        raise SetupError(f"{source}: a CRD has no metadata.name. Add it, or check its indentation.")
    if (crd.get("apiVersion"), crd.get("kind")) != (_API_VERSION, _CRD):
        raise SetupError(
            f"{source}: {name!r} is not a {_CRD} of {_API_VERSION}, the only version that "
            "Kubernetes serves. Correct its apiVersion and kind, or get a newer file."
        )
    try:
        json.dumps(crd, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise SetupError(
            f"{source}: {name!r} holds a value that Kubernetes cannot store ({error}). "
            "Remove YAML tags such as !!binary, or put the value in quotes."
        ) from None
    kept = {key: metadata[key] for key in ("name", "labels", "annotations") if metadata.get(key)}
    return {
        "apiVersion": _API_VERSION,
        "kind": _CRD,
        "metadata": kept | {"name": name},
        "spec": crd.get("spec"),
    }
