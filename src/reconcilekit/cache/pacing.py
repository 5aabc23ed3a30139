"""Walks many objects without keeping the event loop from its other work."""

import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

import anyio.lowlevel

T = TypeVar("T")

# A request takes some ten turns of the loop, and each may wait this long for a walk.
TURN_SECONDS = 0.005
ITEMS_BETWEEN_LOOKS = 16


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Goes by the clock, because an item may cost a call of a user's index or mapping.

    Other tasks run meanwhile, so `items` must be something that they do not change.
    """
    turn_ends = time.monotonic() + TURN_SECONDS
    for count, item in enumerate(items, 1):
        yield item
        if count % ITEMS_BETWEEN_LOOKS == 0 and time.monotonic() >= turn_ends:
            await anyio.lowlevel.checkpoint()
            turn_ends = time.monotonic() + TURN_SECONDS
