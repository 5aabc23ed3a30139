import copy
import json

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes_asyncio.client import V1Pod

from reconcilekit.model.codec import codec_for
from reconcilekit.model.patch import merge_patch
from reconcilekit.model.resource import Resource, resource

names = st.sampled_from(["a", "b", "name", "type"])
values = st.recursive(
    st.sampled_from([0, 1, True, "x", "y", "z"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(names, inner, max_size=3),
    max_leaves=12,
)
objects = st.dictionaries(names, values)
conditions = st.dictionaries(st.sampled_from("ABCD"), st.booleans())


def applied(target, patch):
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    target = target if isinstance(target, dict) else {}
    merged = target | {name: applied(target.get(name), value) for name, value in patch.items()}
    return {name: value for name, value in merged.items() if value is not None}


def with_undeclared(value):
    if isinstance(value, dict):
        return {name: with_undeclared(item) for name, item in value.items()} | {"undeclared": 1}
    return [with_undeclared(item) for item in value] if isinstance(value, list) else value


@given(objects, objects)
def test_the_patch_turns_before_into_after(before, after):
    assert applied(before, merge_patch(before, after, before)) == after


@given(objects, objects)
def test_a_pass_that_changed_nothing_writes_nothing(before, stored):
    assert merge_patch(before, copy.deepcopy(before), stored) == {}


@given(objects, objects, objects)
def test_fields_that_the_pass_left_alone_stay_as_stored(before, after, stored):
    originals = copy.deepcopy((before, after, stored))
    patch = merge_patch(before, after, stored)
    assert all(repr(before.get(name)) != repr(after.get(name)) for name in patch)
    assert (before, after, stored) == originals


@given(st.lists(objects, min_size=1, max_size=4), st.data())
def test_undeclared_fields_survive_an_edit_of_one_item(items, data):
    before, after = {"items": items}, {"items": copy.deepcopy(items)}
    data.draw(st.sampled_from(after["items"]))["edited"] = 1
    stored = with_undeclared(before)
    result = applied(stored, merge_patch(before, after, stored))
    assert result == with_undeclared(after)


@attrs.define
class Container:
    name: str
    image: str = ""


@attrs.define
class Toleration:
    key: str
    value: str = ""
    effect: str = "NoSchedule"


@attrs.define
class Spec:
    hostname: str | None = None
    containers: list[Container] = attrs.Factory(list)
    tolerations: list[Toleration] = attrs.Factory(list)


@resource(group="patch.test", version="v1")
class Podlike(Resource):
    spec: Spec


def from_a_newer_version(**known):
    unknown = st.sampled_from([{}, {"new": 1}, {"new": 2}, {"new": {"a": [{}]}, "newer": ["a"]}])
    return st.builds(dict.__or__, st.fixed_dictionaries(known), unknown)


short = st.sampled_from("abc")
stored_pods = from_a_newer_version(
    metadata=from_a_newer_version(name=short),
    spec=from_a_newer_version(
        hostname=short,
        containers=st.lists(
            from_a_newer_version(name=short, image=short), min_size=1, unique_by=lambda c: c["name"]
        ),
        # These have no name to be told apart by.
        tolerations=st.lists(
            from_a_newer_version(key=short, value=short), min_size=1, unique_by=lambda t: t["key"]
        ),
    ),
)


@pytest.mark.parametrize("cls", [Podlike, V1Pod])
@given(stored=stored_pods, data=st.data())
def test_decode_change_and_patch_loses_no_unknown_field(cls, stored, data):
    codec = codec_for(cls)
    obj, wanted = codec.decode(json.dumps(stored).encode()), copy.deepcopy(stored)
    before = codec.encode(obj)

    if data.draw(st.booleans()):
        obj.spec.hostname = None
        del wanted["spec"]["hostname"]
    for name, field in (("containers", "image"), ("tolerations", "value")):
        items, raw = getattr(obj.spec, name), wanted["spec"][name]
        for edit in data.draw(st.lists(st.sampled_from(["set", "drop", "reverse"]), unique=True)):
            at = data.draw(st.integers(0, len(raw) - 1))
            if edit == "set":
                setattr(items[at], field, "edited")
                raw[at][field] = "edited"
            elif edit == "reverse":
                items.reverse()
                raw.reverse()
            elif len(raw) > 1:
                del items[at], raw[at]

    assert applied(stored, merge_patch(before, codec.encode(obj), stored)) == wanted


@given(conditions, conditions, conditions)
def test_conditions_merge_by_type(before, after, stored):
    def status(states):
        return {"conditions": [{"type": name, "ok": ok} for name, ok in states.items()]}

    patch = merge_patch(status(before), status(after), status(stored))
    result = applied(status(stored), patch)["conditions"]
    for name in "ABCD":
        wanted = (stored if before.get(name) == after.get(name) else after).get(name)
        assert [c["ok"] for c in result if c["type"] == name] == [wanted] * (wanted is not None)


@pytest.mark.parametrize(
    ("before", "after", "stored", "patch"),
    [
        pytest.param({"a": 0, "b": 0}, {"a": 1, "b": 0}, None, {"a": 1, "b": 0}, id="absent"),
        pytest.param({"a": 0, "b": 0}, {"a": 1, "b": 0}, {}, {"a": 1}, id="defaulted"),
        pytest.param({"a": 1}, {}, {"a": 1, "b": 2}, {"a": None}, id="removed"),
        pytest.param({"a": 1}, {"a": True}, {"a": 1}, {"a": True}, id="true is not 1"),
        pytest.param(["a"], ["a", "b"], ["c", "a"], ["c", "a", "b"], id="both added"),
        pytest.param(
            [{"port": 1}, {"port": 2}],
            [{"port": 2}],
            [{"port": 1, "x": 1}, {"port": 2, "x": 2}, {"port": 3}],
            [{"port": 2, "x": 2}, {"port": 3}],
            id="no natural key",
        ),
    ],
)
def test_only_the_changes_are_sent(before, after, stored, patch):
    held = {} if stored is None else {"status": stored}
    assert merge_patch({"status": before}, {"status": after}, held) == {"status": patch}


def test_a_change_that_has_already_landed_is_not_made_twice():
    before, after = {"log": [{"n": 1}]}, {"log": [{"n": 1}, {"n": 2}]}
    assert merge_patch(before, after, after) == {}


def test_removing_the_last_label_spares_one_added_meanwhile():
    before = {"metadata": {"labels": {"mine": "1"}}}
    stored = {"metadata": {"labels": {"mine": "1", "theirs": "1"}}}
    assert merge_patch(before, {"metadata": {}}, stored) == {"metadata": {"labels": {"mine": None}}}
