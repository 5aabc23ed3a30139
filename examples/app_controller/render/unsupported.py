"""Recognises what is meant for another tool. Much of it is valid YAML, and would deploy wrongly."""

import contextlib
import json
import posixpath
import re
from collections.abc import Iterable
from typing import Any

from ..problems import Problem
from ..settings import Settings
from .yamltext import YamlReader

KUSTOMIZATIONS = "kustomization.yaml", "kustomization.yml", "Kustomization"
_YTT = re.compile(rb"#@(?: |[a-z]+/[a-z])")
_SOPS = re.compile(rb"""^(?:sops_mac=|[ \t]*"?mac"?: *["']?)ENC\[AES256_GCM,""", re.MULTILINE)


def refuse_other_tools(paths: Iterable[str]) -> None:
    """For files that are about to be read as plain manifests."""
    for path in paths:
        folder, name = posixpath.split(path)
        if name.endswith(".cue"):
            raise _unsupported(path, "cue")
        if name in (*KUSTOMIZATIONS, "Chart.yaml"):
            field = "helmTemplate" if name == "Chart.yaml" else "kustomize"
            raise Problem(
                "InvalidManifest",
                f"{path} is not a manifest. Set `{field}: {{path: {folder or '.'}}}`, or put its "
                "folder in excludePaths.",
            )


def refuse_ytt(data: bytes, source: str, settings: Settings) -> None:
    """ytt's code is in comments. The same signs in a string, as in a ConfigMap, are only text."""
    if not (signs := len(_YTT.findall(data))):
        return
    in_strings = 0
    with contextlib.suppress(Problem):
        documents = YamlReader(settings).documents(data, source)
        in_strings = len(_YTT.findall(json.dumps(documents).encode()))
    if signs > in_strings:
        raise _unsupported(source, "ytt")


def refuse_sops(documents: Iterable[Any], source: str) -> None:
    for document in documents:
        match document:
            # A SopsSecret is meant to reach the cluster encrypted, for an operator there.
            case {"sops": {"mac": _}} if document.get("kind") != "SopsSecret":
                raise _unsupported(source, "sops")


def refuse_sops_text(data: bytes, source: str) -> None:
    """For a file of any format, such as one that a Secret is generated from."""
    if b"ENC[AES256_GCM," in data and b"SopsSecret" not in data and _SOPS.search(data):
        raise _unsupported(source, "sops")


def _unsupported(source: str, tool: str) -> Problem:
    return Problem(
        "UnsupportedTemplate",
        f"{source} needs {tool}, which is not supported. Run {tool} first and deploy its output, "
        "or leave the file out.",
    )
