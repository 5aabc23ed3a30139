"""Divides the event loop's time between urgent passes, other passes, and all that is no pass.

asyncio runs every ready task in each turn of its loop, and a request takes many turns. So with
sixteen passes that compute, a probe would wait for all sixteen, many times over. Instead, passes
pause once they have had a slice of the loop, until everything else has come to rest.
"""

import math
from collections.abc import Sequence

import attrs

from reconcilekit.scheduling.policy import Lane

SLICE_SECONDS = 0.005
# The loop is at rest after this many short turns in a row. Accepting a connection takes six.
QUIET_TURNS = 8
_SHORT_TURN_SECONDS = 0.0002
# Passes that are not urgent pause for at most so many times their slice.
LONGEST_PAUSE = 9
# An urgent pass is expected back for so long after a step, with the answer to its request.
EXPECTED_SECONDS = 0.05
# Waiting for it leaves the loop idle. That may take this part of the others' time, up to a cap.
IDLE_SHARE = 0.1
MOST_IDLE_SECONDS = 0.25
_LOOK_SECONDS = 0.001
# A lane that has been passed over so many times is owed the next turn.
MOST_PASSED_OVER = 9

LONG_STEP_SECONDS = 0.1
_LONG_STEPS_FOR_A_WARNING = 3
_LONG_STEPS_SECONDS = 60.0
_WARNING_SECONDS = 600.0


@attrs.define
class _Slice:
    """The time that one class of passes has had without a break, and the pause that follows."""

    used: float = 0.0
    last_ran: float = -math.inf
    is_paused: bool = False
    yields_until: float = 0.0
    """When it stops waiting for watches and probes, which may never come to rest."""
    due: float = 0.0
    """When it stops waiting for urgent passes too."""


class LoopShare:
    """Says when steps of passes may run. It does no I/O, and is given the time."""

    def __init__(self) -> None:
        self.urgent_passes = 0
        """How many are running. Its owner counts them."""
        self._slices = self._rest, self._urgent = _Slice(), _Slice()
        self._quiet_turns = 0
        self._last_turn = -math.inf
        self._is_idling = False
        self._idle_allowed = MOST_IDLE_SECONDS

    def is_paused(self, is_urgent: bool) -> bool:
        return self._slices[is_urgent].is_paused

    def ran(self, is_urgent: bool, began: float, ended: float) -> bool:
        """Charges a step. Returns whether its class is now paused."""
        own, seconds = self._slices[is_urgent], ended - began
        # Time in which the class left the loop alone is paid back.
        own.used = max(0.0, own.used - (began - own.last_ran)) + seconds
        own.last_ran = ended
        if not is_urgent:
            self._idle_allowed = min(self._idle_allowed + seconds * IDLE_SHARE, MOST_IDLE_SECONDS)
        if own.used > SLICE_SECONDS:
            own.yields_until, own.due = ended + own.used, ended + own.used * LONGEST_PAUSE
            own.used, own.is_paused = 0.0, True
            self._quiet_turns, self._last_turn = 0, ended
        return own.is_paused

    def turned(self, now: float, *, urgent_waits: bool) -> float:
        """Call in each turn while a class is paused. Returns the seconds until the next call."""
        rest, urgent, gap = self._rest, self._urgent, now - self._last_turn
        self._last_turn = now
        if self._is_idling:
            self._idle_allowed -= gap
        elif gap < _SHORT_TURN_SECONDS:
            self._quiet_turns += 1
        else:
            self._quiet_turns = 0
        is_quiet, self._is_idling = self._quiet_turns >= QUIET_TURNS, False
        if is_quiet or now >= urgent.yields_until:
            urgent.is_paused = False
        if now >= rest.due:
            rest.is_paused = False
        elif rest.is_paused and (is_quiet or now >= rest.yields_until) and not urgent_waits:
            is_expected = self.urgent_passes > 0 and now < urgent.last_ran + EXPECTED_SECONDS
            self._is_idling = rest.is_paused = is_expected and self._idle_allowed > 0
        return _LOOK_SECONDS if self._is_idling and not urgent.is_paused else 0.0


@attrs.define
class LaneTurns:
    """Says whose step is next: the most urgent lane's, but each lower lane gets one turn in ten."""

    _passed_over: list[int] = attrs.Factory(lambda: [0] * len(Lane))

    def next_of(self, waiting: Sequence[Lane]) -> Lane:
        """`waiting` has the most urgent first."""
        chosen = waiting[0]
        for lane in waiting:
            self._passed_over[lane] += 1
            if self._passed_over[lane] > MOST_PASSED_OVER:
                chosen = lane
        self._passed_over[chosen] = 0
        return chosen


@attrs.define
class LongSteps:
    """Counts one controller's long steps. One alone may be the garbage collector or an import."""

    _count: int = 0
    _first: float = -math.inf
    _warned: float = -math.inf

    def is_due_a_warning(self, now: float) -> bool:
        """Notes one more."""
        if now > self._first + _LONG_STEPS_SECONDS:
            self._count, self._first = 0, now
        self._count += 1
        if self._count < _LONG_STEPS_FOR_A_WARNING or now < self._warned + _WARNING_SECONDS:
            return False
        self._warned = now
        return True
