"""The terms of scheduling: lanes, causes, results, delays and quotas."""

import contextvars
import enum
import random
from typing import TypeAlias

import attrs

from reconcilekit.model.checks import checked, not_negative, optional, positive, whole
from reconcilekit.model.errors import SetupError


class Lane(enum.IntEnum):
    """How urgent work is. The lowest value goes first."""

    CHANGE = 0
    """A live create, update or delete, and the passes that follow from it."""
    CATCH_UP = 1
    """Early retries, and what changed while nobody was looking."""
    BACKGROUND = 2
    """Initial lists, resyncs, polls, and work that keeps failing or never finishes."""

    def __str__(self) -> str:
        return self.name.lower()


current_lane = contextvars.ContextVar("current_lane", default=Lane.CHANGE)
"""The lane of the pass that the calling task belongs to. Outside a pass, work is urgent."""


class Cause(enum.StrEnum):
    """Why a pass runs. Causes merge, so correctness must never depend on this."""

    CREATE = enum.auto()
    UPDATE = enum.auto()
    DELETE = enum.auto()
    INITIAL = enum.auto()
    """Found at start-up or in a takeover, even if it was created a moment before."""
    RESYNC = enum.auto()
    CHILD = enum.auto()
    """Something that the object owns changed."""
    WATCH = enum.auto()
    """Something that a `Watch` maps to the object changed."""
    EXTERNAL = enum.auto()
    """The key was enqueued by hand."""
    REQUEUE = enum.auto()
    POLL = enum.auto()
    RETRY = enum.auto()


@attrs.frozen(kw_only=True)
class LanePolicy:
    """How the lanes divide the workers, and how soon urgency wears off."""

    lower_share: float = checked(positive, 0.1)
    """The share of worker time that each waiting lower lane is sure to get."""
    seats: int | None = checked(optional(whole(0)), None)
    """Workers kept free for changes. By default one in 16, at least one, none below 4 workers."""
    background_after_failures: int = checked(whole(1), 5)
    catch_up_after_passes: int = checked(whole(1), 10)
    background_after_passes: int = checked(whole(1), 100)

    def __attrs_post_init__(self) -> None:
        if self.lower_share > 1 / 3:
            raise SetupError(
                f"LanePolicy(lower_share={self.lower_share}) would give the lower lanes more "
                "than changes get. Use 1/3 or less."
            )
        if self.catch_up_after_passes > self.background_after_passes:
            raise SetupError(
                "LanePolicy(catch_up_after_passes=) must not be above background_after_passes."
            )


@attrs.frozen(kw_only=True)
class Requeue:
    """Not finished. The next pass, `after` seconds from now, keeps this one's lane and place."""

    after: float = checked(not_negative, 0.0)


@attrs.frozen(kw_only=True)
class Poll:
    """Settled. Look again in the background lane, `after` seconds from now plus some jitter."""

    after: float = checked(positive)
    jitter: float = checked(not_negative, 0.1)
    """The most that is added, as a part of `after`. With 0 it is due on time, as for a schedule."""


class TerminalError(Exception):
    """Retrying cannot help: wait until the object, or something it owns or watches, changes."""


class TransientError(Exception):
    """An expected failure whose message says it all: retried, and logged without a traceback."""


Result: TypeAlias = Requeue | Poll
"""What a pass may return, besides `None` for settled."""
Outcome: TypeAlias = Result | Exception | None
"""How one object's pass ended: what it returned, or the exception that it raised."""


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


# A gateway's Retry-After can be hours, long after the server is back.
LONGEST_RETRY_AFTER = 120.0


def retry_after(error: Exception) -> float:
    """The seconds that an error asks its retry to wait, as `ApiError.retry_after` does, or 0."""
    asked = vars(error).get("retry_after")  # A property of a user's class could raise.
    return min(asked, LONGEST_RETRY_AFTER) if isinstance(asked, int | float) and asked > 0 else 0.0


def after_unfinished(
    policy: LanePolicy, lane: Lane, earlier: int, asked: float
) -> tuple[Lane, float, int]:
    """The lane, the delay and the count of unfinished passes, after one more than `earlier`.

    Passes that requeue at once or feed on their echoes raise no error, so only this slows them.
    The delay grows slowly, since long work in many steps looks the same, and that does end.
    """
    passes = earlier + 1
    excess = passes - policy.background_after_passes
    if passes >= policy.catch_up_after_passes:
        lane = Lane.BACKGROUND if excess >= 0 else max(lane, Lane.CATCH_UP)
    if excess < 0 or asked >= _FIRST_RUNAWAY_DELAY:
        return lane, asked, passes
    delay = min(_FIRST_RUNAWAY_DELAY + excess * _RUNAWAY_DELAY_STEP, _LONGEST_RUNAWAY_DELAY)
    return lane, delay, passes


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


@attrs.frozen(kw_only=True)
class Quota:
    """What one group may use. Work past a limit is deferred, never dropped."""

    weight: float = checked(positive, 1.0)
    """Its share of worker time, against the weights of the other groups that are waiting."""
    max_workers: int | None = checked(optional(whole(1)), None)
    """The most passes at once. From 4 up, some are kept as seats for the group's changes."""
    rate: float | None = checked(optional(positive), None)
    """The most passes started in a second."""
    burst: int = checked(whole(1), 1)
    """How many passes may start at once after a rest, in spite of `rate`."""
