from datetime import datetime
from typing import Any

import attrs
import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1Container

import reconcilekit as rk
from reconcilekit.model.crd import crd_for

HEADER = {"apiVersion": "example.com/v1", "kind": "Box"}


@attrs.define
class BoxSpec:
    max_size: int
    notes: dict[str, Any] | None = None


@rk.resource(group="example.com", version="v1")
class Box(rk.Resource):
    spec: BoxSpec


@pytest.mark.parametrize(
    ("cls", "data"),
    [
        (Box, HEADER | {"metadata": {"name": "a"}, "spec": {"maxSize": 1}}),
        (BoxSpec, {"maxSize": 1, "notes": {"a": None}}),
        (V1ConfigMap, {"apiVersion": "v1", "kind": "ConfigMap", "binaryData": {"a": "AA=="}}),
        (V1Container, {"name": "a", "resources": {"limits": {"cpu": 1}}}),
        (rk.Untyped.of("example.com/v1", "Box"), HEADER | {"spec": {"a": None}}),
        (rk.Condition, {"type": "Ready", "status": "True"}),
        (rk.Condition, {"type": "Ready", "status": "True", "reason": "", "message": ""}),
    ],
)
def test_objects_and_parts_go_both_ways(cls, data):
    obj = rk.from_dict(cls, data)
    assert type(obj) is cls
    assert rk.to_dict(obj) == data


def test_a_time_gets_six_decimals_only_where_it_was_not_read():
    @attrs.define
    class Term:
        renew_time: datetime
        others: dict[str, datetime]

    time = "2030-01-02T03:04:05Z"
    data = {"renewTime": time, "others": {"pingTime": time}}
    term = rk.from_dict(Term, data)
    assert rk.to_dict(term) == data
    assert rk.to_dict({"acquireTime": term.renew_time}) == {
        "acquireTime": "2030-01-02T03:04:05.000000Z"
    }


def test_nothing_is_shared():
    data = {"spec": {"maxSize": 1, "notes": {"a": []}}}
    box = rk.from_dict(Box, data)
    box.spec.notes["a"].append(1)
    rk.to_dict(box)["spec"]["notes"]["a"].append(2)
    assert (data, box.spec.notes) == ({"spec": {"maxSize": 1, "notes": {"a": []}}}, {"a": [1]})


@pytest.mark.parametrize(
    ("cls", "data", "cause"),
    [
        (BoxSpec, {"maxSize": "1"}, "maxSize must be an integer"),
        (Box, {"kind": "Crate"}, "kind must be Box"),
        (Box, {"apiVersion": "example.com/v2"}, "apiVersion must be example.com/v1"),
        (Box, "{}", "takes a dict"),
    ],
)
def test_data_that_does_not_fit_is_refused(cls, data, cause):
    with pytest.raises(rk.DecodeError, match=cause):
        rk.from_dict(cls, data)


def test_a_crd_preserves_extra_fields():
    @rk.resource(group="example.com", version="v1")
    class Bag(rk.Resource):
        rest: dict[str, Any] = rk.field(factory=dict, extra=True)

    schema = crd_for(Bag)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert schema["x-kubernetes-preserve-unknown-fields"] is True
    assert "rest" not in schema["properties"]


def test_extra_fields_need_a_dict():
    @attrs.define
    class Spec:
        rest: list[str] = rk.field(factory=list, extra=True)

    with pytest.raises(rk.SetupError, match=r"Spec\.rest has extra=True"):
        rk.from_dict(Spec, {})


@pytest.mark.parametrize(
    ("first", "way_out"),
    [(Box(spec=BoxSpec(1)), "class first"), ({}, "class first"), (rk.Untyped, "Untyped.of")],
)
def test_from_dict_says_what_it_takes_first(first, way_out):
    with pytest.raises(rk.SetupError, match=way_out):
        rk.from_dict(first, HEADER)
