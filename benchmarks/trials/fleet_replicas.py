"""The driver's view of the replicas that serve a fleet."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any

import attrs

from benchmarks.ipc.process import Process
from benchmarks.operators.fleet import LEVELS, PROGRESS
from benchmarks.trials.replicas import SLOTS
from reconcilekit.coordination.formats import slot_of

_LOOK_SECONDS = 0.1


@attrs.frozen(kw_only=True)
class Progress:
    """One replica's report."""

    began_at: float | None
    """When it was first given slots, or without sharding when it had started."""
    first_passes: dict[str, int]
    """For each member that it serves, since it began to."""
    last_first_pass_at: dict[str, float]
    connected: list[str]
    down: list[str]
    cached: int
    shared_edits: int
    received_bytes: int
    most_at_once: int


@attrs.define
class FleetReplica:
    """One process, which answers each order with one report."""

    process: Process = attrs.field(init=False)
    _reports: asyncio.Queue[dict[str, Any]] = attrs.Factory(asyncio.Queue)

    def record(self, _at: float, **fields: Any) -> None:
        self._reports.put_nowait(fields)

    async def progress(self) -> Progress:
        self.process.order(PROGRESS)
        return Progress(**await self._reports.get())

    async def levels(self) -> dict[str, float]:
        self.process.order(LEVELS)
        return await self._reports.get() | {"memory": self.process.anonymous_megabytes()}


@attrs.define
class FleetReplicas:
    """Replicas that were started together."""

    say: Callable[[str], None]
    each: list[FleetReplica] = attrs.Factory(list)
    most_at_once: int = 0

    async def progress(self) -> list[Progress]:
        reports = await asyncio.gather(*(replica.progress() for replica in self.each))
        self.most_at_once = max(one.most_at_once for one in reports)
        return reports

    async def until(self, is_reached: Callable[[list[Progress]], bool]) -> list[Progress]:
        while not is_reached(reports := await self.progress()):
            await asyncio.sleep(_LOOK_SECONDS)
        return reports

    async def wait_served(self, members: Collection[str], objects: int) -> float:
        """When the last of their objects had its first pass, on the replica that now has it."""

        def are_served(reports: list[Progress]) -> bool:
            served = [
                name
                for one in reports
                for name, passes in one.first_passes.items()
                if passes >= objects and name in members
            ]
            return sorted(served) == sorted(members)

        reports = await self.until(are_served)
        times = (one.last_first_pass_at.get(name, 0) for one in reports for name in members)
        return max(times)

    async def wait_shared(self, members: Collection[str], objects: int) -> float:
        """As `wait_served`, once no more members will move between the replicas."""
        self.say(f"sharing {len(members)} members among {len(self.each)}")
        while True:
            served_at = await self.wait_served(members, objects)
            reports = await self.progress()
            # What is shared out is slots, and some have two members.
            held = [{slot_of(name, SLOTS) for name in one.connected} for one in reports]
            counts = list(map(len, held))
            if max(counts) - min(counts) <= 1 and sum(counts) == len(set().union(*held)):
                return max(served_at, await self.wait_served(members, objects))
            await asyncio.sleep(_LOOK_SECONDS)

    async def wait_left(self, members: Collection[str]) -> None:
        await self.until(lambda reports: all(set(members).isdisjoint(r.connected) for r in reports))

    async def wait_down(self, members: Collection[str]) -> None:
        await self.until(lambda reports: {n for one in reports for n in one.down} >= set(members))
