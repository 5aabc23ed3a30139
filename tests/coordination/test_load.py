"""Uneven tenants, through the real protocol on simulated time."""

import collections
import random

import pytest

from reconcilekit.coordination.assigners import Balanced, LoadAware
from reconcilekit.coordination.formats import slot_of
from tests.coordination.simulation.world import DURATION, TABLE, World

BUSY_WORKERS = 32
NOISE = 0.05


class Tenants:
    """200 of them with a Zipf load of exponent 1, on 4 replicas."""

    def __init__(self, assigner, seed):
        self.rng = random.Random(seed)
        names = [f"tenant-{number}" for number in range(200)]
        self.rng.shuffle(names)
        scale = BUSY_WORKERS / sum(1 / rank for rank in range(1, 201))
        self.loads = [(slot_of(name, 1024), scale / rank) for rank, name in enumerate(names, 1)]
        self.world = World.sharded(seed=seed, assigner=assigner)
        for number in range(4):
            self.world.start(f"replica-{number}")
        self.world.settle()

    def work(self, durations):
        """Even after smoothing, each tenant's load is off by up to `NOISE`, either way."""
        for _ in range(3 * durations):
            measured = collections.Counter()
            for slot, load in self.loads:
                measured[slot] += load * self.rng.uniform(1 - NOISE, 1 + NOISE)
            for process in self.world.running:
                own = {slot: measured[slot] for slot in process.life.workers.serving}
                process.life.tell(lambda participant, own=own: participant.measured(own))
            self.world.run(DURATION / 3)

    def busiest_over_mean(self):
        owners, totals = self.world.owners(), collections.Counter()
        for slot, load in self.loads:
            totals[owners[slot]] += load
        return max(totals.values()) / (BUSY_WORKERS / len(self.world.running))


@pytest.mark.parametrize("seed", range(5))
def test_load_aware_evens_out_a_zipf_load_and_then_stays_still(seed):
    tenants = Tenants(LoadAware(), seed)
    tenants.work(durations=3)
    assert tenants.busiest_over_mean() <= 1.15

    writes = tenants.world.writes_to(TABLE)
    tenants.work(durations=40)
    assert tenants.world.writes_to(TABLE) == writes


def test_even_shares_of_slots_do_not_even_out_that_load():
    tenants = Tenants(Balanced(), seed=0)
    tenants.work(durations=3)
    assert tenants.busiest_over_mean() > 1.15


def test_the_load_is_evened_out_again_after_the_planner_has_crashed():
    tenants = Tenants(LoadAware(), seed=0)
    tenants.work(durations=3)
    processes = {one.life.workers.assignment.incarnation: one for one in tenants.world.running}
    processes[next(iter(tenants.world.table.members))].crash()
    tenants.work(durations=4)
    assert tenants.busiest_over_mean() <= 1.15
