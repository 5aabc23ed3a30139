"""The steps of a trial in which several operator processes share the Widgets."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Sequence

import anyio
import attrs
from anyio.abc import TaskGroup, TaskStatus

from benchmarks.ipc.process import Process, operator_process
from benchmarks.ipc.replica_log import Replica, Usage
from benchmarks.kinds.widgets import Widgets
from benchmarks.operators.replica import HURRY, MEASURE
from benchmarks.parameters import TrialFailed
from benchmarks.trials.widgets import WidgetTrial
from reconcilekit import Key, Sharding
from reconcilekit.concurrency import background_tasks

SLOTS = Sharding(group="default").slots


@attrs.define
class ReplicasTrial(WidgetTrial):
    """A trial that starts, measures and kills several replicas."""

    members: list[Replica] = attrs.Factory(list)
    """All that were ever started, oldest first."""
    _tasks: TaskGroup = attrs.field(init=False)

    @property
    def most_at_once(self) -> int:
        return max(member.pass_log.most_at_once for member in self.members)

    @contextlib.asynccontextmanager
    async def replica_processes(self) -> AsyncIterator[None]:
        """Processes are started inside it, and end with it."""
        async with background_tasks() as self._tasks:
            yield

    async def start(self, *, by: str | None = None, namespaces: list[str] | None = None) -> Replica:
        kind = self.cluster.kind
        assert isinstance(kind, Widgets)
        member = Replica(f"{kind.trial_name}-{len(self.members)}")
        role = {"identity": member.identity, "by": by, "namespaces": namespaces}
        arguments = [kind.group, self.setup.to_json(), json.dumps(role)]

        async def run(task_status: TaskStatus[Process]) -> None:
            async with operator_process(
                "benchmarks.operators.replica", arguments, self.kubeconfig, member.record
            ) as process:
                task_status.started(process)
                await anyio.sleep_forever()

        member.process = await self._tasks.start(run)
        self.members.append(member)
        return member

    async def wait_shared(self, members: Sequence[Replica]) -> None:
        def count_misplaced() -> int:
            counts = [len(member.slots) for member in members]
            short = sum(max(0, SLOTS // len(members) - count) for count in counts)
            return short or abs(SLOTS - sum(counts))

        await self.wait(f"sharing the slots among {len(members)}", count_misplaced)

    async def kill_after_a_renewal(self, member: Replica) -> float:
        """That is the worst moment: its Lease has the whole duration left."""
        before = await self.cluster.last_renewal(member.identity)
        while await self.cluster.last_renewal(member.identity) == before:
            await asyncio.sleep(0.02)
        member.process.kill()
        sent_at = time.monotonic()
        await self.wait("killing a replica", lambda: int(not member.process.has_ended))
        member.killed_at = time.monotonic()
        return sent_at

    async def usages(self, members: Sequence[Replica]) -> list[Usage]:
        for member in members:
            member.usage = None
            member.process.order(MEASURE)
        while not all(member.usage for member in members):
            await asyncio.sleep(0.02)
        return [member.usage for member in members if member.usage]

    async def wait_counted(self, members: Sequence[Replica], passes: int) -> None:
        self.say(f"waiting for {passes} passes")
        while sum(usage.passes for usage in await self.usages(members)) < passes:
            await asyncio.sleep(0.2)

    @contextlib.asynccontextmanager
    async def kept_edited(self, keys: Sequence[Key]) -> AsyncIterator[None]:
        async with background_tasks() as tasks:
            tasks.start_soon(self.edit, keys)
            yield

    async def finish_backlog(self, member: Replica) -> None:
        """With instant passes, until each object has had one and is done at its last generation."""
        member.process.order(HURRY)
        keys = list(self.cluster.created_at)
        await self.wait("the backlog", lambda: len(member.pass_log.short_of(1, keys)))
        self.say("waiting for the last generations")
        while not all(map(self.cluster.kind.is_done, (await self.cluster.read_all()).values())):
            await asyncio.sleep(0.5)

    def check_work(self) -> None:
        """The scripts wait for all passes, so only the cap on workers is left to check."""
        if self.most_at_once > self.setup.workers:
            raise TrialFailed(f"{self.most_at_once} passes ran on {self.setup.workers} workers")
