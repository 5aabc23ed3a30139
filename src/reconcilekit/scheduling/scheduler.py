"""The scheduler: lanes, fair shares and quotas behind add, take and finish."""

import math
import random
import time
from collections.abc import Callable
from typing import Any, Generic

from reconcilekit.model.errors import SetupError
from reconcilekit.scheduling.agenda import Agenda, Job, K
from reconcilekit.scheduling.checks import instance_of, not_negative, optional, whole
from reconcilekit.scheduling.delays import Backoff, Debounce
from reconcilekit.scheduling.fairness import Fairness
from reconcilekit.scheduling.lanes import Cause, Lane, LanePolicy
from reconcilekit.scheduling.pool import Pool, Tenant
from reconcilekit.scheduling.results import Outcome, Poll, Requeue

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
        lanes = lanes or LanePolicy()
        self._budget = budget = (fairness or Fairness())._budget
        if budget.pools and budget.clock != clock:
            raise SetupError("Schedulers that share a Fairness must be given the same clock.")
        self._clock = budget.clock = clock
        self._pool = pool = Pool(budget, workers, lanes)
        self._agenda: Agenda[K] = Agenda(
            lambda name: Tenant(name, pool),
            lanes,
            backoff or Backoff(),
            debounce,
            rng or random.Random(),
        )
        pool.agenda = self._agenda
        budget.pools.append(pool)
        self._closed = False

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
        if not self._closed:
            self._agenda.add(key, cause, lane, group, after, self._clock())
            self._pool.wake()

    def take(self) -> Job[K] | None:
        """Starts the next job, if there is one that may run now. Hand it back to `finish`."""
        return None if self._closed else self._budget.take(self._pool, self._clock())

    def finish(self, job: Job[K], outcome: Outcome = None) -> None:
        """Ends a job with `None`, a `Requeue`, a `Poll` or the exception that it raised."""
        if outcome is not None and not isinstance(outcome, _OUTCOMES):
            raise TypeError(
                f"A job ends with None, rk.Requeue, rk.Poll or an exception, not {outcome!r}."
            )
        if job not in self._budget.runs:
            raise ValueError(f"The job for {job.key!r} is not running. Finish each job once.")
        self._budget.finish(job, outcome, self._clock())

    def forget(self, key: K) -> None:
        """Drops a key's waiting run, timer and backoff. If it is running, no run follows."""
        self._agenda.forget(key, self._clock())
        for job in [job for job in self._pool.granted if job.key == key]:
            self._pool.granted.remove(job)
            self.finish(job)
        self._pool.wake()

    def next_due(self) -> float | None:
        """After `take` gave nothing: the clock time at which it may, with no `add` or `finish`."""
        due = min(self._agenda.next_due(), self._budget.next_due(self._pool))
        return None if due == math.inf else due

    def depth(self, lane: Lane | None = None) -> int:
        """How many keys are due and waiting, in one lane or in all."""
        now = self._clock()
        self._agenda.release_due(now)
        lanes = list(Lane) if lane is None else [lane]
        return sum(group.ready[at].size for group in self._agenda.groups.values() for at in lanes)

    def close(self) -> None:
        """Drops all waiting work and accepts no more. Jobs that are out can still be finished."""
        if self._closed:
            return
        self._closed = True
        for key in list(self._agenda.items):
            self.forget(key)
        self._budget.pools.remove(self._pool)
        self._pool.wake()

    def _add_echo(self, key: K, cause: Cause, origin: Job[Any], group: str | None) -> None:
        if not self._closed:
            self._agenda.add_echo(key, cause, origin, group, self._clock())
            self._pool.wake()

    def _regroup(self, key: K, group: str) -> None:
        self._agenda.regroup(key, group, self._clock())
        self._pool.wake()

    def _seconds_until(self, key: K) -> float | None:
        return self._agenda.seconds_until(key, self._clock())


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
