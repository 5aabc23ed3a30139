"""Gathers the kinds that the command names, and makes their module."""

import sys
from collections.abc import Sequence

import anyio

from reconcilekit.api.files import crds_among, read_crds
from reconcilekit.cli.importer.classes import ClassBuilder
from reconcilekit.cli.importer.cluster import kinds_in_cluster
from reconcilekit.cli.importer.kinds import Kind, kinds_of
from reconcilekit.cli.importer.names import name_classes
from reconcilekit.cli.importer.source import module_source
from reconcilekit.model.errors import SetupError
from reconcilekit.model.yamltext import load_manifests

_STDIN = "Standard input"


def module_for(
    paths: Sequence[str], names: Sequence[str], kubeconfig: str | None, context: str | None
) -> str:
    files = read_crds([path for path in paths if path != "-"])
    if "-" in paths:
        documents = load_manifests(sys.stdin.buffer.read(), source=_STDIN)
        files += crds_among({_STDIN: documents}, _STDIN)
    try:
        kinds = [
            k for file in files for crd in file.crds.values() for k in kinds_of(crd, file.source)
        ]
        if names:
            kinds += anyio.run(kinds_in_cluster, names, kubeconfig, context)
        return module_of(kinds)
    except RecursionError:
        raise SetupError("A schema is nested too deeply for Python. Leave its CRD out.") from None


def module_of(kinds: Sequence[Kind]) -> str:
    unique: dict[tuple[str, str], Kind] = {}
    for kind in kinds:
        if (first := unique.setdefault((kind.api_version, kind.kind), kind)) != kind:
            raise SetupError(
                f"{first.source} and {kind.source} define {kind.kind} ({kind.api_version}) "
                "differently. Give only one of them."
            )
    if not unique:
        raise SetupError("No version of these CRDs has `served: true`. Give one that is in use.")
    builder = ClassBuilder()
    # Main versions first, so that what they share with the others is named after them.
    for kind in sorted(unique.values(), key=lambda kind: not kind.is_main):
        builder.add(kind)
    name_classes(builder.classes)
    return module_source(builder.classes)
