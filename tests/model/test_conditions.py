from datetime import UTC, datetime

import pytest

from reconcilekit.model.conditions import Condition, find_condition, set_condition

LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)


def test_the_transition_time_moves_only_with_the_status():
    ready = Condition(type="Ready", status="True", last_transition_time=LONG_AGO)
    conditions = [ready]

    assert set_condition(conditions, "Ready", True, reason="Up", message="all good")
    assert not set_condition(conditions, "Ready", True, reason="Up", message="all good")
    assert ready.last_transition_time == LONG_AGO

    assert set_condition(conditions, "Ready", None, reason="Lost")
    assert (ready.status, ready.message) == ("Unknown", "")
    assert ready.last_transition_time > LONG_AGO


def test_a_new_type_is_added():
    conditions = [Condition(type="Other")]
    assert find_condition(conditions, "Ready") is None
    assert set_condition(conditions, "Ready", False, reason="Starting", observed_generation=3)
    assert find_condition(conditions, "Ready") is conditions[1]


@pytest.mark.parametrize("reason", ["", "not ready", "1st", "Up\n", "A" * 1025])
def test_a_reason_that_the_server_would_reject_is_refused(reason):
    with pytest.raises(ValueError, match="CamelCase"):
        set_condition([], "Ready", True, reason=reason)


def test_a_status_given_as_text_is_refused():
    with pytest.raises(TypeError, match="True, False or None"):
        set_condition([], "Ready", "False", reason="Down")


def test_a_long_message_is_cut_between_characters():
    conditions = []
    set_condition(conditions, "Ready", False, reason="Failed", message="€" * 40_000)
    assert conditions[0].message == "€" * (32768 // 3)
