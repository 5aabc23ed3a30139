"""Control planes that one test after another borrows, since each takes seconds to start."""

import contextlib
from collections.abc import AsyncIterator

from reconcilekit.testing.control_plane import ControlPlane, another_like


class PlanePool:
    """Starts a plane, with the options of `model`, only when all that it has are lent out."""

    def __init__(self, model: ControlPlane) -> None:
        self._model = model
        self._idle: list[ControlPlane] = []
        self._running = contextlib.ExitStack()

    @contextlib.asynccontextmanager
    async def borrow(self) -> AsyncIterator[ControlPlane]:
        plane = self._idle.pop() if self._idle else await self._start()
        try:
            yield plane
        finally:
            self._idle.append(plane)

    def close(self) -> None:
        self._running.close()

    async def _start(self) -> ControlPlane:
        # It outlasts this test's event loop, which it needs only to start.
        return self._running.push(await another_like(self._model).__aenter__())
