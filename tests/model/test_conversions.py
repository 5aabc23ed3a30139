"""Conversions between versions, and the stash that makes them lossless."""

import copy

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reconcilekit as rk
from reconcilekit.model.crd import crds_for
from reconcilekit.model.stash import Loss, stash_annotations
from reconcilekit.model.versions import ConversionError, Versions, body_schema, problem_with
from reconcilekit.runtime.manager import spec_of
from reconcilekit.testing.strategies import values_of
from tests.support.versions import (
    GROUP,
    KINDS,
    STASH,
    V1,
    V2,
    V3,
    Volume,
    VolumeV1,
    VolumeV3,
    down,
    kinds,
    new_manager,
    unchanged,
    up,
    volume,
)


def converter(**functions):
    return Versions(spec_of(new_manager(**functions)).conversions).convert


convert = converter()


def edited_in(api_version, wire, edit):
    there = convert(wire, api_version)
    edit(there["spec"])
    return convert(there, wire["apiVersion"])


def stashed(wire, annotations):
    return wire | {"metadata": wire["metadata"] | {"annotations": annotations}}


def stash_of(*losses):
    return stash_annotations({V2: msgspec.convert(losses, list[Loss])}, {V2: body_schema(Volume)})


SOUND = stash_of({"path": ["spec", "replicas"], "value": 2})


def test_the_classes_of_a_kind_make_one_crd():
    (crd,) = crds_for(KINDS)
    flags = [
        (one["name"], one["served"], one["storage"], one.get("deprecationWarning"))
        for one in crd["spec"]["versions"]
    ]
    assert flags == [
        ("v1", True, False, "Use v2 of Volume."),
        ("v2", True, True, None),
        ("v3", True, False, None),
    ]


def test_versions_need_one_storage_class():
    with pytest.raises(rk.SetupError, match="give one storage=True"):
        crds_for(kinds(storage=None))
    with pytest.raises(rk.SetupError, match="VolumeV1 and Volume have storage=True"):
        crds_for([kinds(storage="v1")[0], Volume])


async def asynchronous(wire): ...


@rk.resource(group=GROUP, version="v4", kind="Volume", external=True)
class Foreign(rk.Resource): ...


@pytest.mark.parametrize(
    ("spoke", "hub", "function", "message"),
    [
        (VolumeV1, Volume, up, "has a class for v1 already"),
        (Volume, Volume, up, "has a class for v2 already"),
        (VolumeV3, VolumeV1, up, "one hub, which is Volume"),
        (kinds("other.example.com")[2], Volume, up, "the same group="),
        (kinds(storage="v3")[2], Volume, up, "stored in one version"),
        (Foreign, Volume, up, "Foreign is external"),
        (dict, Volume, up, "dict has no CRD"),
        (VolumeV3, Volume, asynchronous, "up= takes a plain function"),
        (VolumeV3, Volume, None, "up= takes a plain function"),
    ],
)
def test_a_conversion_that_cannot_work_is_refused(spoke, hub, function, message):
    manager = rk.Manager()
    manager.add_conversion(VolumeV1, Volume, up=up, down=down)
    with pytest.raises(rk.SetupError, match=message):
        manager.add_conversion(spoke, hub, up=function, down=down)


def test_what_loses_nothing_gets_no_annotation_and_the_original_is_untouched():
    original = volume(V1, size=1, zone="a")
    assert convert(original, V2) == volume(V2, capacity=1, zones=["a"])
    assert original == volume(V1, size=1, zone="a")


def test_a_partial_object_gains_no_field():
    header = {"kind": "Volume", "metadata": {}}
    assert convert(header | {"apiVersion": V1}, V3) == header | {"apiVersion": V3}


def test_an_edit_in_the_older_version_keeps_what_that_cannot_hold():
    original = volume(V2, capacity=1, zones=["a", "b"], replicas=3)
    after = edited_in(V1, original, lambda spec: spec.update(size=2))
    assert after == volume(V2, capacity=2, zones=["a", "b"], replicas=3)


@pytest.mark.parametrize(
    ("edit", "zones"),
    [(lambda spec: spec.update(zone="c"), {"zones": ["c"]}), (lambda spec: spec.pop("zone"), {})],
)
def test_the_stash_does_not_undo_a_newer_edit(edit, zones):
    after = edited_in(V1, volume(V2, capacity=1, zones=["a", "b"], replicas=3), edit)
    assert after == volume(V2, capacity=1, replicas=3, **zones)


def test_what_an_item_lost_follows_it_and_passes_to_no_other():
    mounts = [{"name": "a", "readOnly": True}, {"name": "b", "readOnly": False}]
    rewritten = [{"name": "b", "path": "/b"}, {"name": "c"}]
    original = volume(V2, capacity=1, mounts=mounts)
    after = edited_in(V1, original, lambda spec: spec.update(mounts=rewritten))
    assert after["spec"]["mounts"] == [rewritten[0] | {"readOnly": False}, {"name": "c"}]


