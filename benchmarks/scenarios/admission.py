"""What a review costs the operator, and how long one takes while the operator restarts."""

import collections
import functools
import math

from benchmarks.parameters import KOPF, RECONCILEKIT, Setup
from benchmarks.scenario import Ceiling, Figures, Scenario, Target
from benchmarks.trials.admission import AdmissionTrial
from benchmarks.trials.base import numbered_keys

REVIEW_CPU = "CPU a review (ms)"
FLOOD_CPU = "CPU a review in a flood (ms)"
LISTENING = "restart: until it listens (s)"
REVIEW_P99 = "restart: p99 of a review (ms)"
WRITE_P99 = "restart: p99 of a whole write (ms)"
REVIEWS = "restart: reviews timed"


def p99(samples: list[float]) -> float:
    return sorted(samples)[math.ceil(0.99 * len(samples)) - 1]


async def script(trial: AdmissionTrial) -> Figures:
    figures: Figures = collections.defaultdict(list)
    await trial.create(numbered_keys("default", "old", trial.setup.objects))
    async with trial.webhooks_configured():
        async for _ in trial.rounds("restarting, and writing"):
            async with trial.restarted() as restart:
                for figure, in_a_flood in ((REVIEW_CPU, False), (FLOOD_CPU, True)):
                    used = await trial.cpu_seconds_a_review(restart.running, in_a_flood=in_a_flood)
                    figures[figure].append(1000 * used)
                figures[LISTENING].append(restart.seconds_to_listen)
                figures[REVIEW_P99].append(1000 * p99(restart.reviews))
                figures[WRITE_P99].append(1000 * p99(restart.writes))
                figures[REVIEWS].append(len(restart.reviews))
    return dict(figures)


_setup = functools.partial(Setup, workers=16, pass_seconds=0, probes=0, edits_a_second=50)

SCENARIO = Scenario(
    name="admission",
    sizes={
        "tiny": _setup(objects=20, rounds=1, window_seconds=0.1),
        "quick": _setup(objects=1000, rounds=2, window_seconds=3),
        "full": _setup(objects=10_000, rounds=3, window_seconds=8),
    },
    trial_class=AdmissionTrial,
    script=script,
    targets=(
        Target(figure=REVIEW_CPU, factor=0.5, against=KOPF),
        Target(figure=FLOOD_CPU, factor=0.5, against=KOPF),
        Ceiling(figure=REVIEW_P99, most=100),
    ),
    contenders=(RECONCILEKIT, KOPF),
)
