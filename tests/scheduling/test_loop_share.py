"""Who gets the event loop, in virtual time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reconcilekit.scheduling import loop_share
from reconcilekit.scheduling.loop_share import LaneTurns, LongSteps, LoopShare
from reconcilekit.scheduling.policy import Lane

EMPTY_TURN = 0.00002


def pause(share, now, *, turn=EMPTY_TURN, each_turn=lambda now: now):
    """Turns the loop until passes that are not urgent may run. Returns the time and the turns."""
    turns, wait = 0, 0.0
    while share.is_paused(False):
        now = each_turn(now + (wait or turn))
        wait, turns = share.turned(now, urgent_waits=False), turns + 1
    return now, turns


def test_passes_that_mostly_wait_are_never_paused():
    share = LoopShare()
    assert not any(share.ran(False, step * 0.002, step * 0.002 + 0.001) for step in range(1000))


def test_after_a_slice_the_loop_turns_until_it_is_quiet():
    share = LoopShare()
    assert share.ran(False, 0, 0.01)
    assert not share.is_paused(True)
    assert pause(share, 0.01)[1] == loop_share.QUIET_TURNS


def test_watches_that_never_rest_get_as_long_as_the_passes_had():
    share = LoopShare()
    share.ran(False, 0, 0.1)
    assert pause(share, 0.1, turn=0.001)[0] == pytest.approx(0.2, abs=0.002)


def test_an_urgent_pass_is_waited_for_until_it_ends():
    share = LoopShare()
    share.urgent_passes = 1
    share.ran(True, 0, 0.001)
    share.ran(False, 0.001, 0.011)

    def end_at_20_ms(now):
        share.urgent_passes = int(now < 0.02)
        return now

    assert pause(share, 0.011, each_turn=end_at_20_ms)[0] == pytest.approx(0.02, abs=0.002)


def test_urgent_passes_that_compute_pause_too():
    share = LoopShare()
    assert share.ran(True, 0, 0.1)
    for turn in range(1, loop_share.QUIET_TURNS + 1):
        assert share.is_paused(True)
        share.turned(0.1 + turn * EMPTY_TURN, urgent_waits=True)
    assert not share.is_paused(True)


@given(st.floats(0.006, 0.5), st.floats(0.0005, 0.004))
def test_urgent_work_without_end_leaves_the_rest_a_tenth(step, urgent_step):
    share, now = LoopShare(), step
    share.ran(False, 0, step)
    while share.is_paused(False):
        share.ran(True, now, now := now + urgent_step)
        share.turned(now, urgent_waits=True)
    assert 10 * step - 1e-9 <= now <= 10 * step + urgent_step + 1e-9


@given(st.floats(0.006, 0.1), st.floats(0.002, 0.1))
def test_waiting_for_urgent_passes_costs_the_rest_little(step, between_requests):
    share, now, steps = LoopShare(), 0.0, 200
    share.urgent_passes, next_request = 1, 0.0

    def request_when_due(now):
        nonlocal next_request
        if now >= next_request:
            next_request = now + between_requests
            share.ran(True, now, now)
        return now

    for _ in range(steps):
        share.ran(False, now, now + step)
        now, _ = pause(share, now + step, each_turn=request_when_due)
    assert now <= steps * step * 1.15 + loop_share.MOST_IDLE_SECONDS


def test_only_repeated_long_steps_are_worth_a_warning_and_that_seldom():
    steps = LongSteps()
    assert not any(steps.is_due_a_warning(now) for now in range(0, 1000, 100))
    assert [now for now in range(1000, 2000) if steps.is_due_a_warning(now)] == [1002, 1602]


def test_each_lower_lane_gets_one_turn_in_ten():
    turns = LaneTurns()
    chosen = [turns.next_of(list(Lane)) for _ in range(1001)]
    assert [chosen.count(lane) for lane in Lane] == [801, 100, 100]


@given(st.lists(st.tuples(st.sets(st.sampled_from(Lane), min_size=1), st.integers(1, 30))))
def test_no_lane_starves_and_none_overtakes_before_it_is_owed_a_turn(spells):
    turns, passed_over = LaneTurns(), dict.fromkeys(Lane, 0)
    for waiting in (sorted(lanes) for lanes, length in spells for _ in range(length)):
        chosen = turns.next_of(waiting)
        assert chosen in waiting
        assert chosen is waiting[0] or passed_over[chosen] >= 9
        for lane in waiting:
            passed_over[lane] = 0 if lane is chosen else passed_over[lane] + 1
        assert max(passed_over.values()) <= 11
