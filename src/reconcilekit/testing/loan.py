"""Lends a Manager to one test. A Manager runs only once, but a module's is wanted by many."""

import contextlib
from collections.abc import AsyncIterator, Iterator

import anyio
from prometheus_client import CollectorRegistry, Metric

from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.manager import Manager
from reconcilekit.runtime.operating.settings import Settings
from reconcilekit.scheduling.tasks import background_tasks

# A pass that never ends must not hold up each test for the production grace.
_LONGEST_GRACE_SECONDS = 2.0


@contextlib.contextmanager
def renewed(manager: Manager, overrides: Settings) -> Iterator[None]:
    """In place, not as a copy: the user's code may refer to `manager.client`."""
    if manager._served and not manager._operation.has_ended:
        raise SetupError("This Manager is already running. Make another for a second replica.")
    before, registry = dict(vars(manager)), manager.registry
    blank = Manager(shutdown_grace=min(manager._operation._grace, _LONGEST_GRACE_SECONDS))
    blank.registry.register(_UsersMetrics(registry, blank.registry))
    manager._settings = overrides.over(manager._settings)
    manager._operation, manager._served = blank._operation, False
    try:
        yield
    finally:
        vars(manager).update(before)


@contextlib.asynccontextmanager
async def serving(manager: Manager, *, timeout: float) -> AsyncIterator[None]:
    """Stops it as SIGTERM would, so that `lifespan` can clean up."""
    ended = anyio.Event()

    async def serve() -> None:
        await manager.serve()
        ended.set()

    async with background_tasks() as tasks:
        tasks.start_soon(serve)
        try:
            with anyio.move_on_after(timeout) as start:
                await manager.wait_ready()
        except RuntimeError:
            await ended.wait()  # `serve` is about to raise the reason.
            raise
        if start.cancelled_caught:
            checks = manager._operation.readiness().items()
            problems = "; ".join(f"{name}: {problem}" for name, problem in checks if problem)
            raise AssertionError(f"The operator was not ready after {timeout:g} s ({problems}).")
        try:
            yield
        finally:
            manager.stop()
            await ended.wait()


class _UsersMetrics:
    """Shows, in the registry of one run, what the user has added to the Manager's first one."""

    def __init__(self, first: CollectorRegistry, blank: CollectorRegistry) -> None:
        self._first = first
        self._built_in = {metric.name for metric in blank.collect()}

    def collect(self) -> list[Metric]:
        return [metric for metric in self._first.collect() if metric.name not in self._built_in]
