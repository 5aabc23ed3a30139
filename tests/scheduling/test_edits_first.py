"""Within a group, an object's own edit goes ahead of keys that were only woken."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import reconcilekit as rk
from reconcilekit.scheduling.key_queue import MOST_EDITS_IN_A_ROW
from tests.scheduling.helpers import (
    FakeClock,
    assert_nothing_is_left,
    drain,
    fill,
    keys,
    scheduler,
    take_all,
)


@pytest.mark.parametrize("cause", [rk.Cause.CHILD, rk.Cause.WATCH])
def test_an_edit_goes_ahead_of_woken_keys_in_the_same_lane(clock, cause):
    queue = scheduler(clock)
    fill(queue, "woken", 3, cause=cause)
    queue.add("edited", cause=rk.Cause.UPDATE)
    queue.add("woken2", cause=rk.Cause.UPDATE)
    jobs = drain(queue)
    assert keys(jobs) == ["edited", "woken2", "woken0", "woken1"]
    assert {job.lane for job in jobs} == {rk.Lane.CHANGE}


def test_an_edit_takes_the_seat_although_its_group_is_in_a_burst_of_wakes(clock):
    queue = scheduler(clock, workers=16)
    fill(queue, "woken", 1000, cause=rk.Cause.CHILD)
    assert len(take_all(queue)) == 15
    queue.add("edited", cause=rk.Cause.UPDATE)
    [job] = take_all(queue)
    assert (job.key, job.is_urgent) == ("edited", True)

    queue.finish(job, rk.Requeue())
    assert keys(take_all(queue)) == ["edited"]


def test_a_wake_does_not_move_an_edit_back_nor_keep_an_old_edits_place(clock):
    queue = scheduler(clock)
    queue.add("polled", lane=rk.Lane.BACKGROUND)
    queue.add("polled", cause=rk.Cause.CHILD)
    queue.add("edited", cause=rk.Cause.UPDATE)
    queue.add("edited", cause=rk.Cause.CHILD)
    assert keys(drain(queue)) == ["edited", "polled"]


def test_a_fan_out_over_many_groups_leaves_the_seat_to_others(clock):
    queue = scheduler(clock, workers=16)
    for number in range(500):
        queue._queue.add(number, rk.Cause.WATCH, rk.Lane.CHANGE, f"g{number}", 0, True)
    assert [job.is_urgent for job in take_all(queue)] == [False] * 15
    queue.add("drifted", cause=rk.Cause.CHILD, group="another")
    assert keys(take_all(queue)) == ["drifted"]


@given(st.integers(1, 20), st.integers(1, 30), st.integers(1, 8))
def test_woken_keys_do_not_starve_under_endless_edits(edited, woken, workers):
    queue = scheduler(FakeClock(), workers=workers)
    fill(queue, "woken", woken, cause=rk.Cause.CHILD)
    fill(queue, "edited", edited, cause=rk.Cause.UPDATE)
    running, started = [], []
    while len(started) < woken * (MOST_EDITS_IN_A_ROW + 1):
        taken = take_all(queue)
        running, started = running + taken, started + taken
        queue.finish(job := running.pop(0))
        if job.cause is rk.Cause.UPDATE:
            queue.add(job.key, cause=rk.Cause.UPDATE)
    assert sum(job.cause is rk.Cause.CHILD for job in started) == woken
    for job in running:
        queue.finish(job)
    drain(queue)
    assert_nothing_is_left(queue)


@pytest.mark.parametrize(
    ("asked", "least", "most"),
    [(32, 32, 35.2), (7200, 120, 132), (None, 0.075, 0.1), ("soon", 0.075, 0.1)],
)
def test_a_retry_waits_as_long_as_its_error_asks(clock, asked, least, most):
    queue = scheduler(clock)
    fill(queue, "key", 2)
    queue.finish(queue.take(), rk.ApiError("refused", status=429, retry_after=asked))
    assert keys(drain(queue)) == ["key1"]
    assert least <= queue.next_due() - clock.now <= most
