"""What kubebuilder's markers offer, each tried on the real server."""

import json
import subprocess
import sys
from datetime import datetime
from typing import Annotated, Any, Literal, NewType

import anyio
import attrs
import msgspec
import pytest
from kubernetes_asyncio import client as k8s

import reconcilekit as rk
from reconcilekit.model.codec import codec_of
from reconcilekit.model.constraints import FORMATS
from reconcilekit.model.crd import crd_for, is_too_large_for_client_side_apply
from reconcilekit.testing import KubectlError

Name = Annotated[str, rk.field(max_length=3), rk.Rule("self != 'no'")]
CHECKED_FORMATS = [name for name in FORMATS["string"] if name != "password"]
Formats = attrs.make_class(
    "Formats",
    {
        name.replace("-", "_"): rk.field(default=None, name=name, format=name, type=str | None)
        for name in CHECKED_FORMATS
    },
)


@attrs.define(kw_only=True)
class Port:
    name: str
    number: int = rk.field(default=80, immutable=True)


@attrs.define(kw_only=True)
class Disk:
    storage_class: str | None = rk.field(default=None, name="storage-class", immutable=True)
    namespace: str | None = rk.field(default=None, immutable=True)
    size: rk.Quantity | None = None


AT_LEAST_ONE = rk.Rule("!quantity(string(self)).isLessThan(quantity('1'))")
Word = Annotated[str, rk.field(pattern="^a", max_length=3)]
Positive = Annotated[int, rk.field(exclusive_minimum=0)]


@attrs.define(kw_only=True)
class Spec:
    word: Word | None = rk.field(default=None, pattern="z$", max_length=9)
    count: Positive | None = rk.field(default=None, minimum=-5)
    cpu: rk.Quantity | None = rk.field(default=None, rules=[AT_LEAST_ONE])
    sizes: set[rk.Quantity] = attrs.Factory(set)
    spare: Disk | None = attrs.Factory(Disk)
    claim: k8s.V1PersistentVolumeClaimTemplate | None = rk.field(default=None, immutable=True)
    resources: k8s.V1ResourceRequirements = rk.field(
        factory=k8s.V1ResourceRequirements, omit_empty=True
    )
    replicas: int = rk.field(default=1, format="int32")
    colour: str = "red"
    share: float | None = rk.field(default=None, exclusive_minimum=0, exclusive_maximum=1)
    even: int | None = rk.field(default=None, multiple_of=2)
    alias: Name | None = None
    names: list[Name] = rk.field(factory=list, list_type="set", min_items=1, omit_empty=True)
    by_name: dict[str, Name] = rk.field(factory=dict, map_type="atomic")
    weights: list[Annotated[int, msgspec.Meta(gt=0, le=9), {"unhashable": "note"}]] = attrs.Factory(
        list
    )
    ports: list[Port] = rk.field(factory=list, list_map_keys=["name"], max_items=9)
    disk: Disk | None = None
    formats: Formats | None = None
    pod: k8s.V1PodSpec | None = None


@attrs.define(kw_only=True)
class Status:
    replicas: int = 0
    selector: str = ""
    conditions: list[rk.Condition] = attrs.Factory(list)


@rk.resource(
    group="markers.test",
    version="v1",
    strict=True,
    scale=rk.Scale(selector=".status.selector"),
    categories=["marked"],
    labels={"team": "storage"},
    annotations={"example.com/note": "hello"},
)
class Marked(rk.Resource):
    spec: Spec
    status: Status = attrs.Factory(Status)


@pytest.fixture(scope="module", autouse=True)
def _installed(control_plane):
    anyio.run(control_plane.install, Marked)


@pytest.fixture
def marked(namespace):
    def make(**spec):
        metadata = {"name": "one", "namespace": namespace}
        return {
            "apiVersion": "markers.test/v1",
            "kind": "Marked",
            "metadata": metadata,
            "spec": spec,
        }

    return make


def pod(**container):
    return {"containers": [{"name": "a", **container}]}


