"""A query by label or by owner finds what a scan would, and reads only that."""

import json

from hypothesis import given
from hypothesis import strategies as st

from reconcilekit.cache import queries
from reconcilekit.cache.store import Store, parse
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector

KEYS = st.builds(Key, st.sampled_from("xy"), st.sampled_from("abc"))
LABELS = st.dictionaries(st.sampled_from("pq"), st.sampled_from(["", "1", "2"]))
SELECTORS = st.sampled_from(["", "p", "!p", "p=1", "p=", "p!=1", "p in (1,2),q", "p>1", "p=1,q=2"])


def put(store, key, labels, owner="u"):
    references = [
        {"apiVersion": "v1", "kind": "Pod", "name": "o", "uid": owner, "controller": True}
    ]
    metadata = {**key._asdict(), "labels": labels, "ownerReferences": references}
    body = json.dumps({"apiVersion": "v1", "kind": "Thing", "metadata": metadata}).encode()
    store.apply_event(key, None if labels is None else parse(body, "v1", "Thing", False), "1")


@given(
    st.lists(
        st.tuples(
            KEYS, st.none() | LABELS, st.sampled_from("uv"), st.sampled_from(["", "x"]), SELECTORS
        )
    )
)
def test_queries_follow_every_change(steps):
    store, model = Store(), {}
    for key, labels, owner, namespace, text in steps:
        put(store, key, labels, owner)
        model[key] = labels, owner
        live = {key: value for key, value in model.items() if value[0] is not None}
        selector = Selector.parse(text)
        found = sorted(entry.key for entry in queries.matching(store, namespace, selector))
        assert found == sorted(
            k for k in live if namespace in ("", k.namespace) and selector.matches(live[k][0])
        )
        assert [one.key for one in queries.children_of(store, "u")] == sorted(
            k for k in live if live[k][1] == "u"
        )


def test_a_query_decodes_only_what_it_finds(monkeypatch):
    store, selector, decoded = Store(), Selector.parse("all=yes,app=7"), []
    for number in range(300):
        put(store, Key("x", str(number)), {"all": "yes", "app": str(number)})
    queries.matching(store, "x", selector)

    decode = queries._decode
    monkeypatch.setattr(queries, "_decode", lambda body: decoded.append(body) or decode(body))
    assert [entry.key.name for entry in queries.matching(store, "x", selector)] == ["7"]
    assert len(decoded) == 1
