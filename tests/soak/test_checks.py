"""Each check of the soak finds what it is for, and nothing in a sound state."""

import pytest

from tests.soak import checks

USAGE = {"resident KiB": 100_000, "heap blocks": 500_000, "tasks": 16, "threads": 4, "sockets": 9}


def sound_state():
    def gadget(name):
        meta = {"uid": f"uid-{name}", "resourceVersion": "7", "generation": 2, "finalizers": ["f"]}
        return {"metadata": meta, "spec": {"size": 5}, "status": {"observedGeneration": 2}}

    def child(name):
        meta = {"resourceVersion": "8", "ownerReferences": [{"uid": f"uid-{name}"}]}
        return {"metadata": meta, "data": {"size": "5"}}

    return checks.State(
        names={"a", "b"},
        gadgets={name: gadget(name) for name in "ab"},
        children={name: child(name) for name in "ab"},
        records={"uid-a", "uid-b"},
        caches={name: {f"gadgets/{name}": "7", f"configmaps/{name}": "8"} for name in "ab"},
        holders={"gadgets": 1, "configmaps": 1, "secrets": 2},
    )


def kinds(findings):
    return [line.partition(":")[0] for line in findings]


def meta(objects):
    return objects["a"]["metadata"]


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda _: None, []),
        (lambda state: state.names.add("c"), ["wrong population"]),
        (lambda state: state.names.remove("a"), ["wrong population"]),
        (lambda state: meta(state.gadgets).update(generation=3), ["behind"]),
        (lambda state: state.gadgets["a"].pop("status"), ["behind"]),
        (lambda state: meta(state.gadgets).update(deletionTimestamp="now"), ["stuck finalizer"]),
        (lambda state: meta(state.gadgets).pop("finalizers"), ["no finalizer"]),
        (lambda state: state.records.remove("uid-a"), ["missing child"]),
        (lambda state: state.children.pop("a"), ["missing child", "stale cache"]),
        (lambda state: state.children["a"].update(data={"size": "4"}), ["wrong child"]),
        (lambda state: state.records.add("uid-c"), ["orphan"]),
        (lambda state: meta(state.children).pop("ownerReferences"), ["wrong child", "orphan"]),
        (
            lambda state: meta(state.children).update(ownerReferences=[{"uid": "an-earlier-a"}]),
            ["wrong child", "orphan"],
        ),
        (lambda state: state.caches["a"].update({"gadgets/a": "6"}), ["stale cache"]),
        (lambda state: state.caches["a"].update({"gadgets/gone": "6"}), ["stale cache"]),
        (lambda state: state.caches["a"].pop("gadgets/a"), ["not shared out", "idle replica"]),
        (lambda state: state.caches["b"].update({"gadgets/a": "7"}), ["not shared out"]),
        (lambda state: state.caches.update(c=None), ["idle replica"]),
    ],
)
def test_the_audit_names_each_kind_of_damage(damage, expected):
    damage(state := sound_state())
    assert kinds(checks.audit(state, {})) == expected


def copy(size="5"):
    return {"metadata": {"resourceVersion": "9"}, "data": {"size": size}}


def excuse_a_stray(_, member):
    member.copies["copy-uid-b"], member.has_been_away = copy(), True


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda *_: None, []),
        (lambda _, member: meta(member.gadgets).update(generation=3), ["behind"]),
        (lambda _, member: member.caches["b"].update({"gadgets/a": "7"}), ["not shared out"]),
        (lambda _, member: member.copies.clear(), ["missing copy"]),
        (lambda _, member: member.copies.update({"copy-uid-a": copy("4")}), ["wrong copy"]),
        (lambda _, member: member.copies.update({"copy-uid-b": copy()}), ["stray copy"]),
        (lambda home, _: home.copies.update({"copy-uid-a": copy()}), ["stray copy"]),
        (lambda home, _: home.gadgets["a"]["spec"].update(source="us"), ["stray copy"]),
        (excuse_a_stray, []),
        (lambda _, member: member.caches["a"].update({"copies/copy-uid-a": "8"}), ["stale cache"]),
        (lambda home, _: home.secrets.update(eu=copy()), ["not shared out"]),
    ],
)
def test_the_audit_names_each_kind_of_damage_in_a_fleet(damage, expected):
    home, member = sound_state(), sound_state()
    home.gadgets["a"]["spec"]["source"], member.copies["copy-uid-a"] = "us,eu", copy()
    damage(home, member)
    assert kinds(checks.audit(home, {"eu": member})) == expected


def growth(measure, factor_at, *, every=30):
    samples = [
        (at, USAGE | {measure: USAGE[measure] * factor_at(at)}) for at in range(0, 1200, every)
    ]
    return list(checks.growth(checks.levels(samples, 1200)))


@pytest.mark.parametrize("measure", USAGE)
def test_steady_growth_is_found(measure):
    (found,) = growth(measure, lambda at: 1 + at / 600)
    assert found.startswith(f"growth: {measure}")


@pytest.mark.parametrize("measure", USAGE)
def test_a_warm_up_or_a_spike_is_not_growth(measure):
    assert growth(measure, lambda at: 1 + min(at, 600) / 600) == []
    assert growth(measure, lambda at: 3 if at > 1140 else 1) == []


def test_a_run_that_shows_too_little_fails():
    assert kinds(growth("tasks", lambda _: 1, every=200)) == ["too few samples"]
    assert kinds(checks.shortfall(99, 20)) == ["too few faults"]
    assert kinds(checks.shortfall(100, 20)) == []
