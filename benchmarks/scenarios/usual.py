"""The operator that people write: each object owns a ConfigMap, a Service and a Deployment."""

import functools

from benchmarks.parameters import KOPF, RECONCILEKIT, RELEASED, Setup
from benchmarks.scenario import Ceiling, Figures, Scenario, Target
from benchmarks.trials.sites import SiteTrial, Usage

FIRST_RUN, RESTART, POLL = PHASES = ("first run", "restart", "poll")
TIME, CPU, WRITES = "time (s)", "the operator's CPU (s)", "writes of children an object"
MEMORY, PEAK = "resident memory (MB)", "peak memory (MB)"


def figure(phase: str, measure: str) -> str:
    return f"{phase}: {measure}"


def note(figures: Figures, phase: str, usage: Usage) -> None:
    for measure, sample in (
        (TIME, usage.seconds),
        (CPU, usage.cpu_seconds),
        (WRITES, usage.writes_an_object),
        (MEMORY, usage.resident_megabytes),
        (PEAK, usage.peak_megabytes),
    ):
        figures.setdefault(figure(phase, measure), []).append(sample)


async def script(trial: SiteTrial) -> Figures:
    figures: Figures = {}
    await trial.create_sites()
    async with trial.started_operator(FIRST_RUN) as (_, usage):
        note(figures, FIRST_RUN, usage)
        await trial.checked_versions()
        await trial.check_drift_is_repaired()
    settled = await trial.checked_versions()

    for _ in range(trial.setup.rounds):
        async with trial.started_operator(RESTART) as (running, usage):
            note(figures, RESTART, usage)
            note(figures, POLL, await trial.poll(running))
    await trial.check_unchanged(settled)
    return figures


def against_released(phase: str, measure: str, factor: float) -> Target:
    return Target(figure=figure(phase, measure), factor=factor, against=RELEASED)


# The window is how long an operator must be quiet for a phase to have ended.
site_setup = functools.partial(
    Setup, workers=16, pass_seconds=0, probes=0, children=3, window_seconds=1
)

SCENARIO = Scenario(
    name="usual",
    sizes={
        "tiny": site_setup(objects=5, window_seconds=0.3),
        "quick": site_setup(objects=100),
        "full": site_setup(objects=1000, rounds=3),
    },
    trial_class=SiteTrial,
    script=script,
    targets=(
        Ceiling(figure=figure(FIRST_RUN, WRITES), most=3),
        Ceiling(figure=figure(RESTART, WRITES), most=0),
        Ceiling(figure=figure(POLL, WRITES), most=0),
        against_released(FIRST_RUN, CPU, 0.65),
        against_released(RESTART, CPU, 0.4),
        against_released(FIRST_RUN, MEMORY, 1.1),
        against_released(RESTART, MEMORY, 1.1),
    ),
    contenders=(RECONCILEKIT, RELEASED, KOPF),
    counts_requests=True,
)
