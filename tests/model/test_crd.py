import enum
import gc
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import anyio
import attrs
import pytest
from kubernetes_asyncio.client import V1PodTemplateSpec

from reconcilekit.model.codec import codec_for
from reconcilekit.model.conditions import Condition, set_condition
from reconcilekit.model.crd import crd_for
from reconcilekit.model.errors import SetupError
from reconcilekit.model.fields import Rule, field
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.patch import merge_patch
from reconcilekit.model.resource import Column, Resource, resource


class Tier(enum.StrEnum):
    FREE = "free"
    PAID = "paid"


@attrs.define
class Range:
    low: int = 1
    high: int = 3


@attrs.define
class Spec:
    """What is wanted."""

    size: int = field(default=1, minimum=1, maximum=9, description="How many.")
    tier: Tier = Tier.FREE
    """Who pays."""
    mode: Literal["a", "b"] | None = None
    host: str | None = field(default=None, pattern=r"^\p{Ll}+[(?=]?$", max_length=5)
    surge: int | str = "25%"
    ratio: float = 0.5
    blob: bytes = b"hi"
    since: datetime | None = None
    plain: Range = attrs.Factory(Range)
    ruled: Range = field(factory=Range, rules=[Rule("self.low <= self.high", message="inverted")])
    zones: list[str] = field(factory=lambda: ["a"], max_items=2)
    gaps: tuple[int | None, ...] = ()
    tags: set[str] = attrs.Factory(set)
    limits: dict[str, int] = field(factory=dict, max_items=1)
    values: dict[str, Any] = attrs.Factory(dict)
    anything: Any = None
    stamp: ObjectMeta | None = None
    template: V1PodTemplateSpec | None = None


@attrs.define
class Status:
    observed_generation: int = 0
    conditions: list[Condition] = attrs.Factory(list)


@resource(
    group="crd.test",
    version="v1",
    namespaced=False,
    short_names=["gzm"],
    columns=[
        Column("Size", ".spec.size"),
        Column("Ready", '.status.conditions[?(@.type=="Ready")].status'),
    ],
    rules=[Rule("self.spec.size != 7", message="unlucky")],
)
class Gizmo(Resource):
    spec: Spec
    status: Status = attrs.Factory(Status)


@pytest.fixture(scope="module")
def create(control_plane):
    anyio.run(control_plane.install, Gizmo)

    def create(spec):
        body = {"apiVersion": "crd.test/v1", "kind": "Gizmo", "spec": spec}
        body["metadata"] = {"generateName": "g-"}
        path = "/apis/crd.test/v1/gizmos"
        return control_plane.kubectl("create", "--raw", path, "-f", "-", input=json.dumps(body))

    return create


def schema_of(cls):
    return crd_for(cls)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]


def with_field(declaration, **options):
    declare = resource(group="crd.test", version="v1", **options)
    return declare(type("Thing", (Resource,), {"it": declaration}))


def test_the_server_fills_in_the_defaults_of_the_class_but_no_status(create):
    stored = json.loads(create({}))
    assert stored["spec"] == codec_for(Gizmo).encode(Gizmo(spec=Spec()))["spec"]
    assert "status" not in stored


def test_free_form_and_nested_values_are_not_pruned(create):
    spec = {
        "host": "abc",
        "surge": 2,
        "gaps": [1, None],
        "values": {"a": {"b": [1]}},
        "anything": [{"c": 1}],
        "stamp": {"labels": {"a": "b"}},
        "template": {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "c"}]}},
    }
    codec = codec_for(Gizmo)
    assert spec.items() <= codec.encode(codec.decode(create(spec).encode()))["spec"].items()


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        (None, "spec: Required"),
        ({"size": 0}, "spec.size"),
        ({"size": 7}, "unlucky"),
        ({"tier": "gold"}, "spec.tier"),
        ({"mode": "c"}, "spec.mode"),
        ({"host": "A"}, "spec.host"),
        ({"host": "abcdef"}, "spec.host"),
        ({"surge": True}, "spec.surge"),
        ({"since": "noon"}, "spec.since"),
        ({"ruled": {"low": 5}}, "inverted"),
        ({"zones": ["a", "b", "c"]}, "spec.zones"),
        ({"tags": ["a", "a"]}, "spec.tags"),
        ({"limits": {"a": 1, "b": 2}}, "spec.limits"),
    ],
)
def test_the_server_enforces_the_declared_limits(create, spec, complaint):
    with pytest.raises(Exception, match=complaint):
        create(spec)


