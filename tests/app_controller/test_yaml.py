import json

import pytest

from examples.app_controller.problems import Problem
from examples.app_controller.render.plain import render_plain
from examples.app_controller.render.values import parse_values
from examples.app_controller.render.yamltext import YamlReader
from examples.app_controller.settings import Settings

HEAD = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {}\n"
A, B = HEAD.format("a"), HEAD.format("b")
OBJECTS = [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}} for name in "ab"]


def render(text, values=None, **settings):
    data = text.encode() if isinstance(text, str) else text
    return render_plain({"all.yaml": data}, values or {}, Settings(**settings))


def data_of(text, **values):
    return render(f"{A}data: {text}", values)[0]["data"]


@pytest.mark.parametrize(
    "text",
    [
        f"{A}---\n{B}",
        f"---\n# Nothing.\n---\n{A}...\n---\nnull\n---\n{{}}\n---\n{B}---\n",
        f"{A}---\n{B}".replace("\n", "\r\n"),
        f"\ufeff{A}---\n{B}",
        f"\ufeff{A}---\n\ufeff{B}",
        f"{A}---\n{B}".encode("utf-16"),
        json.dumps({"apiVersion": "v1", "kind": "List", "items": OBJECTS}, indent="\t"),
        json.dumps({"kind": "List", "items": [{"kind": "ConfigMapList", "items": OBJECTS}]}),
        f"{A}---\nkind: List\nitems:\n---\n{B}",
    ],
)
def test_manifests_are_read_as_people_save_them(text):
    assert render(text) == OBJECTS


def test_only_yaml_and_json_files_that_are_not_hidden_count():
    paths = {"b/B.YML": B, "a.yaml": A, "README.md": "[", "._a.yaml": "[", ".github/ci.yml": "["}
    files = {path: text.encode() for path, text in paths.items()}
    assert render_plain(files, {}, Settings()) == OBJECTS


def test_what_json_cannot_hold_stays_as_it_is_written():
    text = "{80: 2024-01-02, on: 22:22, a: .inf, b: =, c: 0644, d: 1.5, e: yes, f: ~}"
    expected = {"80": "2024-01-02", "on": "22:22", "a": ".inf", "b": "=", "c": 0o644}
    assert data_of(text) == expected | {"d": 1.5, "e": True, "f": None}


def test_a_number_as_helm_writes_it_is_a_number():
    assert data_of("[1e+06, 1.5e+06, '1e+06', 12e4567]") == [10**6, 1_500_000, "1e+06", "12e4567"]


@pytest.mark.parametrize(
    "text",
    [
        r'"\ud83d\ude00\uD83D\uDE00 \u00e9"',
        r'{"\ud83d\ude00": "\\\ud83d\ude00"}',
        r'"\\ud83d\\ude00 \/"',
        "[1e3, 1.0E10, -25e-1, 1.5e+3]",
    ],
)
def test_a_json_file_means_what_json_does(text):
    data = f'{json.dumps(OBJECTS[0])[:-1]}, "data": {text}}}'.encode()
    assert render_plain({"a.json": data}, {}, Settings()) == [json.loads(data)]
    values = parse_values(data, "ConfigMap a, key values.json", YamlReader(Settings()))
    assert values == [json.loads(data)]


def test_json_inside_yaml_keeps_its_escapes():
    text = r'{"a": "\ud83d\ude00"}'
    assert data_of(f"|-\n  {text}") == data_of(f"'{text}'") == text


def test_anchors_and_merges_work():
    data = data_of("{a: &base {x: 1, y: 2}, b: {<<: *base, y: 3}}")
    assert data == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}}


def test_a_value_keeps_its_type_only_where_it_stands_alone_and_unquoted():
    text = "[$(values.n), '$(values.n)', x$(values.n), $(values.m), $$(values.n), $(HOME), $$]"
    assert data_of(text, n=3, m={"k": 1}) == [
        3,
        "3",
        "x3",
        {"k": 1},
        "$(values.n)",
        "$(HOME)",
        "$$",
    ]


def test_a_key_can_hold_a_value():
    assert data_of("{$(values.n).txt: a}", n=3) == {"3.txt": "a"}


