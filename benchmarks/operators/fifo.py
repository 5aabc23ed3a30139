"""The baseline: reconcilekit's own queue, reduced to one line for everything."""

import os
import sys
from typing import Any

import attrs

from reconcilekit import Cause, Lane, LanePolicy, Manager
from reconcilekit.runtime.manager import spec_of
from reconcilekit.scheduling.key_queue import ActiveJob
from reconcilekit.scheduling.policy import Outcome
from reconcilekit.scheduling.priority_queue import Arbiter, PriorityQueue

# Nothing is demoted from the lowest lane, so retries and polls stay in the same line.
ONLY_LANE = Lane.BACKGROUND
_ONLY_GROUP = ""


class FifoQueue(PriorityQueue[Any]):
    """A queue with one lane, one group, no seats and no quotas."""

    def __init__(self, _: object = None, *, workers: int, **__: object) -> None:
        super().__init__(Arbiter(), workers=workers, lanes=LanePolicy(seats=0))

    def add(
        self, key: Any, cause: Cause, lane: Lane, group: str | None, after: float, *_: bool
    ) -> None:
        super().add(key, cause, ONLY_LANE, _ONLY_GROUP, after)

    def add_echo(
        self, key: Any, cause: Cause, origin: ActiveJob[Any], group: str | None, *_: bool
    ) -> None:
        self.add(key, cause, ONLY_LANE, group, 0.0)

    def finish(self, job: ActiveJob[Any], outcome: Outcome = None) -> None:
        job.sequence = 0  # With no turn to keep, a requeue goes to the back.
        super().finish(job, outcome)


def require_fifo(lane: Lane) -> None:
    """Ends the process if a pass is in another lane, since the baseline would then be none."""
    if lane is not ONLY_LANE:
        print("The runtime does not use FifoQueue. Mend its substitution.", file=sys.stderr)
        os._exit(1)


def use_fifo(manager: Manager) -> None:
    """Gives that queue to the controllers that have been added."""
    controllers = spec_of(manager).controllers
    controllers[:] = [attrs.evolve(one, new_queue=FifoQueue) for one in controllers]
