"""What a dispatch costs in the scheduler alone, with few groups and with many."""

import functools
import statistics
import time

from benchmarks.parameters import RECONCILEKIT, Setup
from benchmarks.scenario import Ceiling, Figures, Scenario, Target
from reconcilekit.scheduling.scheduler import Scheduler

FEW_GROUPS = 10
RATE_OF_FEW, RATE_OF_MANY = "cycles a second, few groups", "cycles a second, many groups"
COST_RATIO = "cost of a cycle, many / few"
_KEYS_A_CYCLE = 5


def backlogged(setup: Setup, groups: int) -> Scheduler[int]:
    scheduler: Scheduler[int] = Scheduler(workers=setup.workers)
    for key in range(setup.objects):
        scheduler.add(key, group=f"tenant-{key % groups}")
    return scheduler


def cycles_a_second(scheduler: Scheduler[int], cycles: int) -> float:
    """Each key is added again once it has finished, so the backlog keeps its size."""
    began = time.thread_time()
    for _ in range(cycles):
        job = scheduler.take()
        assert job is not None
        scheduler.finish(job)
        scheduler.add(job.key, group=job.group)
    return cycles / (time.thread_time() - began)


async def script(setup: Setup) -> Figures:
    schedulers = {
        RATE_OF_FEW: backlogged(setup, FEW_GROUPS),
        RATE_OF_MANY: backlogged(setup, setup.namespaces),
    }
    figures: Figures = {name: [] for name in schedulers}
    # Interleaved, so that a busy spell on the machine slows both alike.
    for _ in range(setup.rounds):
        for name, scheduler in schedulers.items():
            figures[name].append(cycles_a_second(scheduler, setup.objects // _KEYS_A_CYCLE))
    few, many = map(statistics.median, figures.values())
    return figures | {COST_RATIO: [few / many]}


_setup = functools.partial(Setup, workers=16, pass_seconds=0, probes=0)

SCENARIO = Scenario(
    name="dispatch",
    sizes={
        "tiny": _setup(objects=500, namespaces=50),
        "quick": _setup(objects=50_000, namespaces=5000, rounds=3),
        "full": _setup(objects=100_000, namespaces=10_000, rounds=7),
    },
    trial_class=None,
    script=script,
    targets=(
        Target(figure=RATE_OF_FEW, factor=1, at_least=True, ideal=lambda _: 50_000),
        Target(figure=RATE_OF_MANY, factor=1, at_least=True, ideal=lambda _: 50_000),
        Ceiling(figure=COST_RATIO, most=2),
    ),
    contenders=(RECONCILEKIT,),
)
