"""Fetches programs from conda-forge into the user's cache folder, once."""

import asyncio
import hashlib
import os
import platform
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from reconcilekit.model.errors import SetupError
from reconcilekit.testing.extra import require_local_extra

_COMPLETE = ".complete"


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
