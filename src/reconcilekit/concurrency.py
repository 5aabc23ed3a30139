"""Small tools for tasks that share one event loop."""

import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup


class Notifier:
    """Wakes all tasks that wait on it, any number of times. Firing is free while nobody waits."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def fire(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self, timeout: float | None = None) -> None:
        if self._event is None:
            self._event = anyio.Event()
        if timeout is None:
            await self._event.wait()
        else:
            with anyio.move_on_after(timeout):
                await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()


@contextlib.asynccontextmanager
async def background_tasks(*, wait: bool = False) -> AsyncIterator[TaskGroup]:
    """Cancels its tasks when the block ends, or waits for them. A lone exception comes out bare."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
            if not wait:
                tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    else:
        return
    raise error


@functools.cache
def scope_class() -> type[anyio.CancelScope]:
    """The class of cancel scopes, for hot paths: `anyio.CancelScope()` looks it up each time."""
    return type(anyio.CancelScope())


T = TypeVar("T")

# How long `paced` holds the event loop. A request needs some ten turns, and each may wait so long.
TURN_SECONDS = 0.005
ITEMS_BETWEEN_LOOKS = 16


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Yields the items, and lets other tasks run every few milliseconds.

    It goes by the clock, because an item may cost a call of a user's index or mapping. `items` must
    be something that the other tasks do not change.
    """
    turn_ends = time.monotonic() + TURN_SECONDS
    for count, item in enumerate(items, 1):
        yield item
        if count % ITEMS_BETWEEN_LOOKS == 0 and time.monotonic() >= turn_ends:
            await anyio.lowlevel.checkpoint()
            turn_ends = time.monotonic() + TURN_SECONDS
