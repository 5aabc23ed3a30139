"""Each object's passes, counted in shared memory, which costs the operator no system call."""

import asyncio
import contextlib
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path

_LOOK_SECONDS = 0.01


def number_of(name: str) -> int:
    return int(name.rpartition("-")[2])


class PassCounts:
    """One byte for each object, by the number that ends its name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("r+b") as file:
            self._counts = mmap.mmap(file.fileno(), 0)

    def note_pass(self, name: str) -> None:
        self._counts[number_of(name)] += 1

    def read(self) -> bytes:
        return self._counts[:]

    async def wait_first_pass(self) -> None:
        while not self.read().strip(b"\0"):
            await asyncio.sleep(_LOOK_SECONDS)

    async def wait_all_passed(self) -> None:
        while 0 in self.read():
            await asyncio.sleep(_LOOK_SECONDS)


@contextlib.contextmanager
def new_pass_counts(objects: int) -> Iterator[PassCounts]:
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(objects)
        yield PassCounts(Path(file.name))
