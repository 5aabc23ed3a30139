"""Quotas and shares hold for any load."""

import collections
import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from reconcilekit.scheduling.fairness import Fairness
from reconcilekit.scheduling.policy import Lane, Quota
from tests.scheduling.helpers import (
    FakeClock,
    assert_nothing_is_left,
    fill,
    run_backlogged,
    scheduler,
    shares,
    take_all,
)

GROUPS = "abc"
# Powers of two keep the arithmetic on times exact.
QUOTAS = st.builds(
    Quota,
    max_workers=st.none() | st.integers(1, 5),
    rate=st.none() | st.sampled_from([0.5, 2, 8]),
    burst=st.integers(1, 3),
)
Arrival = collections.namedtuple("Arrival", "gap queue group lane count cost")
ARRIVALS = st.builds(
    Arrival,
    gap=st.sampled_from([0, 0.125, 1]),
    queue=st.integers(0, 2),
    group=st.sampled_from(GROUPS),
    lane=st.sampled_from(Lane),
    count=st.integers(1, 6),
    cost=st.sampled_from([0, 0.25, 3]),
)


class Limit:
    """A quota as a token bucket and a set of jobs."""

    def __init__(self, quota, clock):
        self.quota, self.clock = quota, clock
        self.tokens, self.counted_at = quota.burst, clock.now
        self.most = quota.max_workers or math.inf
        self.seats = 1 if 4 <= self.most < math.inf else 0
        self.jobs = set()

    def refill(self):
        earned = (self.clock.now - self.counted_at) * (self.quota.rate or 0)
        self.tokens = min(self.quota.burst, self.tokens + earned)
        self.counted_at = self.clock.now

    def start(self, job):
        self.refill()
        self.tokens -= bool(self.quota.rate)
        self.jobs.add(job)
        assert self.tokens >= 0, "a rate was exceeded"
        assert len(self.jobs) <= self.most, "max_workers was exceeded"

    def has_room(self, may_take_seat):
        self.refill()
        return self.tokens >= 1 and len(self.jobs) < self.most - (not may_take_seat) * self.seats


class World:
    """Several queues on one arbiter, which sleep for as long as `next_due` lets them."""

    def __init__(self, workers, quotas, total):
        self.clock = clock = FakeClock()
        fairness = Fairness(quotas=quotas, total=total)
        self.queues = [scheduler(clock, count, fairness=fairness) for count in workers]
        self.limits = {"total": Limit(total, clock)}
        self.limits |= {group: Limit(quota, clock) for group, quota in quotas.items()}
        for queue, count in zip(self.queues, workers, strict=True):
            self.limits[queue] = Limit(Quota(max_workers=count), clock)
        self.waiting, self.running, self.added = {}, {}, 0

    def add(self, arrival):
        queue = self.queues[arrival.queue % len(self.queues)]
        for _ in range(arrival.count):
            self.added += 1
            self.waiting[self.added] = arrival._replace(queue=queue)
            queue.add(self.added, lane=arrival.lane, group=arrival.group)

    def limits_of(self, work):
        return [self.limits[name] for name in ("total", work.group, work.queue)]

    def dispatch(self):
        for queue in self.queues * 2:
            for job in take_all(queue):
                work = self.waiting.pop(job.key)
                self.running[job] = self.clock.now + work.cost, work
                for limit in self.limits_of(work):
                    limit.start(job)

    def assert_nothing_could_start(self):
        everything = [*self.waiting.values(), *(work for _, work in self.running.values())]
        load = collections.Counter((work.queue, work.group, work.lane) for work in everything)
        # Under a rate, a change may leave the seat alone to save a start for a lower lane.
        may_save_a_start = {
            work.group
            for work in self.waiting.values()
            if work.lane is not Lane.CHANGE and self.limits[work.group].quota.rate
        }
        for work in set(self.waiting.values()):
            seat = work.lane is Lane.CHANGE and load[work.queue, work.group, work.lane] <= 4
            seat = seat and work.group not in may_save_a_start
            assert not all(limit.has_room(seat) for limit in self.limits_of(work))

    def run_until(self, end):
        while True:
            self.dispatch()
            self.assert_nothing_could_start()
            dues = [due for queue in self.queues if (due := queue.next_due()) is not None]
            assert all(due > self.clock.now for due in dues), "a consumer would spin"
            wake = min([end, *dues, *(ends for ends, _ in self.running.values())])
            if wake == math.inf:
                return
            if wake > self.clock.now:
                self.clock.now = wake - 1 / 64
                self.assert_nothing_could_start()
            self.clock.now = wake
            if wake == end:
                return
            for job, (ends, work) in list(self.running.items()):
                if ends <= wake:
                    del self.running[job]
                    work.queue.finish(job)
                    for limit in self.limits_of(work):
                        limit.jobs.remove(job)


@given(
    workers=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    quotas=st.fixed_dictionaries(dict.fromkeys(GROUPS, QUOTAS)),
    total=st.just(Quota()) | QUOTAS,
    arrivals=st.lists(ARRIVALS, min_size=3, max_size=20),
)
def test_quotas_hold_no_work_waits_needlessly_and_no_state_is_left(
    workers, quotas, total, arrivals
):
    world = World(workers, quotas, total)
    for arrival in arrivals:
        world.add(arrival)
        world.run_until(world.clock.now + arrival.gap)
    world.run_until(math.inf)
    assert not world.waiting
    for queue in world.queues:
        assert_nothing_is_left(queue)


# Each example is thousands of passes.
@settings(max_examples=settings().max_examples // 20)
@example(workers=13, lane=Lane.CHANGE, weights=[1, 1], other_costs=[0.1, 0.1])
@given(
    workers=st.integers(1, 16),
    lane=st.sampled_from(Lane),
    weights=st.lists(st.sampled_from([1, 2, 4]), min_size=2, max_size=4),
    other_costs=st.lists(st.sampled_from([0.1, 1, 10]), min_size=2, max_size=2),
)
def test_worker_time_follows_weight_whatever_a_pass_costs(workers, lane, weights, other_costs):
    clock = FakeClock()
    quotas = {str(index): Quota(weight=weight) for index, weight in enumerate(weights)}
    queue = scheduler(clock, workers, fairness=Fairness(quotas=quotas))
    costs = dict(zip(quotas, [10, 0.1, *other_costs], strict=False))
    for group in quotas:
        fill(queue, f"{group}/", 24, group=group, lane=lane)
    # Passes are not pre-empted, so a share holds only over many of them: one slow pass must be
    # under 5% of the smallest share, and each worker must have time for many slow passes.
    seconds = max(250 * sum(weights) / min(weights) / workers, 200)
    used = shares(run_backlogged([queue], clock, seconds, lambda job: costs[job.group]), "group")
    for group, quota in quotas.items():
        assert used[group] == pytest.approx(quota.weight / sum(weights), rel=0.05)
