import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import reconcilekit as rk
from reconcilekit import Cause, Lane
from reconcilekit.scheduling.batching import Batcher


class Rig:
    def __init__(self, *, limit=None, window=0.0, workers=4, fairness=None):
        self.now = 0.0
        self.calls = rk.Scheduler(workers=workers, fairness=fairness, clock=lambda: self.now)
        self.batcher = Batcher(
            self.calls._queue,
            limit=limit,
            window=window,
            lanes=rk.LanePolicy(),
            backoff=rk.Backoff(),
            debounce=None,
            rng=random.Random(0),
        )

    def add(self, keys, lane=Lane.CHANGE, batch="x"):
        for key in keys:
            self.batcher.add(batch, key, Cause.EXTERNAL, lane)

    def next_call(self):
        """Waits on the virtual clock. `None` when nothing is left."""
        while not (call := self.batcher.take()):
            if (due := self.batcher.next_due()) is None:
                return None
            assert due > self.now
            self.now = due
        return call

    def finish(self, call, outcome=None):
        outcomes = dict.fromkeys(call.jobs, outcome)
        self.batcher.finish(call, outcomes, failed_whole=isinstance(outcome, Exception))


def test_a_batch_that_is_cut_takes_the_urgent_lanes_first():
    rig = Rig(limit=3)
    rig.add("abc", Lane.BACKGROUND)
    rig.add("d", Lane.CATCH_UP)
    rig.add("e")

    assert list(rig.next_call().jobs) == ["e", "d", "a"]


def test_endless_changes_leave_the_background_a_call_in_ten():
    rig = Rig(limit=2)
    rig.add(range(1000), Lane.BACKGROUND)
    background_calls = 0
    for _ in range(200):
        rig.add("ab")
        call = rig.next_call()
        background_calls += "a" not in call.jobs
        rig.finish(call)

    assert 19 <= background_calls <= 20


def test_a_window_counts_from_the_first_arrival_and_ends_when_the_call_is_full():
    rig = Rig(limit=3, window=5)
    rig.add("a")
    rig.now = 4
    rig.add("b")
    call = rig.next_call()
    assert (rig.now, list(call.jobs)) == (5, ["a", "b"])

    rig.finish(call)
    rig.add("cde")
    assert list(rig.batcher.take().jobs) == ["c", "d", "e"]


def test_keys_that_poll_together_stay_in_one_call():
    rig = Rig()
    rig.add(range(100))
    rig.finish(rig.next_call(), rk.Poll(after=60))

    assert len(rig.next_call().jobs) == 100


def test_a_quota_is_charged_by_batch_key():
    rig = Rig(fairness=rk.Fairness(quotas={"x": rk.Quota(rate=0.1)}))
    starts = []
    for _ in range(3):
        rig.add(range(50))
        rig.finish(rig.next_call())
        starts.append(rig.now)

    assert starts == [0, 10, 20]


@pytest.mark.parametrize("bad", [0, 249, 250, 333, 499])
def test_one_bad_key_in_500_is_found_in_few_calls(bad):
    rig = Rig()
    rig.add(range(500))
    good, calls = set(), 0
    while len(good) < 499:
        call = rig.next_call()
        calls += list(call.jobs) != [bad]
        good |= set() if bad in call.jobs else set(call.jobs)
        rig.finish(call, ValueError() if bad in call.jobs else None)

    assert calls <= 2 * 9 + 3


def test_a_change_neither_waits_for_suspects_nor_shares_their_call():
    rig = Rig()
    rig.add("ab")
    for _ in range(10):
        rig.finish(rig.next_call(), ValueError())
    rig.add("c")

    assert list(rig.batcher.take().jobs) == ["c"]


def test_an_outage_causes_no_storm_and_ends_in_few_calls():
    rig = Rig()
    rig.add(range(500))
    failed = 0
    while (call := rig.next_call()) and rig.now < 600:
        rig.finish(call, ConnectionError())
        failed += 1
    recovered = []
    while call:
        recovered.append(len(call.jobs))
        rig.finish(call)
        call = rig.next_call()

    assert failed <= 15
    assert (len(recovered), sum(recovered)) == (2, 500)


