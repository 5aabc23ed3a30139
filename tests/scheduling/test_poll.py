import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import reconcilekit as rk
from tests.scheduling.helpers import FakeClock, scheduler, take_when_due
from tests.scheduling.test_batching import Rig


def waits(poll, count=20):
    clock = FakeClock()
    queue = scheduler(clock)
    queue.add("a")
    job = queue.take()
    for _ in range(count):
        began = clock.now
        queue.finish(job, poll)
        assert queue._queue.key_queue.is_settled()
        job = take_when_due(queue, clock)
        assert (job.cause, job.lane) == (rk.Cause.POLL, rk.Lane.BACKGROUND)
        yield clock.now - began


@given(st.integers(1, 10**6))
def test_a_poll_without_jitter_is_settled_and_wakes_on_time(after):
    assert set(waits(rk.Poll(after=after, jitter=0))) == {after}


@pytest.mark.parametrize(("options", "latest"), [({}, 110), ({"jitter": 0.5}, 150)])
def test_jitter_adds_up_to_that_part_of_the_wait(options, latest):
    seen = list(waits(rk.Poll(after=100, **options)))
    assert 100 <= min(seen) < (100 + latest) / 2 < max(seen) <= latest


@pytest.mark.parametrize("jitter", [-1, math.nan, None, False])
def test_a_bad_jitter_is_refused(jitter):
    with pytest.raises(rk.SetupError, match=r"Poll\(jitter=\)"):
        rk.Poll(after=1, jitter=jitter)


@pytest.mark.parametrize("polling", ["ab", "yz"], ids=["due", "not due"])
def test_in_a_batch_it_does_not_wait_for_the_window(polling):
    rig = Rig(window=5)
    rig.add("ab")
    outcomes = dict.fromkeys(polling, rk.Poll(after=60, jitter=0))
    rig.batcher.finish(rig.next_call(), outcomes, failed_whole=False)
    call = rig.next_call()
    assert (rig.now, set(call.jobs)) == (65, set(polling))

    rig.finish(call, rk.Requeue(after=10))
    rig.next_call()
    assert rig.now == 80  # The next wait is an ordinary one again.
