"""What a dispatch costs with many groups and with few: python -m benchmarks.dispatch"""

import statistics
import sys
import time

from reconcilekit.scheduling.scheduler import Scheduler

KEYS = 100_000
FEW_GROUPS, MANY_GROUPS = 10, 10_000
WORKERS = 16
ROUNDS = 7
CYCLES_A_ROUND = 20_000

MOST_COST_RATIO = 2
LEAST_CYCLES_A_SECOND = 50_000


def backlogged(groups: int) -> Scheduler[int]:
    scheduler: Scheduler[int] = Scheduler(workers=WORKERS)
    for key in range(KEYS):
        scheduler.add(key, group=f"tenant-{key % groups}")
    return scheduler


def cycles_a_second(scheduler: Scheduler[int]) -> float:
    """Each key is added again once it has finished, so the backlog keeps its size."""
    began = time.process_time()
    for _ in range(CYCLES_A_ROUND):
        job = scheduler.take()
        assert job is not None
        scheduler.finish(job)
        scheduler.add(job.key, group=job.group)
    return CYCLES_A_ROUND / (time.process_time() - began)


def main() -> int:
    schedulers = {groups: backlogged(groups) for groups in (FEW_GROUPS, MANY_GROUPS)}
    rates: dict[int, list[float]] = {groups: [] for groups in schedulers}
    # Interleaved, so that a busy spell on the machine slows both alike.
    for _ in range(ROUNDS):
        for groups, scheduler in schedulers.items():
            rates[groups].append(cycles_a_second(scheduler))

    medians = {groups: statistics.median(rounds) for groups, rounds in rates.items()}
    print(f"Add-take-finish cycles a CPU second, {KEYS:,} keys queued, median of {ROUNDS} rounds")
    for groups, rounds in rates.items():
        spread = f"{min(rounds):,.0f} to {max(rounds):,.0f}"
        print(f"{groups:>8,} groups: {medians[groups]:>8,.0f}  ({spread})")

    ratio, slowest = medians[FEW_GROUPS] / medians[MANY_GROUPS], min(medians.values())
    targets = {
        f"cost ratio {ratio:.2f}, at most {MOST_COST_RATIO}": ratio <= MOST_COST_RATIO,
        f"{slowest:,.0f} cycles a second, at least {LEAST_CYCLES_A_SECOND:,}": (
            slowest >= LEAST_CYCLES_A_SECOND
        ),
    }
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
