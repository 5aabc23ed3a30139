"""Calls a user's code so that, however it ends, only its own object is affected."""

import math
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from reconcilekit.api.errors import AlreadyExists, ApiError, Conflict, NotFound
from reconcilekit.cache.entry import Entry
from reconcilekit.model.errors import DecodeError
from reconcilekit.model.key import Key
from reconcilekit.runtime.context import Context
from reconcilekit.runtime.draft import Draft
from reconcilekit.scheduling.agenda import Job
from reconcilekit.scheduling.results import Outcome, Poll, Requeue, TerminalError
from reconcilekit.telemetry.logs import Logger

# How long a status may take to save once its pass was cancelled.
SAVE_GRACE_SECONDS = 5.0


class PassTimeout(TimeoutError):
    """A pass ran past its controller's timeout."""


async def attempt(call: Callable[[], Awaitable[Any]], timeout: float | None) -> Any:
    """What `call` returns, or the exception that it ends with. Our own cancellation goes on."""
    try:
        with anyio.move_on_after(timeout):
            return await call()
    except Exception as error:
        return error
    except BaseException as error:
        if is_cancelled() or isinstance(error, KeyboardInterrupt | GeneratorExit):
            raise
        # sys.exit(), or a cancelled future that it awaited, would take the controller down.
        wrapped = RuntimeError(f"The pass raised {type(error).__name__}.")
        wrapped.__cause__ = error
        return wrapped
    return PassTimeout(
        f"The pass took more than {timeout:g} s and was cancelled. "
        "Wait by returning rk.Requeue, or raise manager.add(timeout=)."
    )


def is_cancelled() -> bool:
    return anyio.current_effective_deadline() == -math.inf


def checked_outcome(value: object) -> Outcome:
    if value is None or isinstance(value, Requeue | Poll | Exception):
        return value
    return TypeError(f"A pass returns None, rk.Requeue(...) or rk.Poll(...), not {value!r:.40}.")


async def newest_entry(ctx: Context, key: Key) -> Entry | None:
    """From the cache, unless a lost reply or a conflict has put that in doubt."""
    primary = ctx._workplace.primary
    if key in primary.store.doubts:
        try:
            body = await ctx.client._read(primary.resource, key, live=True)
        except NotFound:
            return None
        if key in primary.store.doubts:
            return primary.selected(body)
    return primary.store.get(key)


def check_out(ctx: Context, entry: Entry) -> Draft[Any]:
    try:
        return ctx._check_out(entry)
    except DecodeError as error:
        ctx._record(entry, "InvalidObject", str(error), True)
        raise TerminalError(str(error)) from None


async def save_status(ctx: Context, draft: Draft[Any], outcome: Outcome) -> Outcome:
    """Ends a pass, also one that is being cancelled. A failed save fails it."""
    deadline = anyio.current_time() + SAVE_GRACE_SECONDS if is_cancelled() else math.inf
    try:
        with anyio.CancelScope(shield=True, deadline=deadline):
            ctx._warn_of(await draft.save_at_end())
            return outcome
        raise PassTimeout(f"No answer within {SAVE_GRACE_SECONDS:g} s.")
    except Exception as error:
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
        and "FieldManagerConflict" not in outcome.causes
    )


def unless_conflict(outcome: Outcome, job: Job[Any]) -> Outcome:
    if is_write_conflict(outcome):
        return Requeue(after=min(0.01 * 2 ** min(job._unfinished, 16), 60))
    return outcome


def log_failure(log: Logger, event: str, error: Exception, retry_in: float | None) -> None:
    log.error(
        event,
        error=describe(error),
        retry="after a change" if retry_in is None else f"in {retry_in:.1f} s",
        exc_info=None if speaks_for_itself(error) else error,
    )


def speaks_for_itself(error: Exception) -> bool:
    """Whether a traceback would add only noise."""
    return isinstance(error, ApiError | TerminalError | PassTimeout | DecodeError)


def describe(error: Exception) -> str:
    return str(error) if speaks_for_itself(error) else f"{type(error).__name__}: {error}"
