import json
import uuid
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes_asyncio.client import V1LabelSelector, V1LabelSelectorRequirement

from reconcilekit.model.errors import SetupError
from reconcilekit.model.selector import Selector
from reconcilekit.testing.control_plane import servers_of

LABELS = [{}, {"a": ""}, {"a": "x"}, {"a": "y", "b": "x"}, {"a": "5"}, {"x.io/a": "x", "in": "in"}]
VALID = [
    *["a", "!a", "a=x", "a==x", "a!=x", "a=", "a!=", " a = x ", "a=,!b", "a,b", "x.io/a=x"],
    *["a in (x,y)", "a notin(x)", "a in ()", "a in (x,)", "a in (,y)", "a in (x,,y)"],
    *["a>4", "a<5", "a>05", "in in (in)", "a=x,a=y", "a" * 63, " "],
]
INVALID = [
    *["a,", ",a", "!", "!a=x", "a=x y", "a===x", "=x", "a in x", "a in (x", "a in (x y)", "a b"],
    *["a>x", "a>-1", "a>", "a>" + "9" * 19, "-a", "a=-x", "X.io/a", "/a", "a/b/c", "a=é"],
    *["a" * 64, "a=" + "x" * 64, "a=(x)"],
]
selectors = st.lists(st.sampled_from(VALID[:-1]), max_size=3).map(",".join).map(Selector.parse)

keys = st.sampled_from(["a", "b", "in", "notin", "x.io/a"])
words = st.sampled_from(["", "x", "y", "in", "5", "05", "6"])
gaps = st.sampled_from(["", " ", "\t", "\n"])
value_sets = st.lists(words, max_size=4).map(lambda values: f"({','.join(values)})")
terms = st.one_of(
    st.tuples(st.sampled_from(["", "!"]), gaps, keys),
    st.tuples(keys, gaps, st.sampled_from(["=", "==", "!=", "<", ">"]), gaps, words),
    st.tuples(keys, st.sampled_from([" in", " notin"]), gaps, value_sets),
).map("".join)
sound_texts = st.lists(terms, min_size=1, max_size=3).map(",".join)


@st.composite
def damaged_texts(draw):
    text = draw(sound_texts)
    at = draw(st.integers(0, len(text)))
    inserted = draw(st.sampled_from(["", *"=!(),<> /-+&%é"]))
    return text[:at] + inserted + text[at + draw(st.integers(0, 1)) :]


@pytest.fixture(scope="module")
def server_selects(control_plane):
    namespace = f"selector-{uuid.uuid4().hex[:8]}"
    control_plane.kubectl("create", "namespace", namespace)
    items = [
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": str(i), "labels": labels}}
        for i, labels in enumerate(LABELS)
    ]
    manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    control_plane.kubectl("create", "-n", namespace, "-f", "-", input=manifest)

    def select(text):
        """None if the server rejects the selector."""
        path = f"/api/v1/namespaces/{namespace}/secrets?labelSelector={quote(text)}"
        reply = servers_of(control_plane).request("GET", path)
        if reply.get("reason") == "BadRequest":
            return None
        return [LABELS[int(item["metadata"]["name"])] for item in reply["items"]]

    return select


@pytest.mark.parametrize("text", VALID)
def test_a_selector_matches_what_it_does_on_the_server(server_selects, text):
    selector = Selector.parse(text)
    matched = [labels for labels in LABELS if selector.matches(labels)]
    assert matched == server_selects(text) == server_selects(str(selector))


@pytest.mark.parametrize("text", INVALID)
def test_what_the_server_rejects_is_refused(server_selects, text):
    assert server_selects(text) is None
    with pytest.raises(SetupError):
        Selector.parse(text)


@given(st.one_of(sound_texts, damaged_texts()))
def test_any_text_means_what_it_does_to_the_server(server_selects, text):
    theirs = server_selects(text)
    try:
        selector = Selector.parse(text)
    except SetupError:
        assert theirs is None
        return
    matched = [labels for labels in LABELS if selector.matches(labels)]
    assert matched == theirs == server_selects(str(selector))


def test_the_error_points_at_the_fault():
    with pytest.raises(SetupError, match="found 'y' at character 5"):
        Selector.parse("a=x y")


@pytest.mark.parametrize("value", [{"a": "x,b=y"}, {"a,b": "x"}, {"a": 1}, ["a"]])
def test_a_mapping_holds_only_labels(value):
    with pytest.raises(SetupError):
        Selector.parse(value)


def test_spellings_of_one_selector_are_equal():
    spellings = [{"b": "y", "a": "x"}, "a==x, b in (y)", Selector.parse("a=x,b=y,a=x")]
    (selector,) = set(map(Selector.parse, spellings))
    assert str(selector) == "a=x,b=y"
    assert not Selector.parse(None)


@given(selectors, selectors)
def test_combining_and_implying_agree_with_matching(one, other):
    assert Selector.parse(str(one)) == one
    assert (one & other).implies(other)
    for labels in LABELS:
        assert (one & other).matches(labels) == (one.matches(labels) and other.matches(labels))
        if one.implies(other) and one.matches(labels):
            assert other.matches(labels)


def spec_selector(labels, *expressions):
    requirements = [
        V1LabelSelectorRequirement(key=k, operator=o, values=v) for k, o, v in expressions
    ]
    return V1LabelSelector(match_labels=labels, match_expressions=requirements or None)


def test_a_specs_label_selector_means_what_its_text_does():
    given = spec_selector(
        {"a": "x"},
        ("b", "In", ["y", "x"]),
        ("c", "NotIn", ["z"]),
        ("d", "Exists", None),
        ("e", "DoesNotExist", []),
    )

    assert Selector.parse(given) == Selector.parse("a=x,b in (x,y),c!=z,d,!e")
    assert not Selector.parse(spec_selector(None))


@pytest.mark.parametrize(
    "expression",
    [
        ("a", "In", []),
        ("a", "Exists", ["x"]),
        ("a", "Gt", None),
        ("a,b", "Exists", None),
        ("a", "In", ["x),b"]),
    ],
)
def test_a_specs_bad_expression_is_refused(expression):
    with pytest.raises(SetupError, match="Bad selector"):
        Selector.parse(spec_selector(None, expression))
