"""What ten times the cached objects do to the replicas of a fleet."""

import attrs

from benchmarks.parameters import RECONCILEKIT
from benchmarks.scenario import Ceiling, Figures, Scenario
from benchmarks.scenarios.fleet import CACHED, DISTINCT, TINY, names, setup
from benchmarks.scenarios.grow import GROWTH, grown
from benchmarks.trials.fleet import FleetTrial

TIME, CPU = "serving all (s)", "the replicas' CPU in it (s)"
MEMORY, PEAK = "memory of all replicas (MB)", "their peak memory (MB)"
MUST_SCALE = (TIME, MEMORY, PEAK)


async def measure(trial: FleetTrial, members: list[str], objects: int) -> dict[str, float]:
    await trial.grow_to(objects)
    async with trial.replicas(trial.setup.replicas) as replicas:
        seconds = await trial.wait_all_served(replicas, members)
        processes = [one.process for one in replicas.each]
        return {
            CACHED: sum(one.cached for one in await replicas.progress()),
            DISTINCT: len(trial.shared) + len(trial.own_keys(members)),
            TIME: seconds,
            CPU: sum(one.cpu_seconds() for one in processes),
            MEMORY: sum([await one.resident_megabytes() for one in processes]),
            PEAK: sum(one.peak_megabytes() for one in processes),
        }


async def script(trial: FleetTrial) -> Figures:
    await trial.prepare(members := names("member", trial.setup.members))
    await trial.join(members)
    small = await measure(trial, members, trial.setup.objects // GROWTH)
    large = await measure(trial, members, trial.setup.objects)
    figures = {f"small: {name}": [value] for name, value in small.items()}
    figures |= {f"large: {name}": [value] for name, value in large.items()}
    return figures | {grown(name): [large[name] / small[name]] for name in (*MUST_SCALE, CPU)}


SCENARIO = Scenario(
    name="fleet-million",
    sizes={
        "tiny": attrs.evolve(TINY, objects=100, members=2, replicas=1),
        "quick": setup(objects=40_000, members=40),
        "full": setup(objects=1_000_000, members=200),
    },
    trial_class=FleetTrial,
    script=script,
    targets=[Ceiling(figure=grown(name), most=GROWTH) for name in MUST_SCALE],
    contenders=(RECONCILEKIT,),
)
