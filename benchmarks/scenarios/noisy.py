"""One namespace creates a burst of objects, and another creates one."""

from benchmarks.parameters import CONTENDERS, Setup
from benchmarks.scenario import DRAIN, LATENCY, PROMPT_DRAIN, PROMPT_LATENCY, Figures, Scenario
from benchmarks.trials.base import numbered_keys
from benchmarks.trials.widgets import WidgetTrial


async def script(trial: WidgetTrial) -> Figures:
    noisy = await trial.cluster.create_namespace("noisy")
    quiet = await trial.cluster.create_namespace("quiet")
    burst = numbered_keys(noisy, "burst", trial.setup.objects)
    async with trial.operator() as pass_log:
        await trial.warm_up()
        await trial.create(burst)
        probes = await trial.send_probes(quiet, lambda _: pass_log.count_unstarted(burst))
        trial.turn.give_up()
        await trial.wait_done("draining", burst)
        return {LATENCY: await trial.latencies(probes), DRAIN: [pass_log.drain_seconds(burst)]}


SCENARIO = Scenario(
    name="noisy",
    sizes={
        "tiny": Setup(objects=60, workers=4, pass_seconds=0.5, probes=2),
        "quick": Setup(objects=400, workers=16, pass_seconds=0.64, probes=3),
        "full": Setup(objects=2000, workers=16, pass_seconds=0.64, probes=9),
    },
    trial_class=WidgetTrial,
    script=script,
    targets=(PROMPT_LATENCY, PROMPT_DRAIN),
    contenders=CONTENDERS,
    overlaps=True,
)
