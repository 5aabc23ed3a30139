"""Runs trials, each on objects of its own and within a deadline."""

import asyncio
import random
import sys
import time
from collections.abc import Callable, Sequence

import attrs

from benchmarks.kinds.base import Kind
from benchmarks.parameters import RECONCILEKIT, Setup, TrialFailed
from benchmarks.scenario import Result, Scenario
from benchmarks.trials.base import probing_seconds
from benchmarks.trials.cluster import watched_cluster
from benchmarks.trials.turns import turn_on
from reconcilekit.testing import ControlPlane

_LEAST_OBJECTS_A_SECOND = 50


def stages(scenarios: Sequence[Scenario], *, jobs: int) -> list[list[Scenario]]:
    """Stages run one after another, each on a new control plane."""
    served = [each for each in scenarios if each.trial_class]
    together = [each for each in served if (each.overlaps or jobs > 1) and not each.counts_requests]
    apart = [[each] for each in served if each not in together]
    return [together, *apart] if together else apart


@attrs.define(kw_only=True)
class Runner:
    """Runs each contender of each scenario, and hands every result to `on_result`."""

    size: str
    jobs: int
    seed: int
    on_result: Callable[[Result], None]
    timeout: float | None = None
    _began: float = attrs.field(factory=time.monotonic, init=False)
    _ended: int = attrs.field(default=0, init=False)
    _trials: int = attrs.field(default=0, init=False)

    async def run(self, scenarios: Sequence[Scenario]) -> None:
        self._trials = sum(len(each.contenders) for each in scenarios)
        for scenario in scenarios:
            if scenario.trial_class is None:
                setup = scenario.sizes[self.size]
                figures = await scenario.script(setup)
                self._end(Result(scenario.name, RECONCILEKIT, setup, figures=figures))
        for stage in stages(scenarios, jobs=self.jobs):
            await self._run_stage(stage)

    async def _run_stage(self, scenarios: Sequence[Scenario]) -> None:
        trials = [(each, name) for each in scenarios for name in each.contenders]
        machine = asyncio.Semaphore(1 if scenarios[0].counts_requests else self.jobs)
        self._say("control plane", f"starting, for {', '.join(each.name for each in scenarios)}")
        async with ControlPlane() as plane:
            if classes := [cls for one in trials for cls in self._kind(*one).classes_to_install()]:
                await plane.install(*dict.fromkeys(classes))
            async with asyncio.TaskGroup() as group:
                for trial in trials:
                    group.create_task(self._run_trial(plane, machine, *trial))

    def _kind(self, scenario: Scenario, contender: str) -> Kind:
        name = f"{contender}-{scenario.name}"
        return scenario.trial_class.kind_class(name, scenario.sizes[self.size])

    def _say(self, who: str, text: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        progress = f"{minutes:2}:{seconds:02} [{self._ended}/{self._trials}]"
        print(f"{progress} {who}: {text}", file=sys.stderr)

    async def _run_trial(
        self, plane: ControlPlane, machine: asyncio.Semaphore, scenario: Scenario, contender: str
    ) -> None:
        setup = scenario.sizes[self.size]
        timeout = self.timeout or _ample_seconds(setup)
        result, phase = Result(scenario.name, contender, setup), "starting"

        def say(text: str) -> None:
            nonlocal phase
            phase = text
            self._say(f"{scenario.name}/{contender}", text)

        try:
            async with (
                turn_on(machine, timeout=timeout) as turn,
                watched_cluster(plane, self._kind(scenario, contender)) as cluster,
            ):
                # One seed gives every contender its probes at the same moments.
                rng = random.Random(self.seed)
                trial = scenario.trial_class(
                    contender, setup, cluster, plane.kubeconfig, rng, say, turn=turn, plane=plane
                )
                figures = await scenario.script(trial)
                trial.check_work()
                result.figures = figures
                result.backlog_at_probes = trial.backlog_at_probes
                result.most_passes_at_once = trial.most_at_once
        except* TimeoutError:
            result.outcome, result.reason = "timed out", f"after {timeout:.0f} s, at '{phase}'"
        except* Exception as errors:  # Whatever it is, the other trials go on.
            error = errors.exceptions[0]
            result.outcome = "failed"
            result.reason = str(error) if isinstance(error, TrialFailed) else repr(error)
        self._end(result)

    def _end(self, result: Result) -> None:
        self._ended += 1
        outcome = f"{result.outcome}: {result.reason}" if result.reason else result.outcome
        self._say(f"{result.scenario}/{result.contender}", outcome)
        self.on_result(result)


def _ample_seconds(setup: Setup) -> float:
    waits = setup.ideal_drain + probing_seconds(setup) + setup.window_seconds + setup.lease_duration
    objects = setup.objects * (1 + setup.children)
    return 120 + setup.rounds * (3 * waits + objects / _LEAST_OBJECTS_A_SECOND)
