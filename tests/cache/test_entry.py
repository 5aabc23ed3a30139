import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reconcilekit.cache.store import parse

NAMES = st.sampled_from(["managedFields", "name", "a", '"managedFields":', "z"])
VALUES = st.recursive(
    st.none() | NAMES | st.just([{"manager": "m"}]),
    lambda inner: st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=4,
)


@given(
    spec=VALUES,
    managed=st.fixed_dictionaries({}, optional={"managedFields": VALUES}),
    order=st.permutations(["managedFields", "name", "uid"]),
    separators=st.sampled_from([(",", ":"), (", ", ": ")]),
    is_spec_first=st.booleans(),
)
def test_only_the_objects_own_managed_fields_are_left_out(
    spec, managed, order, separators, is_spec_first
):
    wanted = {"apiVersion": "v1", "kind": "Thing", "metadata": {"name": "a", "uid": "u"}}
    fields = wanted["metadata"] | managed
    sent = wanted | {"metadata": {name: fields[name] for name in order if name in fields}}
    sent = {"spec": spec} | sent if is_spec_first else sent | {"spec": spec}

    entry = parse(json.dumps(sent, separators=separators).encode(), "v1", "Thing", False)

    assert json.loads(entry.body) == wanted | {"spec": spec}


@pytest.mark.parametrize("header", [{}, {"apiVersion": "meta.k8s.io/v1", "kind": "Partial"}])
@pytest.mark.parametrize("metadata_only", [False, True])
def test_a_body_always_says_what_it_is(header, metadata_only):
    status = {"status": {"observedGeneration": 3}}
    sent = header | {"metadata": {"name": "a"}} | status

    entry = parse(json.dumps(sent).encode(), "v1", "Thing", metadata_only)

    wanted = {"apiVersion": "v1", "kind": "Thing", "metadata": {"name": "a"}}
    assert json.loads(entry.body) == (wanted if metadata_only else wanted | status)
    assert entry.observed_generation == (None if metadata_only else 3)
