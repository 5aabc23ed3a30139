from datetime import UTC, datetime

import pytest
from kubernetes_asyncio.client import V1DeploymentCondition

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


def test_an_untyped_object_gets_conditions_as_dicts():
    obj = {"metadata": {"name": "a"}}
    assert find_condition(obj, "Ready") is None
    assert set_condition(obj, "Ready", True, reason="Up", observed_generation=2)
    assert not set_condition(obj, "Ready", True, reason="Up", observed_generation=2)
    [ready] = obj["status"]["conditions"]
    assert find_condition(obj, "Ready") is ready
    assert datetime.strptime(ready.pop("lastTransitionTime"), "%Y-%m-%dT%H:%M:%S%z") > LONG_AGO
    assert ready == {
        "type": "Ready",
        "status": "True",
        "reason": "Up",
        "message": "",
        "observedGeneration": 2,
    }
    with pytest.raises(TypeError, match="no whole object"):
        set_condition(obj["status"], "Ready", True, reason="Up")


def test_a_dict_keeps_its_time_and_its_other_fields():
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": "then", "severity": "Info"}
    conditions = [ready | {"observedGeneration": 1}]
    assert set_condition(conditions, "Ready", True, reason="Up")
    assert conditions == [ready | {"reason": "Up", "message": ""}]
    assert set_condition(conditions, "Other", None, reason="New")
    assert type(conditions[1]) is dict


def test_what_an_empty_list_gets_can_be_read_as_a_dict():
    conditions = []
    set_condition(conditions, "Ready", True, reason="Up")
    ready = find_condition(conditions, "Ready")
    assert (ready["status"], ready.get("observedGeneration", 0)) == ("True", 0)


def test_models_stay_models():
    conditions = [V1DeploymentCondition(type="Ready", status="True", last_transition_time=LONG_AGO)]
    assert set_condition(conditions, "Ready", True, reason="Up", observed_generation=1)
    assert not set_condition(conditions, "Ready", True, reason="Up", observed_generation=1)
    assert set_condition(conditions, "Other", False, reason="Down")
    assert conditions[0].last_transition_time == LONG_AGO
    assert type(find_condition(conditions, "Other")) is V1DeploymentCondition


def test_a_typed_object_in_place_of_its_list_is_told_so():
    with pytest.raises(TypeError, match=r"obj\.status\.conditions"):
        set_condition(object(), "Ready", True, reason="Up")
    with pytest.raises(TypeError, match=r"obj\.status\.conditions"):
        find_condition(object(), "Ready")
