"""How workers are divided: lanes, seats, groups, quotas and shared budgets."""

import itertools

import pytest

from reconcilekit.scheduling.fairness import Fairness
from reconcilekit.scheduling.policy import Lane, LanePolicy, Quota
from reconcilekit.scheduling.priority_queue import SCOPE_END
from reconcilekit.scheduling.scheduler import Scheduler
from tests.scheduling.helpers import (
    assert_nothing_is_left,
    drain,
    fill,
    keys,
    run_backlogged,
    scheduler,
    shares,
    take_all,
    take_when_due,
)

CHANGE, CATCH_UP, BACKGROUND = Lane


def limited(clock, workers=16, **quota):
    return scheduler(clock, workers, fairness=Fairness(quotas={"limited": Quota(**quota)}))


def siblings(clock, workers=16, **limits):
    fairness = Fairness(**limits)
    queues = [scheduler(clock, workers, fairness=fairness) for _ in range(2)]
    assert not any(queue.take() for queue in queues)
    return queues


def test_urgent_lanes_go_first(clock):
    queue = scheduler(clock)
    for lane in reversed(Lane):
        queue.add(lane, lane=lane)
    assert [queue.depth(lane) for lane in Lane] == [1, 1, 1]
    assert keys(drain(queue)) == list(Lane)


@pytest.mark.parametrize("workers", [1, 16])
@pytest.mark.parametrize("costs", [(1, 1, 1), (0.2, 1, 5), (5, 1, 0.2)])
@pytest.mark.parametrize("share", [0.1, 0.25])
def test_no_lane_starves(clock, workers, costs, share):
    queue = scheduler(clock, workers, lanes=LanePolicy(lower_share=share))
    for lane in Lane:
        fill(queue, lane, 50, lane=lane)
    ran = run_backlogged([queue], clock, 3000 / workers, lambda job: costs[job.lane])
    used = shares(ran, "lane")
    assert [used[CATCH_UP], used[BACKGROUND]] == pytest.approx([share, share], abs=0.02)


@pytest.mark.parametrize(("workers", "seats"), [(1, 0), (3, 0), (4, 1), (31, 1), (32, 2)])
def test_a_lone_group_gets_every_worker_but_the_seats(clock, workers, seats):
    queue = scheduler(clock, workers)
    fill(queue, "old", 50, lane=CATCH_UP)
    assert len(take_all(queue)) == workers - seats
    fill(queue, "new", 4)
    assert len(take_all(queue)) == seats


def test_a_group_in_a_burst_gets_no_seat(clock):
    queue = scheduler(clock, 3, lanes=LanePolicy(seats=2))
    fill(queue, "burst", 5, group="noisy")
    assert len(take_all(queue)) == 1
    queue.add("single", group="quiet")
    assert keys(take_all(queue)) == ["single"]
    queue.forget("burst4")
    assert keys(take_all(queue)) == ["burst1"]


def test_a_pass_counts_where_it_started(clock):
    queue = scheduler(clock, 4)
    fill(queue, "old", 9, lane=BACKGROUND)
    old = take_all(queue)
    queue.add("new")
    seated = queue.take()
    queue.finish(old[0])
    assert keys(take_all(queue)) == ["old3"]
    queue.finish(seated)
    assert queue.take() is None


def test_a_burst_makes_another_group_wait_one_pass(clock):
    queue = scheduler(clock)
    fill(queue, "burst", 1000, group="noisy")
    job = queue.take()
    queue.add("single", group="quiet")
    clock.advance(1)
    queue.finish(job)
    assert queue.take().key == "single"


def test_passes_that_are_still_running_count(clock):
    queue = scheduler(clock, 3)
    fill(queue, "slow", 9, group="slow")
    fill(queue, "fast", 9, group="fast")
    _, fast, _ = take_all(queue)
    for _ in range(5):
        clock.advance(1)
        queue.finish(fast)
        fast = queue.take()
        assert fast.group == "fast"


def test_idle_time_earns_no_credit(clock):
    queue = scheduler(clock)
    queue.add("keeps the group alive", group="idle", after=1e6)
    fill(queue, "busy", 5, group="busy")
    run_backlogged([queue], clock, 500, lambda job: 1)
    fill(queue, "idle", 5, group="idle")
    ran = run_backlogged([queue], clock, 50, lambda job: 1)
    assert shares(ran, "group")["idle"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("streams", "lasting", "weight"), [(1, 1, 1), (2, 1, 1), (8, 1, 1), (2, 4, 1), (2, 1, 3)]
)
@pytest.mark.parametrize(("short_cost", "error"), [(1, 0.03), (0.1, 0.25), (10, 0.25)])
def test_a_stream_of_short_lived_groups_leaves_lasting_ones_their_share(
    clock, streams, lasting, weight, short_cost, error
):
    quotas = {f"lasting{number}": Quota(weight=weight) for number in range(lasting)}
    queue = scheduler(clock, fairness=Fairness(quotas=quotas))
    for group in quotas:
        fill(queue, group, 2, group=group)
    fresh = (f"short{number}" for number in itertools.count())
    for group in itertools.islice(fresh, streams):
        queue.add(group, group=group)
    ran = []
    for _ in range(1000):
        job = queue.take()
        ran.append((job, 1 if job.group in quotas else short_cost))
        clock.advance(ran[-1][1])
        queue.finish(job)
        key, group = (job.key, job.group) if job.group in quotas else (next(fresh),) * 2
        queue.add(key, group=group)
    owed = weight / (lasting * weight + streams)
    assert shares(ran, "group")["lasting0"] == pytest.approx(owed, rel=error)