async def test_each_constraint_takes_one_value_and_refuses_its_neighbour(client, marked):
    cases = [
        ("share", 0.5, 0),
        ("share", 0.99, 1),
        ("even", 4, 5),
        ("word", "az", "bz"),
        ("word", "az", "ab"),
        ("word", "abz", "abcz"),
        ("count", 1, 0),
        ("cpu", "1000m", "999m"),
        ("cpu", 1, 0),
        ("sizes", [1, "1Gi"], ["1Gi", "1Gi"]),
        ("alias", "abc", "abcd"),
        ("alias", "yes", "no"),
        ("names", ["a", "b"], ["a", "a"]),
        ("names", ["abc"], ["abcd"]),
        ("names", ["a"], []),
        ("byName", {"a": "abc"}, {"a": "abcd"}),
        ("weights", [1, 9], [0]),
        ("weights", [9], [10]),
        ("ports", [{"name": "a"}, {"name": "b"}], [{"name": "a"}, {"name": "a"}]),
        ("disk", {"size": 1}, {"size": "lots"}),
        ("pod", pod(), {}),
        ("pod", pod(), {"containers": [{"image": "nameless"}]}),
        ("pod", pod(env=[{"name": "A"}]), pod(env=[{"name": "A"}, {"name": "A"}])),
        ("pod", pod(ports=[{"containerPort": 80}]), pod(ports=[{"name": "portless"}])),
        *(("formats", {}, {name: "? ?"}) for name in CHECKED_FORMATS),
    ]
    admitted, blamed = [], []
    for field, good, bad in cases:
        await client.delete(await client.create(marked(**{field: good})))
        try:
            await client.delete(await client.create(marked(**{field: bad})))
            admitted.append((field, bad))
        except rk.Invalid as error:
            blamed.append(field in str(error))
    assert (admitted, set(blamed)) == ([], {True})


async def test_an_apply_merges_keyed_lists_and_replaces_atomic_maps(client, marked):
    for name in "ab":
        spec = marked(ports=[{"name": name}], pod=pod(env=[{"name": name}]), byName={name: name})
        stored = (await client.apply(spec, field_manager=name))["spec"]
    assert [port["name"] for port in stored["ports"]] == ["a", "b"]
    assert stored["pod"]["containers"][0]["env"] == [{"name": "a"}, {"name": "b"}]
    assert stored["byName"] == {"b": "b"}


async def test_an_immutable_field_can_be_set_once_and_never_changed_or_removed(client, marked):
    obj = await client.create(marked(ports=[{"name": "a"}]))
    await client.patch(obj, {"spec": {"disk": {"size": 1}}})
    await client.patch(obj, {"spec": {"disk": None}})
    await client.patch(obj, {"spec": {"disk": {"storage-class": "fast", "namespace": "a"}}})
    await client.patch(
        obj, {"spec": {"disk": {"size": 2}, "ports": [{"name": "b"}, {"name": "a"}]}}
    )
    for change, message in [
        ({"disk": {"storage-class": "slow"}}, "is immutable"),
        ({"disk": {"storage-class": None}}, "storage-class cannot be removed"),
        ({"disk": {"namespace": None}}, "namespace cannot be removed"),
        ({"disk": None}, "disk.storage-class cannot be removed"),
        ({"ports": [{"name": "a", "number": 81}]}, "is immutable"),
    ]:
        with pytest.raises(rk.Invalid, match=message):
            await client.patch(obj, {"spec": change})


async def test_a_null_or_a_template_is_no_way_around_immutable(control_plane, client, marked):
    claim = {"spec": {"volumeName": "a"}}
    obj = await client.create(marked(spare={"namespace": "a"}, claim=claim))
    with pytest.raises(rk.Invalid, match="is immutable"):
        await client.patch(obj, {"spec": {"claim": {"spec": {"volumeName": "b"}}}})
    null = json.dumps([{"op": "add", "path": "/spec/spare", "value": None}])
    target = ("marked/one", "-n", obj["metadata"]["namespace"])
    with pytest.raises(KubectlError, match=r"spare\.namespace cannot be removed"):
        control_plane.kubectl("patch", *target, "--type=json", "-p", null)


@pytest.mark.parametrize(
    ("items", "length", "is_refused"),
    [(None, 63, True), (64, None, True), (30, None, False), (1000, 63, False)],
)
def test_the_cost_of_immutable_items_is_reported(control_plane, items, length, is_refused):
    name = rk.field(type=str, immutable=True, max_length=length)
    item = attrs.make_class("Item", {"name": name})
    warnings = []
    crd = crd_for(kind_with(dict[str, item], rk.field(max_items=items)), warnings.append)
    refusal = ""
    try:
        control_plane.kubectl("create", "--dry-run=server", "-f", "-", input=json.dumps(crd))
    except KubectlError as error:
        refusal = str(error)
    assert ("exceeds budget" in refusal, len(warnings)) == (is_refused, is_refused)