def test_a_value_stays_one_value():
    value = f"x\n---\n{B}$(values.v)"
    assert render(f"{A}data:\n  a: $(values.v)", {"v": value}) == [
        OBJECTS[0] | {"data": {"a": value}}
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{A}data: [1", "all.yaml, line 6"),
        (f"{A}\tdata: 1", "all.yaml, line 5: found a tab"),
        (A + B, "line 6: found a second `kind`"),
        (f"{A}data: &a [*a]", "line 5: found an alias"),
        (f"{A}data: !!python/object/apply:os.getpid []", "line 5: found a tag"),
        (f"{A}data: !!int hunter2", "does not fit its type"),
        (f"{A}data: !!bool hunter2", "does not fit its type"),
        (f"{A}data: !!map hunter2", "line 5: expected a mapping"),
        (f"{A}data: {{{{ .Values.hunter2 }}}}", "line 5: found a key that is not text"),
        (A + r'data: "hunter2\ud83d"', "line 5: found invalid Unicode"),
        (f"{A}data: é".encode("latin-1"), "not UTF-8"),
        (f"{A}data: $(values.a.b)", "all.yaml uses the value a.b"),
        (f"{A}---\n- hunter2", "document 2: it must have apiVersion"),
        (HEAD.format("123"), "metadata.name must be text"),
        (HEAD.format("../hunter2"), "metadata.name is not valid"),
        (f"{A}  annotations: [hunter2]", "annotations must be a mapping"),
        ("kind: List\nitems: [{kind: Pod}]", "document 1, item 1: apiVersion is missing"),
    ],
)
def test_a_mistake_is_located_and_not_quoted(text, message):
    with pytest.raises(Problem) as problem:
        render(text)
    assert message in str(problem.value)
    assert "hunter2" not in str(problem.value)


def doubling(first):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(40)
    )


def nested_aliases():
    return "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200))


@pytest.mark.parametrize(
    ("text", "what"),
    [
        (doubling("x"), "number of YAML nodes"),
        (doubling("x" * 10_000), "size of the YAML"),
        (doubling("$(values.large)"), "size of the YAML"),
        ("a: " + "$(values.large)" * 10_000, "size of the YAML"),
        ("[" * 100_000, "depth"),
        (nested_aliases(), "depth"),
        ("#" * 1_000_001, "size of all.yaml"),
    ],
    ids=range(7),
)
def test_expansion_is_limited(text, what):
    with pytest.raises(Problem, match=what):
        render(text, {"large": "x" * 10_000}, yaml_bytes=1_000_000)


def test_the_limits_hold_for_all_files_together():
    files = {f"{number}.yaml": A.encode() for number in range(10)}
    with pytest.raises(Problem, match="number of YAML nodes"):
        render_plain(files, {}, Settings(yaml_nodes=50))


def test_values_must_be_mappings():
    with pytest.raises(Problem, match="Secret a must be YAML with lines"):
        parse_values(b"hunter2", "Secret a", YamlReader(Settings()))


_PAGE = b"apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n"


@pytest.mark.parametrize(
    ("tool", "name", "data"),
    [
        ("ytt", "a.yaml", _PAGE + b"data:\n  host: #@ data.values.host\n"),
        ("ytt", "a.yaml", b"#@overlay/match by=overlay.all\r\n---\r\n" + _PAGE),
        ("sops", "a.yaml", _PAGE + b"sops: {mac: 'ENC[AES256_GCM,data:eA==]', version: 3.9.0}"),
        ("cue", "a.cue", b"package app"),
    ],
)
def test_what_is_meant_for_another_tool_is_refused_by_name(tool, name, data):
    with pytest.raises(Problem, match=f"{name} needs {tool}"):
        render_plain({"good.yaml": _PAGE, name: data}, {}, Settings())
    if tool != "cue":
        with pytest.raises(Problem, match=f"needs {tool}"):
            parse_values(data, "values", YamlReader(Settings()))


def test_ytt_code_in_a_string_is_only_text():
    [found] = render(_PAGE + b"#@author: me\ndata:\n  a: |\n    b: #@ data.values.b\n")
    assert found["data"] == {"a": "b: #@ data.values.b\n"}