def test_each_version_gets_its_own_fields_back_after_edits_in_all():
    third = convert(volume(V1, size=1, legacy="old"), V3)
    third["spec"]["tier"] = "gold"
    second = convert(third, V2)
    second["spec"]["replicas"] = 2
    first = convert(second, V1)
    assert first["spec"] == {"size": 1, "legacy": "old"}
    assert convert(first, V3)["spec"] == {"capacity": 1, "tier": "gold"}
    assert convert(convert(first, V3), V2)["spec"] == {"capacity": 1, "replicas": 2}


@settings(max_examples=60)
@given(
    values_of(body_schema(Volume), partial=False), values_of(body_schema(VolumeV1), partial=False)
)
def test_whatever_is_written_over_a_stash_reads_back_as_written(stored, written):
    seen = convert(volume(V2) | stored, V1)
    edit = {name: seen[name] for name in ("apiVersion", "kind", "metadata")} | written
    result = convert(edit, V2)
    assert problem_with(result, Volume) is None
    assert convert(result, V1)["spec"] == written["spec"]
    assert result["spec"].get("replicas") == stored["spec"].get("replicas")


@pytest.mark.parametrize(
    "stash",
    [
        *(SOUND | {STASH: text} for text in ("", "{", "null", "[" * 100_000)),
        SOUND | {STASH: SOUND[STASH].replace('"version":1', '"version":2')},
        {STASH: SOUND[STASH]},
        stash_of({"path": [], "value": 1}),
        stash_of({"path": ["spec", "replicas"], "value": "two"}),
        stash_of({"path": ["spec", "replicas"], "value": 6}),
        stash_of({"path": ["spec", "replicas"], "value": None}),
        stash_of({"path": ["spec", "unknown"], "value": 1}),
        stash_of({"path": ["spec", "capacity"], "value": 9}),
        stash_of({"path": ["spec", "zones"], "value": ["would show in v1"]}),
        stash_of({"path": ["spec", "mounts"], "value": [{"path": "no name"}]}),
        stash_of({"path": ["metadata"], "value": {"name": "other"}}),
    ],
)
def test_a_stash_that_is_corrupt_or_does_not_fit_is_ignored(stash):
    assert convert(stashed(volume(V1, size=1), stash), V2) == volume(V2, capacity=1)


def test_one_bad_value_in_a_stash_does_not_cost_the_others():
    stash = stash_of(
        {"path": ["spec", "zones"], "value": ["a"]}, {"path": ["spec", "replicas"], "value": 2}
    )
    assert convert(stashed(volume(V1, size=1), stash), V2) == volume(V2, capacity=1, replicas=2)


def test_a_large_stash_has_a_bounded_number_of_marks_and_comes_back_whole():
    original = volume(V2, capacity=1, mounts=[{"name": str(number)} for number in range(200)])
    there = convert(original, V3)
    assert len(there["metadata"]["annotations"]) == 65
    assert convert(there, V2) == original


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("name"), inner),
    max_leaves=3,
)
STEPS = st.sampled_from(["spec", "status", "mounts", "zones", "replicas", "notes", ["0", 0]])


@given(st.lists(st.fixed_dictionaries({"path": st.lists(STEPS, max_size=3), "value": JSON})))
def test_no_stash_makes_an_object_unfit_or_shows_in_the_version_that_was_written(losses):
    written = volume(V1, size=1, mounts=[{"name": "a"}])
    result = convert(stashed(written, stash_of(*losses)), V2)
    assert problem_with(result, Volume) is None
    assert convert(result, V1)["spec"] == written["spec"]


def test_a_stash_too_large_for_the_annotations_fails_and_is_not_cut():
    with pytest.raises(ConversionError, match="annotations would take 30"):
        convert(volume(V2, capacity=1, notes="x" * 300_000), V1)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda wire: wire["spec"]["zone"], "raised KeyError: 'zone'"),
        (lambda wire: copy.deepcopy(wire), "returned a new object"),
        (lambda wire: wire.update(spec=object()), "raised TypeError"),
        (lambda wire: wire.update(metadata="text"), "labels and annotations"),
        (lambda wire: wire["metadata"].update(annotations={"a": 1}), "labels and annotations"),
    ],
)
def test_a_converter_that_fails_is_named_with_the_object(function, problem):
    start = "Volume data cannot be converted from v1 to v2: <lambda>"
    with pytest.raises(ConversionError, match=f"{start} .*{problem}"):
        converter(up=function)(volume(V1, size=1), V2)


def test_only_labels_and_annotations_of_the_metadata_can_be_converted():
    def meddle(wire):
        wire["metadata"] |= {"name": "other", "labels": {"a": "b"}}

    result = converter(up=meddle, down=unchanged)(volume(V1), V2)
    assert result["metadata"] == {"name": "data", "labels": {"a": "b"}}
