"""Runs git, helm and kustomize without this process's variables, home, terminal or input."""

import contextlib
import mmap
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import NamedTuple

import anyio
import anyio.abc
import anyio.to_thread

from .problems import Problem, over_limit, shorten

# The script is fixed. The program and its arguments reach it as "$@", and are never parsed.
_WITH_LIMITS = 'ulimit -c 0 && ulimit -d "$1" && ulimit -f "$2" && shift 2 && exec "$@"'


class Ended(NamedTuple):
    succeeded: bool
    output: bytes
    errors: str
    """Not fit to show as it is: it may quote secrets."""


@contextlib.asynccontextmanager
async def scratch_folder() -> AsyncIterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="app-controller-"))
    try:
        yield folder
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(shutil.rmtree, folder, True)


async def run_program(
    name: str,
    *arguments: str,
    folder: Path,
    variables: Mapping[str, str],
    memory_bytes: int,
    file_bytes: int,
) -> Ended:
    """No file that it writes, nor its output, can grow more than a block past `file_bytes`."""
    if not (program := shutil.which(name)):
        raise Problem("ProgramMissing", f"{name} is not installed. Ask the administrator for it.")
    limits = str(memory_bytes // 1024), str(file_bytes // 512 + 1)
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        async with await anyio.open_process(
            ["/bin/sh", "-c", _WITH_LIMITS, name, *limits, program, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            cwd=folder,
            env={"PATH": os.defpath, "HOME": str(folder), "LC_ALL": "C", **variables},
            start_new_session=True,
        ) as process:
            try:
                code = await _wait(process, name, memory_bytes)
            except BaseException:
                # Its helpers too, such as the one in which git waits for a server.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
        output.seek(0)
        errors.seek(0)
        said = shorten(errors.read().decode(errors="replace"), 16384)
        return Ended(code == 0, output.read(), said)


async def _wait(process: anyio.abc.Process, name: str, memory_bytes: int) -> int:
    """`ulimit -d` does not hold a Go program, which reserves its heap before it uses it."""
    while True:
        with anyio.move_on_after(0.02):
            return await process.wait()
        with contextlib.suppress(OSError):  # It has just ended, or this is not Linux.
            pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
            if pages * mmap.PAGESIZE > memory_bytes:
                raise over_limit(f"The memory of {name} in bytes", memory_bytes)
