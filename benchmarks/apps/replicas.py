"""The controller's processes, and what their reports say of the backlog."""

import contextlib
import functools
import secrets
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import attrs

from benchmarks.ipc.process import Process, operator_process
from benchmarks.parameters import FIFO, RECONCILEKIT
from benchmarks.trials.replicas import SLOTS
from reconcilekit import Key
from reconcilekit.coordination.formats import slot_of

SHARDED = "sharded"
REPLICAS = {RECONCILEKIT: 1, FIFO: 1, SHARDED: 3}


@attrs.define
class Replicas:
    """The processes of one contender, with the passes and slots that they have reported."""

    slots: list[set[int]]
    """Those that each serves, if they are sharded."""
    processes: list[Process] = attrs.Factory(list)
    started: set[Key] = attrs.Factory(set)
    """The Apps on which a pass has begun, since `forget_passes`."""
    synced: set[Key] = attrs.Factory(set)

    def record(
        self,
        replica: int,
        _read_at: float,
        *,
        event: str,
        key: Sequence[str] = (),
        slots: Sequence[int] = (),
        **_: object,
    ) -> None:
        if event == "opened":
            self.slots[replica].update(slots)
        elif event == "closed":
            self.slots[replica].difference_update(slots)
        else:
            {"start": self.started, "synced": self.synced}[event].add(Key(*key))

    def forget_passes(self) -> None:
        self.started.clear()
        self.synced.clear()

    def count_waiting(self, due: set[Key], *, beside: str) -> int:
        """Those of `due` that have had no pass, on the replica that serves the given namespace."""
        waiting = due - self.started
        for slots in self.slots:
            if _slot(beside) in slots:
                return sum(_slot(key.namespace) in slots for key in waiting)
        # Without sharding, or while the slot moves: probes must not pause for that.
        return len(waiting)


@functools.cache
def _slot(namespace: str) -> int:
    return slot_of(namespace, SLOTS)


@contextlib.asynccontextmanager
async def running_replicas(
    contender: str, kubeconfig: Path, *, lease_duration: int
) -> AsyncIterator[Replicas]:
    replicas = Replicas([set() for _ in range(REPLICAS[contender])])
    async with contextlib.AsyncExitStack() as stack:
        for number in range(REPLICAS[contender]):
            # As a Deployment's pods do, it has a new name. One that keeps returning is held back.
            arguments = [contender, f"replica-{secrets.token_hex(4)}", str(lease_duration)]
            record = functools.partial(replicas.record, number)
            process = operator_process("benchmarks.apps.controller", arguments, kubeconfig, record)
            replicas.processes.append(await stack.enter_async_context(process))
        yield replicas
