"""How a pass can fail, how that is worded, and what is remembered of it."""

import attrs

from reconcilekit.api.errors import (
    AlreadyExists,
    ApiError,
    ClusterUnavailable,
    Conflict,
    Forbidden,
    Throttled,
)
from reconcilekit.model.errors import DecodeError, text_of
from reconcilekit.model.key import Key
from reconcilekit.runtime.passes.deps import Request
from reconcilekit.scheduling.policy import Outcome, Requeue, TerminalError, TransientError
from reconcilekit.telemetry.logs import Logger

CONFLICTS_THAT_FAIL = 10
CONNECTING = "Connecting"
_CONNECTING_SECONDS = 5.0


class PassTimeout(TimeoutError):
    """A pass ran past its controller's timeout."""


class UnattributedError(Exception):
    """A terminal error that any of a call's objects may have caused, so it halts none of them."""


class ChildTerminating(Exception):
    """Ends a pass that waits for a child to go, so that it can be made anew. It is no failure."""

    def __init__(self, message: str, owner: Key) -> None:
        super().__init__(message)
        self.owner = owner


@attrs.define
class Failure:
    """What is remembered of an object whose last pass did not succeed."""

    error: str | None = None
    conflicts: int = 0
    """Write conflicts in a row. A change to the object does not reset that."""


class Failures(dict[tuple[Request, Request], Failure]):
    """One controller's failures, by the subject of the pass and the object that failed in it.

    The two are the same, except in a batch.
    """

    def requeue_on_conflict(self, subject: Request, request: Request, outcome: Outcome) -> Outcome:
        """Turns a write conflict into a quick requeue, until there have been too many."""
        if isinstance(outcome, ClusterUnavailable) and outcome.reason == CONNECTING:
            return Requeue(after=_CONNECTING_SECONDS)  # No failure yet. It is woken sooner.
        if not _is_write_conflict(outcome):
            if known := self.get((subject, request)):
                known.conflicts = 0
            return outcome
        failure = self.setdefault((subject, request), Failure())
        failure.conflicts += 1
        if failure.conflicts >= CONFLICTS_THAT_FAIL:
            return outcome
        return Requeue(after=0.01 * 2 ** (failure.conflicts - 1))

    def set_error(self, subject: Request, request: Request, error: str | None) -> bool:
        """Returns whether that is news."""
        failure = self.setdefault((subject, request), Failure())
        is_news, failure.error = failure.error != error, error
        if error is None and not failure.conflicts:
            del self[subject, request]
        return is_news

    def errors(self) -> dict[Request, str]:
        """A request without a name stands for the batch that it is in."""
        return {
            request if request.key.name else subject: failure.error
            for (subject, request), failure in self.items()
            if failure.error is not None
        }


def log_failure(
    log: Logger, event: str, error: Exception, retry_in: float | None, *, is_stuck: bool = False
) -> None:
    """`is_stuck` says that a deletion waits for this pass to succeed."""
    # A namespace that is being deleted refuses new children until their owners have gone too.
    is_routine = isinstance(error, Forbidden) and _has_cause(error, "NamespaceTerminating")
    write = log.info if is_routine and not is_stuck else log.error
    # One refusal or outage can fail thousands of passes, and the connection has logged it.
    is_summarised = isinstance(error, Throttled) and error.status == 429
    is_summarised |= isinstance(error, ClusterUnavailable) and error.reason == "Down"
    (log.debug if is_summarised and not is_stuck else write)(
        event,
        error=describe_error(error),
        retry="after a change" if retry_in is None else f"in {retry_in:.1f} s",
        exc_info=None if is_expected(error) else error,
    )


def is_expected(error: Exception) -> bool:
    """Whether its message says it all, so that a traceback would add only noise."""
    return isinstance(
        error,
        ApiError | TerminalError | TransientError | UnattributedError | PassTimeout | DecodeError,
    )


def describe_error(error: Exception) -> str:
    text = text_of(error)
    return text if is_expected(error) else f"{type(error).__name__}: {text}"


def _is_write_conflict(outcome: Outcome) -> bool:
    """Somebody else wrote first. That is an unfinished pass, not a failed one."""
    return (
        isinstance(outcome, Conflict)
        and not isinstance(outcome, AlreadyExists)
        and not _has_cause(outcome, "FieldManagerConflict")
    )


def _has_cause(error: ApiError, cause: str) -> bool:
    causes = getattr(error, "causes", ())  # A user's subclass may have set none.
    return isinstance(causes, tuple | list) and cause in causes
