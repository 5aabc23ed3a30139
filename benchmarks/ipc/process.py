"""Runs the operator as a process of its own."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import IO

import anyio

from benchmarks.parameters import TrialFailed
from reconcilekit.concurrency import background_tasks

_LONGEST_REPORT = 2**20
_RESET_PEAK = "5"  # See proc_pid_clear_refs(5).


class Process:
    """The driver's handle on an operator's process."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.has_ended = False
        self._process = process
        self._expected_code: int | None = None

    def order(self, order: bytes) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(order)

    async def resident_megabytes(self) -> float:
        done = await anyio.run_process(["ps", "-o", "rss=", "-p", str(self._process.pid)])
        return int(done.stdout) * 1024 / 1e6

    def cpu_seconds(self) -> float:
        """Linux only. The clock is that of clock_getcpuclockid(3); /proc counts in 10 ms."""
        return time.clock_gettime(~self._process.pid << 3 | 2)

    def peak_megabytes(self) -> float:
        """Linux only. What getrusage gives would include the driver's size before the exec."""
        return self._megabytes("VmHWM:")

    def anonymous_megabytes(self) -> float:
        """Linux only. Resident, without the files' pages, which the kernel may drop at any time."""
        return self._megabytes("RssAnon:")

    def _megabytes(self, field: str) -> float:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.partition(field)[2].split()[0]) * 1024 / 1e6

    def reset_peak(self) -> None:
        Path(f"/proc/{self._process.pid}/clear_refs").write_text(_RESET_PEAK)

    def stop(self) -> None:
        self._expected_code = 0
        self._process.terminate()

    def kill(self) -> None:
        self._expected_code = -signal.SIGKILL
        self._process.kill()

    async def follow(self, on_report: Callable[..., None], log: IO[bytes]) -> None:
        assert self._process.stdout is not None
        async for line in self._process.stdout:
            on_report(time.monotonic(), **json.loads(line))
        if (code := await self._process.wait()) != self._expected_code:
            log.seek(0)
            last_words = "\n".join(log.read().decode(errors="replace").splitlines()[-10:])
            raise TrialFailed(f"the operator ended with code {code}:\n{last_words}")
        self.has_ended = True


@contextlib.asynccontextmanager
async def operator_process(
    module: str,
    arguments: list[str],
    kubeconfig: Path,
    on_report: Callable[..., None],
    *,
    first_on_path: Path | None = None,
    variables: Mapping[str, str] | None = None,
) -> AsyncIterator[Process]:
    """Calls `on_report` with the time of each report, and with its fields as keywords."""
    # The user's own settings could point it at another cluster, narrow it, or trace it.
    settings = "RECONCILEKIT_", "OTEL_"
    env = {name: text for name, text in os.environ.items() if not name.startswith(settings)}
    env |= variables or {}
    if first_on_path:
        folders = [str(first_on_path), env.get("PYTHONPATH")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    with tempfile.TemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", module, *arguments),
            cwd=Path(__file__).parents[2],
            env=env | {"RECONCILEKIT_KUBECONFIG": str(kubeconfig), "KUBECONFIG": str(kubeconfig)},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
            limit=_LONGEST_REPORT,
            process_group=0,  # Ctrl-C must reach only the driver.
        )
        try:
            async with background_tasks() as tasks:
                handle = Process(process)
                tasks.start_soon(handle.follow, on_report, log)
                yield handle
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            with anyio.CancelScope(shield=True):
                await process.communicate()
