"""Writes to a pipe, socket or terminal from a thread, so that no caller waits for its reader."""

import collections
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from typing import TextIO

MOST_BYTES = 4 * 1024 * 1024
# Small enough that a slow reader is seen to make progress.
_CHUNK_BYTES = 16 * 1024
# A burst can outrun a healthy reader, so a full backlog gets this long to make room.
_ROOM_SECONDS = 0.1
# A reader that has taken nothing for so long is not waited for.
_STUCK_SECONDS = 1.0


class Backlog:
    """The bytes that are waiting to be written, in order, and the thread that writes them.

    `on_lost` is given each piece that cannot be written. `on_caught_up` is called by the thread
    when a write has worked and nothing is left.
    """

    def __init__(self, on_lost: Callable[[bytes], None], on_caught_up: Callable[[], None]) -> None:
        self._on_lost = on_lost
        self._on_caught_up = on_caught_up
        # Its lock is reentrant, as it must be: a finalizer or a signal handler may log.
        self._changed = threading.Condition()
        self._waiting: collections.deque[tuple[TextIO, bytes]] = collections.deque()
        self._size = 0
        self._progressed_at = 0.0
        self._is_overflowing = False
        self._thread: threading.Thread | None = None

    def put(self, stream: TextIO, data: bytes) -> None:
        with self._changed:
            if self._size >= MOST_BYTES and not self._is_overflowing:
                has_room = self._changed.wait_for(lambda: self._size < MOST_BYTES, _ROOM_SECONDS)
                self._is_overflowing = not has_room
            if self._is_overflowing:
                self._on_lost(data)
                return
            self.start()
            if not self._size:
                self._progressed_at = time.monotonic()
            self._waiting.append((stream, data))
            self._size += len(data)
            self._changed.notify_all()

    def start(self) -> None:
        with self._changed:
            if not self._thread:
                thread = threading.Thread(target=self._run, name="reconcilekit-log", daemon=True)
                thread.start()
                self._thread = thread

    def flush(self, seconds: float) -> None:
        """Waits until all is written, the reader is stuck, or `seconds` have passed."""
        if sys.is_finalizing() or threading.current_thread() is self._thread:
            return
        deadline = time.monotonic() + seconds
        with self._changed:
            while self._size:
                left = min(deadline, self._progressed_at + _STUCK_SECONDS) - time.monotonic()
                if left <= 0:
                    return
                self._changed.wait(left)

    def _run(self) -> None:
        while True:
            stream, chunk = self._take()
            unwritten = self._write(stream, chunk)
            with self._changed:
                self._size -= len(chunk)
                self._is_overflowing &= self._size > MOST_BYTES // 2
                if unwritten:
                    self._on_lost(unwritten)
                elif not self._size:
                    self._on_caught_up()
                self._changed.notify_all()

    def _take(self) -> tuple[TextIO, bytes]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting)
            stream, chunk = self._waiting[0][0], bytearray()
            while self._waiting and self._waiting[0][0] is stream and len(chunk) < _CHUNK_BYTES:
                chunk += self._waiting.popleft()[1]
        return stream, bytes(chunk)

    def _write(self, stream: TextIO, data: bytes) -> bytes:
        """Gives what it could not write.

        It goes around the stream's buffer, whose lock the interpreter needs in order to exit.
        """
        rest = memoryview(data)
        try:
            while rest:
                try:
                    rest = rest[os.write(stream.fileno(), rest[: 2 * _CHUNK_BYTES]) :]
                    self._progressed_at = time.monotonic()
                except BlockingIOError:
                    select.select([], [stream], [])
        except (OSError, ValueError):
            pass
        return bytes(rest)
