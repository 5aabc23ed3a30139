"""What happens to one key: merging, results, backoff, echoes, debounce and forgetting."""

import random

import pytest

from reconcilekit.scheduling.key_queue import Group, KeyQueue
from reconcilekit.scheduling.policy import (
    Backoff,
    Cause,
    Debounce,
    Lane,
    LanePolicy,
    Poll,
    Requeue,
    TerminalError,
)
from tests.scheduling.helpers import (
    assert_nothing_is_left,
    drain,
    fill,
    keys,
    scheduler,
    take_all,
    take_when_due,
)

CHANGE, CATCH_UP, BACKGROUND = Lane


@pytest.fixture
def queue(clock):
    return scheduler(clock, workers=2)


def start(queue, key="a", **options):
    queue.add(key, **options)
    return queue.take()


def test_a_key_is_queued_once(queue):
    for key in "abab":
        queue.add(key)
    assert queue.depth() == 2
    assert keys(drain(queue)) == ["a", "b"]


def test_a_burst_during_a_pass_gives_one_more_pass_after_it(queue):
    job = start(queue)
    for _ in range(200):
        queue.add("a")
    assert queue.take() is None
    queue.finish(job)
    assert keys(drain(queue)) == ["a"]


def test_a_second_cause_raises_the_lane_and_never_lowers_it(queue):
    queue.add("a", cause=Cause.INITIAL, lane=BACKGROUND)
    queue.add("b")
    queue.add("a", cause=Cause.UPDATE)
    queue.add("a", cause=Cause.RESYNC, lane=BACKGROUND)
    first, second = drain(queue)
    assert first.key == "b"
    assert (second.lane, second.cause) == (CHANGE, Cause.UPDATE)


def test_a_second_cause_brings_a_run_forward_and_never_back(queue, clock):
    for after in (10, 5, 20):
        queue.add("a", after=after)
    assert queue.depth() == 0
    assert queue.take() is None
    assert queue.next_due() == clock.now + 5


@pytest.mark.parametrize("outcome", [Poll(after=60), Requeue(after=60), OSError(), TerminalError()])
@pytest.mark.parametrize("during", [True, False])
def test_a_change_cuts_any_wait_short(queue, outcome, during):
    job = start(queue)
    if during:
        queue.add("a")
    queue.finish(job, outcome)
    if not during:
        queue.add("a")
    assert [(job.lane, job.failures) for job in drain(queue)] == [(CHANGE, 0)]
    assert_nothing_is_left(queue)


def test_a_requeue_keeps_its_lane_and_place(queue, clock):
    job = start(queue, lane=CATCH_UP)
    fill(queue, "later", 1000, lane=CATCH_UP)
    queue.finish(job, Requeue(after=1))
    assert queue.take().key == "later0"
    clock.advance(1)
    job = queue.take()
    assert (job.key, job.lane, job.cause) == ("a", CATCH_UP, Cause.REQUEUE)


def test_a_key_that_keeps_changing_and_requeueing_does_not_keep_the_head_of_its_lane(queue):
    queue.add("hot")
    queue.add("other")
    for _ in range(10):
        job = queue.take()
        assert job.key == "hot"
        queue.add("hot")
        queue.finish(job, Requeue())
    assert queue.take().key == "other"


def test_polls_are_spread_over_a_tenth_and_run_in_the_background(queue, clock):
    began = clock.now
    for key in range(100):
        queue.finish(start(queue, key), Poll(after=60))
    waits = []
    for _ in range(100):
        job = take_when_due(queue, clock)
        assert (job.lane, job.cause) == (BACKGROUND, Cause.POLL)
        waits.append(clock.now - began)
        queue.finish(job)
    assert 60 <= min(waits) < 61
    assert 65 < max(waits) <= 66


