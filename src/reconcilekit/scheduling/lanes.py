"""Why work exists, how urgent it is, and how urgency wears off."""

import enum

import attrs

from reconcilekit.model.errors import SetupError
from reconcilekit.scheduling.checks import checked, optional, positive, whole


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


def default_seats(workers: int) -> int:
    return 0 if workers < 4 else max(1, workers // 16)


def lane_after_failures(policy: LanePolicy, lane: Lane, failures: int) -> Lane:
    if failures >= policy.background_after_failures:
        return Lane.BACKGROUND
    return max(lane, Lane.CATCH_UP)


def lane_after_unfinished(policy: LanePolicy, lane: Lane, passes: int) -> Lane:
    if passes >= policy.background_after_passes:
        return Lane.BACKGROUND
    return max(lane, Lane.CATCH_UP) if passes >= policy.catch_up_after_passes else lane
