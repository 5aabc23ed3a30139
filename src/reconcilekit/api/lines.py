"""Splits a byte stream into lines. Does no I/O."""

# etcd stores objects of up to 1.5 MiB by default, and JSON escapes can make text six times longer.
MAX_LINE_BYTES = 32 * 1024 * 1024


class LineTooLong(ValueError):
    """A line passed the limit. The stream cannot be read any further."""


class LineSplitter:
    """Looks at each byte once, however the stream is cut into chunks."""

    def __init__(self, *, limit: int = MAX_LINE_BYTES) -> None:
        self._limit = limit
        self._unfinished = bytearray()

    @property
    def is_mid_line(self) -> bool:
        return bool(self._unfinished)

    def feed(self, chunk: bytes) -> list[bytes]:
        """The lines that `chunk` completes, without their ends. Empty ones are left out."""
        *lines, rest = chunk.split(b"\n")
        if lines and self._unfinished:
            lines[0] = b"".join((self._unfinished, lines[0]))
            self._unfinished.clear()
        self._unfinished += rest
        if max(map(len, (self._unfinished, *lines))) > self._limit:
            raise LineTooLong(f"a line is longer than {self._limit} bytes")
        return [line for line in lines if line]
