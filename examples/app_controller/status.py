"""Says how a pass went. The library saves the status when the pass ends, if it has changed."""

import contextlib
from collections.abc import Iterator

import anyio

import reconcilekit as rk

from .problems import Problem, Waiting, shorten
from .resources import App, PackageRepository

Owner = App | PackageRepository
_EVENT_BYTES = 1024


@contextlib.contextmanager
def reporting(owner: Owner, ctx: rk.Context, *, seconds: float) -> Iterator[None]:
    """Limits a pass's time, and puts its failure in the status before it is retried."""
    try:
        with anyio.move_on_after(seconds) as scope:
            yield
        if scope.cancelled_caught:
            raise Problem(
                "TimedOut", f"The work took over {seconds:g} s. Split it, if that happens again."
            )
    except Problem as problem:
        report_problem(owner, problem, ctx, deployed=False)
        raise
    except rk.Conflict:
        raise  # The object has changed, and the library runs the pass again.
    except Exception as error:
        # Its text has not been vetted, so only the log gets it.
        message = (
            f"The controller failed ({type(error).__name__}). If it lasts, tell the administrator."
        )
        report_problem(owner, Problem("InternalError", message), ctx, deployed=False)
        raise


def report_problem(owner: Owner, problem: Problem, ctx: rk.Context, *, deployed: bool) -> None:
    if _report(owner, problem.reason, str(problem), deployed=deployed, ready=False):
        ctx.event(problem.reason, shorten(str(problem), _EVENT_BYTES), warning=True)
    owner.status.useful_error_message = str(problem)


def report_ready(owner: Owner) -> None:
    _report(owner, "ReconcileSucceeded", "", deployed=True, ready=True)


def report_waiting(owner: Owner, waiting: Waiting, ctx: rk.Context, *, deployed: bool) -> None:
    if waiting.problem:
        report_problem(owner, waiting.problem, ctx, deployed=deployed)
        return
    reason = "Deleting" if owner.metadata.deletion_timestamp else "Reconciling"
    _report(owner, reason, f"Waiting for {waiting.what}", deployed=deployed, ready=False)


def report_paused(owner: Owner) -> None:
    _report(owner, "Paused", "Set paused to false to go on", deployed=None, ready=None)


def _report(
    owner: Owner, reason: str, message: str, *, deployed: bool | None, ready: bool | None
) -> bool:
    """Tells whether Ready has changed."""
    status, generation = owner.status, owner.metadata.generation
    # Only now: after a crash, an object that is behind goes ahead of those that are not.
    status.observed_generation = generation
    status.useful_error_message = None
    rk.set_condition(
        status.conditions,
        "Deployed",
        deployed,
        reason="Applied" if deployed else reason,
        observed_generation=generation,
    )
    return rk.set_condition(
        status.conditions,
        "Ready",
        ready,
        reason=reason,
        message=message,
        observed_generation=generation,
    )