def test_backoff_doubles_with_jitter_up_to_its_cap(queue, clock):
    job, waits = start(queue), []
    for failures in range(1, 1100):
        queue.finish(job, OSError())
        waits.append(queue.next_due() - clock.now)
        assert 0.749 < waits[-1] / min(300, 0.1 * 2 ** min(failures - 1, 20)) < 1.001
        job = take_when_due(queue, clock)
        assert (job.failures, job.cause) == (failures, Cause.RETRY)
        assert job.lane is (CATCH_UP if failures < 5 else BACKGROUND)
    assert max(waits[20:]) - min(waits[20:]) > 60


def test_a_failure_never_raises_the_lane(queue, clock):
    queue.finish(start(queue, lane=BACKGROUND), OSError())
    assert take_when_due(queue, clock).lane is BACKGROUND


@pytest.mark.parametrize("by_echo", [True, False])
def test_urgency_wears_off_until_a_new_change(queue, clock, by_echo):
    queue.add("a")
    lanes = []
    for _ in range(105):
        job = take_when_due(queue, clock)
        lanes.append(job.lane)
        queue.finish(job, None if by_echo else Requeue())
        if by_echo:
            queue._queue.add_echo("a", Cause.CHILD, job, None)
    assert lanes == [CHANGE] * 10 + [CATCH_UP] * 90 + [BACKGROUND] * 5

    queue.finish(start(queue), Requeue())
    assert queue.take().lane is CHANGE


def waits_between_passes(queue, clock, passes, outcome, *, echo=False):
    job, waits = start(queue), []
    for _ in range(passes):
        if echo:
            queue._queue.add_echo("a", Cause.CHILD, job, None)
        queue.finish(job, outcome)
        ended = clock.now
        job = take_when_due(queue, clock)
        waits.append(clock.now - ended)
    queue.finish(job, outcome)
    return waits


@pytest.mark.parametrize(("after", "echo"), [(None, True), (0, False), (0, True), (0.25, False)])
def test_a_runaway_loop_gets_a_growing_delay_until_a_new_change(queue, clock, after, echo):
    outcome = None if after is None else Requeue(after=after)
    waits = waits_between_passes(queue, clock, 6100, outcome, echo=echo)
    assert set(waits[:99]) == {after or 0}
    assert [waits[99], waits[199], waits[-1]] == pytest.approx([1, 2, 60])
    assert waits_between_passes(queue, clock, 1, outcome, echo=echo) == pytest.approx([after or 0])


def test_a_requeue_that_paces_itself_is_never_slowed(queue, clock):
    assert set(waits_between_passes(queue, clock, 300, Requeue(after=1))) == {1}


def test_the_bounds_of_urgency_are_settable(clock):
    policy = LanePolicy(
        catch_up_after_passes=1, background_after_passes=2, background_after_failures=1
    )
    queue = scheduler(clock, workers=2, lanes=policy)
    job = start(queue)
    for lane in (CATCH_UP, BACKGROUND):
        queue.finish(job, Requeue())
        job = take_when_due(queue, clock)
        assert job.lane is lane
    queue.finish(start(queue, "b"), OSError())
    assert take_when_due(queue, clock).lane is BACKGROUND


def test_a_terminal_error_ignores_resyncs_and_its_own_echoes(queue):
    job = start(queue)
    queue._queue.add_echo("a", Cause.CHILD, job, None)
    queue.finish(job, TerminalError())
    queue._queue.add_echo("a", Cause.CHILD, job, None)
    queue.add("a", cause=Cause.RESYNC, lane=BACKGROUND)
    assert queue.take() is None
    assert queue.next_due() is None


def test_the_write_of_another_pass_ends_the_wait_after_a_terminal_error(queue, clock):
    queue.finish(start(queue), TerminalError())
    queue._queue.add_echo("a", Cause.WATCH, start(scheduler(clock)), None)
    assert keys(drain(queue)) == ["a"]


@pytest.mark.parametrize("lane", Lane)
def test_an_echo_takes_the_lane_of_its_pass_in_any_queue(queue, clock, lane):
    queue._queue.add_echo("b", Cause.CHILD, start(scheduler(clock), lane=lane), "group")
    job = queue.take()
    assert (job.key, job.lane, job.cause, job.group) == ("b", lane, Cause.CHILD, "group")