def test_a_group_keeps_seats_of_its_own(clock):
    queue = limited(clock, max_workers=4)
    fill(queue, "old", 9, group="limited", lane=BACKGROUND)
    assert len(take_all(queue)) == 3
    fill(queue, "new", 2, group="limited")
    assert keys(take_all(queue)) == ["new0"]


@pytest.mark.parametrize("quota", [{"max_workers": 1}, {"rate": 1}])
def test_a_group_at_its_limit_holds_no_worker_and_blocks_nobody(clock, quota):
    queue = limited(clock, 3, **quota)
    fill(queue, "limited", 9, group="limited")
    fill(queue, "free", 9, group="free", lane=BACKGROUND)
    assert keys(take_all(queue)) == ["limited0", "free0", "free1"]


@pytest.mark.parametrize("quota", [{"max_workers": 1}, {"max_workers": 4}, {"rate": 0.5}])
@pytest.mark.parametrize("others", [None, CHANGE, BACKGROUND])
def test_at_its_limit_a_groups_changes_go_first_and_its_polls_do_not_starve(clock, quota, others):
    queue = limited(clock, 8, **quota)
    fill(queue, "poll", 20, group="limited", lane=BACKGROUND)
    fill(queue, "change", 20, group="limited")
    if others is not None:
        fill(queue, "other", 20, group="other", lane=others)
    ran = run_backlogged([queue], clock, 300, lambda job: 1)
    own = shares([run for run in ran if run[0].group == "limited"], "lane")
    assert 0.05 < own[BACKGROUND] < 0.4


@pytest.mark.parametrize("quota", [{}, {"burst": 5}, {"max_workers": 4}])
def test_a_hot_key_on_a_seat_does_not_use_up_the_rate_of_its_groups_polls(clock, quota):
    queue = limited(clock, 8, rate=1, **quota)
    fill(queue, "other", 20, group="other", lane=BACKGROUND)
    fill(queue, "poll", 20, group="limited", lane=BACKGROUND)
    queue.add("hot", group="limited")
    ran = run_backlogged([queue], clock, 500, lambda job: 7.3 if job.group == "other" else 0.25)
    own = shares([run for run in ran if run[0].group == "limited"], "lane")
    assert 0.08 < own[BACKGROUND] < 0.4


def test_a_change_gets_its_seat_back_once_the_poll_has_started(clock):
    queue = limited(clock, 4, rate=1)
    fill(queue, "other", 3, group="other", lane=BACKGROUND)
    others = take_all(queue)
    queue.add("poll", group="limited", lane=BACKGROUND)
    for _ in range(20):
        queue.add("hot", group="limited")
        clock.advance(1)
        drain(queue)
    assert queue.depth(CHANGE) == 1
    queue.finish(others[0])
    assert keys(take_all(queue)) == ["poll"]
    assert take_when_due(queue, clock).key == "hot"


