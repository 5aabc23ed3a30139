"""The steps of a trial in which passes do nothing, so that the operator's own cost shows."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import attrs

from benchmarks.ipc.collector import Collector, collector_process
from benchmarks.ipc.pass_counts import PassCounts, new_pass_counts, number_of
from benchmarks.ipc.process import Process, operator_process
from benchmarks.kinds.widgets import Widgets
from benchmarks.parameters import KOPF, TRACED
from benchmarks.trials.widgets import WidgetTrial
from reconcilekit import Key

_QUIET_SECONDS = 0.25
_MOST_QUIET_LOAD = 0.05


@attrs.frozen
class CostProcess:
    """The running operator of a `CostTrial`, and what its start took."""

    process: Process
    pass_counts: PassCounts
    start_seconds: float
    """From before the process began until each object had had a pass."""
    cpu_seconds_at_first_pass: float
    collector: Collector | None = None

    async def cpu_seconds_when_quiet(self) -> float:
        """Work that the operator has put off, such as sending spans, belongs to what caused it."""
        while True:
            is_sent = not self.collector or self.collector.passes >= sum(self.pass_counts.read())
            before = self.process.cpu_seconds()
            await asyncio.sleep(_QUIET_SECONDS)
            if self.process.cpu_seconds() - before < _MOST_QUIET_LOAD * _QUIET_SECONDS and is_sent:
                return before


@attrs.define
class CostTrial(WidgetTrial):
    """A trial that measures the CPU time and memory of an operator whose passes do nothing."""

    _stamps: Iterator[int] = attrs.field(factory=lambda: itertools.count(1), init=False)

    @contextlib.asynccontextmanager
    async def operator_over_all(self, *, stamp: int = 0) -> AsyncIterator[CostProcess]:
        """Starts the operator, and waits for its initial passes."""
        assert isinstance(self.cluster.kind, Widgets)
        with new_pass_counts(len(self.cluster.created_at)) as pass_counts:
            arguments = [self.cluster.kind.group, self.setup.workers, pass_counts.path, stamp]
            module = f"benchmarks.{'kopf' if self.contender == KOPF else 'operators'}.cost"
            traced = collector_process() if self.contender == TRACED else contextlib.nullcontext()
            async with traced as collector:
                variables = collector.variables(self.setup.window_seconds) if collector else None
                began = time.monotonic()
                async with operator_process(
                    module, list(map(str, arguments)), self.kubeconfig, print, variables=variables
                ) as process:
                    await pass_counts.wait_first_pass()
                    cpu_seconds = process.cpu_seconds()
                    await pass_counts.wait_all_passed()
                    seconds = time.monotonic() - began
                    yield CostProcess(process, pass_counts, seconds, cpu_seconds, collector)

    @contextlib.asynccontextmanager
    async def stamping_operator(self) -> AsyncIterator[CostProcess]:
        """Starts the operator with a new stamp, and waits until every status has it."""
        stamp, unstamped = next(self._stamps), {key.name for key in self.cluster.created_at}

        def note(obj: dict[str, Any]) -> None:
            if obj.get("status", {}).get("stamp") == stamp:
                unstamped.discard(obj["metadata"]["name"])

        self.cluster.on_seen = note
        async with self.operator_over_all(stamp=stamp) as running:
            await self.wait("stamping", lambda: len(unstamped))
            yield running

    async def rounds(self, phase: str) -> AsyncIterator[None]:
        """The contenders alternate, so that a slow spell of the machine meets both."""
        for number in range(1, self.setup.rounds + 1):
            await self.turn.let_others_go()
            self.say(f"round {number} of {self.setup.rounds}: {phase}")
            yield

    async def update(self, running: CostProcess, keys: Sequence[Key], *, rate: float) -> float:
        """Edits each once. Returns the operator's CPU seconds until each has had its pass."""
        cpu_seconds, before = await running.cpu_seconds_when_quiet(), running.pass_counts.read()

        def count_unserved() -> int:
            now = running.pass_counts.read()
            return sum(now[number_of(key.name)] == before[number_of(key.name)] for key in keys)

        await self.edit(keys, count=len(keys), rate=rate)
        await self.wait("the updates", count_unserved)
        return await running.cpu_seconds_when_quiet() - cpu_seconds

    def check_work(self) -> None:
        """The steps wait for every pass and stamp, so nothing is left to check."""
