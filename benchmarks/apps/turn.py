"""One contender's turn on the Apps: a restart, a rest, and a change by the busy tenant."""

import asyncio
import contextlib
import os
import random
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import attrs

from benchmarks.apps.replicas import SHARDED, Replicas, running_replicas
from benchmarks.apps.results import AT_REST, CHANGE, RESTART, Probe, Record
from benchmarks.apps.sizes import Size
from benchmarks.apps.tenants import QUIET, Tenants
from benchmarks.trials.base import wait
from reconcilekit import Key
from reconcilekit.concurrency import background_tasks

# A backlog stands while this part of the Apps that a restart or change made due is waiting.
_STANDING = 0.1
_CHECK_SECONDS = 0.02
_WRITTEN = "apps", "configmaps", "events"


@attrs.define
class Turn:
    """Takes one contender through the phases, and fills in its `record`."""

    contender: str
    size: Size
    tenants: Tenants
    kubeconfig: Path
    rng: random.Random
    say: Callable[[str], None]
    record: Record = attrs.Factory(Record)
    _probes: dict[Key, Probe] = attrs.Factory(dict)

    async def set_up(self) -> None:
        await self.tenants.grant_rights()
        async with self._running() as replicas:
            self.say(f"creating {self.size.apps} Apps")
            await self.tenants.cluster.create_all(self.tenants.apps)
            await self._drain(replicas, self.tenants.apps)
        await self._count_idle_writes()
        await self.tenants.check(self.tenants.apps)

    async def _count_idle_writes(self) -> None:
        """A restart syncs every App. This one has no probes, so any write is one too many."""
        self.say("syncing them again, with nothing changed")
        before = await self.tenants.cluster.count_writes(_WRITTEN)
        async with self._running() as replicas:
            await self._drain(replicas, self.tenants.apps)
        self.record.idle_writes = await self.tenants.cluster.count_writes(_WRITTEN) - before

    async def measure(self) -> None:
        """A backlog that is gone before its phase has had all its probes is made again."""
        if self.contender == SHARDED:
            # A restart finds its shard table. A new group would first wait a lease duration.
            async with self._running() as replicas:
                await self._wait_for_a_pass(replicas)
        while self._lacks_probes(RESTART):
            async with self._running() as replicas:
                await self._restart(replicas)
                if not self._lacks_probes(RESTART):
                    await self._send_probes(AT_REST, lambda: 0, least=0)
                    await self._wait_for_probes()
                    while self._lacks_probes(CHANGE):
                        await self._change(replicas)
                    await self._remove_probes()
        await self.tenants.check(self.tenants.apps)

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[Replicas]:
        async with running_replicas(
            self.contender, self.kubeconfig, lease_duration=self.size.lease_duration
        ) as replicas:
            yield replicas
            for process in replicas.processes:
                self.record.peak_megabytes.append(process.peak_megabytes())
                process.stop()
            await wait(
                "stopping", lambda: sum(not one.has_ended for one in replicas.processes), self.say
            )

    async def _restart(self, replicas: Replicas) -> None:
        began, due = time.monotonic(), set(self.tenants.apps)
        await self._wait_for_a_pass(replicas)
        self.record.start_seconds.append(time.monotonic() - began)
        await self._probe_backlog(RESTART, replicas, due, self.tenants.apps)
        self.record.drain_seconds[RESTART].append(time.monotonic() - began)
        await self._wait_for_probes()

    async def _change(self, replicas: Replicas) -> None:
        began, due = time.monotonic(), set[Key]()
        replicas.forget_passes()
        async with background_tasks(wait=True) as tasks:
            tasks.start_soon(self.tenants.change_busy, due)
            await self._probe_backlog(CHANGE, replicas, due, self.tenants.busy)
        self.record.drain_seconds[CHANGE].append(time.monotonic() - began)
        await self._wait_for_probes()

    async def _probe_backlog(
        self, phase: str, replicas: Replicas, due: set[Key], keys: list[Key]
    ) -> None:
        """Probes whenever the backlog stands, until it has drained. `due` grows to `keys`."""

        def count_backlog() -> int:
            return replicas.count_waiting(due, beside=QUIET)

        least = _STANDING * len(keys)
        while self._lacks_probes(phase) and not replicas.started.issuperset(keys):
            await self._send_probes(phase, count_backlog, least=least)
            await asyncio.sleep(_CHECK_SECONDS)
        await self._drain(replicas, keys)

    async def _send_probes(
        self, phase: str, count_backlog: Callable[[], int], *, least: float
    ) -> None:
        """At random moments. None waits for the one before it, or for the answer to its request."""
        async with background_tasks(wait=True) as tasks:
            while self._lacks_probes(phase) and (backlog := count_backlog()) >= least:
                key = Key(QUIET, f"probe-{self.contender}-{len(self._probes)}")
                self._probes[key] = probe = Probe(backlog=backlog, load=os.getloadavg()[0])
                self.record.probes[phase].append(probe)
                tasks.start_soon(self.tenants.cluster.create, key)
                await asyncio.sleep(self.rng.expovariate(self.size.probes_a_second))

    def _lacks_probes(self, phase: str) -> bool:
        return len(self.record.probes[phase]) < self.size.probes

    async def _wait_for_a_pass(self, replicas: Replicas) -> None:
        await wait("starting", lambda: int(not replicas.started), self.say)

    async def _drain(self, replicas: Replicas, keys: list[Key]) -> None:
        due = set(keys)
        await wait("draining", lambda: len(due - replicas.synced), self.say)

    async def _wait_for_probes(self) -> None:
        cluster = self.tenants.cluster
        await wait("the probes", lambda: len(self._probes.keys() - cluster.done_at), self.say)
        for key, probe in self._probes.items():
            probe.seconds = cluster.done_at[key] - cluster.created_at[key]

    async def _remove_probes(self) -> None:
        """So that the next contender starts from the same Apps."""
        self.say("checking and deleting the probes")
        old = [key for key in self.tenants.apps if key.namespace == QUIET]
        await self.tenants.check([*old, *self._probes], namespace=QUIET)
        await self.tenants.delete_probes(list(self._probes))
