"""Finds the programs of a control plane, and fetches them from conda-forge on first use."""

import asyncio
import hashlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import attrs

from reconcilekit.model.errors import SetupError

_COMPLETE = ".complete"


@attrs.frozen
class Binaries:
    """The paths of a control plane's programs."""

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
    etcd, api_server, kubectl = (folder / name for name in required)
    optional = folder / "kube-controller-manager"
    return Binaries(etcd, api_server, kubectl, optional if shutil.which(optional) else None)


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


def require_local_extra(*modules: str) -> None:
    """Raises `SetupError` unless these libraries of the `local` extra are installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        # Never by bare name: on PyPI that is somebody else's package.
        raise SetupError(
            f"The local control plane needs the `local` extra (missing: {', '.join(missing)}). "
            'In a clone of reconcilekit, run: pip install ".[local]". '
            'From git: pip install "reconcilekit[local] @ git+URL".'
        )


def fetch_packages(*specs: str) -> Path:
    """The folder that holds the programs of these conda-forge packages, such as "etcd 3.*"."""
    require_local_extra("filelock", "platformdirs", "rattler")
    import platformdirs

    digest = hashlib.sha256(repr((platform.machine(), sorted(specs))).encode()).hexdigest()
    prefix = platformdirs.user_cache_path("reconcilekit") / digest[:12]
    if not (prefix / _COMPLETE).exists():
        # A process of its own: Ctrl-C ends it at once, and the caller may be inside an event loop.
        done = subprocess.run(
            [sys.executable, "-P", __file__, str(prefix), *specs], stdout=subprocess.PIPE, text=True
        )
        if done.returncode:
            cause = done.stdout.strip() or f"exit code {done.returncode}"
            raise SetupError(f"Could not fetch {', '.join(specs)} from conda-forge: {cause}")
    return prefix / "bin"


def _install_once(prefix: Path, specs: list[str]) -> None:
    import filelock

    prefix.parent.mkdir(parents=True, exist_ok=True)
    print(f"Fetching {', '.join(specs)} into {prefix} (first use only)", file=sys.stderr)
    with filelock.FileLock(prefix.with_suffix(".lock")):
        if not (prefix / _COMPLETE).exists():
            shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted fetch left
            asyncio.run(_install(prefix, specs))
            (prefix / _COMPLETE).touch()


async def _install(prefix: Path, specs: list[str]) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=prefix, show_progress=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        _install_once(Path(sys.argv[1]), sys.argv[2:])
    except Exception as error:  # rattler's errors share no base class
        print(error, flush=True)
        os._exit(1)
    # rattler's threads can abort an interpreter that is shutting down.
    os._exit(0)
