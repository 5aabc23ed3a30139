"""One place in the Deployment: a fault proxy, and whichever process is behind it now."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import anyio

from tests.support.journal import Journal

# Twice the default `shutdown_grace`, and more.
_ANSWER_SECONDS = 60


class Replica:
    def __init__(self, name, proxy, *, folder, token_file, flags, variables):
        self.name = name
        self.proxy = proxy
        self.journals = []
        self.findings = []
        self._folder = folder
        self._process = None
        config = json.loads(proxy.kubeconfig.read_text())
        config["users"][0]["user"] = {"tokenFile": str(token_file)}
        kubeconfig = folder / f"{name}.kubeconfig"
        kubeconfig.write_text(json.dumps(config))
        self._flags = [*flags, "--kubeconfig", kubeconfig]
        inherited = {key: text for key, text in os.environ.items() if "RECONCILEKIT" not in key}
        self._variables = inherited | variables

    async def start(self):
        identity = f"{self.name}-{len(self.journals)}"
        self.journals.append(journal := Journal(self._folder / f"{identity}.jsonl"))
        with journal.path.with_suffix(".log").open("wb") as log:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "reconcilekit", "run", "tests.soak.operator"),
                *("--identity", identity, *self._flags),
                cwd=Path(__file__).parents[2],
                env=self._variables | {"JOURNAL": str(journal.path)},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                limit=2**26,
            )

    async def ask(self, question):
        """Its report, or None if it has made no pass yet. One that has ended is started again."""
        process = self._process
        process.stdin.write(f"{question}\n".encode())
        with anyio.move_on_after(_ANSWER_SECONDS) as waiting:
            if line := await process.stdout.readline():
                return json.loads(line)
            await process.wait()
        if waiting.cancelled_caught:
            self._found(f"gave no answer in {_ANSWER_SECONDS} s")
        await self.end(signal.SIGKILL)
        await self.start()
        return None

    async def end(self, how):
        """Says whether there was a process to end."""
        process = self._process
        # Until then it may end by itself: an operator that cannot reach the server does not start.
        has_worked = self.journals[-1].path.exists()
        if was_alive := process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(how)
            with anyio.move_on_after(_ANSWER_SECONDS):
                await process.wait()
        if process.returncode is None:
            process.kill()
        code = await process.wait()
        process.stdin.close()
        expected = 0 if how == signal.SIGTERM else -how
        if has_worked and not (was_alive and code == expected):
            self._found(
                f"ended with code {code} " + (f"after {how.name}" * was_alive or "unbidden")
            )
        self.journals[-1].note("killed")
        if "Traceback" in self.journals[-1].path.with_suffix(".log").read_text():
            self._found("logged a traceback")
        return was_alive

    def _found(self, what):
        self.findings.append(f"crash: {self.journals[-1].name} {what}")
