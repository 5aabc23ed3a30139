"""The process that runs the operator, and what it tells its supervisor."""

import asyncio
import contextlib
import importlib
import os
import signal
import site
import subprocess
import sys
import sysconfig
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, cast

import reconcilekit
from reconcilekit.cli.dev.environment import Environment
from reconcilekit.cli.dev.reload.stamps import Stamp, stamp_of
from reconcilekit.cli.dev.running import run_operator
from reconcilekit.cli.dev.screen import Screen
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.manager import Manager, spec_of

RESTART = signal.SIGHUP
"""Asks for a stop that does not wait long for running passes."""
_GRACE_SECONDS = 0.5
# Its stdin ends when the supervisor does, however that ends, and then it kills its process group.
# A thread of ours could be kept from that by a pass that holds the interpreter's lock.
_WATCHDOG = "read _; kill -9 0"


class Call(NamedTuple):
    """Asks for a method of the `Environment`. The reply is its result, or a `SetupError`."""

    method: str
    arguments: tuple[Any, ...]


class Imported(NamedTuple):
    """One of the user's files is being imported, or has failed to compile."""

    path: Path
    stamp: Stamp


class Ready(NamedTuple):
    """The operator is running."""


class _Supervisor:
    """The child's end of the connection. It stands in for the supervisor's `Environment`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.RLock()  # Any thread may import.

    def tell(self, message: Call | Imported | Ready) -> None:
        with self._sending:
            self._connection.send(message)

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Any) -> Any:
            self.tell(Call(method, arguments))
            if isinstance(reply := self._connection.recv(), SetupError):
                raise reply
            return reply

        return call


def main(channel: int, lifeline: int) -> None:
    subprocess.Popen(["/bin/sh", "-c", _WATCHDOG], stdin=lifeline)
    os.close(lifeline)
    os.set_inheritable(channel, False)
    connection = Connection(channel)
    # Nearly every operator imports it, and it takes longer than all the rest of a restart.
    importlib.import_module("kubernetes_asyncio.client")
    try:
        options = connection.recv()  # A spare waits here until it is needed.
    except EOFError:
        return
    importlib.invalidate_caches()
    supervisor, screen = _Supervisor(connection), Screen()
    _report_imports(supervisor)

    async def obey(manager: Manager) -> None:
        loop, spec = asyncio.get_running_loop(), spec_of(manager)

        def stop_soon(*_: object) -> None:
            spec.shutdown_grace = min(spec.shutdown_grace, _GRACE_SECONDS)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(manager.stop)

        signal.signal(RESTART, stop_soon)
        with contextlib.suppress(RuntimeError):  # It stopped first, and tells why itself.
            await manager.wait_ready()
            supervisor.tell(Ready())

    try:
        run_operator(options, cast(Environment, supervisor), screen, obey)
    except SetupError as error:
        screen.error(str(error))
        sys.exit(1)


def _report_imports(supervisor: _Supervisor) -> None:
    """Also those that fail, and those that a pass makes later. Installed packages do not count."""
    folders = [
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        *reconcilekit.__path__,
    ]
    installed = tuple(f"{folder}{os.sep}" for folder in folders)
    seen: set[str] = set()
    process = os.getpid()

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "compile":
            name = arguments[1]
        elif event == "exec":  # All that a module with cached bytecode gives.
            name = getattr(arguments[0], "co_filename", None)
        else:
            return
        if not isinstance(name, str) or name.startswith(("<", *installed)) or name in seen:
            return
        seen.add(name)
        # A fork of the operator must not write into the middle of its messages.
        if (stamp := stamp_of(Path(name))) and os.getpid() == process:
            supervisor.tell(Imported(Path(name).absolute(), stamp))

    sys.addaudithook(hear)
