"""Whatever the schema, its module is clean, and its objects pass through unchanged."""

import builtins
import copy
import json
import keyword
import subprocess
import sys
from pathlib import Path

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import reconcilekit as rk
from reconcilekit.model.patch import is_same
from tests.support.schemas import CONDITION, EMBEDDED, FREE, INT_OR_STRING, crd_of, imported

ROOT = Path(__file__).parents[2]
WORDS = """
rk attrs str int list dict bool bytes float datetime self l I mro type match Any any Literal
metadata Metadata kind apiVersion api_version spec status extraFields extra_fields isCA isCa is_ca
is-ca podIPs 3d _ __init__ $ref a.b renewTime items item ключ é 名前 warning exception thing
"""
AWKWARD = [*keyword.kwlist, *WORDS.split(), "", "veryLong" * 12]
TRICKY = st.sampled_from(
    [
        *"\"'\\\n\r\t\x00\x1b\x7f\x85\xa0\u2028\u202e#{} -\u2019名",
        '"""',
        "\n\n",
        "\n   ",
        "word " * 9,
    ]
)
texts = st.lists(TRICKY | st.text(max_size=3), max_size=8).map("".join)
names = st.sampled_from(AWKWARD) | st.sampled_from(dir(builtins)) | texts
times = st.sampled_from(
    [
        "2030-01-02T03:04:05Z",
        "2030-01-02T03:04:05+02:00",
        "2030-01-02T03:04:05.000000Z",
        "2030-01-02T03:04:05.123456789Z",
        "2030-01-02t03:04:05.5z",
        "0001-01-01T00:00:00+01:00",
    ]
)
integers = st.integers(-(2**63), 2**63 - 1)
free = st.sampled_from([0, True, "", [], {}, [None], {"a": None, "b": {"c": [1.5]}}])
FORMATS = {"date-time": times, "byte": st.sampled_from(["", "AP8="])}
SCALARS = {
    "integer": integers,
    "number": integers | st.sampled_from([0.5, -1e-9]),
    "boolean": st.booleans(),
}

leaves = st.sampled_from(
    [
        *({"type": name} for name in ("string", *SCALARS)),
        *({"type": "string", "format": name} for name in FORMATS),
        {INT_OR_STRING: True, "anyOf": [{"type": "integer"}, {"type": "string"}]},
        {INT_OR_STRING: True, "enum": [1, "1", "all"]},
        {"type": "integer", "enum": [-1, 2]},
        {"type": "number", "enum": [0.5, 1]},
        {"type": "string", "default": "unasked"},
        {FREE: True},
        {"type": "object", FREE: True},
        CONDITION,
    ]
) | st.lists(names, min_size=1, max_size=4).map(lambda enum: {"type": "string", "enum": enum})


@st.composite
def records(draw, depth):
    properties = draw(st.dictionaries(names, schemas(depth), min_size=1, max_size=5))
    required = [name for name in properties if draw(st.booleans())]
    options = draw(st.sampled_from([{}, {}, {FREE: True}, {EMBEDDED: True}]))
    if options.get(EMBEDDED):
        properties = {k: v for k, v in properties.items() if k not in HEADER}
    return {"type": "object", "properties": properties, "required": required, **options}


@st.composite
def schemas(draw, depth):
    sort = draw(st.sampled_from(["record", "leaf", "items", "leaf", "map"])) if depth else "leaf"
    if sort == "items":
        schema = {"type": "array", "items": draw(schemas(depth - 1))}
    elif sort == "map":
        schema = {"type": "object", "additionalProperties": draw(schemas(depth - 1))}
    else:
        schema = draw(leaves if sort == "leaf" else records(depth - 1))
    return schema | {"description": draw(texts), "nullable": draw(st.integers(0, 3)) == 3}


HEADER = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a", "labels": {}}}


def value_for(draw, schema, *, is_full):
    if schema.get("nullable") and not is_full and draw(st.booleans()):
        return None
    if "enum" in schema:
        return draw(st.sampled_from(schema["enum"]))
    if "properties" in schema:
        value = {"not declared": draw(free | st.none())} if schema.get(FREE) else {}
        for name, part in schema["properties"].items():
            if (
                is_full
                or (name in schema["required"] and "default" not in part)
                or draw(st.booleans())
            ):
                value[name] = value_for(draw, part, is_full=is_full)
        return value | (HEADER if schema.get(EMBEDDED) else {})
    if part := schema.get("items") or schema.get("additionalProperties"):
        count = draw(st.integers(is_full, 2))
        items = [value_for(draw, part, is_full=is_full) for _ in range(count)]
        return items if "items" in schema else dict(zip(("", "renewTime"), items, strict=False))
    if schema.get(FREE):
        return {"a": draw(free)} if "type" in schema else draw(free)
    if schema.get(INT_OR_STRING):
        return draw(integers | texts)
    return draw(SCALARS.get(schema["type"], FORMATS.get(schema.get("format"), texts)))


@st.composite
def cases(draw):
    root = draw(records(3)) | {EMBEDDED: False, "description": draw(texts)}
    root["properties"] = {k: v for k, v in root["properties"].items() if k not in HEADER}
    kind = draw(st.sampled_from(["Thing", "Any", "Warning", "None", "lower-case", "Item"]))
    header = {"apiVersion": "example.com/v1", "kind": kind, "metadata": {"name": "a"}}
    objects = [value_for(draw, root, is_full=is_full) | header for is_full in (True, False, False)]
    return crd_of(root, kind=kind), objects


def test_any_schema_gives_a_clean_module_that_changes_no_object(tmp_path):
    files = []

    # A failure shows its schema, and shrinking so large a one takes minutes.
    @settings(
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
        max_examples=settings().max_examples // 3,
    )
    @given(cases())
    def round_trip(case):
        crd, objects = case
        files.append(tmp_path / f"case{len(files)}.py")
        source = tmp_path / "crd.json"
        source.write_text(json.dumps(crd))
        module = imported(files[-1], source)
        [cls] = [one for one in vars(module).values() if hasattr(one, "__resource__")]
        for data in objects:
            obj = rk.from_dict(cls, data)
            assert is_same(rk.to_dict(obj), data), (rk.to_dict(obj), data)
            assert is_same(rk.to_dict(copy.deepcopy(obj)), data)

    round_trip()
    assert sum("@attrs.define" in file.read_text() for file in files) > len(files) / 4
    ours = f"--config={ROOT / 'pyproject.toml'}"
    for command in (
        *(["ruff", "check", "--no-cache", config] for config in ("--isolated", ours)),
        *(["ruff", "format", "--no-cache", "--diff", config] for config in ("--isolated", ours)),
        ["mypy", "--strict"],
    ):
        done = subprocess.run(
            [sys.executable, "-m", *command, tmp_path], cwd=ROOT, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
