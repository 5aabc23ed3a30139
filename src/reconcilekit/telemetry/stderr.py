"""Writes to stderr without raising or hanging, whatever has become of it."""

import atexit
import contextlib
import io
import logging
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from reconcilekit.telemetry.backlog import Backlog

_EXIT_SECONDS = 5.0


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
        self._backlog = Backlog(self._lose, self._tell_loss)
        self._lost = 0
        self._is_mid_line = False

    def write_line(self, line: str) -> None:
        stream = _unguarded(sys.stderr)
        if self._write_text(stream, line + "\n") and self._lost:
            self._tell_loss()

    def flush(self, seconds: float) -> None:
        """Waits for the backlog, but not for a reader that is stuck."""
        self._backlog.flush(seconds)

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
        self._backlog.start()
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
                self._backlog.put(stream, data)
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
