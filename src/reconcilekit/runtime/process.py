"""Runs a Manager as the whole process: variables, logs, collector, signals and the exit code."""

import os
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, Protocol

import anyio

from reconcilekit.api.errors import ApiError
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.operating.collector import shorten_collections
from reconcilekit.runtime.operating.settings import Settings, from_environment
from reconcilekit.scheduling.tasks import background_tasks
from reconcilekit.telemetry.logs import configure_process, get_logger, printable

Companion = Callable[[], Coroutine[Any, Any, None]]


class Service(Protocol):
    _settings: Settings

    async def _serve(self, settings: Settings) -> None: ...
    def stop(self) -> None: ...


def run_process(
    manager: Service, flags: Settings, *, alongside: Companion | None = None
) -> NoReturn:
    try:
        settings = flags.over(from_environment(os.environ)).over(manager._settings)
        configure_process(settings.log_level or "info")
        shorten_collections()
        anyio.run(_run, manager, settings, alongside)
    except (SetupError, ApiError) as error:
        sys.exit(f"Error: {printable(str(error))}")
    except Exception:
        # Such as a failed `lifespan`. A bare traceback would be many lines to a log collector.
        get_logger().exception("the operator cannot go on")
        sys.exit(1)
    sys.exit(0)


async def _run(manager: Service, settings: Settings, alongside: Companion | None) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:

        async def obey_signals() -> None:
            log = get_logger()
            first = await anext(signals)
            log.info("stopping once running passes end; repeat to stop now", signal=first.name)
            manager.stop()
            second = await anext(signals)
            log.warning("stopping now", signal=second.name)
            # A pass in a blocking call can be neither cancelled nor left behind.
            os._exit(128 + second)

        async with background_tasks() as tasks:
            tasks.start_soon(obey_signals)
            if alongside:
                tasks.start_soon(alongside)
            await manager._serve(settings)
