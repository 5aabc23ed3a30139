from __future__ import annotations

import runpy
import subprocess
import sys

import attrs
import pytest

from reconcilekit.model.codec import codec_for
from reconcilekit.model.errors import SetupError
from reconcilekit.model.fields import field
from reconcilekit.model.resource import Resource, resource

OPERATOR = """
from __future__ import annotations
import attrs
from reconcilekit.model.codec import codec_for
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.fields import field
from reconcilekit.model.resource import Resource, resource

@resource(group="example.com", version="v1")
class Widget(Resource):
    note: str = field(default="", max_length=9)
    spec: Spec

@attrs.define
class Spec:
    size: int = 1

widget = Widget(metadata=ObjectMeta(), spec=Spec(2))
assert codec_for(Widget).decode(b'{"spec": {"size": 2}}') == widget
"""


@pytest.mark.parametrize("name", ["__main__", "not_imported"])
def test_annotations_resolve_however_the_file_is_run(tmp_path, name):
    (path := tmp_path / "widgets.py").write_text(OPERATOR)
    codec_for(runpy.run_path(str(path), run_name=name)["Widget"])


def test_mypy_sees_the_constructor(tmp_path):
    (tmp_path / "widgets.py").write_text(OPERATOR + "Widget(spec=1)\nWidget()\n")
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "widgets.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert 'Argument "spec" to "Widget" has incompatible type' in report
    assert 'Missing named argument "spec"' in report
    assert "Found 2 errors" in report


def test_classes_may_be_defined_in_a_function():
    @attrs.define
    class Part:
        parts: list[Part] = attrs.Factory(list)

    @resource(group="example.com", version="v1")
    class Policy(Resource):
        spec: Part

    codec = codec_for(Policy)
    assert codec.decode(b'{"spec": {"parts": [{}]}}').spec == Part([Part()])
    assert codec.plural == "policies"


@pytest.mark.parametrize(
    "options",
    [{"group": "nodot"}, {"version": "V1"}, {"kind": "A_b"}, {"plural": "A"}, {"short_names": "w"}],
)
def test_a_name_that_the_server_would_reject_is_refused(options):
    with pytest.raises(SetupError, match="Widget"):

        @resource(**{"group": "example.com", "version": "v1", **options})
        class Widget(Resource):
            pass


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"status": attrs.field(type=int)}, "Widget.status needs a default"),
        ({"kind": attrs.field(type=str)}, "Widget.kind is filled in"),
        ({"spec": attrs.field(type="Missing")}, "Widget.spec cannot be resolved"),
        ({"spec": attrs.field(type=list, default=[])}, "Widget.spec has a mutable default"),
        ({"a": field(type=int, name="b"), "b": field(type=int)}, "both 'b' on the wire"),
    ],
)
def test_a_field_that_cannot_work_is_named(fields, complaint):
    declare = resource(group="example.com", version="v1")
    with pytest.raises(SetupError, match=complaint):
        codec_for(declare(type("Widget", (Resource,), fields)))
