"""Several Managers in one test, which join and leave."""

import contextlib
import time

from reconcilekit.concurrency import background_tasks
from reconcilekit.runtime.manager import runtime_of
from tests.support.waiting import eventually


class Replica:
    def __init__(self, manager, reconciler):
        self.manager = manager
        self.reconciler = reconciler
        self.has_ended = False

    @property
    def slots(self):
        return set(runtime_of(self.manager).handover.served)

    def stored(self, kind):
        informers = [
            one for one in runtime_of(self.manager).clusters[""].informers if one.kind == kind
        ]
        return {entry.key.name for informer in informers for entry in informer.store.entries()}

    @property
    def is_ready(self):
        return not any(runtime_of(self.manager).readiness().values())

    async def serve(self):
        await self.manager.serve()
        self.has_ended = True

    async def stop(self):
        self.manager.stop()
        await eventually(lambda: self.has_ended)


class Replicas:
    def __init__(self, tasks, new_manager):
        self._tasks = tasks
        self._new_manager = new_manager
        self._started = []

    async def start(self, reconciler, **options):
        manager = self._new_manager(**{"identity": f"pod-{len(self._started)}"} | options)
        manager.add(reconciler)
        self._started.append(replica := Replica(manager, reconciler))
        self._tasks.start_soon(replica.serve)
        await manager.wait_ready()
        return replica

    async def settle(self, slots):
        """Waits until the live replicas share `slots` evenly, and have done their work."""
        live = [one for one in self._started if not one.has_ended]

        def is_even():
            counts = [len(one.slots) for one in live]
            return sum(counts) == slots and max(counts) - min(counts) <= 1

        await eventually(is_even)
        for one in live:
            await one.manager.wait_settled()


@contextlib.asynccontextmanager
async def replicas_of(new_manager, **common):
    async with background_tasks() as tasks:
        yield Replicas(tasks, lambda **options: new_manager(**common | options))


async def has_passed(seconds, *, since):
    """For tests of what must not happen within a Lease's duration."""
    await eventually(lambda: time.monotonic() > since + seconds)