async def test_kubectl_scales_it_and_lists_it_by_category(control_plane, client, marked, namespace):
    await client.create(marked())
    control_plane.kubectl("scale", "marked/one", "--replicas=3", "-n", namespace)
    assert (await client.get(Marked, "one", namespace=namespace)).spec.replicas == 3
    crd = json.loads(control_plane.kubectl("get", "crd", "markeds.markers.test", "-o", "json"))
    assert crd["status"]["acceptedNames"]["categories"] == ["marked"]
    assert crd["metadata"]["labels"] == {"team": "storage"}
    assert crd["metadata"]["annotations"]["example.com/note"] == "hello"


async def test_a_selectable_field_selects(control_plane, client, namespace):
    @attrs.define
    class Paint:
        colour: str

    @rk.resource(group="markers.test", version="v1", selectable_fields=[".spec.colour"])
    class Tin(rk.Resource):
        spec: Paint

    [version] = crd_for(Tin)["spec"]["versions"]
    assert version["selectableFields"] == [{"jsonPath": ".spec.colour"}]
    if int(json.loads(control_plane.kubectl("get", "--raw", "/version"))["minor"]) >= 31:
        await control_plane.install(Tin)
        for colour in ("red", "blue"):
            metadata = rk.ObjectMeta(name=colour, namespace=namespace)
            await client.create(Tin(metadata=metadata, spec=Paint(colour)))
        selected = ("--field-selector=spec.colour=red", "-n", namespace, "-o", "name")
        assert control_plane.kubectl("get", "tins", *selected).split() == ["tin.markers.test/red"]


async def test_empty_values_are_left_out_and_quantities_keep_their_spelling(client, namespace):
    metadata = rk.ObjectMeta(name="one", namespace=namespace)
    obj = Marked(metadata=metadata, spec=Spec(disk=Disk(size=rk.Quantity("1024Mi"))))
    assert not {"names", "resources"} & codec_of(obj).encode(obj)["spec"].keys()
    stored = await client.create(obj)
    assert (stored.spec.names, str(stored.spec.disk.size)) == ([], "1024Mi")


async def test_a_strict_condition_needs_what_set_condition_gives(client, marked):
    obj, conditions = await client.create(marked()), []
    rk.set_condition(conditions, "Ready", True, reason="Done")
    await client.patch_status(obj, {"conditions": conditions})
    with pytest.raises(rk.Invalid, match="reason: Required"):
        await client.patch_status(obj, {"conditions": [{"type": "A", "status": "True"}]})


def kind_with(hint, declared=None, **options):
    body = {"__annotations__": {"it": hint}, "it": declared or attrs.field()}
    spec = attrs.define(type("Spec", (), body))
    cls = type("Odd", (rk.Resource,), {"__annotations__": {"spec": spec}})
    return rk.resource(group="markers.test", version="v1", **options)(cls)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kind_with(str, rk.field(format="phone")), "would ignore format='phone'"),
        (lambda: kind_with(int, rk.field(format="uri")), "Use one of int32, int64"),
        (lambda: kind_with(list[str], rk.field(max_length=3)), r"write list\[Annotated"),
        (lambda: kind_with(Annotated[int, rk.field(pattern="a")], strict=True), "has no effect"),
        (lambda: kind_with(Annotated[int, rk.field(default=1)], strict=True), "only constraints"),
        (lambda: kind_with(rk.Quantity, rk.field(minimum=1)), "would not hold for a quantity"),
        (lambda: kind_with(datetime, rk.field(format="date")), "in the format date-time"),
        (lambda: kind_with(bytes, rk.field(format="uri")), "in the format byte"),
        (lambda: kind_with(set[str | None]), "cannot hold None"),
        (lambda: kind_with(list[str | None], rk.field(list_type="set")), "cannot hold None"),
        (lambda: rk.field(multiple_of=0), "above 0"),
        (lambda: rk.field(default=None, omit_empty=True), "None is left out anyway"),
        (lambda: kind_with(list[Port], rk.field(list_type="set")), "is for scalars"),
        (lambda: kind_with(list[Port], rk.field(list_type="map")), "go together"),
        (lambda: kind_with(list[Port], rk.field(list_map_keys=["id"])), "no field 'id'"),
        (lambda: kind_with(list[Disk], rk.field(list_map_keys=["size"])), "must be a scalar that"),
        (lambda: kind_with(list[Port]), "Give the list list_map_keys="),
        (lambda: kind_with(dict[str, Any], rk.field(immutable=True)), "free-form"),
        (lambda: kind_with(int, rk.field(default=3, omit_empty=True)), "empty default"),
        (lambda: kind_with(str, scale=rk.Scale(spec=".spec.it")), "of the type integer"),
        (lambda: kind_with(int, scale=rk.Scale()), "has no field 'replicas'"),
        (lambda: kind_with(list[str], selectable_fields=[".spec.it"]), "outside any list"),
        (lambda: kind_with(str, categories="all"), "takes a list"),
    ],
)
def test_a_constraint_that_could_not_hold_is_refused(make, message):
    with pytest.raises(rk.SetupError, match=message):
        crd_for(make())


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (kind_with(int, attrs.field(validator=attrs.validators.ge(1))), "a validator cannot go"),
        (kind_with(Annotated[int, msgspec.Meta(ge=1)]), "Add strict=True"),
        (kind_with(Annotated[bytes, msgspec.Meta(max_length=1)], strict=True), "cannot go into"),
        (kind_with(dict[Literal["a"], int]), "cannot limit the keys"),
        (kind_with(dict[Name, int]), "cannot limit the keys"),
        (kind_with(Annotated[str, attrs.validators.max_len(3)], strict=True), "cannot go into"),
        (kind_with(list[str], rk.field(factory=list, min_items=1)), "breaks its min_items"),
        (kind_with(Positive, rk.field(default=0)), "breaks its minimum"),
        (kind_with(Word, rk.field(default="")), "breaks its pattern"),
        (kind_with(Word, rk.field(default="abcd")), "breaks its max_length"),
    ],
)
def test_a_constraint_that_is_left_out_is_reported(cls, message):
    warnings = []
    crd_for(cls, warnings.append)
    [warning] = warnings
    assert warning.startswith("Spec.it: ")
    assert message in warning


