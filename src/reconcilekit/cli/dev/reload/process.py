"""The supervisor's side of one child process."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from reconcilekit.cli.dev.environment import Environment
from reconcilekit.cli.dev.options import Options
from reconcilekit.cli.dev.reload.child import Call, Imported, Ready
from reconcilekit.model.errors import SetupError, text_of

_BOOT = (
    "import sys; channel, lifeline, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from reconcilekit.cli.dev.reload.child import main; main(int(channel), int(lifeline))"
)


class Ended(NamedTuple):
    """The child has ended. A negative code is that of a signal."""

    code: int


News = Imported | Ready | Ended


class Child:
    """A process that imports the library at once, and the user's code only when it is started.

    It leads a process group, so that whatever it starts ends with it, and Ctrl-C reaches only us.
    """

    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        lifeline, self._lifeline = os.pipe()
        descriptors = theirs.fileno(), lifeline
        with theirs:
            self._process = subprocess.Popen(
                # Unbuffered, or a kill would lose what the operator has printed.
                [sys.executable, "-Pu", "-c", _BOOT, *map(str, descriptors), *sys.path],
                pass_fds=descriptors,
                # Not just a group: one in the background could not read the terminal for pdb.
                start_new_session=True,
            )
        os.close(lifeline)
        self._threads: list[threading.Thread] = []
        self._has_ended = threading.Event()
        self._is_killed = False

    def start(
        self, options: Options, environment: Environment, report: Callable[[News], None]
    ) -> None:
        """`report` is called in other threads."""

        def wait() -> None:
            code = self._process.wait()
            self._has_ended.set()
            report(Ended(code))

        def listen() -> None:
            with self._connection as connection, contextlib.suppress(EOFError, OSError):
                connection.send(options)
                while True:
                    if isinstance(message := connection.recv(), Call):
                        connection.send(_answer(environment, message))
                    else:
                        report(message)

        self._threads = [threading.Thread(target=one, daemon=True) for one in (wait, listen)]
        for thread in self._threads:
            thread.start()

    def stop(self, number: signal.Signals, patience: float | None) -> bool:
        """Says whether it ended in time. Either way, nothing of it is left."""
        self._process.send_signal(number)
        has_ended = self._has_ended.wait(patience)
        self.kill()
        for thread in self._threads:  # So that two children never use the environment at once.
            thread.join()
        return has_ended

    def kill(self) -> None:
        if self._is_killed:
            return  # The group's number may be another's by now.
        self._is_killed = True
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        os.close(self._lifeline)


def _answer(environment: Environment, call: Call) -> object:
    try:
        return getattr(environment, call.method)(*call.arguments)
    except SetupError as error:
        return SetupError(str(error))
    except Exception as error:  # Unanswered, the child would wait for ever.
        return SetupError(f"{type(error).__name__}: {text_of(error)}")
