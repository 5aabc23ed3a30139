"""The steps of a trial in which the operator's event loop is what is scarce."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import attrs

from benchmarks.ipc.pass_log import PassLog
from benchmarks.ipc.process import Process, operator_process
from benchmarks.kinds.widgets import Widgets
from benchmarks.parameters import RELEASED
from benchmarks.trials.base import numbered_keys
from benchmarks.trials.released import released_library
from benchmarks.trials.widgets import WidgetTrial
from reconcilekit import Key

_MOST_QUIET_LOAD = 0.05


@attrs.define
class LoadedTrial(WidgetTrial):
    """A trial of an operator whose old Widgets compute, and whose new ones get children."""

    @contextlib.asynccontextmanager
    async def loaded_operator(self, *namespaces: str) -> AsyncIterator[Process]:
        assert isinstance(self.cluster.kind, Widgets)
        arguments = [self.contender, self.cluster.kind.group, self.setup.to_json(), *namespaces]
        self.pass_log = PassLog()
        with released_library() if self.contender == RELEASED else contextlib.nullcontext() as src:
            async with operator_process(
                "benchmarks.operators.loaded",
                arguments,
                self.kubeconfig,
                self.pass_log.record,
                first_on_path=src,
            ) as process:
                yield process

    async def probe_apart(self, namespace: str, prefix: str, backlog: list[Key]) -> list[Key]:
        """Creates new objects at random moments, one in each `window_seconds`."""
        began, window = time.monotonic(), self.setup.window_seconds
        probes = numbered_keys(namespace, prefix, self.setup.probes)
        for slot, key in enumerate(probes):
            await asyncio.sleep(began + (slot + self.rng.random() / 2) * window - time.monotonic())
            if backlog:
                self.backlog_at_probes.append(self.pass_log.count_unstarted(backlog))
                self.check_backlog(key, self.backlog_at_probes[-1])
            await self.cluster.create(key)
        return probes

    async def wait_quiet(self, process: Process) -> None:
        """Until it has used next to no CPU for a whole window."""
        self.say("waiting for the operator to go quiet")
        while True:
            before = process.cpu_seconds()
            await asyncio.sleep(self.setup.window_seconds)
            if process.cpu_seconds() - before < _MOST_QUIET_LOAD * self.setup.window_seconds:
                return
