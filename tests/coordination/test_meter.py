import pytest
from hypothesis import given
from hypothesis import strategies as st

from reconcilekit.coordination.assigners import LoadAverage


@given(load=st.floats(0, 50), steps=st.lists(st.floats(1, 10), min_size=15, max_size=40))
def test_a_steady_load_is_reported_as_it_is_from_the_first_report(load, steps):
    meter = LoadAverage(window=20)
    for elapsed in steps:
        meter.add({7}, {7: load * elapsed}, elapsed)
        assert meter.loads() in ({}, {7: pytest.approx(load, abs=1e-3)})
    assert meter.loads()


def test_a_slot_that_has_just_come_is_not_reported_as_idle():
    meter = LoadAverage(window=60)
    meter.add({1}, {1: 30.0}, 30)
    meter.add({1, 2}, {1: 3.0}, 3)
    assert meter.loads() == {1: 1.0}
    meter.add({2}, {}, 30)
    assert meter.loads() == {2: 0.0}