@pytest.mark.parametrize("limit", ["default", "total"])
def test_changes_on_seats_do_not_wipe_out_what_polls_have_earned(clock, limit):
    changes, polls = siblings(clock, **{limit: Quota(max_workers=4)})
    fill(polls, "poll", 1, lane=BACKGROUND)
    run_backlogged([polls], clock, 50, lambda job: 5)
    polls.forget("poll0")
    changes.add("keeps the group alive", after=1e6)
    fill(changes, "change", 4)
    fill(polls, "poll", 20, lane=BACKGROUND)
    ran = run_backlogged([changes, polls], clock, 600, lambda job: 5 if job.lane else 1)
    assert shares(ran[len(ran) // 2 :], "lane")[BACKGROUND] > 0.05


@pytest.mark.parametrize("limit", ["default", "total"])
def test_a_rate_defers_after_its_burst_and_drops_nothing(clock, limit):
    queue = scheduler(clock, fairness=Fairness(**{limit: Quota(rate=2, burst=3)}))
    fill(queue, "key", 6)
    began, starts = clock.now, []
    for _ in range(6):
        queue.finish(take_when_due(queue, clock))
        starts.append(clock.now - began)
    assert starts == [0, 0, 0, 0.5, 1, 1.5]


@pytest.mark.parametrize("limit", ["default", "total"])
def test_a_rate_that_opens_just_after_a_take_is_still_due(clock, limit):
    queue = scheduler(clock, fairness=Fairness(**{limit: Quota(rate=1)}))
    fill(queue, "key", 2)
    assert len(drain(queue)) == 1
    clock.advance(1)
    assert queue.next_due() == clock.now


def test_a_group_cannot_beat_its_rate_by_emptying(clock):
    queue = limited(clock, rate=1)
    for expected in (["a"], []):
        queue.add("a", group="limited")
        assert keys(drain(queue)) == expected


def test_max_workers_can_change_while_running(clock):
    fairness = Fairness(default=Quota(max_workers=1))
    queue = scheduler(clock, 16, fairness=fairness)
    fill(queue, "key", 9, group="a")
    jobs = take_all(queue)
    fairness.update(quotas={"a": Quota(max_workers=3)})
    jobs += take_all(queue)
    assert len(jobs) == 3
    fairness.update(quotas={"a": None})
    for job in jobs:
        assert queue.take() is None
        queue.finish(job)
    assert len(take_all(queue)) == 1


@pytest.mark.parametrize("limit", ["default", "total"])
def test_a_new_rate_applies_at_once(clock, limit):
    fairness = Fairness(**{limit: Quota(rate=1 / 1024)})
    queue = scheduler(clock, fairness=fairness)
    fill(queue, "key", 3)
    drain(queue)
    fairness.update(**{limit: Quota(rate=1)})
    assert queue.take() is None
    assert queue.next_due() == clock.now + 1
    fairness.update(**{limit: Quota()})
    assert len(drain(queue)) == 2


def test_a_new_weight_applies_at_once(clock):
    fairness = Fairness()
    queue = scheduler(clock, fairness=fairness)
    for group in "ab":
        fill(queue, group, 5, group=group)
    run_backlogged([queue], clock, 100, lambda job: 1)
    fairness.update(quotas={"a": Quota(weight=3)})
    ran = run_backlogged([queue], clock, 100, lambda job: 1)
    assert shares(ran, "group")["a"] == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("limit", ["default", "total"])
class TestSharedBudget:
    @pytest.fixture
    def queues(self, clock, limit):
        return siblings(clock, **{limit: Quota(max_workers=1)})

    def test_the_most_urgent_work_goes_first_whoever_asks(self, queues):
        first, second = queues
        first.add("poll", lane=BACKGROUND)
        second.add("change")
        assert first.take() is None
        assert keys(drain(second) + drain(first)) == ["change", "poll"]
        assert_nothing_is_left(first)

    def test_queues_take_turns(self, queues, clock):
        for queue, name in zip(queues, "ab", strict=True):
            fill(queue, name, 5)
        ran = run_backlogged(queues, clock, 100, lambda job: 1)
        assert sum(job.key[0] == "a" for job, _ in ran) == pytest.approx(50, abs=2)

    def test_a_turn_owed_to_polls_does_not_hold_up_their_queues_changes(self, queues, clock):
        first, second = queues
        fill(first, "poll", 5, lane=BACKGROUND)
        fill(first, "a", 5)
        fill(second, "b", 5)
        ran = run_backlogged(queues, clock, 2000, lambda job: 5 if job.lane else 1)
        order = "".join(job.key[0] for job, _ in ran)
        assert "bbbb" not in order
        assert shares(ran, "lane")[BACKGROUND] > 0.04

    def test_a_queue_that_has_not_started_holds_nothing(self, clock, limit):
        fairness = Fairness(**{limit: Quota(max_workers=1)})
        waiting, started = (scheduler(clock, fairness=fairness) for _ in range(2))
        waiting.add("a")
        started.add("b", lane=BACKGROUND)
        assert keys(drain(started)) == ["b"]

    @pytest.mark.parametrize("drop", [lambda q: q.forget("change"), lambda q: q.close()])
    def test_a_job_that_was_set_aside_can_be_dropped(self, queues, drop):
        first, second = queues
        first.add("poll", lane=BACKGROUND)
        second.add("change")
        assert first.take() is None
        drop(second)
        assert second.take() is None
        assert keys(drain(first)) == ["poll"]
        assert_nothing_is_left(second)


def test_a_group_inherits_nothing_from_one_that_has_emptied(clock):
    queue = scheduler(clock, workers=2, fairness=Fairness(quotas={"slow": Quota(max_workers=1)}))
    for group, at_once in [("slow", 1), ("free", 2), ("slow", 1)]:
        fill(queue, group, 2, group=group)
        jobs = take_all(queue)
        assert [job.group for job in jobs] == [group] * at_once
        for job in jobs:
            queue.finish(job)
        drain(queue)
        assert_nothing_is_left(queue)


def test_a_batch_has_its_quota_in_each_cluster_by_itself():
    fairness = Fairness(quotas={"lb": Quota(max_workers=1)})
    queue = Scheduler(workers=8, fairness=fairness, lanes=LanePolicy(seats=0))
    for key in range(6):
        queue.add(key, lane=Lane.BACKGROUND, group=f"{key % 2}{SCOPE_END}lb")
    assert sorted(job.key for job in iter(queue.take, None)) == [0, 1]
    fairness.update(quotas={"lb": Quota(max_workers=2)})
    assert sorted(job.key for job in iter(queue.take, None)) == [2, 3]