def test_a_saved_condition_shows_in_kubectl(control_plane, create):
    codec, body = codec_for(Gizmo), create({"size": 4})
    gizmo = codec.decode(body.encode())
    before, target = codec.encode(gizmo), f"gizmos.crd.test/{gizmo.metadata.name}"
    set_condition(gizmo.status.conditions, "Ready", True, reason="Up", message="x" * 40_000)
    patch = json.dumps(merge_patch(before, codec.encode(gizmo), json.loads(body)))
    control_plane.kubectl("patch", target, "--subresource=status", "--type=merge", "-p", patch)

    header, row = control_plane.kubectl("get", target).splitlines()
    assert header.split() == ["NAME", "SIZE", "READY", "AGE"]
    assert row.split()[1:3] == ["4", "True"]


def test_descriptions_come_from_fields_and_docstrings():
    spec = schema_of(Gizmo)["properties"]["spec"]
    described = [spec, spec["properties"]["size"], spec["properties"]["tier"]]
    assert [s["description"] for s in described] == ["What is wanted.", "How many.", "Who pays."]


def test_threads_can_generate_crds_side_by_side():
    def switch_threads(*_):
        Path().stat()  # It releases the GIL, as a finalizer that closes a socket does.

    def generate(depth):
        return generate(depth - 1) if depth else crd_for(Gizmo)

    thresholds = gc.get_threshold()
    gc.set_threshold(20, 10**6)
    gc.callbacks.append(switch_threads)
    try:
        with ThreadPoolExecutor(4) as threads:
            crds = list(threads.map(generate, range(16)))
    finally:
        gc.callbacks.remove(switch_threads)
        gc.set_threshold(*thresholds)
    assert crds == [crd_for(Gizmo)] * 16


def test_conditions_are_a_map_by_type():
    conditions = schema_of(Gizmo)["properties"]["status"]["properties"]["conditions"]
    assert conditions["x-kubernetes-list-map-keys"] == ["type"]


def test_a_default_that_varies_stays_out_of_the_crd():
    thing = with_field(field(type=str, factory=lambda: uuid.uuid4().hex))
    assert schema_of(thing)["properties"]["it"] == {"type": "string"}


@pytest.mark.parametrize(
    "hint",
    [
        str | list[str],
        Range | Spec,
        dict[int, str],
        tuple[int, str],
        Literal[1, "a"],
        "list[Thing]",
    ],
)
def test_a_type_that_no_crd_can_express_is_refused_by_field(hint):
    with pytest.raises(SetupError, match=r"Thing\.it .*cannot express"):
        crd_for(with_field(field(type=hint)))


@pytest.mark.parametrize("pattern", ["a(?=b)", "(?<!a)b", r"(a)\1", "a++", r"a\Z", "a{1,1001}"])
def test_a_pattern_beyond_re2_is_refused(pattern):
    with pytest.raises(SetupError, match=r"Thing\.it.*RE2"):
        crd_for(with_field(field(type=str, pattern=pattern)))


def test_a_limit_that_would_do_nothing_is_refused():
    with pytest.raises(SetupError, match=r"Thing\.it: max_length="):
        crd_for(with_field(field(type=list[str], max_length=3)))


def test_a_column_that_would_stay_empty_is_refused():
    thing = with_field(field(type=Status), columns=[Column("Seen", ".it.observed_generation")])
    with pytest.raises(SetupError, match="observedGeneration"):
        crd_for(thing)
