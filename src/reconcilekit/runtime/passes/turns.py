"""Makes the tasks of one Manager wait for the event loop, as a `LoopShare` decides."""

import asyncio
import collections
import time
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from reconcilekit.scheduling.loop_share import LONG_STEP_SECONDS, LoopShare

_Line = dict[str, collections.deque["asyncio.Future[None]"]]


class Turns:
    """The tasks that wait for the event loop. The urgent go first, and groups take turns."""

    def __init__(self) -> None:
        self.share = LoopShare()
        self._loop = asyncio.get_running_loop()
        self._lines: tuple[_Line, _Line] = {}, {}
        self._next_look: asyncio.Handle | None = None

    def of(
        self, group: str, is_urgent: bool, on_long_step: Callable[[float], None] | None = None
    ) -> "TaskTurns":
        """For one task, which calls `end` on it."""
        self.share.urgent_passes += is_urgent
        return TaskTurns(self, group, is_urgent, on_long_step)

    def join(self, group: str, is_urgent: bool) -> "asyncio.Future[None]":
        turn = self._loop.create_future()
        self._lines[is_urgent].setdefault(group, collections.deque()).append(turn)
        return turn

    def look_soon(self) -> None:
        if self._next_look:
            self._next_look.cancel()
        self._next_look = self._loop.call_soon(self._look)

    def _look(self) -> None:
        """Lets out one task in a turn of the loop, since its step may use up the slice."""
        share, (rest, urgent) = self.share, self._lines
        wait = share.turned(time.monotonic(), urgent_waits=bool(urgent))
        # While urgent ones wait, the rest are paused unless their turn is overdue.
        if rest and not share.is_paused(False):
            _release_next(rest)
        elif urgent and not share.is_paused(True):
            _release_next(urgent)
        if wait:
            self._next_look = self._loop.call_later(wait, self._look)
        elif rest or urgent or share.is_paused(False) or share.is_paused(True):
            self._next_look = self._loop.call_soon(self._look)
        else:
            self._next_look = None


def _release_next(line: _Line) -> None:
    group = next(iter(line))
    waiting = line.pop(group)
    turn = waiting.popleft()
    if waiting:
        line[group] = waiting
    if not turn.cancelled():
        turn.set_result(None)


@attrs.define(eq=False, weakref_slot=False)
class TaskTurns:
    """One task's use of the event loop."""

    _turns: Turns
    _group: str
    _is_urgent: bool
    _on_long_step: Callable[[float], None] | None

    def wait(self) -> Iterable[Any]:
        """What to `yield from` before a step."""
        if self._turns.share.is_paused(self._is_urgent):
            return self._turns.join(self._group, self._is_urgent)
        return ()

    def ran(self, began: float) -> None:
        ended = time.monotonic()
        if self._turns.share.ran(self._is_urgent, began, ended):
            self._turns.look_soon()
        if ended - began >= LONG_STEP_SECONDS and self._on_long_step:
            self._on_long_step(ended - began)

    def end(self) -> None:
        self._turns.share.urgent_passes -= self._is_urgent
