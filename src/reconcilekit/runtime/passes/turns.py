"""Makes the tasks of one Manager wait for the event loop, as a `LoopShare` decides."""

import asyncio
import collections
import time
from collections.abc import Generator, Iterable
from typing import Any

import anyio
import attrs

from reconcilekit.scheduling.loop_share import LaneTurns, LoopShare
from reconcilekit.scheduling.policy import Lane

_Line = dict[str, collections.deque["asyncio.Future[None]"]]


class Turns:
    """The tasks that wait for the event loop.

    The urgent go first, and then the others by their lane. In each line, groups take turns.
    """

    def __init__(self) -> None:
        self.share = LoopShare()
        self._loop = asyncio.get_running_loop()
        self._urgent: _Line = {}
        self._lines: dict[Lane, _Line] = {lane: {} for lane in Lane}
        self._lane_turns = LaneTurns()
        self._next_look: asyncio.Handle | None = None

    def of(self, group: str, is_urgent: bool, lane: Lane) -> "TaskTurns":
        """For one task, which calls `end` on it."""
        self.share.urgent_passes += is_urgent
        return TaskTurns(self, self._urgent if is_urgent else self._lines[lane], group, is_urgent)

    def look_soon(self) -> None:
        if self._next_look:
            self._next_look.cancel()
        self._next_look = self._loop.call_soon(self._look)

    def _look(self) -> None:
        """Lets out one task in a turn of the loop, since its step may use up the slice."""
        share, urgent = self.share, self._urgent
        wait = share.turned(time.monotonic(), urgent_waits=bool(urgent))
        # While urgent ones wait, the rest are paused unless their turn is overdue.
        if not share.is_paused(False) and any(self._lines.values()):
            waiting = [lane for lane, line in self._lines.items() if line]
            _release_next(self._lines[self._lane_turns.next_of(waiting)])
        elif urgent and not share.is_paused(True):
            _release_next(urgent)
        is_paused = share.is_paused(False) or share.is_paused(True)
        if wait:
            self._next_look = self._loop.call_later(wait, self._look)
        elif urgent or is_paused or any(self._lines.values()):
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
    """The turns of a task that shares the loop with others."""

    _turns: Turns
    _line: _Line
    _group: str
    _is_urgent: bool

    def wait(self) -> Iterable[Any]:
        """What to `yield from` before a step."""
        return self._in_line() if self._turns.share.is_paused(self._is_urgent) else ()

    def ran(self, began: float, ended: float) -> None:
        if self._turns.share.ran(self._is_urgent, began, ended):
            self._turns.look_soon()

    def end(self) -> None:
        self._turns.share.urgent_passes -= self._is_urgent

    def _in_line(self) -> Generator[Any, None, None]:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._line.setdefault(self._group, collections.deque()).append(turn)
        # The task's own wait is over. Cancelling it now would lose the item or lock that it got.
        with anyio.CancelScope(shield=True):
            yield from turn
