"""Remembers the last few passes of each object for `why`, and logs them at the debug level."""

import logging
import struct
import time
from typing import NamedTuple

from reconcilekit.runtime.passes.deps import Request
from reconcilekit.runtime.passes.failures import describe_error
from reconcilekit.runtime.passes.lifecycle import ActivePass, Observer
from reconcilekit.scheduling.policy import Cause, Lane, Outcome, Requeue
from reconcilekit.telemetry.logs import get_logger

_OBJECTS_REMEMBERED = 10_000
_PASSES_REMEMBERED = 5
_ERROR_CHARACTERS = 300
# The numbers of a PastPass. Its result follows as text. As objects it takes three times the memory.
_PACKED = struct.Struct("=dffBB")
_CAUSES = tuple(Cause)
_CAUSE_NUMBERS = {cause: number for number, cause in enumerate(_CAUSES)}


class PastPass(NamedTuple):
    """A pass that has ended."""

    ended: float
    seconds: float
    waited: float
    cause: Cause
    lane: Lane
    result: str


class PassHistory(Observer):
    """The last passes of the objects that one controller has worked on most recently."""

    def __init__(self) -> None:
        self.passes = 0
        self._history: dict[Request, tuple[bytes, ...]] = {}
        self._logs_passes = get_logger().is_enabled_for(logging.DEBUG)

    def of(self, request: Request) -> list[PastPass]:
        """The newest first."""
        return [_unpacked(past) for past in self._history.get(request, ())]

    def pass_ended(self, active: ActivePass) -> None:
        now, began, history = time.monotonic(), active.began, self._history
        is_cancelled = active.scope.cancel_called
        self.passes += not is_cancelled
        for request, job in active.jobs.items():
            result = active.results.get(request)
            text = "cancelled" if is_cancelled else _in_words(result)
            if warning := active.warnings.get(request):
                text += f"; warning: {warning[:_ERROR_CHARACTERS]}"
            past = _PACKED.pack(
                now, now - began, began - job.due, _CAUSE_NUMBERS[job.cause], job.lane
            )
            history[request] = (past + text.encode(), *history.pop(request, ()))[
                :_PASSES_REMEMBERED
            ]
            if self._logs_passes and not (is_cancelled or isinstance(result, Exception)):
                active.log.debug("pass ended", result=repr(result), seconds=round(now - began, 3))
        if len(history) > _OBJECTS_REMEMBERED * 1.1:
            self._history = dict(list(history.items())[-_OBJECTS_REMEMBERED:])


def _in_words(outcome: Outcome) -> str:
    if outcome is None:
        return "settled"
    if isinstance(outcome, Exception):
        return f"failed: {describe_error(outcome)[:_ERROR_CHARACTERS]}"
    return "requeued" if isinstance(outcome, Requeue) else "polling"


def _unpacked(past: bytes) -> PastPass:
    ended, seconds, waited, cause, lane = _PACKED.unpack_from(past)
    result = past[_PACKED.size :].decode()
    return PastPass(ended, seconds, waited, _CAUSES[cause], Lane(lane), result)