def test_keys_that_failed_one_by_one_in_an_outage_are_retried_together():
    rig = Rig()
    for key in range(300):
        rig.add([key])
        rig.finish(rig.batcher.take(), ConnectionError())
    recovered = []
    while call := rig.next_call():
        recovered.append(len(call.jobs))
        rig.finish(call)

    assert recovered == [1, 299]


def test_suspects_are_rejoined_only_once_so_many_bad_keys_are_still_found():
    rig = Rig()
    rig.add(range(64))
    bad, good, shared_calls = set(range(0, 64, 4)), set(), 0
    while len(good) < 48:
        call = rig.next_call()
        shared_calls += len(call.jobs) > 1
        is_spoiled = bool(bad & call.jobs.keys())
        good |= set() if is_spoiled else set(call.jobs)
        rig.finish(call, ValueError() if is_spoiled else None)

    assert shared_calls <= 2 * 63


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [(rk.Poll(after=5), "poll"), (rk.Requeue(after=5), "requeue"), (ValueError(), "retry")],
)
def test_an_outcome_for_a_key_that_was_not_due_brings_it_a_call(outcome, cause):
    rig = Rig()
    rig.add("a")
    outcomes = {"b": outcome, "c": rk.TerminalError("no")}
    rig.batcher.finish(rig.next_call(), outcomes, failed_whole=False)

    assert rig.batcher.take() is None
    assert {key: job.cause for key, job in rig.next_call().jobs.items()} == {"b": cause}


STEPS = st.one_of(
    st.tuples(st.just("add"), st.sampled_from("xy"), st.integers(0, 5), st.sampled_from(Lane)),
    st.tuples(st.just("forget"), st.sampled_from("xy"), st.integers(0, 5)),
    st.tuples(st.just("finish"), st.sampled_from([None, rk.Requeue(after=1), ValueError()])),
    st.tuples(st.just("wait"), st.floats(0, 3)),
    st.just(("take",)),
)


@given(steps=st.lists(STEPS, max_size=60), limit=st.none() | st.integers(1, 3))
def test_no_key_is_lost_no_batch_has_two_calls_and_nothing_is_left(steps, limit):
    rig = Rig(limit=limit, window=0.5)
    owed, running = set(), []

    def start(call):
        assert call.batch not in [other.batch for other in running]
        assert 0 < len(call.jobs) <= (limit or 6)
        owed.difference_update((call.batch, key) for key in call.jobs)
        running.append(call)

    for action, *args in steps:
        if action == "add":
            rig.add([args[1]], args[2], args[0])
            owed.add((args[0], args[1]))
        elif action == "forget":
            rig.batcher.forget(*args)
            owed.discard(tuple(args))
        elif action == "wait":
            rig.now += args[0]
        elif action == "finish" and running:
            rig.finish(running.pop(0), args[0])
        elif action == "take" and (call := rig.batcher.take()):
            start(call)
    while running:
        rig.finish(running.pop())
    while call := rig.next_call():
        start(call)
        rig.finish(running.pop())

    assert not owed
    assert (
        rig.batcher.key_queue.items,
        rig.batcher.batches,
        rig.calls._queue.key_queue.groups,
    ) == (
        {},
        {},
        {},
    )


def test_members_that_requeue_each_other_for_ever_are_slowed_down():
    rig = Rig()
    rig.add("a")
    for _ in range(rk.LanePolicy().background_after_passes + 1):
        call = rig.next_call()
        other = "b" if "a" in call.jobs else "a"
        rig.batcher.finish(call, {other: rk.Requeue()}, failed_whole=False)

    assert rig.now == 1
    assert [job.lane for job in call.jobs.values()] == [Lane.BACKGROUND]
