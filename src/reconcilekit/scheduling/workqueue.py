"""A scheduler that tasks can wait on."""

from typing import Self

import anyio.lowlevel

from reconcilekit.scheduling.agenda import Job, K
from reconcilekit.scheduling.delays import Backoff, Debounce
from reconcilekit.scheduling.fairness import Fairness
from reconcilekit.scheduling.lanes import LanePolicy
from reconcilekit.scheduling.scheduler import Scheduler
from reconcilekit.scheduling.signal import Signal

# A consumer that never awaits still lets other tasks run, after this many jobs.
_JOBS_BETWEEN_YIELDS = 64


class Workqueue(Scheduler[K]):
    """A `Scheduler` on the real clock, whose jobs are taken with `async for job in queue`.

    Any number of tasks may iterate. All of them stop when the queue is closed.
    """

    def __init__(
        self,
        *,
        workers: int,
        fairness: Fairness | None = None,
        lanes: LanePolicy | None = None,
        backoff: Backoff | None = None,
        debounce: Debounce | None = None,
    ) -> None:
        super().__init__(
            workers=workers, fairness=fairness, lanes=lanes, backoff=backoff, debounce=debounce
        )
        self._changed = Signal()
        self._pool.wake = self._changed.fire
        self._asked = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Job[K]:
        self._asked += 1
        if self._asked % _JOBS_BETWEEN_YIELDS == 0:
            await anyio.lowlevel.checkpoint()
        while not self._closed:
            if job := self.take():
                return job
            due = self.next_due()
            await self._changed.wait(None if due is None else due - self._clock())
        raise StopAsyncIteration
