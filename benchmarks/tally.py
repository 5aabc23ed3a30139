"""Each object's passes, counted in shared memory, which costs the operator no system call."""

import mmap
from pathlib import Path


def number_of(name: str) -> int:
    return int(name.rpartition("-")[2])


class Tally:
    """One byte for each object, by the number that ends its name."""

    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            self._counts = mmap.mmap(file.fileno(), 0)

    def note_pass(self, name: str) -> None:
        self._counts[number_of(name)] += 1

    def read(self) -> bytes:
        return self._counts[:]
