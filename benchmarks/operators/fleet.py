"""A replica in `fleet`: `python -m benchmarks.operators.fleet GROUP SETUP_JSON ROLE_JSON`.

A pass over a shared Widget hashes its spec. One over a member's own Widget writes a status.
"""

import asyncio
import collections
import contextlib
import hashlib
import json
import sys
import time
from asyncio.sslproto import SSLProtocol
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import anyio

import reconcilekit as rk
from benchmarks.ipc.pipes import exit_with_driver, report
from benchmarks.kinds.fleet_widgets import PROBE, SHARED
from benchmarks.kinds.widgets import widget_class
from benchmarks.parameters import Setup
from reconcilekit.runtime.manager import runtime_of, spec_of
from reconcilekit.runtime.passes.lifecycle import Observer

PROGRESS, LEVELS = b"p", b"l"


class ReceivedBytes:
    """Counts what all of the process's TLS sockets give it, before that is decrypted."""

    def __init__(self) -> None:
        self.count = 0
        pass_on = SSLProtocol.buffer_updated

        def count_and_pass_on(protocol: SSLProtocol, length: int) -> None:
            self.count += length
            pass_on(protocol, length)

        SSLProtocol.buffer_updated = count_and_pass_on  # type: ignore[method-assign, assignment]


class Beginning(Observer):
    """Notes when the replica could first serve. A new shard group waits out one Lease before."""

    at: float | None = None

    def slots_opened(self, slots: set[int]) -> None:
        if slots:
            self.at = self.at or time.monotonic()


class CountedPasses:
    """Counts passes by member, and answers each of the driver's orders with one report."""

    def __init__(self, setup: Setup, stamp: int) -> None:
        self.beginning = Beginning()
        self._setup, self._stamp = setup, stamp
        self._received = ReceivedBytes()
        self._first_passes = collections.Counter[str]()
        self._last_first_pass_at: dict[str, float] = {}
        self._shared_edits = self._running = self._most_at_once = 0

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        soon = asyncio.get_running_loop().call_soon_threadsafe
        exit_with_driver({PROGRESS: lambda: soon(self._progress), LEVELS: lambda: soon(_levels)})
        if not spec_of(manager).sharding:
            self.beginning.slots_opened({0})
        yield

    async def reconcile(self, widget: Any, ctx: rk.Context) -> None:
        self._running += 1
        self._most_at_once = max(self._most_at_once, self._running)
        try:
            if widget.metadata.name.startswith(SHARED):
                hashlib.sha256(widget.spec.padding.encode()).digest()
                self._shared_edits += ctx.cause is rk.Cause.UPDATE
            else:
                await self._write_status(widget, ctx)
        finally:
            self._running -= 1
            if ctx.cause is rk.Cause.INITIAL:
                self._first_passes[ctx.cluster] += 1
                self._last_first_pass_at[ctx.cluster] = time.monotonic()

    async def released(self, _keys: Sequence[rk.Key], cluster: str = "") -> None:
        self._first_passes.pop(cluster, None)
        self._last_first_pass_at.pop(cluster, None)

    async def _write_status(self, widget: Any, ctx: rk.Context) -> None:
        meta, status = widget.metadata, widget.status
        if meta.name == PROBE and 0 < status.observed_generation < meta.generation:
            await anyio.sleep(self._setup.pass_seconds)
        status.observed_generation, status.done, status.stamp = meta.generation, True, self._stamp
        await ctx.save(widget)

    def _progress(self) -> None:
        fleet = runtime_of(manager).fleet
        assert fleet is not None
        caches = {name: engagement.objects for name, engagement in fleet.engagements.items()}
        report(
            began_at=self.beginning.at,
            first_passes={name: self._first_passes[name] for name in caches if caches[name].fresh},
            last_first_pass_at=self._last_first_pass_at,
            connected=list(caches),
            down=[name for name, cache in caches.items() if cache.problem],
            cached=sum(len(one.store) for cache in caches.values() for one in cache.informers()),
            shared_edits=self._shared_edits,
            received_bytes=self._received.count,
            most_at_once=self._most_at_once,
        )


def _levels() -> None:
    """No garbage is collected for it: what waits for the collector is held all the same."""
    report(
        tasks=len(asyncio.all_tasks()),
        sockets=sum(one.is_socket() for one in Path("/proc/self/fd").iterdir()),
        series=sum(len(family.samples) for family in manager.registry.collect()),
    )


def build(
    group: str, setup: Setup, *, identity: str, fleet: str, stamp: int, is_alone: bool
) -> rk.Manager:
    class WidgetReconciler(CountedPasses, rk.Reconciler[widget_class(group)]):  # type: ignore[misc]
        pass

    manager = rk.Manager(
        identity=identity,
        fleet=rk.Fleet(namespace=fleet),
        # A new group, so that no Lease of a killed replica is waited for.
        sharding=None if is_alone else rk.Sharding(group=f"start-{stamp}", by=rk.by_cluster),
        lease_namespace=fleet,
        lease_duration=setup.lease_duration,
    )
    reconciler = WidgetReconciler(setup, stamp)
    manager.add(reconciler, workers=setup.workers, in_fleet=True)
    spec_of(manager).observers.append(lambda _: reconciler.beginning)
    return manager


if __name__ == "__main__":
    manager = build(sys.argv[1], Setup.from_json(sys.argv[2]), **json.loads(sys.argv[3]))
    manager.run()
