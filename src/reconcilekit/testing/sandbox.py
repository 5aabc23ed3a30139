"""A private folder and a group of processes, neither of which can outlive this process."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import attrs

from reconcilekit.model.errors import SetupError

# Leads the process group. Its stdin ends when we do, however we end, even by kill -9.
_WATCHDOG = """
import os, shutil, signal, sys, time
sys.stdin.read()
group = os.getpid()
if os.fork():
    os.wait()
else:
    os.setsid()
    os.killpg(group, signal.SIGKILL)
    time.sleep(0.1)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


@attrs.frozen
class Program:
    """A process in a `Sandbox`, and the file that its output goes to."""

    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def log_tail(self) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-10:])

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Sandbox:
    """Runs programs outside the terminal's process group, so Ctrl-C reaches only their parent."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="reconcilekit-"))
        self._programs: list[Program] = []
        self._lock = threading.Lock()
        self._closed = False
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def write(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.touch(mode=0o600)
        path.write_text(text, encoding="utf-8")
        return path

    def start(self, binary: Path, *args: str) -> Program:
        with self._lock:
            if self._closed:
                raise SetupError("The control plane was stopped while it was starting.")
            log = self.write(f"{binary.name}.log", "")
            with log.open("ab") as output:
                process = subprocess.Popen(
                    [binary, *args],
                    cwd=self.folder,
                    # Not the user's: ETCD_* variables are flags, and proxies would be obeyed.
                    env={"PATH": os.defpath},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    umask=0o077,
                    process_group=self._watchdog.pid,
                )
            self._programs.append(Program(binary.name, process, log))
            return self._programs[-1]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            # No graceful stop: the data is thrown away, and open watches would delay it.
            for program in reversed(self._programs):
                program.kill()
            shutil.rmtree(self.folder, ignore_errors=True)
            with self._watchdog:
                self._watchdog.kill()
