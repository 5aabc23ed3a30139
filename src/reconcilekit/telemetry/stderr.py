"""Writes to stderr without raising or hanging, whatever has become of it."""

import atexit
import collections
import contextlib
import io
import logging
import os
import select
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

_EXIT_SECONDS = 5.0
MOST_BYTES = 4 * 1024 * 1024
# Small enough that a slow reader is seen to make progress.
_CHUNK_BYTES = 16 * 1024
# A burst can outrun a healthy reader, so a full backlog gets this long to make room.
_ROOM_SECONDS = 0.1
# A reader that has taken nothing for so long is not waited for.
_STUCK_SECONDS = 1.0


class Stderr:
    """Writes each line to whatever `sys.stderr` is by then, and counts those that are lost.

    Files and objects in memory are written at once. Whatever has a reader, who may stop reading,
    goes through a backlog. `describe_loss` makes the line that tells how many were lost.
    """

    def __init__(self, describe_loss: Callable[[int], str]) -> None:
        self._describe_loss = describe_loss
        self._guards = 0
        self._unguard = contextlib.ExitStack()
        self._begin(may_end_soon=False)
        atexit.register(self._at_exit)
        # A forked child has no thread of ours, and usually ends without running `atexit`.
        os.register_at_fork(after_in_child=lambda: self._begin(may_end_soon=True))

    def _begin(self, *, may_end_soon: bool) -> None:
        self._may_end_soon = may_end_soon
        self._lock, self._guard_lock = threading.RLock(), threading.RLock()
        self._writer = _BackgroundWriter(self._lose, self._tell_loss)
        self._lost = 0
        self._is_mid_line = False

    def write_line(self, line: str) -> None:
        stream = _unguarded(sys.stderr)
        if self._write_text(stream, line + "\n") and self._lost:
            self._tell_loss()

    def flush(self, seconds: float) -> None:
        """Waits for the backlog, but not for a reader that is stuck."""
        self._writer.flush(seconds)

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Gives the same safety to `warnings`, `logging` and all else that writes to stderr."""
        with self._guard_lock:
            if not self._guards:
                self._guard()
            self._guards += 1
        try:
            yield
        finally:
            with self._guard_lock:
                self._guards -= 1
                if not self._guards:
                    self._unguard.close()

    def _guard(self) -> None:
        real = sys.__stderr__
        if real is None or real is not sys.stderr:
            return  # The program has put something of its own there.
        # Here, because no thread can be started once the interpreter is exiting.
        self._writer.start()
        guarded = io.TextIOWrapper(
            _GuardedBuffer(real, self._write_bytes),
            encoding=real.encoding,
            errors="backslashreplace",
            line_buffering=True,
        )
        _replace_stream(real, guarded)
        self._unguard.callback(_replace_stream, guarded, real)
        self._unguard.callback(guarded.flush)

    def _at_exit(self) -> None:
        self._may_end_soon = True
        self.flush(_EXIT_SECONDS)

    def _write_text(self, stream: TextIO, text: str) -> bool:
        """Says whether it is known to be written."""
        try:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            data = text.encode(encoding, "backslashreplace")
            if stream is sys.__stderr__ or _has_reader(stream):
                return self._write_bytes(stream, data)
            stream.write(data.decode(encoding))
        except Exception:
            self._lose(b"\n")
            return False
        return True

    def _write_bytes(self, stream: TextIO, data: bytes) -> bool:
        """Goes around the stream's buffer: bytes left in it would make the exit code 120."""
        try:
            if _has_reader(stream):
                self._writer.put(stream, data)
                if self._may_end_soon:
                    self.flush(_EXIT_SECONDS)
                return False
            if self._is_mid_line:  # The disk filled up in the middle of a line.
                os.write(stream.fileno(), b"\n")
            while data:
                data = data[os.write(stream.fileno(), data) :]
                self._is_mid_line = bool(data)
        except Exception:
            self._lose(data)
            return False
        return True

    def _lose(self, data: bytes) -> None:
        with self._lock:
            self._lost += data.count(b"\n")

    def _tell_loss(self) -> None:
        with self._lock:
            lost, self._lost = self._lost, 0
        if not lost:
            return
        stream = _unguarded(sys.stderr)
        is_written = self._write_text(stream, self._describe_loss(lost) + "\n")
        if not (is_written or _has_reader(stream)):
            with self._lock:
                self._lost += lost - 1  # The notice itself was counted.


class _GuardedBuffer(io.RawIOBase):
    """The bytes side of a stand-in for `sys.stderr`. It hands all that it is given to `write`."""

    name = "<stderr>"

    def __init__(self, real: TextIO, write: Callable[[TextIO, bytes], object]) -> None:
        self.real = real
        self._write = write

    def write(self, data: Any) -> int:
        self._write(self.real, bytes(data))
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.real.fileno()

    def isatty(self) -> bool:
        return self.real.isatty()

    def close(self) -> None:
        """Stays open, because others go on writing to it."""


def _unguarded(stream: TextIO) -> TextIO:
    buffer = stream.buffer if type(stream) is io.TextIOWrapper else None
    return buffer.real if isinstance(buffer, _GuardedBuffer) else stream


def _has_reader(stream: TextIO) -> bool:
    """Whether it is a plain stream on a pipe, a socket or a terminal."""
    try:
        is_plain = type(stream) is io.TextIOWrapper
        return is_plain and not stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    except (OSError, ValueError):
        return False


def _replace_stream(old: TextIO, new: TextIO) -> None:
    """Also in the handlers of `logging`, which keep the stream that they were made with."""
    for logger in (logging.root, *logging.root.manager.loggerDict.copy().values()):
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
                handler.stream = new
    if sys.stderr is old:
        sys.stderr = new


class _BackgroundWriter:
    """Writes to a pipe, socket or terminal from a thread, so that no caller waits for its reader.

    Up to `MOST_BYTES` wait in a backlog. `on_lost` is given each piece that cannot be written.
    `on_caught_up` is called by the thread when a write has worked and nothing is left.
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
