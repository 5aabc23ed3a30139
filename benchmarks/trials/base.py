"""One contender in one scenario: the steps that a scenario's script is made of."""

import abc
import asyncio
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import attrs

from benchmarks.kinds.base import Kind
from benchmarks.parameters import Setup, TrialFailed
from benchmarks.trials.cluster import Cluster
from benchmarks.trials.turns import Turn
from reconcilekit import Key
from reconcilekit.testing import ControlPlane

# In ideal latencies. A probe falls in the first one of its slot, so probes that are served at
# once never meet, and each is the lone change that the scenarios describe.
_PROBE_SLOT = 2.5
_CHECK_SECONDS = 0.05
_PROGRESS_SECONDS = 15


def numbered_keys(namespace: str, prefix: str, count: int) -> list[Key]:
    return [Key(namespace, f"{prefix}-{number}") for number in range(count)]


def probing_seconds(setup: Setup) -> float:
    return setup.probes * _PROBE_SLOT * setup.ideal_latency


async def wait(phase: str, count_left: Callable[[], int], say: Callable[[str], None]) -> None:
    next_report = 0.0
    while left := count_left():
        if time.monotonic() >= next_report:
            next_report = time.monotonic() + _PROGRESS_SECONDS
            say(f"{phase}: {left} left")
        await asyncio.sleep(_CHECK_SECONDS)


@attrs.define
class Trial(abc.ABC):
    """One contender's run of one scenario. Subclasses add the steps for their operator."""

    kind_class: ClassVar[type[Kind]]

    contender: str
    setup: Setup
    cluster: Cluster
    kubeconfig: Path
    rng: random.Random
    say: Callable[[str], None]
    turn: Turn = attrs.field(kw_only=True)
    plane: ControlPlane = attrs.field(kw_only=True)
    backlog_at_probes: list[int] = attrs.Factory(list)

    @property
    @abc.abstractmethod
    def most_at_once(self) -> int:
        """The most passes or calls that ran at once."""

    @abc.abstractmethod
    def check_backlog(self, probe: Key, backlog: int) -> None:
        """Fails if a probe would have nothing to wait behind."""

    async def create(self, keys: list[Key]) -> None:
        self.say(f"creating {len(keys)} objects")
        await self.cluster.create_all(keys)

    async def wait(self, phase: str, count_left: Callable[[], int]) -> None:
        await wait(phase, count_left, self.say)

    async def wait_done(self, phase: str, keys: list[Key]) -> None:
        await self.wait(phase, lambda: sum(key not in self.cluster.done_at for key in keys))

    async def send_probes(self, namespace: str, count_backlog: Callable[[Key], int]) -> list[Key]:
        """Creates new objects at random moments. None waits for the one before it to be done."""
        setup, began = self.setup, time.monotonic()
        self.say(f"sending {setup.probes} probes")
        probes = numbered_keys(namespace, "probe", setup.probes)
        for slot, key in enumerate(probes):
            moment = began + (slot * _PROBE_SLOT + self.rng.random()) * setup.ideal_latency
            await asyncio.sleep(moment - time.monotonic())
            # Pollers all seem to rest just after the driver has read many reports at once.
            while (backlog := count_backlog(key)) < setup.workers and setup.poll_seconds:
                await asyncio.sleep(_CHECK_SECONDS)
            self.check_backlog(key, backlog)
            self.backlog_at_probes.append(backlog)
            await self.cluster.create(key)
        await asyncio.sleep(began + probing_seconds(setup) - time.monotonic())
        return probes

    async def latencies(self, probes: list[Key]) -> list[float]:
        await self.wait_done("waiting for the probes", probes)
        return [self.cluster.done_at[key] - self.cluster.created_at[key] for key in probes]

    def check_work(self) -> None:
        """Fails unless every status says done, within the cap on workers."""
        setup, keys = self.setup, self.cluster.created_at
        if undone := [key for key in keys if key not in self.cluster.done_at]:
            raise TrialFailed(f"{len(undone)} of {len(keys)} statuses do not say done: {undone[0]}")
        if self.most_at_once > setup.workers:
            raise TrialFailed(f"{self.most_at_once} passes ran on {setup.workers} workers")
