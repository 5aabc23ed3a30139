"""The user's own health and readiness checks. Whatever one does, its probe gets an answer."""

import inspect
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Literal

import anyio
import anyio.to_thread
import attrs
from anyio.abc import TaskGroup

from reconcilekit.concurrency import background_tasks
from reconcilekit.model.checks import positive
from reconcilekit.model.errors import SetupError, text_of
from reconcilekit.runtime.passes.lifecycle import attempt, stepped
from reconcilekit.scheduling.policy import TransientError
from reconcilekit.telemetry.logs import get_logger

Probe = Literal["health", "ready"]

_NAME = re.compile(r"[A-Za-z0-9][-.\w]{0,62}", re.ASCII)
_BUILT_IN = {
    "health": ("informers", "dispatchers"),
    "ready": ("caches", "controllers", "shutdown", "lease", "webhooks"),
}


@attrs.frozen
class CheckSpec:
    """What `Manager.add_health_check` or `add_ready_check` was given."""

    probe: Probe
    name: str
    check: Callable[[], object]
    timeout: float


def check_spec_of(
    probe: Probe, name: str, check: Callable[[], object], timeout: float, others: list[CheckSpec]
) -> CheckSpec:
    method = f"add_{probe}_check"
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise SetupError(
            f"{name!r:.70} cannot name a check. Use letters, digits, hyphens, dots and underscores."
        )
    if name in _BUILT_IN[probe] or any((one.probe, one.name) == (probe, name) for one in others):
        raise SetupError(f"There is a {probe} check named {name!r} already. Choose another name.")
    try:
        inspect.signature(check).bind()
    except TypeError:
        raise SetupError(
            "A check is a function with no arguments. "
            f"Pass it without calling it: manager.{method}({name!r}, ping)."
        ) from None
    except ValueError:
        pass  # Some built-in functions have no signature.
    positive(f"{method}(timeout=)", timeout)
    return CheckSpec(probe, name, check, timeout)


class Checks:
    """Runs the checks of one Manager, in tasks that a probe need not wait for."""

    def __init__(self, specs: Sequence[CheckSpec], tasks: TaskGroup) -> None:
        self._checks = [_Check(spec, tasks) for spec in specs]

    async def run(self, probe: Probe) -> dict[str, str | None]:
        """Each check, with what is wrong if it fails."""
        checks = [one for one in self._checks if one.spec.probe == probe]
        async with background_tasks(wait=True) as waits:
            for one in checks:
                waits.start_soon(one.refresh)
        return {one.spec.name: one.problem for one in checks}


class _Check:
    """Has one call under way at most, so a check that hangs piles up no tasks or threads."""

    def __init__(self, spec: CheckSpec, tasks: TaskGroup) -> None:
        self.spec = spec
        self.problem: str | None = None
        """For anybody who can reach the port, so it never quotes the check."""
        self._tasks = tasks
        self._ended: anyio.Event | None = None
        self._deadline = 0.0
        self._too_slow = f"no answer in {spec.timeout:g} s"
        # Its own, so that it does not wait for a thread behind `run_blocking`.
        self._thread = anyio.CapacityLimiter(1)
        self._log = get_logger(check=spec.name, probe=spec.probe)

    async def refresh(self) -> None:
        if self._ended is None or self._ended.is_set():
            self._ended, self._deadline = anyio.Event(), anyio.current_time() + self.spec.timeout
            self._tasks.start_soon(self._run, self._ended)
        ended = self._ended
        with anyio.CancelScope(deadline=self._deadline):
            await ended.wait()
        if not ended.is_set():
            self._set(self._too_slow)

    async def _run(self, ended: anyio.Event) -> None:
        result = await stepped(attempt(self._call, None), None)
        if isinstance(result, Exception):
            # The text of any other error may hold a password, as in a connection string.
            told = {"error": text_of(result)} if isinstance(result, TransientError) else {}
            frames = traceback.extract_tb(result.__traceback__)[-5:]
            places = [f"{frame.filename}:{frame.lineno}" for frame in frames]
            self._set(f"raised {type(result).__name__}", **told, at=places)
        else:
            self._set(result)
        ended.set()

    async def _call(self) -> str | None:
        check = self.spec.check
        if inspect.iscoroutinefunction(check):
            result: object = check()
        else:
            result = await anyio.to_thread.run_sync(
                check, abandon_on_cancel=True, limiter=self._thread
            )
        if inspect.isawaitable(result):
            with anyio.CancelScope(deadline=self._deadline) as limit:
                result = await result
            if limit.cancelled_caught:
                return self._too_slow
        if isinstance(result, Exception):  # As a check in Go reports.
            raise result
        return None if result is None or result else "returned a false value"

    def _set(self, problem: str | None, **details: object) -> None:
        if problem and problem != self.problem:
            self._log.warning("a check fails", problem=problem, **details)
        elif self.problem and not problem:
            self._log.info("a check passes again")
        self.problem = problem
