import enum
import gc
import json
import subprocess
import sys
import weakref
from datetime import UTC, datetime
from typing import Any, Literal

import attrs
import pytest
from kubernetes_asyncio import client as k8s

import reconcilekit as rk
from reconcilekit.model.codec import codec_for, codec_of, decode_metadata, metadata_of
from reconcilekit.model.conditions import Condition
from reconcilekit.model.errors import DecodeError, SetupError
from reconcilekit.model.fields import field
from reconcilekit.model.metadata import ObjectMeta, OwnerReference
from reconcilekit.model.resource import Resource, resource
from reconcilekit.model.untyped import Untyped


class Colour(enum.Enum):
    RED = "red"


@attrs.define
class Port:
    number: int
    label: str | None


@attrs.define
class Spec:
    size: int = field(default=1, validator=attrs.validators.le(1000))
    ratio: float = 0.5
    on: bool = False
    cluster_ip: str | None = field(default=None, name="clusterIP")
    colour: Colour = Colour.RED
    mode: Literal["a", "b"] = "a"
    surge: int | str = 0
    since: datetime | None = None
    blob: bytes = b""
    ports: list[Port] = attrs.Factory(list)
    tags: set[str] = attrs.Factory(set)
    limits: dict[str, int] = attrs.Factory(dict)
    extra: Any = None
    resources: k8s.V1ResourceRequirements | None = None


@attrs.define
class Status:
    observed_generation: int = 0
    conditions: list[Condition] = attrs.Factory(list)


@resource(group="codec.test", version="v1")
class Widget(Resource):
    spec: Spec
    status: Status = attrs.Factory(Status)


def decode(cls, **data):
    return codec_for(cls).decode(json.dumps(data).encode())


def test_every_type_survives_a_round_trip():
    spec = {
        "size": 2,
        "ratio": 1,
        "on": True,
        "clusterIP": "10.0.0.1",
        "colour": "red",
        "mode": "b",
        "surge": "25%",
        "since": "2030-01-02T03:04:05Z",
        "blob": "aGk=",
        "ports": [{"number": 80}],
        "tags": ["a", "b"],
        "limits": {"snake_case": 1},
        "extra": {"any": [None, 1]},
        "resources": {"limits": {"cpu": "1"}},
    }
    widget = decode(Widget, spec=spec)
    assert widget.spec.ports == [Port(80, None)]
    assert (widget.spec.colour, widget.spec.blob) == (Colour.RED, b"hi")
    assert widget.spec.resources.limits == {"cpu": "1"}
    assert codec_of(widget).encode(widget)["spec"] == spec


def test_null_takes_the_default_and_unknown_fields_are_ignored():
    assert decode(Widget, spec={"size": None, "new": 1}, status=None) == Widget(spec=Spec())


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        (None, "spec is required"),
        ("777777", "spec must be an object"),
        ({"size": "777777"}, "spec.size must be an integer"),
        ({"size": True}, "spec.size must be an integer"),
        ({"size": 777777}, "spec was refused by a validator"),
        ({"on": 777777}, "spec.on must be a boolean"),
        ({"clusterIP": 777777}, "spec.clusterIP must be a string"),
        ({"colour": "777777"}, "spec.colour must be one of 'red'"),
        ({"mode": ["777777"]}, "spec.mode must be one of"),
        ({"since": "777777"}, "spec.since must be a time"),
        ({"blob": "777777!"}, "spec.blob must be base64"),
        ({"tags": "777777"}, "spec.tags must be a list"),
        ({"ports": [{"number": 1}, {}]}, "spec.ports[1].number is required"),
        ({"limits": {"cpu": "777777"}}, "spec.limits['cpu'] must be an integer"),
        ({"resources": {"claims": [{"name": 777777}]}}, "spec.resources.claims[0].name must"),
    ],
)
def test_a_misfit_is_named_by_its_path_and_never_by_its_value(spec, complaint):
    with pytest.raises(DecodeError) as caught:
        decode(Widget, spec=spec)
    assert str(caught.value).startswith(complaint)
    assert "777777" not in str(caught.value)
    assert caught.value.__suppress_context__


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b'{"metadata": "\xff"}'])
def test_a_body_that_is_no_object_is_a_decode_error(body):
    for read in (codec_for(Widget).decode, decode_metadata):
        with pytest.raises(DecodeError):
            read(body)


