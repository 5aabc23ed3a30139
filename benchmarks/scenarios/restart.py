"""An operator restarts over old objects that need nothing, and somebody creates a new one."""

import attrs

from benchmarks.scenario import (
    DRAIN,
    LATENCY,
    PROMPT_DRAIN,
    PROMPT_LATENCY,
    Figures,
    Scenario,
    Setup,
)
from benchmarks.trial import Trial
from benchmarks.widget import numbered_keys


async def script(trial: Trial) -> Figures:
    old = numbered_keys("default", "old", trial.setup.objects)
    await trial.create(old)
    async with trial.operator(attrs.evolve(trial.setup, pass_seconds=0)):
        await trial.wait_done("the earlier run", old)

    async with trial.operator() as ledger:
        await trial.wait("restarting", lambda: int(ledger.most_at_once == 0))
        # In the old objects' namespace, so that fairness between groups cannot help.
        probes = await trial.send_probes("default", lambda: ledger.count_unstarted(old))
        await trial.wait_passes("draining", 1, old)
        return {LATENCY: await trial.latencies(probes), DRAIN: [ledger.drain_seconds(old)]}


SCENARIO = Scenario(
    name="restart",
    sizes={
        "tiny": Setup(objects=60, workers=4, pass_seconds=0.2, probes=2),
        "quick": Setup(objects=600, workers=16, pass_seconds=0.64, probes=5),
        "full": Setup(objects=6000, workers=16, pass_seconds=0.64, probes=11),
    },
    script=script,
    targets=(PROMPT_LATENCY, PROMPT_DRAIN),
)
