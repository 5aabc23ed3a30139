import collections

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reconcilekit.coordination.assigners import Balanced, Layout, LoadAware, Ordinal, Pinned
from reconcilekit.coordination.sharding import Sharding
from reconcilekit.model.errors import SetupError

NAMES = [f"web-{number}" for number in range(8)]
pins = st.dictionaries(st.text(max_size=3), st.sampled_from(NAMES), max_size=3)


@st.composite
def layouts(draw, *, is_planned=False):
    """`is_planned`: every slot has a member, every member a slot, and the loads are known."""
    members = draw(st.lists(st.sampled_from(NAMES), min_size=1, unique=True))
    count = draw(st.integers(len(members) if is_planned else 1, 40))
    column = st.sampled_from(members if is_planned else [*members, None])
    owners = draw(st.lists(column, min_size=count, max_size=count))
    if is_planned:
        owners[: len(members)] = members
    loads = []
    if is_planned or draw(st.booleans()):
        loads = draw(st.lists(st.floats(0, 50), min_size=count, max_size=count))
    return Layout(
        members=members,
        slots=range(count),
        slot_count=count,
        current={slot: owner for slot, owner in enumerate(owners) if owner},
        loads=dict(enumerate(loads)),
    )


def totals(layout, plan):
    totals = dict.fromkeys(layout.members, 0.0)
    for slot, member in plan.items():
        totals[member] += layout.loads[slot]
    return totals


def spread(layout, members):
    counts = collections.Counter(members)
    shares = [counts[member] for member in layout.members]
    return max(shares) - min(shares)


@given(layouts(), st.sampled_from([Balanced(), LoadAware(), Ordinal()]), st.none() | pins)
def test_every_slot_gets_a_live_member(layout, assigner, pins):
    plan = (assigner if pins is None else Pinned(pins, base=assigner)).assign(layout)
    assert set(plan) == set(layout.slots)
    assert set(plan.values()) <= set(layout.members)


@given(layouts(), st.sampled_from([Balanced(), LoadAware(), Ordinal()]), st.none() | pins)
def test_planning_again_comes_to_rest(layout, assigner, pins):
    assigner = assigner if pins is None else Pinned(pins, base=assigner)
    for _ in range(5):
        layout = attrs.evolve(layout, current=assigner.assign(layout))
    assert assigner.assign(layout) == layout.current


@given(layouts())
def test_balanced_is_even_with_the_fewest_moves(layout):
    plan = Balanced().assign(layout)
    assert spread(layout, plan.values()) <= 1

    # No even plan lets a member keep more than a share, and only `spare` of them one more.
    share, spare = divmod(len(layout.slots), len(layout.members))
    had = collections.Counter(layout.current.values()).values()
    most_kept = sum(min(n, share) for n in had) + min(spare, sum(n > share for n in had))
    assert sum(plan[slot] == member for slot, member in layout.current.items()) == most_kept


@given(layouts())
def test_ordinal_gives_each_number_its_own_slots_whatever_went_before(layout):
    plan = Ordinal().assign(layout)
    count = max(map(NAMES.index, layout.members)) + 1
    for slot in layout.slots:
        if NAMES[slot % count] in layout.members:
            assert plan[slot] == NAMES[slot % count]
    assert plan == Ordinal().assign(attrs.evolve(layout, members=layout.members[::-1], current={}))


def test_ordinal_shares_the_slots_of_a_replica_that_is_away():
    layout = Layout(members=["web-0", "web-2"], slots=range(60), slot_count=60, current={})
    assert collections.Counter(Ordinal().assign(layout).values()) == {"web-0": 30, "web-2": 30}


def test_ordinal_says_what_is_wrong_with_a_deployments_names():
    layout = Layout(members=["web-7d9c-x2k4z"], slots=range(4), slot_count=4, current={})
    with pytest.raises(ValueError, match="end in a number"):
        Ordinal().assign(layout)


@given(layouts(), st.text(), st.sampled_from(NAMES))
def test_a_pin_holds_while_its_replica_is_live_and_the_rest_is_even(layout, key, member):
    plan = dict(Pinned({key: member}).assign(layout))
    if member in layout.members:
        assert plan.pop(layout.slot_of(key)) == member
    assert spread(layout, plan.values()) <= 1


@given(layouts(is_planned=True))
def test_load_aware_moves_slots_only_to_relieve_the_busiest(layout):
    plan = LoadAware().assign(layout)
    # Its resting load comes to a tenth of a worker for each member.
    slack = 0.1 * len(layout.members)
    before, after = (max(totals(layout, one).values()) for one in (layout.current, plan))
    assert plan == layout.current or after < before + slack
    mean = sum(layout.loads.values()) / len(layout.members)
    assert after <= 1.1 * mean + 1.1 * max(layout.loads.values()) + 2 * slack


@given(layouts())
def test_load_aware_shares_out_slots_as_balanced_does_until_it_has_loads(layout):
    layout = attrs.evolve(layout, current={}, loads={})
    assert LoadAware().assign(layout) == Balanced().assign(layout)


def even_pair(loads):
    current = {slot: "ab"[slot >= 20] for slot in range(40)}
    return Layout(members=["a", "b"], slots=range(40), slot_count=40, current=current, loads=loads)


@pytest.mark.parametrize(
    ("on_a", "on_b", "moves"), [(1.08, 0.92, False), (1.2, 0.8, True), (0.0003, 0, False)]
)
def test_load_aware_acts_only_beyond_its_tolerance_and_on_a_load_that_matters(on_a, on_b, moves):
    layout = even_pair({slot: on_a if slot < 20 else on_b for slot in range(40)})
    assert (LoadAware().assign(layout) != layout.current) == moves


def test_load_aware_counts_the_load_of_pinned_slots():
    layout = even_pair(dict.fromkeys(range(40), 1.0))
    layout.loads[layout.slot_of("big")] = 21.0
    plan = Pinned({"big": "a"}, base=LoadAware()).assign(layout)
    assert totals(layout, plan) == {"a": 30, "b": 30}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Sharding(group="Widgets"), "lower-case"),
        (lambda: Sharding(group="g", slots=0), "slots"),
        (lambda: Sharding(group="g", slots=8193), "up to 8192"),
        (lambda: Sharding(group="g", assigner=Balanced), r"such as rk.Balanced\(\)"),
        (lambda: Sharding(group="g", slots=1, assigner=Pinned({"a": "x", "b": "y"})), "share a"),
        (lambda: Pinned({"a": 1}), "mapping from shard key"),
        (lambda: Pinned({}, base="balanced"), "assign"),
        (lambda: LoadAware(tolerance=0), "tolerance"),
    ],
)
def test_bad_settings_are_refused(make, words):
    with pytest.raises(SetupError, match=words):
        make()