def test_encoded_data_shares_nothing_with_the_object():
    widget = Widget(spec=Spec(extra={"items": [1]}))
    codec_of(widget).encode(widget)["spec"]["extra"]["items"].append(2)
    assert widget.spec.extra == {"items": [1]}


def test_empty_metadata_is_left_off_the_wire():
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "u"}
    owners = [OwnerReference(api_version="v1", kind="Pod", name="p", uid="u")]
    widget = Widget(metadata=ObjectMeta(name="w", owner_references=owners), spec=Spec())
    assert codec_of(widget).encode(widget)["metadata"] == {"name": "w", "ownerReferences": [owner]}


def test_a_model_decodes_without_its_validation():
    pod = decode(k8s.V1Pod, spec={"containers": None, "hostPID": True})
    assert (pod.kind, pod.spec.containers, pod.spec.host_pid) == ("Pod", None, True)


def test_model_fields_named_after_python_keywords_round_trip():
    spec = {"ingress": [{"from": [{"ipBlock": {"cidr": "a", "except": ["b"]}}]}]}
    policy = decode(k8s.V1NetworkPolicy, spec=spec)
    assert policy.spec.ingress[0]._from[0].ip_block._except == ["b"]
    assert codec_of(policy).encode(policy)["spec"] == spec


def test_a_model_may_hold_dicts_and_gets_six_decimals_for_micro_times():
    spec = k8s.V1LeaseSpec(renew_time=datetime(2030, 1, 2, tzinfo=UTC))
    lease = k8s.V1Lease(metadata={"name": "a", "uid": None}, spec=spec)
    assert codec_of(lease).encode(lease) == {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": "a"},
        "spec": {"renewTime": "2030-01-02T00:00:00.000000Z"},
    }


def test_a_plain_dict_decodes_as_its_untyped_kind():
    codec = codec_of({"apiVersion": "codec.test/v1", "kind": "Thing"})
    thing = codec.decode(b'{"a": 1}')
    assert type(thing) is Untyped.of("codec.test/v1", "Thing")
    assert thing == {"apiVersion": "codec.test/v1", "kind": "Thing", "a": 1}


def test_an_untyped_subclass_fills_in_its_kind():
    class Thing(Untyped, api_version="codec.test/v1", kind="Thing"):
        pass

    assert codec_of(Thing()).encode(Thing()) == {"apiVersion": "codec.test/v1", "kind": "Thing"}


@pytest.mark.parametrize(
    "cls", [dict, Spec, Resource, Untyped, k8s.V1PodSpec, k8s.V1PodList, "Pod"]
)
def test_what_is_not_a_kind_is_refused(cls):
    with pytest.raises(SetupError):
        codec_for(cls)


def test_a_dict_without_a_kind_is_refused():
    with pytest.raises(SetupError, match="'apiVersion' and 'kind'"):
        codec_of({"metadata": {}})


def test_generation_is_tracked_where_the_status_declares_it():
    kinds = [Widget, k8s.V1Deployment, k8s.V1Service, k8s.V1Secret, Untyped.of("v1", "Pod")]
    assert [codec_for(cls).tracks_generation for cls in kinds] == [True, True, False, False, False]


@pytest.mark.parametrize("cls", [Widget, k8s.V1Deployment, Untyped.of("apps/v1", "Deployment")])
def test_refresh_keeps_a_reference_to_the_status_good(cls):
    def status_of(obj):
        return obj["status"] if isinstance(obj, dict) else obj.status

    obj = decode(cls, metadata={"labels": {"a": "b"}}, spec={}, status={"observedGeneration": 1})
    status = status_of(obj)
    body = b'{"metadata": {"uid": "u"}, "spec": {}, "status": {"observedGeneration": 2}}'
    codec_for(cls).refresh(obj, body)
    assert obj == codec_for(cls).decode(body)
    assert status_of(obj) is status
    assert metadata_of(obj) == decode_metadata(body) == ObjectMeta(uid="u")


