"""Runs the operator as a process of its own."""

import asyncio
import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

import attrs

from benchmarks.ledger import Ledger
from benchmarks.scenario import Setup, TrialFailed
from reconcilekit import Key
from reconcilekit.scheduling.tasks import background_tasks


@contextlib.asynccontextmanager
async def operator_process(
    contender: str, group: str, setup: Setup, kubeconfig: Path
) -> AsyncIterator[Ledger]:
    # The user's own settings could point it at another cluster, or narrow what it sees.
    env = {name: text for name, text in os.environ.items() if not name.startswith("RECONCILEKIT_")}
    with tempfile.TemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "benchmarks.sleeper"),
            *(contender, group, json.dumps(attrs.asdict(setup))),
            cwd=Path(__file__).parent.parent,
            env=env | {"RECONCILEKIT_KUBECONFIG": str(kubeconfig)},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
            process_group=0,  # Ctrl-C must reach only the driver.
        )
        ledger = Ledger()
        try:
            async with background_tasks() as tasks:
                tasks.start_soon(_follow, process, ledger, log)
                yield ledger
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()


async def _follow(process: asyncio.subprocess.Process, ledger: Ledger, log: IO[bytes]) -> None:
    assert process.stdout is not None
    async for line in process.stdout:
        event, namespace, name = line.decode().split()
        ledger.record(event, Key(namespace, name), time.monotonic())
    code = await process.wait()
    log.seek(0)
    last_words = "\n".join(log.read().decode(errors="replace").splitlines()[-10:])
    raise TrialFailed(f"the operator ended with code {code}:\n{last_words}")
