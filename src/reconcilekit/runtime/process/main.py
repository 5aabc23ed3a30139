"""Runs a Manager as the whole process: variables, logs, collector, signals and the exit code."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn

import anyio

from reconcilekit.api.errors import ApiError
from reconcilekit.concurrency import background_tasks
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.process.gc_tuning import shorten_collections
from reconcilekit.runtime.process.signals import obeying_signals
from reconcilekit.runtime.settings import Settings, from_environment
from reconcilekit.telemetry.logs import STDERR, configure_process, get_logger, printable

Companion = Callable[[], Coroutine[Any, Any, None]]

# Never closed: an error's message, and whatever runs at exit, write to stderr too.
_until_exit = contextlib.ExitStack()


def run_process(
    serve: Callable[[Settings], Awaitable[None]],
    stop: Callable[[], None],
    flags: Settings,
    coded: Settings,
    alongside: Companion | None,
) -> NoReturn:
    """A flag beats its variable, which beats what is `coded` in the Manager's arguments."""

    async def main(settings: Settings, signals: contextlib.ExitStack) -> None:
        # They outlast this task, because closing the loop can wait for a pass's thread.
        signals.enter_context(obeying_signals(asyncio.get_running_loop(), stop))
        async with background_tasks() as tasks:
            if alongside:
                tasks.start_soon(alongside)
            await serve(settings)

    _until_exit.enter_context(STDERR.guarding())
    try:
        settings = flags.over(from_environment(os.environ)).over(coded)
        configure_process(settings.log_level or "info")
        shorten_collections()
        with contextlib.ExitStack() as signals:
            anyio.run(main, settings, signals)
    except (SetupError, ApiError) as error:
        sys.exit(f"Error: {printable(str(error))}")
    except Exception:
        # Such as a failed `lifespan`. A bare traceback would be many lines to a log collector.
        get_logger().exception("the operator cannot go on")
        sys.exit(1)
    sys.exit(0)
