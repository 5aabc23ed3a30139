"""Lets members fill their caches a few at a time, without letting a slow one hold up the rest."""

import contextlib
import time
from collections.abc import AsyncIterator

import anyio
from anyio.abc import TaskStatus

from reconcilekit.concurrency import background_tasks

_AT_ONCE = 4
_LOOK_SECONDS = 0.25
_LONGEST_TURN_SECONDS = 2.0
# With less of the time spent computing than this, there is room for another list.
_BUSY_SHARE = 0.25


class SyncTurns:
    """Hundreds of lists at once would each hold a page in memory, and slow every pass."""

    def __init__(self) -> None:
        self._turns = anyio.Semaphore(_AT_ONCE)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """A block that only waits for its server loses its turn, and goes on without one."""
        async with background_tasks() as tasks:
            await tasks.start(self._hold)
            yield

    async def _hold(self, *, task_status: TaskStatus[None]) -> None:
        async with self._turns:
            task_status.started()
            with anyio.move_on_after(_LONGEST_TURN_SECONDS):
                while True:
                    used = time.thread_time()
                    await anyio.sleep(_LOOK_SECONDS)
                    if time.thread_time() - used < _BUSY_SHARE * _LOOK_SECONDS:
                        return
