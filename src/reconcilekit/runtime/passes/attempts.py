"""Calls a user's code so that, however it ends, only its own object is affected."""

import asyncio
import math
import reprlib
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

import anyio

from reconcilekit.api.errors import (
    AlreadyExists,
    ApiError,
    Conflict,
    Forbidden,
    KindNotServed,
    NotFound,
)
from reconcilekit.cache.entry import Entry
from reconcilekit.model.errors import DecodeError
from reconcilekit.model.failures import as_exception, text_of
from reconcilekit.model.key import Key
from reconcilekit.runtime.passes.context import Context
from reconcilekit.runtime.passes.draft import Draft
from reconcilekit.scheduling.results import Outcome, Poll, Requeue, TerminalError, TransientError
from reconcilekit.scheduling.tasks import scope_class
from reconcilekit.telemetry.logs import Logger

# How long a status may take to save once its pass was cancelled.
SAVE_GRACE_SECONDS = 5.0
CONFLICTS_THAT_FAIL = 10


class PassTimeout(TimeoutError):
    """A pass ran past its controller's timeout."""


class UnattributedError(Exception):
    """A terminal error that any of a call's objects may have caused, so it halts none of them."""


async def attempt(call: Callable[[], Awaitable[Any]], timeout: float | None) -> Any:
    """What `call` returns, or the exception that it ends with. Our own cancellation goes on."""
    deadline = math.inf if timeout is None else asyncio.get_running_loop().time() + timeout
    try:
        with scope_class()(deadline=deadline):
            return await call()
    except BaseException as error:
        return failure_from(error)
    return PassTimeout(
        f"The pass took more than {timeout:g} s and was cancelled. "
        "Wait by returning rk.Requeue, or raise manager.add(timeout=)."
    )


def failure_from(error: BaseException) -> Exception:
    """For an `except BaseException` around an `await`. What is ending the task is raised again."""
    # Closing a coroutine raises GeneratorExit in the frame that catches it, not in one below.
    is_closing = isinstance(error, GeneratorExit) and not getattr(
        error.__traceback__, "tb_next", None
    )
    if is_closing or (not isinstance(error, Exception) and is_cancelled()):
        raise error
    return as_exception(error)


async def call_hook(
    log: Logger, reconciler: object, hook: str, *args: object, timeout: float | None
) -> None:
    """A hook is best effort: its failure is logged, and not retried."""
    error = await attempt(lambda: getattr(reconciler, hook)(*args), timeout)
    if isinstance(error, Exception):
        trace = None if speaks_for_itself(error) else error
        log.error(f"`{hook}` failed", error=describe(error), exc_info=trace)


def is_cancelled() -> bool:
    return anyio.current_effective_deadline() == -math.inf


def checked_outcome(value: object) -> Outcome:
    if value is None or isinstance(value, Requeue | Poll | Exception):
        return value
    shown = reprlib.repr(value)
    return TypeError(f"A pass returns None, rk.Requeue(...) or rk.Poll(...), not {shown}.")


async def newest_entry(ctx: Context, key: Key) -> Entry | None:
    """From the cache, unless a lost reply or a conflict has put that in doubt."""
    primary = ctx._workplace.primary
    if key in primary.store.doubts:
        try:
            body = await ctx.client._read(primary.resource, key, live=True)
        except KindNotServed:
            raise
        except NotFound:
            return None
        if key in primary.store.doubts:
            return primary.selected(body)
    return primary.store.get(key)


def check_out(ctx: Context, entry: Entry) -> Draft[Any]:
    try:
        draft = ctx._check_out(entry)
    except DecodeError as error:
        ctx._record(entry, "InvalidObject", str(error), True)
        raise TerminalError(str(error)) from None
    if draft.misfit:
        ctx._record(entry, "InvalidObject", str(draft.misfit), True)
    return draft


async def save_status(ctx: Context, draft: Draft[Any], outcome: Outcome) -> Outcome:
    """Ends a pass, also one that is being cancelled. A failed save fails it."""
    if draft.is_untouched():
        return outcome
    is_cut_short = ctx._hold.scope.cancel_called
    deadline = anyio.current_time() + SAVE_GRACE_SECONDS if is_cut_short else math.inf
    try:
        with scope_class()(shield=True, deadline=deadline):
            ctx._warn_of(await draft.save_at_end())
            return outcome
        raise PassTimeout(f"No answer within {SAVE_GRACE_SECONDS:g} s.")
    except BaseException as raised:
        error = failure_from(raised)
        if isinstance(outcome, Exception) or is_cancelled():
            ctx.log.error("cannot save the status", error=describe(error))
        # Even after a terminal error: without a retry, its status would never tell of it.
        is_retried = isinstance(outcome, Exception) and not isinstance(outcome, TerminalError)
        return outcome if is_retried else error


def is_write_conflict(outcome: Outcome) -> bool:
    """Somebody else wrote first. That is an unfinished pass, not a failed one."""
    return (
        isinstance(outcome, Conflict)
        and not isinstance(outcome, AlreadyExists)
        and "FieldManagerConflict" not in _causes_of(outcome)
    )


def is_namespace_terminating(outcome: Outcome) -> bool:
    return isinstance(outcome, Forbidden) and "NamespaceTerminating" in _causes_of(outcome)


def _causes_of(error: ApiError) -> tuple[str, ...]:
    """A user's subclass may have set none."""
    causes = getattr(error, "causes", ())
    return tuple(causes) if isinstance(causes, tuple | list) else ()


class Conflicts:
    """Counts each key's write conflicts in a row. A change to the object does not reset that."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, int] = {}

    def judge(self, key: Hashable, outcome: Outcome) -> Outcome:
        """Turns a conflict into a quick requeue, until there have been too many."""
        before = self._counts.pop(key, 0)
        if not is_write_conflict(outcome):
            return outcome
        self._counts[key] = before + 1
        return Requeue(after=0.01 * 2**before) if before + 1 < CONFLICTS_THAT_FAIL else outcome

    def forget(self, key: Hashable) -> None:
        self._counts.pop(key, None)


def log_failure(
    log: Logger, event: str, error: Exception, retry_in: float | None, *, is_stuck: bool = False
) -> None:
    """`is_stuck` says that a deletion waits for this pass to succeed."""
    # A namespace that is being deleted refuses new children until their owners have gone too.
    is_routine = is_namespace_terminating(error) and not is_stuck
    (log.info if is_routine else log.error)(
        event,
        error=describe(error),
        retry="after a change" if retry_in is None else f"in {retry_in:.1f} s",
        exc_info=None if speaks_for_itself(error) else error,
    )


def speaks_for_itself(error: Exception) -> bool:
    """Whether a traceback would add only noise."""
    return isinstance(
        error,
        ApiError | TerminalError | TransientError | UnattributedError | PassTimeout | DecodeError,
    )


def describe(error: Exception) -> str:
    text = text_of(error)
    return text if speaks_for_itself(error) else f"{type(error).__name__}: {text}"
