"""The queue as users get it: `Scheduler`, and `Workqueue` for tasks to wait on."""

import random
import time
from collections.abc import Callable
from typing import Generic, Self

import anyio.lowlevel

from reconcilekit.concurrency import Notifier
from reconcilekit.model.checks import instance_of, not_negative, optional, whole
from reconcilekit.model.errors import SetupError
from reconcilekit.scheduling.fairness import Fairness, internals_of
from reconcilekit.scheduling.key_queue import Job, K
from reconcilekit.scheduling.policy import (
    Backoff,
    Cause,
    Debounce,
    Lane,
    LanePolicy,
    Outcome,
    Poll,
    Requeue,
)
from reconcilekit.scheduling.priority_queue import PriorityQueue

_OUTCOMES = (Requeue, Poll, Exception)


class Scheduler(Generic[K]):
    """Decides which key runs next. It is synchronous, does no I/O and knows no Kubernetes.

    A key is queued once and runs once at a time, and at most `workers` jobs are out at once.
    It is not thread-safe. Schedulers that share a `Fairness` must share a clock, and each
    must keep taking until it gets nothing: one's `take` may set jobs aside for another.
    """

    def __init__(
        self,
        *,
        workers: int,
        fairness: Fairness | None = None,
        lanes: LanePolicy | None = None,
        backoff: Backoff | None = None,
        debounce: Debounce | None = None,
        clock: Callable[[], float] = time.monotonic,
        rng: random.Random | None = None,
    ) -> None:
        check_options(workers, fairness, lanes, backoff, debounce)
        self._queue: PriorityQueue[K] = PriorityQueue(
            internals_of(fairness)[1],
            workers=workers,
            lanes=lanes,
            backoff=backoff,
            debounce=debounce,
            clock=clock,
            rng=rng,
        )

    def add(
        self,
        key: K,
        *,
        cause: Cause = Cause.EXTERNAL,
        lane: Lane = Lane.CHANGE,
        group: str | None = None,
        after: float = 0.0,
    ) -> None:
        """Asks for a run, `after` so many seconds. A second request can only bring it forward.

        In the `CHANGE` lane it is a new change: it cuts a backoff short, and ends the wait after a
        `TerminalError`. Without `group`, a known key stays in its group and a new one joins `""`.
        """
        if after != 0.0:
            not_negative("after", after)
        if type(lane) is not Lane or type(cause) is not Cause:
            instance_of(Lane)("lane", lane)
            instance_of(Cause)("cause", cause)
        if group is not None and not isinstance(group, str):
            raise SetupError(f"group must be a str, not {group!r}.")
        self._queue.add(key, cause, lane, group, after)

    def take(self) -> Job[K] | None:
        """Starts the next job, if there is one that may run now. Hand it back to `finish`."""
        return self._queue.take()

    def finish(self, job: Job[K], outcome: Outcome = None) -> None:
        """Ends a job with `None`, a `Requeue`, a `Poll` or the exception that it raised."""
        if outcome is not None and not isinstance(outcome, _OUTCOMES):
            raise TypeError(
                f"A job ends with None, rk.Requeue, rk.Poll or an exception, not {outcome!r}."
            )
        if job not in self._queue.arbiter.runs:
            raise ValueError(f"The job for {job.key!r} is not running. Finish each job once.")
        self._queue.finish(job, outcome)

    def forget(self, key: K) -> None:
        """Drops a key's waiting run, timer and backoff. If it is running, no run follows."""
        self._queue.forget(key)

    def next_due(self) -> float | None:
        """After `take` gave nothing: the clock time at which it may, with no `add` or `finish`."""
        return self._queue.next_due()

    def depth(self, lane: Lane | None = None) -> int:
        """How many keys are due and waiting, in one lane or in all."""
        keys = self._queue.key_queue
        keys.release_due(self._queue.clock())
        lanes = list(Lane) if lane is None else [lane]
        return sum(group.ready[at].size for group in keys.groups.values() for at in lanes)

    def close(self) -> None:
        """Drops all waiting work and accepts no more. Jobs that are out can still be finished."""
        self._queue.close()


def check_options(
    workers: int,
    fairness: Fairness | None,
    lanes: LanePolicy | None,
    backoff: Backoff | None,
    debounce: Debounce | None,
) -> None:
    whole(1)("workers", workers)
    optional(instance_of(Fairness))("fairness", fairness)
    optional(instance_of(LanePolicy))("lanes", lanes)
    optional(instance_of(Backoff))("backoff", backoff)
    optional(instance_of(Debounce))("debounce", debounce)
    if lanes and lanes.seats is not None and lanes.seats >= workers:
        raise SetupError(
            f"LanePolicy(seats={lanes.seats}) leaves none of the {workers} workers for other "
            "work. Keep fewer seats, or add workers."
        )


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
        self._changed = Notifier()
        self._queue.wake = self._changed.fire
        self._asked = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Job[K]:
        self._asked += 1
        if self._asked % _JOBS_BETWEEN_YIELDS == 0:
            await anyio.lowlevel.checkpoint()
        while not self._queue.is_closed:
            if job := self.take():
                return job
            due = self.next_due()
            await self._changed.wait(None if due is None else due - self._queue.clock())
        raise StopAsyncIteration