def test_echoes_and_resyncs_never_cut_a_backoff_short(queue, clock):
    job = start(queue)
    queue._queue.add_echo("a", Cause.CHILD, job, None)
    queue.finish(job, OSError())
    queue._queue.add_echo("a", Cause.CHILD, job, None)
    queue._queue.add_echo("a", Cause.WATCH, start(scheduler(clock)), None)
    queue.add("a", cause=Cause.RESYNC, lane=BACKGROUND)
    assert queue.take() is None
    assert take_when_due(queue, clock).lane is CATCH_UP


def test_debounce_waits_for_quiet(clock):
    queue = scheduler(clock, debounce=Debounce(quiet=2, longest=60))
    for _ in range(5):
        clock.advance(1)
        assert start(queue) is None
    assert queue.next_due() == clock.now + 2
    assert start(queue, "listed", lane=BACKGROUND).key == "listed"


def test_debounce_has_a_longest_wait_and_runs_after_the_last_change(clock):
    queue = scheduler(clock, debounce=Debounce(quiet=2, longest=10))
    ran_at = []
    for second in range(25):
        queue.add("a")
        ran_at += [second] * len(drain(queue))
        clock.advance(1)
    assert ran_at == [10, 21]
    clock.advance(1)
    assert keys(drain(queue)) == ["a"]


@pytest.mark.parametrize("outcome", [Requeue(), Poll(after=1), OSError(), TerminalError()])
@pytest.mark.parametrize("during", [True, False])
def test_nothing_follows_a_forgotten_key(queue, outcome, during):
    job = start(queue)
    if during:
        queue.add("a")
        queue.forget("a")
    queue.finish(job, outcome)
    if not during:
        queue.forget("a")
    assert_nothing_is_left(queue)


def test_a_key_forgotten_and_added_again_waits_for_its_old_pass(queue):
    job = start(queue)
    queue.forget("a")
    assert start(queue, lane=BACKGROUND) is None
    queue.finish(job, TerminalError())
    assert keys(drain(queue)) == ["a"]


def test_a_key_that_changes_group_keeps_its_work_and_never_runs_twice_at_once(queue, clock):
    job = start(queue, "running", group="old")
    queue.add("running")
    queue.add("ready", group="old")
    queue.add("timed", group="old", after=1)
    for key in ("running", "ready", "timed", "unknown"):
        queue._queue.regroup(key, "new")
    (ready,) = take_all(queue)
    assert (ready.key, ready.group) == ("ready", "new")
    queue.finish(ready)
    queue.finish(job)
    clock.advance(1)
    assert [(job.key, job.group) for job in drain(queue)] == [("running", "new"), ("timed", "new")]
    assert_nothing_is_left(queue)


def test_closing_drops_waiting_work_and_lets_jobs_finish(queue):
    job = start(queue)
    queue.add("b")
    queue.close()
    assert start(queue, "c") is None
    queue.finish(job, Requeue())
    assert_nothing_is_left(queue)


def test_an_agenda_works_without_a_scheduler():
    key_queue = KeyQueue(Group, LanePolicy(), Backoff(), None, random.Random(0))
    key_queue.add("a", Cause.CREATE, CHANGE, "batch", 5, 0)
    assert key_queue.next_due() == 5
    key_queue.release_due(5)
    job = key_queue.start(key_queue.groups["batch"], CHANGE)
    assert not key_queue.is_settled()
    key_queue.finish(job, Poll(after=1), 6)
    assert key_queue.is_settled()
    key_queue.forget("a", 6)
    assert not key_queue.groups


@pytest.mark.parametrize(("planned", "wait"), [(3600, 8), (5, 5)])
def test_a_planned_change_never_puts_off_a_retry(clock, planned, wait):
    queue = scheduler(clock, workers=1, backoff=Backoff(first=8, cap=8))
    job = start(queue)
    queue.add("a", after=planned)
    queue.finish(job, OSError())
    assert queue.take() is None
    assert 0.75 * wait <= queue.next_due() - clock.now <= wait
    assert take_when_due(queue, clock).failures == 1
