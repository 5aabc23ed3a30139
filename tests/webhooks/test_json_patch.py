"""The patch that a mutator's changes become."""

import copy

from hypothesis import given
from hypothesis import strategies as st

from reconcilekit.model.patch import is_same
from reconcilekit.runtime.webhooks.patches import json_patch

NAMES = st.sampled_from(["a", "b", "", "0", "-", "a/b", "~1", "~"])
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, "a"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=10,
)


def patched(document, operations):
    """As strict as RFC 6902: what is replaced or removed must exist, and so must each parent."""
    document = copy.deepcopy(document)
    for one in operations:
        names = [name.replace("~1", "/").replace("~0", "~") for name in one["path"].split("/")[1:]]
        parent, place = {"": document}, ""
        for name in names:
            parent = parent[place]
            place = int(name) if isinstance(parent, list) else name
        if one["op"] != "add":
            del parent[place]
        if one["op"] != "remove" and isinstance(parent, list):
            assert place <= len(parent)
            parent.insert(place, one["value"])
        elif one["op"] != "remove":
            parent[place] = one["value"]
    return document


@given(VALUES, VALUES)
def test_a_patch_turns_the_old_into_the_new(old, new):
    old, new = {"spec": old}, {"spec": new}
    operations = list(json_patch(old, new))
    assert is_same(patched(old, operations), new)
    assert bool(operations) != is_same(old, new)


@given(st.lists(st.integers(0, 9), max_size=5, unique=True), st.integers(0, 5))
def test_one_item_more_or_less_is_one_operation(items, index):
    longer = [*items[:index], "new", *items[index:]]
    assert len(list(json_patch(items, longer))) == len(list(json_patch(longer, items))) == 1
