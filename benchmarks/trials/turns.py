"""Turns on the machine, so that one trial's work does not slow what another measures."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Turn:
    """One trial's claim on the machine. Its deadline stands still while it waits in line."""

    def __init__(self, machine: asyncio.Semaphore, deadline: asyncio.Timeout) -> None:
        self._machine = machine
        self._deadline = deadline
        self._is_held = False

    async def take(self) -> None:
        now, due = asyncio.get_running_loop().time, self._deadline.when()
        assert due is not None
        left = due - now()
        self._deadline.reschedule(None)
        await self._machine.acquire()
        self._is_held = True
        self._deadline.reschedule(now() + left)

    def give_up(self) -> None:
        """From here on, the trial may do nothing but wait for sleeping passes."""
        if self._is_held:
            self._is_held = False
            self._machine.release()

    async def let_others_go(self) -> None:
        self.give_up()
        await self.take()


@contextlib.asynccontextmanager
async def turn_on(machine: asyncio.Semaphore, *, timeout: float) -> AsyncIterator[Turn]:
    async with asyncio.timeout(timeout) as deadline:
        turn = Turn(machine, deadline)
        try:
            await turn.take()
            yield turn
        finally:
            turn.give_up()
