"""Task groups and cancel scopes, as this library uses them."""

import contextlib
import functools
from collections.abc import AsyncIterator

import anyio
from anyio.abc import TaskGroup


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
    """For scopes on the hot path: `anyio.CancelScope()` looks up its backend each time."""
    return type(anyio.CancelScope())
