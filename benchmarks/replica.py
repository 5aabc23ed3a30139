"""One of several operator processes: `python -m benchmarks.replica GROUP SETUP_JSON ROLE_JSON`.

It reports its passes and the slots that it opens and closes. Each report has its own time, because
the pipes of two processes are not read in order.
"""

import asyncio
import contextlib
import json
import sys
import time
from collections.abc import AsyncIterator
from typing import Any
from unittest import mock

import anyio

import reconcilekit as rk
from benchmarks.scenario import Setup
from benchmarks.tether import exit_with_driver, report
from benchmarks.widget import widget_class
from reconcilekit.runtime.controllers.controller import Controller
from reconcilekit.runtime.controllers.objects import ObjectWork

MEASURE, HURRY = b"m", b"h"
_SHARD_KEYS = {"object": rk.by_object, "namespace": rk.by_namespace}


def note(event: str, **fields: object) -> None:
    report(event=event, at=time.monotonic(), **fields)


class Worker:
    """Without a pass time it only counts its passes, so that its CPU time is the library's."""

    def __init__(self, setup: Setup) -> None:
        self._is_idle = not setup.pass_seconds
        self._seconds = setup.pass_seconds
        self._passes = 0

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        soon = asyncio.get_running_loop().call_soon_threadsafe
        exit_with_driver({MEASURE: lambda: soon(self._measure), HURRY: self._hurry})
        yield

    async def reconcile(self, widget: Any, ctx: rk.Context) -> None:
        self._passes += 1
        if self._is_idle:
            return
        key = rk.Key.of(widget)
        note("start", namespace=key.namespace, name=key.name, lane=str(ctx.lane))
        try:
            await anyio.sleep(self._seconds)
        finally:
            note("end", namespace=key.namespace, name=key.name, lane=str(ctx.lane))
        widget.status.observed_generation = widget.metadata.generation
        widget.status.done = True

    def _hurry(self) -> None:
        self._seconds = 0

    def _measure(self) -> None:
        cpu_seconds = time.process_time()
        stored = sum(len(list(one.store.entries())) for one in manager._operation._mirrors)
        note("usage", cpu_seconds=cpu_seconds, passes=self._passes, stored=stored)


def report_slots() -> None:
    """A slot counts as served from when its objects are queued. No public hook tells of that."""
    open_slots, close_slots = Controller.open_slots, ObjectWork.close_slots

    async def open_and_report(self: Controller, slots: set[int]) -> None:
        await open_slots(self, slots)
        note("opened", slots=list(slots & self.workplace.territory.served))

    def close_and_report(self: ObjectWork, slots: set[int]) -> None:
        note("closed", slots=list(slots))
        close_slots(self, slots)

    mock.patch.object(Controller, "open_slots", open_and_report).start()
    mock.patch.object(ObjectWork, "close_slots", close_and_report).start()


def build(
    group: str, setup: Setup, *, identity: str, by: str | None, namespaces: list[str] | None
) -> rk.Manager:
    class WidgetWorker(Worker, rk.Reconciler[widget_class(group)]):  # type: ignore[misc]
        pass

    manager = rk.Manager(
        identity=identity,
        namespaces=namespaces,
        sharding=rk.Sharding(group=group, by=_SHARD_KEYS[by]) if by else None,
        lease_namespace="default",
        lease_duration=setup.lease_duration,
    )
    manager.add(WidgetWorker(setup), workers=setup.workers)
    return manager


if __name__ == "__main__":
    report_slots()
    manager = build(sys.argv[1], Setup.from_json(sys.argv[2]), **json.loads(sys.argv[3]))
    manager.run()
