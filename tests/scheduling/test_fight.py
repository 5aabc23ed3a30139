"""Telling a fight over a field from a person's edits, in virtual time."""

from hypothesis import given
from hypothesis import strategies as st

from reconcilekit.scheduling.fight import LONGEST_DELAY, PEACE_SECONDS, Fight

REPLICAS, IMAGE, STATUS = ("spec", "replicas"), ("spec", "image"), ("status", "phase")


def rounds_within(fight, seconds, *, reaction, value=lambda _: 5):
    now, rounds = 0.0, 0
    while now < seconds:
        fight.we_changed({REPLICAS}, now)
        now += reaction
        fight.they_changed({REPLICAS: value(rounds)}, now)
        now, rounds = now + fight.delay(now), rounds + 1
    return rounds, now


@given(st.floats(0.001, 1))
def test_a_fight_dies_down_to_a_round_in_each_longest_delay(reaction):
    fight = Fight()
    rounds, now = rounds_within(fight, 600, reaction=reaction)
    assert rounds <= 26 + 600 / LONGEST_DELAY
    assert fight.is_on(now)
    assert not fight.is_on(now + PEACE_SECONDS)
    assert fight.delay(now + PEACE_SECONDS) == 0


def test_a_rival_that_writes_a_new_value_each_time_is_damped_later():
    assert 200 < rounds_within(Fight(), 60, reaction=0.01, value=lambda number: number)[0] < 210


def test_a_slow_rival_is_named_but_nothing_is_held_off():
    fight = Fight()
    rounds, now = rounds_within(fight, 600, reaction=15)
    assert (rounds, fight.is_on(now), fight.delay(now)) == (40, True, 0)


@given(st.lists(st.sampled_from([REPLICAS, IMAGE]), min_size=50, max_size=300))
def test_edits_of_fields_that_we_do_not_write_are_no_fight(edits):
    fight = Fight()
    for now, field in enumerate(edits):
        fight.they_changed({field: 1}, now / 100)
        fight.we_changed({STATUS}, now / 100)
        assert not fight.is_on(now / 100)


def test_drift_of_one_field_after_another_is_no_fight():
    fight = Fight()
    for now, field in enumerate([REPLICAS, IMAGE] * 200):
        fight.we_changed({field}, now / 100)
        fight.they_changed({field: 1}, now / 100)
    assert not fight.is_on(4)


def test_rounds_that_each_follow_an_edit_are_no_fight():
    fight = Fight()
    for now in range(400):
        fight.was_edited(now / 100)
        fight.we_changed({STATUS}, now / 100)
        fight.they_changed({STATUS: "Done"}, now / 100)
    assert not fight.is_on(4)


def test_an_edit_does_not_end_a_fight():
    fight = Fight()
    _, now = rounds_within(fight, 60, reaction=0.01)
    fight.was_edited(now)
    assert fight.delay(now) > 0


def test_a_quick_rival_is_not_held_off_while_we_write_only_at_our_polls():
    fight = Fight()
    for now in range(0, 600, 10):
        fight.we_changed({REPLICAS}, now)
        fight.they_changed({REPLICAS: 5}, now + 0.01)
        assert fight.delay(now + 0.01) == 0
    assert fight.is_on(600)
