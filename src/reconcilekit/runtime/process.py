"""Runs a Manager as the whole process: variables, logs, collector, signals and the exit code."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, Protocol

import anyio

from reconcilekit.api.errors import ApiError
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.operating.collector import shorten_collections
from reconcilekit.runtime.operating.settings import Settings, from_environment
from reconcilekit.runtime.operating.signals import obeying_signals
from reconcilekit.scheduling.tasks import background_tasks
from reconcilekit.telemetry.logs import STDERR, configure_process, get_logger, printable

Companion = Callable[[], Coroutine[Any, Any, None]]

# Never closed: an error's message, and whatever runs at exit, write to stderr too.
_until_exit = contextlib.ExitStack()


class Service(Protocol):
    _settings: Settings

    async def _serve(self, settings: Settings) -> None: ...
    def stop(self) -> None: ...


def run_process(
    manager: Service, flags: Settings, *, alongside: Companion | None = None
) -> NoReturn:
    _until_exit.enter_context(STDERR.guarding())
    try:
        settings = flags.over(from_environment(os.environ)).over(manager._settings)
        configure_process(settings.log_level or "info")
        shorten_collections()
        with contextlib.ExitStack() as signals:
            anyio.run(_run, manager, settings, alongside, signals)
    except (SetupError, ApiError) as error:
        sys.exit(f"Error: {printable(str(error))}")
    except Exception:
        # Such as a failed `lifespan`. A bare traceback would be many lines to a log collector.
        get_logger().exception("the operator cannot go on")
        sys.exit(1)
    sys.exit(0)


async def _run(
    manager: Service, settings: Settings, alongside: Companion | None, signals: contextlib.ExitStack
) -> None:
    # They outlast this task, because closing the loop can wait for a pass's thread.
    signals.enter_context(obeying_signals(asyncio.get_running_loop(), manager.stop))
    async with background_tasks() as tasks:
        if alongside:
            tasks.start_soon(alongside)
        await manager._serve(settings)
