"""The steps of a trial in which each Widget has passes of its own."""

import contextlib
from collections.abc import AsyncIterator

import attrs

from benchmarks.ledger import Ledger
from benchmarks.process import operator_process
from benchmarks.scenario import Setup, TrialFailed
from benchmarks.trial import Trial
from benchmarks.widget import Widgets
from reconcilekit import Key


@attrs.define
class WidgetTrial(Trial):
    kind_class = Widgets

    ledger: Ledger = attrs.Factory(Ledger)
    """Of the operator that started last."""

    @property
    def most_at_once(self) -> int:
        return self.ledger.most_at_once

    @contextlib.asynccontextmanager
    async def operator(self, setup: Setup | None = None) -> AsyncIterator[Ledger]:
        assert isinstance(self.cluster.kind, Widgets)
        arguments = [self.contender, self.cluster.kind.group, (setup or self.setup).to_json()]
        ledger = self.ledger = Ledger()
        async with operator_process(
            "benchmarks.sleeper", arguments, self.kubeconfig, ledger.record
        ):
            yield ledger

    async def warm_up(self) -> None:
        """Returns once the operator is watching, so that later objects reach it as live creates."""
        key = Key("default", "warm-up")
        await self.cluster.create(key)
        await self.wait_done("warming up", [key])

    async def create_up_to_date(self, keys: list[Key]) -> None:
        """Leaves the objects as an earlier run of the operator would."""
        await self.create(keys)
        instant = attrs.evolve(self.setup, pass_seconds=0, poll_seconds=None, tenants=())
        async with self.operator(instant):
            await self.wait_done("the earlier run", keys)

    async def wait_passes(self, phase: str, passes: int, keys: list[Key]) -> None:
        await self.wait(phase, lambda: len(self.ledger.short_of(passes, keys)))

    def check_backlog(self, probe: Key, backlog: int) -> None:
        if backlog < self.setup.workers:
            raise TrialFailed(f"the backlog was down to {backlog} when {probe.name} was due")

    def check_work(self) -> None:
        keys = self.cluster.created_at
        if short := self.ledger.short_of(self.setup.passes_needed, keys):
            raise TrialFailed(
                f"{len(short)} of {len(keys)} objects lack a pass, as {short[0]} does"
            )
        super().check_work()
