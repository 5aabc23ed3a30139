"""Runs the operator as a process of its own."""

import asyncio
import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import IO

from benchmarks.scenario import TrialFailed
from reconcilekit.scheduling.tasks import background_tasks

_LONGEST_REPORT = 2**20


@contextlib.asynccontextmanager
async def operator_process(
    module: str, arguments: list[str], kubeconfig: Path, on_report: Callable[..., None]
) -> AsyncIterator[None]:
    """Calls `on_report` with the time of each report, and with its fields as keywords."""
    # The user's own settings could point it at another cluster, or narrow what it sees.
    env = {name: text for name, text in os.environ.items() if not name.startswith("RECONCILEKIT_")}
    with tempfile.TemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", module, *arguments),
            cwd=Path(__file__).parent.parent,
            env=env | {"RECONCILEKIT_KUBECONFIG": str(kubeconfig)},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
            limit=_LONGEST_REPORT,
            process_group=0,  # Ctrl-C must reach only the driver.
        )
        try:
            async with background_tasks() as tasks:
                tasks.start_soon(_follow, process, on_report, log)
                yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()


async def _follow(
    process: asyncio.subprocess.Process, on_report: Callable[..., None], log: IO[bytes]
) -> None:
    assert process.stdout is not None
    async for line in process.stdout:
        on_report(time.monotonic(), **json.loads(line))
    code = await process.wait()
    log.seek(0)
    last_words = "\n".join(log.read().decode(errors="replace").splitlines()[-10:])
    raise TrialFailed(f"the operator ended with code {code}:\n{last_words}")
