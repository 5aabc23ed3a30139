"""The steps of a trial in which each Widget has passes of its own."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Iterator, Sequence

import anyio
import attrs

from benchmarks.ipc.pass_log import PassLog
from benchmarks.ipc.process import operator_process
from benchmarks.kinds.widgets import Widgets
from benchmarks.parameters import KOPF, Setup, TrialFailed
from benchmarks.trials.base import Trial
from reconcilekit import Key
from reconcilekit.concurrency import background_tasks

_EDITS_AT_ONCE = 16


@attrs.define
class WidgetTrial(Trial):
    """A trial of one operator whose passes over Widgets sleep."""

    kind_class = Widgets

    pass_log: PassLog = attrs.Factory(PassLog)
    """Of the operator that started last."""
    edited: list[Key] = attrs.Factory(list)
    _edit_values: Iterator[int] = attrs.field(factory=lambda: itertools.count(1), init=False)

    @property
    def most_at_once(self) -> int:
        return self.pass_log.most_at_once

    @contextlib.asynccontextmanager
    async def operator(self, setup: Setup | None = None) -> AsyncIterator[PassLog]:
        assert isinstance(self.cluster.kind, Widgets)
        module, *arguments = (
            ["benchmarks.kopf.latency"]
            if self.contender == KOPF
            else ["benchmarks.operators.latency", self.contender]
        )
        arguments += [self.cluster.kind.group, (setup or self.setup).to_json()]
        pass_log = self.pass_log = PassLog()
        async with operator_process(module, arguments, self.kubeconfig, pass_log.record):
            yield pass_log

    async def warm_up(self) -> None:
        """Returns once the operator is watching, so that later objects reach it as live creates."""
        key = Key("default", "warm-up")
        await self.cluster.create(key)
        await self.wait_done("warming up", [key])

    async def create_up_to_date(self, keys: list[Key]) -> None:
        """Leaves the objects as an earlier run of the operator would."""
        self.say(f"creating {len(keys)} objects that are up to date")
        status = {"observedGeneration": 1, "steps": self.setup.passes_needed, "done": True}
        await self.cluster.create_all(keys, status=status)
        await self.wait_done("until the watch has seen them", keys)

    async def edit(self, keys: Sequence[Key], *, count: int | None = None, rate: float = 0) -> None:
        """Edits them in turn, `count` times in all or until cancelled. The set-up has a rate."""
        began, rate = time.monotonic(), rate or self.setup.edits_a_second
        edits = itertools.islice(enumerate(itertools.cycle(keys), 1), count)

        async def edit_when_due() -> None:
            for number, key in edits:
                await asyncio.sleep(began + number / rate - time.monotonic())
                # An edit that is cut off could land after the last check.
                with anyio.CancelScope(shield=True):
                    await self.cluster.patch(key, {"spec": {"edit": next(self._edit_values)}})
                    self.edited.append(key)

        async with background_tasks(wait=True) as tasks:
            for _ in range(_EDITS_AT_ONCE):
                tasks.start_soon(edit_when_due)

    async def wait_passes(self, phase: str, passes: int, keys: list[Key]) -> None:
        await self.wait(phase, lambda: len(self.pass_log.short_of(passes, keys)))

    def check_backlog(self, probe: Key, backlog: int) -> None:
        if backlog < self.setup.workers:
            raise TrialFailed(f"the backlog was down to {backlog} when {probe.name} was due")

    def check_work(self) -> None:
        keys = self.cluster.created_at
        if short := self.pass_log.short_of(self.setup.passes_needed, keys):
            raise TrialFailed(
                f"{len(short)} of {len(keys)} objects lack a pass, as {short[0]} does"
            )
        super().check_work()
