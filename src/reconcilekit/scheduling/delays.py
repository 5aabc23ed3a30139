"""How long work is held back: after a failure, in a runaway loop, and in a burst of changes."""

import random

import attrs

from reconcilekit.model.errors import SetupError
from reconcilekit.scheduling.checks import checked, positive
from reconcilekit.scheduling.lanes import LanePolicy

_FIRST_RUNAWAY_DELAY = 1.0
_RUNAWAY_DELAY_STEP = 0.01
_LONGEST_RUNAWAY_DELAY = 60.0


@attrs.frozen(kw_only=True)
class Backoff:
    """The wait after a failure doubles from `first` up to `cap` seconds, less up to a quarter."""

    first: float = checked(positive, 0.1)
    cap: float = checked(positive, 300.0)

    def __attrs_post_init__(self) -> None:
        if self.first > self.cap:
            raise SetupError(f"Backoff(first={self.first}) must not be above cap={self.cap}.")


def backoff_delay(backoff: Backoff, failures: int, rng: random.Random) -> float:
    doublings = min(failures - 1, 64)
    return min(backoff.first * 2.0**doublings, backoff.cap) * rng.uniform(0.75, 1)


def unfinished_delay(policy: LanePolicy, passes: int, *, asked: float = 0.0) -> float:
    """Passes that requeue at once or feed on their echoes raise no error, so only this slows them.

    It grows slowly, since long work in many steps looks the same, and that does end.
    """
    excess = passes - policy.background_after_passes
    if excess < 0 or asked >= _FIRST_RUNAWAY_DELAY:
        return asked
    return min(_FIRST_RUNAWAY_DELAY + excess * _RUNAWAY_DELAY_STEP, _LONGEST_RUNAWAY_DELAY)


@attrs.frozen(kw_only=True)
class Debounce:
    """Holds a changed key until it has been `quiet` for so many seconds, but at most `longest`.

    A change then waits at least `quiet`, unless its key was already waiting for a worker.
    """

    quiet: float = checked(positive)
    longest: float = checked(positive)

    def __attrs_post_init__(self) -> None:
        if self.quiet > self.longest:
            raise SetupError(
                f"Debounce(quiet={self.quiet}) must not be above longest={self.longest}."
            )
