"""Finds the programs of a control plane."""

import os
import re
import shutil
from pathlib import Path

import attrs

from reconcilekit.model.errors import SetupError
from reconcilekit.testing.fetch import fetch_packages


@attrs.frozen
class Binaries:
    etcd: Path
    api_server: Path
    kubectl: Path
    controller_manager: Path | None


def find_binaries(version: str) -> Binaries:
    """Those in the folder that KUBEBUILDER_ASSETS names, or else those of conda-forge."""
    assets = os.environ.get("KUBEBUILDER_ASSETS")
    folder = Path(assets).absolute() if assets else _fetch(version)
    required = ("etcd", "kube-apiserver", "kubectl")
    if missing := [name for name in required if not shutil.which(folder / name)]:
        way_out = (
            "Point KUBEBUILDER_ASSETS at a folder that has them, or unset it to have them fetched."
            if assets
            else f"Delete {folder.parent} to have them fetched again."
        )
        raise SetupError(f"{folder} lacks the programs {', '.join(missing)}. {way_out}")
    controller_manager = folder / "kube-controller-manager"
    return Binaries(
        etcd=folder / "etcd",
        api_server=folder / "kube-apiserver",
        kubectl=folder / "kubectl",
        controller_manager=controller_manager if shutil.which(controller_manager) else None,
    )


def _fetch(version: str) -> Path:
    if not re.fullmatch(r"\d+\.\d+(\.\d+)?", version):
        raise SetupError(f"{version!r} is not a Kubernetes version. Write it like 1.34 or 1.34.3.")
    try:
        return fetch_packages(
            f"kubernetes-server {version}.*", f"kubernetes-client {version}.*", "etcd 3.*"
        )
    except SetupError as error:
        raise SetupError(
            f"{error}\nTo fetch nothing, set KUBEBUILDER_ASSETS to a folder that holds etcd, "
            "kube-apiserver, kube-controller-manager and kubectl."
        ) from None
