"""Lets members fill their caches a few at a time, without letting a slow one hold up the rest."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable

import anyio
from anyio.abc import TaskStatus
from yarl import URL

from reconcilekit.concurrency import background_tasks

_AT_ONCE = 4
_LOOK_SECONDS = 0.25
_LONGEST_TURN_SECONDS = 2.0
# With less of the time spent computing than this, there is room for another list.
_BUSY_SHARE = 0.25
AT_ONCE_AT_AN_ADDRESS = 4
_LONGEST_TURN_AT_AN_ADDRESS_SECONDS = 60.0


class SyncTurns:
    """Hundreds of lists at once would each hold a page in memory, and slow every pass."""

    def __init__(self) -> None:
        self._turns = anyio.Semaphore(_AT_ONCE)
        self._by_address = weakref.WeakValueDictionary[URL, asyncio.Semaphore]()

    @contextlib.asynccontextmanager
    async def turn(
        self, server: str, until_down: Callable[[], Awaitable[object]]
    ) -> AsyncIterator[None]:
        """A block that loses its turn goes on without one."""
        async with background_tasks() as tasks:
            await tasks.start(self._hold_at_address, URL(server).origin(), until_down)
            await tasks.start(self._hold_while_computing)
            yield

    async def _hold_at_address(
        self,
        address: URL,
        until_down: Callable[[], Awaitable[object]],
        *,
        task_status: TaskStatus[None],
    ) -> None:
        """Members can share a server or a gateway. When that is slow, more lists make it slower."""
        async with self._by_address.setdefault(address, asyncio.Semaphore(AT_ONCE_AT_AN_ADDRESS)):
            task_status.started()
            with anyio.move_on_after(_LONGEST_TURN_AT_AN_ADDRESS_SECONDS):
                await until_down()

    async def _hold_while_computing(self, *, task_status: TaskStatus[None]) -> None:
        async with self._turns:
            task_status.started()
            with anyio.move_on_after(_LONGEST_TURN_SECONDS):
                while True:
                    used = time.thread_time()
                    await anyio.sleep(_LOOK_SECONDS)
                    if time.thread_time() - used < _BUSY_SHARE * _LOOK_SECONDS:
                        return
