"""What the operator itself costs in time, memory and CPU, when its passes do nothing."""

import collections
import functools
import math
import statistics

from benchmarks.parameters import KOPF, RECONCILEKIT, TRACED, Setup
from benchmarks.scenario import Ceiling, Figures, Scenario, Target
from benchmarks.trials.cost import CostTrial
from reconcilekit import Key

START = "start to the last initial pass (s)"
START_CPU = "start: the operator's CPU (s)"
MEMORY = "resident memory (MB)"
FURTHER_MEMORY = "memory for a further object (KB)"
UPDATE_CPU = "CPU an update (ms)"
FLOOD_CPU = "CPU an update in a flood (ms)"
STAMP_CPU = "stamping restart: CPU an object (ms)"
STAMP_LEAD = "stamping restart: of that, before the first pass (ms)"
STAMP_PASSES = "stamping restart: passes an object"


async def script(trial: CostTrial) -> Figures:
    setup = trial.setup
    namespaces = [await trial.cluster.create_namespace(str(n)) for n in range(setup.namespaces)]
    keys = [Key(namespaces[n % len(namespaces)], f"old-{n}") for n in range(setup.objects)]
    few, rest = keys[: setup.stamped], keys[setup.stamped :]
    figures: Figures = collections.defaultdict(list)

    await trial.create_up_to_date(few)
    async with trial.operator_over_all() as running:
        await running.cpu_seconds_when_quiet()
        memory_of_few = await running.process.resident_megabytes()
    async for _ in trial.rounds(f"stamping {len(few)} objects"):
        async with trial.stamping_operator() as running:
            figures[STAMP_CPU].append(1000 * await running.cpu_seconds_when_quiet() / len(few))
            figures[STAMP_LEAD].append(1000 * running.cpu_seconds_at_first_pass / len(few))
            figures[STAMP_PASSES].append(statistics.fmean(running.pass_counts.read()))

    await trial.create_up_to_date(rest)
    async for _ in trial.rounds(f"starting over {len(keys)} objects, and updating"):
        async with trial.operator_over_all() as running:
            figures[START].append(running.start_seconds)
            figures[START_CPU].append(await running.cpu_seconds_when_quiet())
            memory = await running.process.resident_megabytes()
            figures[MEMORY].append(memory)
            figures[FURTHER_MEMORY].append(1000 * (memory - memory_of_few) / len(rest))
            edited = trial.rng.sample(keys, round(setup.window_seconds * setup.edits_a_second))
            for figure, rate in ((UPDATE_CPU, setup.edits_a_second), (FLOOD_CPU, math.inf)):
                used = await trial.update(running, edited, rate=rate)
                figures[figure].append(1000 * used / len(edited))
    return dict(figures)


# Updates come 10 ms apart, so each wakes the operator by itself.
_setup = functools.partial(Setup, workers=16, pass_seconds=0, probes=0, edits_a_second=100)

SCENARIO = Scenario(
    name="cost",
    sizes={
        "tiny": _setup(objects=20, stamped=10, namespaces=2, rounds=1, window_seconds=0.1),
        "quick": _setup(objects=1200, stamped=200, namespaces=20, rounds=3, window_seconds=1.5),
        "full": _setup(objects=10_000, stamped=1500, namespaces=200, rounds=5, window_seconds=10),
    },
    trial_class=CostTrial,
    script=script,
    targets=(
        Target(figure=START, factor=1 / 3, against=KOPF),
        Target(figure=MEMORY, factor=0.55, against=KOPF),
        Ceiling(figure=FURTHER_MEMORY, most=3),
        Target(figure=UPDATE_CPU, factor=1 / 3, against=KOPF),
        Target(figure=FLOOD_CPU, factor=1 / 3, against=KOPF),
        Target(figure=STAMP_CPU, factor=0.4, against=KOPF),
        Ceiling(figure=STAMP_PASSES, most=1),
    ),
    contenders=(RECONCILEKIT, TRACED, KOPF),
)
