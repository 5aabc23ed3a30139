"""Runs trials, each on a fresh kind and within a deadline."""

import asyncio
import random
import sys
import time
from collections.abc import Sequence
from typing import Literal

import aiohttp
import attrs

from benchmarks.cluster import watched_cluster
from benchmarks.scenario import Figures, Scenario, Setup, TrialFailed
from benchmarks.trial import Trial, probing_seconds
from benchmarks.widget import widget_class
from reconcilekit.testing import ControlPlane


@attrs.define
class Result:
    scenario: str
    contender: str
    setup: Setup
    outcome: Literal["ok", "failed", "timed out"] = "ok"
    reason: str = ""
    figures: Figures = attrs.Factory(dict)
    backlog_at_probes: list[int] = attrs.Factory(list)
    most_passes_at_once: int = 0


async def run_trials(
    scenarios: Sequence[Scenario], size: str, *, jobs: int, seed: int, timeout: float | None = None
) -> list[Result]:
    trials = [(scenario, contender) for scenario in scenarios for contender in scenario.contenders]
    room = asyncio.Semaphore(jobs)

    async def run_in_turn(scenario: Scenario, contender: str) -> Result:
        async with room:
            return await _run_trial(plane, scenario, contender, scenario.sizes[size], seed, timeout)

    async with ControlPlane() as plane:
        await plane.install(*(widget_class(_api_group(*trial)) for trial in trials))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run_in_turn(*trial)) for trial in trials]
    return [task.result() for task in tasks]


def _api_group(scenario: Scenario, contender: str) -> str:
    return f"{contender}.{scenario.name}.example.com"


async def _run_trial(
    plane: ControlPlane,
    scenario: Scenario,
    contender: str,
    setup: Setup,
    seed: int,
    timeout: float | None,
) -> Result:
    timeout = timeout or 120 + 3 * (setup.ideal_drain + probing_seconds(setup))
    result = Result(scenario.name, contender, setup)
    began, phase = time.monotonic(), "starting"

    def say(text: str) -> None:
        nonlocal phase
        phase = text
        seconds = time.monotonic() - began
        print(f"{scenario.name}/{contender} {seconds:4.0f} s  {text}", file=sys.stderr)

    try:
        async with (
            asyncio.timeout(timeout),
            watched_cluster(plane, _api_group(scenario, contender)) as cluster,
        ):
            # One seed gives every contender its probes at the same moments.
            trial = Trial(contender, setup, cluster, plane.kubeconfig, random.Random(seed), say)
            figures = await scenario.script(trial)
            trial.check_work()
            result.figures = figures
            result.backlog_at_probes = trial.backlog_at_probes
            result.most_passes_at_once = trial.ledger.most_at_once
    except* TimeoutError:
        result.outcome, result.reason = "timed out", f"after {timeout:.0f} s, at '{phase}'"
    except* (TrialFailed, aiohttp.ClientError) as errors:
        result.outcome, result.reason = "failed", str(errors.exceptions[0])
    say(result.outcome)
    return result
