"""The steps of a trial that takes one operator through a start, a relist and a resync."""

import asyncio
import contextlib
import itertools
import math
import operator
import time
from collections.abc import AsyncIterator, Iterator

import aiohttp
import attrs
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.ipc.pass_counts import PassCounts, new_pass_counts
from benchmarks.ipc.process import Process, operator_process
from benchmarks.kinds.base import namespace_of
from benchmarks.kinds.widgets import Widgets
from benchmarks.operators.growth import END_PHASE, RELIST
from benchmarks.parameters import TrialFailed
from benchmarks.trials.widgets import WidgetTrial
from reconcilekit import Key
from reconcilekit.concurrency import background_tasks
from reconcilekit.testing import FaultProxy
from reconcilekit.testing.servers import free_port

PROBES = "probes"
_PROBES_IN_A_ROW = 7
_LOOK_SECONDS = 0.01
_SCRAPE_SECONDS = 1.0
# The default period gives passes after 36 s, which would be blamed on a relist or an edit.
_NO_RESYNC = 1e9


class ProbedWidgets(Widgets):
    """The driver watches only the probes, or it would list as much as the operator."""

    @property
    def watch_path(self) -> str:
        return self.path_in(namespace_of(self.trial_name, PROBES))


@attrs.frozen
class Phase:
    """The longest stall of the event loop, and the peak memory, in one phase."""

    stall_ms: float
    stall_cpu_ms: float
    peak_megabytes: float


@attrs.frozen
class GrowthProcess:
    """The running operator of a `GrowthTrial`, which takes orders and serves metrics."""

    process: Process
    pass_counts: PassCounts
    began: float
    _address: str
    _reports: asyncio.Queue[dict[str, float]]

    async def end_phase(self) -> Phase:
        """The extremes since the last call."""
        self.process.order(END_PHASE)
        said, peak = await self._reports.get(), self.process.peak_megabytes()
        self.process.reset_peak()
        return Phase(1000 * said["stall"], 1000 * said["stall_cpu"], peak)

    async def relist(self) -> float:
        """Returns how long it took."""
        lists, passes = await self.metric("reconcilekit_lists_total"), self.pass_counts.read()
        began = time.monotonic()
        self.process.order(RELIST)
        await self._reports.get()
        seconds = time.monotonic() - began
        if (made := await self.metric("reconcilekit_lists_total") - lists) != 1:
            raise TrialFailed(f"the relist took {made:g} lists")
        if self.pass_counts.read() != passes:
            raise TrialFailed("the relist gave a pass to an object that had not changed")
        return seconds

    async def metric(self, name: str) -> float:
        families = text_string_to_metric_families(await self._scrape())
        return sum(one.value for family in families for one in family.samples if one.name == name)

    async def scrape_for_ever(self) -> None:
        while True:
            await self._scrape()
            await asyncio.sleep(_SCRAPE_SECONDS)

    async def _scrape(self) -> str:
        url = f"http://{self._address}/metrics"
        async with aiohttp.request("GET", url, raise_for_status=True) as response:
            return await response.text()


@attrs.define
class GrowthTrial(WidgetTrial):
    """A trial that measures how a start, a relist and a resync grow with the objects."""

    kind_class = ProbedWidgets

    _probe_numbers: Iterator[int] = attrs.field(factory=itertools.count, init=False)

    @contextlib.asynccontextmanager
    async def scraped_operator(
        self, objects: int, *, resync: float = _NO_RESYNC, through: FaultProxy | None = None
    ) -> AsyncIterator[GrowthProcess]:
        """Starts the operator, and waits for its initial passes."""
        assert isinstance(self.cluster.kind, Widgets)
        address, reports = f"127.0.0.1:{free_port()}", asyncio.Queue[dict[str, float]]()
        with new_pass_counts(objects) as pass_counts:
            arguments = [self.cluster.kind.group, str(pass_counts.path), address, str(resync)]
            began = time.monotonic()
            async with (
                operator_process(
                    "benchmarks.operators.growth",
                    arguments,
                    through.kubeconfig if through else self.kubeconfig,
                    lambda _, **fields: reports.put_nowait(fields),
                ) as process,
                background_tasks() as tasks,
            ):
                running = GrowthProcess(process, pass_counts, began, address, reports)
                await pass_counts.wait_first_pass()
                tasks.start_soon(running.scrape_for_ever)
                await pass_counts.wait_all_passed()
                yield running

    async def peak_in_a_changed_relist(self, keys: list[Key]) -> float:
        """Edits every object behind the operator's back. Gives its peak memory over steady."""
        async with (
            FaultProxy(self.plane) as proxy,
            self.scraped_operator(len(keys), through=proxy) as running,
        ):
            steady = await running.process.resident_megabytes()
            lists, passes = (
                await running.metric("reconcilekit_lists_total"),
                running.pass_counts.read(),
            )
            expired = proxy.answer(410, path="/widgets")
            proxy.expire_watches(path="/widgets")
            self.say(f"editing {len(keys)} objects while the operator cannot watch")
            await self.edit(keys, count=len(keys), rate=math.inf)
            if running.pass_counts.read() != passes:
                raise TrialFailed("the operator heard of an edit before its relist")
            await running.end_phase()
            expired.release()
            await self.wait(
                "relist", lambda: sum(map(operator.eq, passes, running.pass_counts.read()))
            )
            if (made := await running.metric("reconcilekit_lists_total") - lists) != 1:
                raise TrialFailed(f"the relist took {made:g} lists")
            return (await running.end_phase()).peak_megabytes / steady

    async def probe(self) -> list[float]:
        """Creates new objects one after another, and gives their latencies."""
        namespace = namespace_of(self.cluster.kind.trial_name, PROBES)
        latencies = []
        for number in itertools.islice(self._probe_numbers, _PROBES_IN_A_ROW):
            key = Key(namespace, f"probe-{number}")
            await self.cluster.create(key)
            while key not in self.cluster.done_at:
                await asyncio.sleep(_LOOK_SECONDS)
            latencies.append(self.cluster.done_at[key] - self.cluster.created_at[key])
        return latencies

    def check_work(self) -> None:
        """The steps wait for every pass and probe, so nothing is left to check."""
