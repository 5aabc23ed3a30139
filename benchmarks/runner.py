"""Runs trials, each on objects of its own and within a deadline."""

import asyncio
import random
import sys
import time
from collections.abc import Sequence
from typing import Literal

import aiohttp
import attrs

from benchmarks.cluster import watched_cluster
from benchmarks.kind import Kind
from benchmarks.scenario import Figures, Scenario, Setup, TrialFailed
from benchmarks.trial import probing_seconds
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
    trials = [(each, name, each.sizes[size]) for each in scenarios for name in each.contenders]
    room = asyncio.Semaphore(jobs)

    async def run_in_turn(scenario: Scenario, contender: str, setup: Setup) -> Result:
        async with room:
            return await _run_trial(plane, scenario, contender, setup, seed, timeout)

    async with ControlPlane() as plane:
        if classes := [cls for trial in trials for cls in _kind(*trial).classes_to_install()]:
            await plane.install(*classes)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run_in_turn(*trial)) for trial in trials]
    return [task.result() for task in tasks]


def _kind(scenario: Scenario, contender: str, setup: Setup) -> Kind:
    return scenario.trial_class.kind_class(f"{contender}-{scenario.name}", setup)


async def _run_trial(
    plane: ControlPlane,
    scenario: Scenario,
    contender: str,
    setup: Setup,
    seed: int,
    timeout: float | None,
) -> Result:
    timeout = timeout or 120 + 3 * (
        setup.ideal_drain + probing_seconds(setup) + setup.window_seconds + setup.lease_duration
    )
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
            watched_cluster(plane, _kind(scenario, contender, setup)) as cluster,
        ):
            # One seed gives every contender its probes at the same moments.
            rng = random.Random(seed)
            trial = scenario.trial_class(contender, setup, cluster, plane.kubeconfig, rng, say)
            figures = await scenario.script(trial)
            trial.check_work()
            result.figures = figures
            result.backlog_at_probes = trial.backlog_at_probes
            result.most_passes_at_once = trial.most_at_once
    except* TimeoutError:
        result.outcome, result.reason = "timed out", f"after {timeout:.0f} s, at '{phase}'"
    except* (TrialFailed, aiohttp.ClientError) as errors:
        result.outcome, result.reason = "failed", str(errors.exceptions[0])
    say(result.outcome)
    return result
