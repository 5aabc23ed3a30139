"""Turns a flood of like log lines into a few, and a count."""

import asyncio
from collections.abc import Callable, Hashable
from weakref import WeakKeyDictionary

import attrs

SUMMARY_SECONDS = 30.0


@attrs.define
class _Run:
    """Like lines with no quiet period between them."""

    summarise: Callable[[int], None]
    shown: int = 0
    left_out: int = 0


class Repeats:
    """Admits the first lines of a run, and has the rest counted in a summary for each period."""

    def __init__(self, *, in_full: int) -> None:
        self._in_full = in_full
        self._runs: dict[Hashable, _Run] = {}

    def admits(self, key: Hashable, summarise: Callable[[int], None]) -> bool:
        """Whether to log this line. The last one that is left out writes the summary."""
        if (run := self._runs.get(key)) is None:
            run = self._runs[key] = _Run(summarise)
            self._start_period(key)
        if run.shown < self._in_full:
            run.shown += 1
            return True
        run.summarise, run.left_out = summarise, run.left_out + 1
        return False

    def flush(self) -> None:
        for run in self._runs.values():
            _summarise(run)

    def _start_period(self, key: Hashable) -> None:
        asyncio.get_running_loop().call_later(SUMMARY_SECONDS, self._end_period, key)

    def _end_period(self, key: Hashable) -> None:
        if _summarise(self._runs[key]):
            self._start_period(key)
        else:
            del self._runs[key]


_BY_LOOP: WeakKeyDictionary[asyncio.AbstractEventLoop, Repeats] = WeakKeyDictionary()


def repeats_of_loop() -> Repeats:
    """For lines that have no one owner. Its timers are the running loop's."""
    return _BY_LOOP.setdefault(asyncio.get_running_loop(), Repeats(in_full=3))


def _summarise(run: _Run) -> bool:
    left_out, run.left_out = run.left_out, 0
    if left_out:
        run.summarise(left_out)
    return bool(left_out)
