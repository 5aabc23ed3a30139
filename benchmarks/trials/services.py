"""The steps of a trial in which Services share the calls of their load balancer."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator

import attrs

from benchmarks.ipc.call_log import CallLog
from benchmarks.ipc.process import operator_process
from benchmarks.kinds.services import FIRST_PORT, Services, balancer_of
from benchmarks.parameters import Setup, TrialFailed
from benchmarks.trials.base import Trial
from reconcilekit import Key
from reconcilekit.concurrency import background_tasks

_EDITS_A_CALL = 10
_QUIET_CALLS = 2


@attrs.define
class ServiceTrial(Trial):
    """A trial of the load balancer example, which reconciles Services in batches."""

    kind_class = Services

    calls: CallLog = attrs.Factory(CallLog)
    """Of the operator that started last."""
    edited_ports: dict[Key, int] = attrs.Factory(dict)

    @property
    def most_at_once(self) -> int:
        return self.calls.most_at_once

    @contextlib.asynccontextmanager
    async def operator(self, namespace: str, setup: Setup | None = None) -> AsyncIterator[CallLog]:
        arguments = [namespace, (setup or self.setup).to_json()]
        calls = self.calls = CallLog()
        async with operator_process(
            "benchmarks.operators.batch", arguments, self.kubeconfig, calls.record
        ):
            yield calls

    async def wait_until_quiet(self, phase: str, keys: list[Key]) -> None:
        """Waits on after all are served, so that needless calls are counted too."""
        await self.wait(phase, lambda: sum(key.name not in self.calls.served for key in keys))
        quiet = _QUIET_CALLS * self.setup.pass_seconds
        await self.wait(
            f"{phase}, until calls stop",
            lambda: int(not self.calls.is_quiet_since(time.monotonic() - quiet)),
        )

    @contextlib.asynccontextmanager
    async def kept_busy(self, keys: list[Key]) -> AsyncIterator[None]:
        """Edits Services on every balancer, so that one call follows another."""
        is_over = False
        balancers = self.setup.balancers

        async def edit_in_turn(neighbours: list[Key]) -> None:
            for port, key in enumerate(itertools.cycle(neighbours), FIRST_PORT + 1):
                if is_over:
                    return
                self.edited_ports[key] = port
                await self.cluster.patch(key, {"spec": {"ports": [{"port": port}]}})
                await asyncio.sleep(self.setup.pass_seconds / _EDITS_A_CALL)

        # Not cancelled: nobody would know whether an edit that was cut short had landed.
        async with background_tasks(wait=True) as tasks:
            for first in range(balancers):
                tasks.start_soon(edit_in_turn, keys[first::balancers])
            await self.wait("until all are busy", lambda: max(0, balancers - self.calls.running))
            try:
                yield
            finally:
                is_over = True

    def count_pending_edits(self, probe: Key) -> int:
        """Of the edited Services on the probe's balancer, those that the cloud is behind on."""
        ours = self._balancer(probe)
        return sum(
            self._balancer(key) == ours and not self._has_rule(key) for key in self.edited_ports
        )

    def count_calls_waited(self, probe: Key, *, since: float) -> int:
        return self.calls.count_waited(
            self._balancer(probe),
            probe.name,
            created_at=since,
            done_at=self.cluster.done_at[probe],
        )

    def check_backlog(self, probe: Key, backlog: int) -> None:
        if not backlog:
            raise TrialFailed(f"its balancer had no edit to make when {probe.name} was due")

    def lacking_rules(self) -> list[Key]:
        return [key for key in self.cluster.created_at if not self._has_rule(key)]

    def check_work(self) -> None:
        if lacking := self.lacking_rules():
            raise TrialFailed(f"{len(lacking)} Services lack their rule, as {lacking[0]} does")
        super().check_work()

    def _balancer(self, key: Key) -> str:
        return balancer_of(key, self.setup.balancers)

    def _has_rule(self, key: Key) -> bool:
        ports = self.calls.rules[self._balancer(key)].get(key.name)
        return ports == [self.edited_ports.get(key, FIRST_PORT)]
