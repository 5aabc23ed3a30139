"""A Secret that one tenant's objects all watch is edited in a burst. Another tenant adds one."""

import functools
import itertools

from benchmarks.parameters import RECONCILEKIT, RELEASED, Setup
from benchmarks.scenario import LATENCY, Ceiling, Figures, Scenario
from benchmarks.trials.base import numbered_keys
from benchmarks.trials.loaded import LoadedTrial
from reconcilekit import Key

ONE_CPU, BURST_CPU = "CPU for one edit (s)", "CPU for the burst (s)"
COST = "CPU for the burst, over that for one edit"
PASSES = "passes an object in the burst"
EDITS_IN_A_BURST = 200


async def script(trial: LoadedTrial) -> Figures:
    cluster, setup = trial.cluster, trial.setup
    busy, other = [await cluster.create_namespace(name) for name in ("busy", "other")]
    old = numbered_keys(busy, "old", setup.objects)
    await trial.create_up_to_date(old)
    secrets, values = f"/api/v1/namespaces/{busy}/secrets", itertools.count()
    await cluster.request("POST", secrets, {"metadata": {"name": "shared"}})

    async def edit(times: int) -> None:
        for _ in range(times):
            change = {"stringData": {"value": str(next(values))}}
            await cluster.request("PATCH", f"{secrets}/shared", change)

    def count_passes() -> int:
        return sum(len(trial.pass_log.ends[key]) for key in old)

    figures: Figures = {name: [] for name in (LATENCY, ONE_CPU, BURST_CPU, COST, PASSES)}
    async with trial.loaded_operator(busy, other) as process:
        await trial.wait_passes("starting", 1, old)
        await trial.wait_quiet(process)
        for number in range(setup.probes):
            began, least = process.cpu_seconds(), min(len(trial.pass_log.ends[key]) for key in old)
            await edit(1)
            await trial.wait_passes("after one edit", least + 1, old)
            await trial.wait_quiet(process)
            between, passes = process.cpu_seconds(), count_passes()

            await edit(EDITS_IN_A_BURST)
            # The probe comes when the passes have begun, since that is when it could wait.
            await trial.wait("after the burst", lambda: int(count_passes() == passes))  # noqa: B023
            await cluster.create(probe := Key(other, f"probe-{number}"))
            figures[LATENCY] += await trial.latencies([probe])
            await trial.wait_quiet(process)
            figures[ONE_CPU].append(one := between - began)
            figures[BURST_CPU].append(burst := process.cpu_seconds() - between)
            figures[COST].append(burst / one)
            figures[PASSES].append((count_passes() - passes) / setup.objects)
    return figures


setup = functools.partial(Setup, workers=16, pass_seconds=0, children=3, window_seconds=1)

SCENARIO = Scenario(
    name="fan-out",
    sizes={
        "tiny": setup(objects=70, probes=1, window_seconds=0.3),
        "quick": setup(objects=1000, probes=1),
        "full": setup(objects=5000, probes=3),
    },
    trial_class=LoadedTrial,
    script=script,
    targets=(
        Ceiling(figure=COST, most=2),
        Ceiling(figure=PASSES, most=2),
        Ceiling(figure=LATENCY, most=0.5),
    ),
    contenders=(RECONCILEKIT, RELEASED),
)
