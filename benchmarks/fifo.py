"""The baseline: reconcilekit's own queue, reduced to one line for everything."""

from typing import Any

from reconcilekit import Cause, Job, Key, Lane, LanePolicy, Scheduler
from reconcilekit.scheduling.results import Outcome

# Nothing is demoted from the lowest lane, so retries and polls stay in the same line.
ONLY_LANE = Lane.BACKGROUND
_ONLY_GROUP = ""


class FifoQueue(Scheduler[Key]):
    def __init__(self, *, workers: int, **_: object) -> None:
        super().__init__(workers=workers, lanes=LanePolicy(seats=0))

    def add(self, key: Key, *, cause: Cause = Cause.EXTERNAL, after: float = 0.0, **_: Any) -> None:
        super().add(key, cause=cause, lane=ONLY_LANE, group=_ONLY_GROUP, after=after)

    def finish(self, job: Job[Key], outcome: Outcome = None) -> None:
        job._place = 0  # With no place to keep, a requeue goes to the back.
        super().finish(job, outcome)

    def _add_echo(self, key: Key, cause: Cause, origin: Job[Any], group: str | None) -> None:
        self.add(key, cause=cause)
