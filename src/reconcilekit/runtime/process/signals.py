"""SIGTERM and SIGINT: the first asks for a stop, and the second ends the process at once."""

import asyncio
import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from reconcilekit.telemetry.logs import STDERR, get_logger

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_LAST_WORDS_SECONDS = 0.5


@contextlib.contextmanager
def obeying_signals(loop: asyncio.AbstractEventLoop, stop: Callable[[], None]) -> Iterator[None]:
    """Calls `stop` on the loop at the first signal. The second does not need the loop.

    A handler and a thread each count the signals. Handlers do not run while the main thread is in
    a C library's call, and threads do not while it keeps the interpreter's lock.
    """
    is_stopping = False
    last_words, has_spoken = threading.Lock(), threading.Event()

    def stop_once(name: str) -> None:
        nonlocal is_stopping
        if not is_stopping:
            is_stopping = True
            get_logger().info("stopping once running passes end; repeat to stop now", signal=name)
            stop()

    def say_last_words(name: str) -> None:
        with last_words:
            if not has_spoken.is_set():
                has_spoken.set()
                get_logger().warning("stopping now", signal=name)
            STDERR.flush(_LAST_WORDS_SECONDS)

    def exit_now(number: signal.Signals) -> NoReturn:
        try:
            # In a thread, because a logger that the program configured may hang.
            speaker = threading.Thread(target=say_last_words, args=[number.name], daemon=True)
            speaker.start()
            speaker.join(_LAST_WORDS_SECONDS)
        finally:
            # A pass in a blocking call can be neither cancelled nor left behind.
            os._exit(128 + number)

    def new_counter() -> Callable[..., None]:
        heard: list[int] = []

        def count(number: int, _frame: object = None) -> None:
            heard.append(number)
            if len(heard) > 1:
                exit_now(signal.Signals(number))
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(stop_once, signal.Signals(number).name)

        return count

    with _handled_by(new_counter()), _heard_in_a_thread(new_counter()):
        yield


@contextlib.contextmanager
def _handled_by(handler: Callable[..., None]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


@contextlib.contextmanager
def _heard_in_a_thread(hear: Callable[[int], None]) -> Iterator[None]:
    reader, writer = socket.socketpair()

    def listen() -> None:
        with reader:
            while number := reader.recv(1):
                if number[0] in _SIGNALS:
                    hear(number[0])

    threading.Thread(target=listen, name="reconcilekit-signals", daemon=True).start()
    with writer:
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno())
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
