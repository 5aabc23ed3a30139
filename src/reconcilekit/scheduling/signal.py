"""Wakes tasks that wait for a change of state."""

from collections.abc import Callable

import anyio


class Signal:
    """Unlike an event it can fire many times, and firing costs nothing while nobody waits."""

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