@pytest.mark.parametrize(
    "marker", [rk.field(default=1), rk.field(minimum=1, pattern="a"), attrs.field(default=1)]
)
def test_without_strict_a_marker_that_cannot_hold_leaves_the_released_crd(marker):
    warnings = []
    assert crd_for(kind_with(Annotated[int, marker]), warnings.append) == crd_for(kind_with(int))
    assert ["left out of the CRD" in one for one in warnings] == [True]


def test_conditions_under_another_name_are_keyed_only_under_strict():
    hint = list[NewType("Step", rk.Condition)]
    crds = [json.dumps(crd_for(kind_with(hint, strict=strict))) for strict in (False, True)]
    assert ["list-map-keys" in crd for crd in crds] == [False, True]


def test_without_strict_an_embedded_model_stays_as_loose_as_it_was_released():
    text = json.dumps(crd_for(kind_with(k8s.V1PodSpec)))
    assert (text.count('"required"'), text.count("list-type"), text.count("int32")) == (2, 0, 0)


def test_under_strict_it_has_the_widths_of_its_integers():
    root = crd_for(kind_with(k8s.V1PodSpec, strict=True))["spec"]["versions"][0]["schema"]
    fields = root["openAPIV3Schema"]["properties"]["spec"]["properties"]["it"]["properties"]
    formats = [fields[name]["format"] for name in ("priority", "activeDeadlineSeconds")]
    assert formats == ["int32", "int64"]


def test_the_size_warning_begins_where_kubectl_fails(control_plane):
    def apply(size):
        crd = crd_for(kind_with(str, rk.field(description="<" * 1000 + "x" * size)))
        manifest = json.dumps(crd)
        try:
            control_plane.kubectl("apply", "--dry-run=server", "-f", "-", input=manifest)
        except KubectlError:
            return is_too_large_for_client_side_apply(crd), "refused"
        return is_too_large_for_client_side_apply(crd), "taken"

    assert [apply(255_000), apply(255_700)] == [(False, "taken"), (True, "refused")]


def test_the_command_prints_both_warnings_and_still_the_crd(tmp_path):
    (tmp_path / "big.py").write_text(
        "import attrs, reconcilekit as rk\n"
        "@rk.resource(group='example.com', version='v1')\n"
        "class Big(rk.Resource):\n"
        "    spec: int = rk.field(description='x' * 300_000, validator=attrs.validators.ge(1))\n"
    )
    command = [sys.executable, "-m", "reconcilekit", "crds", tmp_path / "big.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "name: bigs.example.com" in done.stdout
    assert "Big.spec: a validator" in done.stderr
    assert "kubectl apply --server-side" in done.stderr
