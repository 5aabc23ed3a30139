"""An operator restarts over old objects whose passes compute, and somebody creates a new one."""

import functools
import statistics

from benchmarks.parameters import FIFO, RECONCILEKIT, RELEASED, Setup
from benchmarks.scenario import DRAIN, LATENCY, PROMPT_DRAIN, Ceiling, Figures, Scenario, Target
from benchmarks.trials.base import numbered_keys
from benchmarks.trials.loaded import LoadedTrial

AT_REST = "latency at rest (s)"
SLOWDOWN = "median latency, over that at rest"


async def script(trial: LoadedTrial) -> Figures:
    namespace = await trial.cluster.create_namespace("all")
    old = numbered_keys(namespace, "old", trial.setup.objects)
    await trial.create_up_to_date(old)

    async with trial.loaded_operator(namespace) as process:
        await trial.wait("restarting", lambda: int(trial.pass_log.most_at_once == 0))
        probes = await trial.probe_apart(namespace, "probe", old)
        await trial.wait_passes("draining", 1, old)
        latencies = await trial.latencies(probes)
        await trial.wait_quiet(process)
        at_rest = await trial.latencies(await trial.probe_apart(namespace, "rest", []))
        return {
            LATENCY: latencies,
            AT_REST: at_rest,
            SLOWDOWN: [statistics.median(latencies) / statistics.median(at_rest)],
            DRAIN: [trial.pass_log.drain_seconds(old)],
        }


setup = functools.partial(Setup, workers=16, pass_seconds=0.01, children=3, window_seconds=1)

SCENARIO = Scenario(
    name="computing",
    sizes={
        "tiny": setup(objects=60, workers=2, pass_seconds=0.02, probes=1, window_seconds=0.1),
        "quick": setup(objects=600, probes=4),
        "full": setup(objects=2000, probes=15),
    },
    trial_class=LoadedTrial,
    script=script,
    targets=(
        Ceiling(figure=SLOWDOWN, most=3),
        PROMPT_DRAIN,
        Target(figure=DRAIN, factor=1.15, against=RELEASED),
    ),
    contenders=(RECONCILEKIT, RELEASED, FIFO),
)
