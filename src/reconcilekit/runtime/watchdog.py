"""Measures the event loop's lag, and names the reconciler that blocks it."""

import asyncio
import inspect
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType

import anyio

from reconcilekit.runtime.controller.controller import Controller
from reconcilekit.runtime.passes.lifecycle import attempt
from reconcilekit.telemetry.logs import get_logger

BLOCKED_SECONDS = 1.0
_TICK_SECONDS = 0.25
_REPEAT_SECONDS = 60.0
_CALLERS = ("reconcilekit", "asyncio", "anyio")


class Watchdog:
    """Watches the event loop from a thread, since a blocked loop cannot look for itself."""

    def __init__(self, controllers: Sequence[Controller], on_lag: Callable[[float], None]) -> None:
        self._controllers = controllers
        self._on_lag = on_lag
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._tick_due = time.monotonic()
        self._warned_at: dict[str, float] = {}

    async def run(self) -> None:
        stopped = threading.Event()
        threading.Thread(
            target=self._watch, args=[stopped], name="reconcilekit-watchdog", daemon=True
        ).start()
        try:
            while True:
                self._tick_due = time.monotonic() + _TICK_SECONDS
                await anyio.sleep(_TICK_SECONDS)
                self._on_lag(max(0.0, time.monotonic() - self._tick_due))
        finally:
            stopped.set()

    def _watch(self, stopped: threading.Event) -> None:
        # Many short passes can make a tick late too. Only one that stays put is blocking.
        suspect, since = None, 0.0
        while not stopped.wait(_TICK_SECONDS):
            now, seen = time.monotonic(), (asyncio.current_task(self._loop), self._tick_due)
            if seen != suspect:
                suspect, since = seen, now
            elif seen[0] and now - since >= BLOCKED_SECONDS:
                self._warn(seen[0], now)

    def _warn(self, task: "asyncio.Task[object]", now: float) -> None:
        frame = sys._current_frames().get(self._loop_thread)
        if frame is None:
            return
        line = _users_line(frame)
        if now < self._warned_at.get(line, -_REPEAT_SECONDS) + _REPEAT_SECONDS:
            return
        self._warned_at[line] = now
        running = (one for controller in self._controllers for one in controller.running())
        if active := next((one for one in running if one.task is task), None):
            culprit = {"controller": active.deps.name, "key": str(active.subject.key)}
        else:
            names = ", ".join(_controllers_on(frame, self._controllers))
            culprit = {"controller": names} if names else {}
        get_logger(**culprit).warning(
            f"{'a pass' if active else 'a task'} is blocking the event loop",
            line=line,
            hint="Nothing else runs meanwhile. Use `await ctx.run_blocking(fn, ...)`.",
        )


def _controllers_on(innermost: FrameType, controllers: Sequence[Controller]) -> list[str]:
    """Those whose own functions are running, or else those that share a file with what is."""
    running = {frame.f_code for frame, _ in traceback.walk_stack(innermost)}
    codes = {one.name: set(_code_of(one)) for one in controllers}
    if names := [name for name, own in codes.items() if own & running]:
        return names
    files = {code.co_filename for code in running if code.co_name != "<module>"}
    return [name for name, own in codes.items() if any(one.co_filename in files for one in own)]


def _code_of(controller: Controller) -> Iterator[CodeType]:
    """The methods and hooks that a reconciler's author wrote."""
    declaration = controller.spec.declaration
    classes = type(controller.spec.reconciler).__mro__
    functions = [
        *(member for cls in classes for member in vars(cls).values()),
        *declaration.when,
        *(hook for watch in declaration.watches for hook in (watch.to, *watch.when)),
        *(member for index in declaration.indexes for member in vars(index).values()),
        controller.group_by,
    ]
    for function in filter(inspect.isfunction, functions):
        if (function.__module__ or "").partition(".")[0] not in ("reconcilekit", "typing"):
            yield inspect.unwrap(function).__code__


def _users_line(innermost: FrameType) -> str:
    """The line of the user's own code that made the blocking call, not one inside a library."""
    stack = list(traceback.walk_stack(innermost))
    ours = next((at for at, (frame, _) in enumerate(stack) if frame.f_code is attempt.__code__), 0)
    # Outside a pass, the user's code was called by ours, or is a task of its own.
    ours = ours or next((at for at, one in enumerate(stack) if _package(one[0]) in _CALLERS), 0)
    called = [one for one in stack[:ours] if _package(one[0]) != "reconcilekit"] or stack[:1]
    frame, number = next(one for one in called if _package(one[0]) == _package(called[-1][0]))
    return f"{frame.f_code.co_filename}:{number} in {frame.f_code.co_name}"


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
