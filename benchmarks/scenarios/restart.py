"""An operator restarts over old objects that need nothing, and somebody creates a new one."""

from benchmarks.parameters import CONTENDERS, Setup
from benchmarks.scenario import DRAIN, LATENCY, PROMPT_DRAIN, PROMPT_LATENCY, Figures, Scenario
from benchmarks.trials.base import numbered_keys
from benchmarks.trials.widgets import WidgetTrial


async def script(trial: WidgetTrial) -> Figures:
    old = numbered_keys("default", "old", trial.setup.objects)
    await trial.create_up_to_date(old)

    async with trial.operator() as pass_log:
        await trial.wait("restarting", lambda: int(pass_log.most_at_once == 0))
        # In the old objects' namespace, so that fairness between groups cannot help.
        probes = await trial.send_probes("default", lambda _: pass_log.count_unstarted(old))
        trial.turn.give_up()
        await trial.wait_passes("draining", 1, old)
        return {LATENCY: await trial.latencies(probes), DRAIN: [pass_log.drain_seconds(old)]}


SCENARIO = Scenario(
    name="restart",
    sizes={
        "tiny": Setup(objects=60, workers=4, pass_seconds=0.5, probes=2),
        "quick": Setup(objects=400, workers=16, pass_seconds=0.64, probes=3),
        "full": Setup(objects=6000, workers=16, pass_seconds=0.64, probes=11),
    },
    trial_class=WidgetTrial,
    script=script,
    targets=(PROMPT_LATENCY, PROMPT_DRAIN),
    contenders=CONTENDERS,
    overlaps=True,
)
