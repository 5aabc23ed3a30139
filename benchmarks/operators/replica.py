"""One of several replicas: `python -m benchmarks.operators.replica GROUP SETUP_JSON ROLE_JSON`.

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

import anyio

import reconcilekit as rk
from benchmarks.ipc.pipes import exit_with_driver, report
from benchmarks.kinds.widgets import widget_class
from benchmarks.parameters import Setup
from reconcilekit.runtime.manager import runtime_of, spec_of
from reconcilekit.runtime.passes.lifecycle import Observer

MEASURE, HURRY = b"m", b"h"
_SHARD_KEYS = {"object": rk.by_object, "namespace": rk.by_namespace}


def note(event: str, **fields: object) -> None:
    report(event=event, at=time.monotonic(), **fields)


class ReportedPasses:
    """Passes that sleep and are reported, or with no pass time are only counted.

    Counting alone leaves the process's CPU time to the library.
    """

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
        stored = sum(len(list(one.store.entries())) for one in runtime_of(manager).all_informers())
        note("usage", cpu_seconds=cpu_seconds, passes=self._passes, stored=stored)


class SlotReporter(Observer):
    """Reports a slot as served from when its objects are queued."""

    def slots_opened(self, slots: set[int]) -> None:
        note("opened", slots=list(slots))

    def slots_closed(self, slots: set[int]) -> None:
        note("closed", slots=list(slots))


def build(
    group: str, setup: Setup, *, identity: str, by: str | None, namespaces: list[str] | None
) -> rk.Manager:
    class WidgetReconciler(ReportedPasses, rk.Reconciler[widget_class(group)]):  # type: ignore[misc]
        pass

    manager = rk.Manager(
        identity=identity,
        namespaces=namespaces,
        sharding=rk.Sharding(group=group, by=_SHARD_KEYS[by]) if by else None,
        lease_namespace="default",
        lease_duration=setup.lease_duration,
    )
    manager.add(WidgetReconciler(setup), workers=setup.workers)
    spec_of(manager).observers.append(lambda _: SlotReporter())
    return manager


if __name__ == "__main__":
    manager = build(sys.argv[1], Setup.from_json(sys.argv[2]), **json.loads(sys.argv[3]))
    manager.run()
