"""What ten times the objects do to start-up, memory, a relist, a resync and latency."""

import collections
import functools
import operator
import statistics
import time

from benchmarks.parameters import RECONCILEKIT, Setup
from benchmarks.scenario import Ceiling, Figures, Scenario
from benchmarks.trials.growth import PROBES, GrowthProcess, GrowthTrial, Phase
from reconcilekit import Key

GROWTH = 10
START, RELIST = "start-up (s)", "relist (s)"
START_CPU, RELIST_CPU = "the operator's CPU in start-up (s)", "the operator's CPU in a relist (s)"
STEADY, START_PEAK = "steady memory (MB)", "peak memory in start-up (MB)"
RELIST_PEAK = "peak memory in a relist / steady"
CHANGED_PEAK = "large: peak memory in a relist of changed objects / steady"
FURTHER_MEMORY = "memory for a further object (KB)"
MUST_SCALE = (START, RELIST, STEADY, START_PEAK)
PHASES = ("start-up", "relist", "resync")
_RESYNCS_A_SECOND = 3000
_SHORTEST_RESYNC = 0.5


def stall(phase: str) -> str:
    return f"longest stall in {phase} (ms)"


def grown(figure: str) -> str:
    return f"growth of {figure.rpartition(' (')[0]}"


def note_stalls(figures: Figures, name: str, phase: Phase) -> None:
    figures[stall(name)].append(phase.stall_ms)
    figures[f"longest stall in {name}, in CPU time (ms)"].append(phase.stall_cpu_ms)


async def start_and_relist(trial: GrowthTrial, running: GrowthProcess, figures: Figures) -> None:
    figures[START].append(time.monotonic() - running.began)
    figures[START_CPU].append(running.process.cpu_seconds())
    start = await running.end_phase()
    note_stalls(figures, "start-up", start)
    figures[START_PEAK].append(start.peak_megabytes)

    figures["latency at rest (ms)"] += [1000 * seconds for seconds in await trial.probe()]
    steady = await running.process.resident_megabytes()
    figures[STEADY].append(steady)

    await running.end_phase()
    cpu = running.process.cpu_seconds()
    figures[RELIST].append(await running.relist())
    figures[RELIST_CPU].append(running.process.cpu_seconds() - cpu)
    relist = await running.end_phase()
    note_stalls(figures, "relist", relist)
    figures[RELIST_PEAK].append(relist.peak_megabytes / steady)


async def resync(trial: GrowthTrial, running: GrowthProcess, figures: Figures) -> None:
    await running.end_phase()
    passes, cpu = running.pass_counts.read(), running.process.cpu_seconds()
    figures["latency in a resync (ms)"] += [1000 * seconds for seconds in await trial.probe()]
    await trial.wait("resync", lambda: sum(map(operator.eq, passes, running.pass_counts.read())))
    used, made = running.process.cpu_seconds() - cpu, sum(running.pass_counts.read()) - sum(passes)
    figures["CPU for a pass of a resync (ms)"].append(1000 * used / made)
    note_stalls(figures, "resync", await running.end_phase())


async def measure(trial: GrowthTrial, objects: int, rounds: int) -> Figures:
    figures: Figures = collections.defaultdict(list)
    for _ in range(rounds):
        trial.say(f"starting over {objects} objects, and listing them again")
        async with trial.scraped_operator(objects) as running:
            await start_and_relist(trial, running, figures)
    trial.say(f"starting over {objects} objects, with a short resync period")
    period = max(_SHORTEST_RESYNC, objects / _RESYNCS_A_SECOND)
    async with trial.scraped_operator(objects, resync=period) as running:
        await resync(trial, running, figures)
    return figures


async def script(trial: GrowthTrial) -> Figures:
    setup, few = trial.setup, trial.setup.objects // GROWTH
    await trial.cluster.create_namespace(PROBES)
    namespaces = [await trial.cluster.create_namespace(str(n)) for n in range(setup.namespaces)]
    keys = [Key(namespaces[n % len(namespaces)], f"old-{n}") for n in range(setup.objects)]

    await trial.create(keys[:few])
    small = await measure(trial, few, setup.rounds)
    await trial.create(keys[few:])
    large = await measure(trial, setup.objects, rounds=1)

    figures = {f"small: {name}": samples for name, samples in small.items()}
    figures |= {f"large: {name}": samples for name, samples in large.items()}
    for name in (*MUST_SCALE, START_CPU, RELIST_CPU):
        figures[grown(name)] = [large[name][0] / statistics.median(small[name])]
    figures[CHANGED_PEAK] = [await trial.peak_in_a_changed_relist(keys)]
    added = large[STEADY][0] - statistics.median(small[STEADY])
    return figures | {FURTHER_MEMORY: [1000 * added / (setup.objects - few)]}


_setup = functools.partial(Setup, workers=16, pass_seconds=0, probes=0)

SCENARIO = Scenario(
    name="grow",
    sizes={
        "tiny": _setup(objects=20, namespaces=2),
        "quick": _setup(objects=3000, namespaces=20),
        "full": _setup(objects=100_000, namespaces=200, rounds=3),
    },
    trial_class=GrowthTrial,
    script=script,
    targets=(
        *(Ceiling(figure=grown(name), most=GROWTH) for name in MUST_SCALE),
        Ceiling(figure=FURTHER_MEMORY, most=3),
        *(Ceiling(figure=f"large: {stall(phase)}", most=100) for phase in PHASES),
        *(Ceiling(figure=f"{size}: {RELIST_PEAK}", most=1.5) for size in ("small", "large")),
        Ceiling(figure=CHANGED_PEAK, most=1.3),
    ),
    contenders=(RECONCILEKIT,),
)