def test_importing_the_layer_leaves_kubernetes_asyncio_alone():
    code = (
        "import sys, reconcilekit.model.codec, reconcilekit.model.crd;"
        "assert 'kubernetes_asyncio' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_untyped_kind_is_forgotten_unless_it_is_in_use():
    def use(kind):
        codec = codec_of({"apiVersion": "codec.test/v1", "kind": kind})
        assert codec.encode(codec.decode(b"{}"))["kind"] == kind
        return codec.cls

    held, dropped = use("Held"), weakref.ref(use("Dropped"))
    for number in range(300):
        use(f"Kind{number}")
    gc.collect()
    assert dropped() is None
    assert use("Held") is held


def test_a_class_whose_copies_share_a_default_object_has_no_fingerprint():
    @attrs.define(eq=False)
    class Status:
        phase: str = ""

    for default, is_trusted in ((attrs.Factory(Status), True), (Status(), False)):

        @rk.resource(group="example.com", version="v1")
        class Thing(rk.Resource):
            status: Status = default

        codec = codec_for(Thing)
        assert bool(codec.fingerprint(codec.decode(b'{"metadata": {}}'))) is is_trusted


@attrs.define
class Progress:
    done_at: datetime | None = None
    steps: int = 7


@resource(group="example.com", version="v1")
class Chore(Resource):
    size: int = 0
    status: Progress | None = attrs.Factory(Progress)


@pytest.mark.parametrize("stored", [{}, {"status": None}, {"status": {"steps": 1, "other": 2}}])
@pytest.mark.parametrize("status", [None, Progress(datetime(2030, 1, 2, tzinfo=UTC))])
def test_a_change_of_status_alone_is_encoded_as_in_the_whole_object(stored, status):
    codec, body = codec_for(Chore), json.dumps({"metadata": {}} | stored).encode()
    chore = codec.decode(body)
    known, before = codec.fingerprint(chore), codec.encode(chore)
    chore.status = status

    assert codec.differ_in_status_alone(known, codec.fingerprint(chore))
    assert list(codec.status_change(body, chore)) == [
        {name: part for name, part in whole.items() if name == "status"}
        for whole in (before, codec.encode(chore))
    ]
    chore.metadata.labels["a"] = "b"
    assert not codec.differ_in_status_alone(known, codec.fingerprint(chore))


def test_a_whole_number_fits_whether_or_not_it_has_a_point():
    spec = decode(Widget, spec={"size": 2.0, "surge": 3.0}).spec
    assert repr((spec.size, spec.surge)) == "(2, 3)"
    with pytest.raises(DecodeError, match="must be an integer"):
        decode(Widget, spec={"size": 2.5})


def test_a_fraction_that_another_crd_takes_for_a_quantity_survives_a_round_trip():
    widget = decode(Widget, spec={"resources": {"limits": {"cpu": 0.5}}})
    assert widget.spec.resources.limits == {"cpu": "0.5"}
    assert codec_of(widget).encode(widget)["spec"]["resources"] == {"limits": {"cpu": 0.5}}


def test_salvaging_leaves_unset_what_a_post_init_hook_refuses():
    @attrs.define
    class Volume:
        path: str
        size: int = 0

        def __attrs_post_init__(self):
            if self.path == "/":
                raise ValueError("not the root")
            self.path = self.path.rstrip("/")

    @resource(group="example.com", version="v1")
    class Disk(Resource):
        spec: Volume

        def __attrs_post_init__(self):
            if self.metadata.name == "refused":
                raise ValueError("not this one")

    salvage = codec_for(Disk).salvaging().decode
    assert not hasattr(salvage(b'{"spec": {"path": "/"}}'), "spec")
    assert salvage(b'{"spec": {"path": "/data/", "size": "big"}}').spec.path == "/data"
    with pytest.raises(DecodeError, match="The object was refused"):
        salvage(b'{"metadata": {"name": "refused"}, "spec": {"path": "/data"}}')
