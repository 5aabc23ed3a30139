"""Judges what was observed. Each finding is one line that starts with its kind."""

import collections
import statistics

import attrs

FAULTS_A_MINUTE = 5
# How far each may rise from the third quarter of a run to the fourth: a part, and a number.
_ALLOWED_RISE = {
    "resident KiB": (0.03, 0),
    "heap blocks": (0.02, 0),
    "tasks": (0, 1),
    "threads": (0, 1),
    "sockets": (0, 2),
}
_SAMPLES_A_QUARTER = 3


@attrs.frozen(kw_only=True)
class State:
    names: set[str]
    """The objects that should exist."""
    gadgets: dict[str, dict]
    children: dict[str, dict]
    records: set[str]
    caches: dict[str, dict[str, str] | None]
    """For each replica, the version that it has of each `resource/name`."""


def audit(state):
    """All that is not as it should be once the work is done."""
    return [*_objects(state), *_children(state), *_orphans(state), *_caches(state)]


def _objects(state):
    for name in sorted(state.names ^ state.gadgets.keys()):
        yield f"wrong population: {name} is {'missing' if name in state.names else 'still there'}"
    for name, gadget in state.gadgets.items():
        meta, observed = gadget["metadata"], gadget.get("status", {}).get("observedGeneration")
        if "deletionTimestamp" in meta:
            yield f"stuck finalizer: {name}"
        elif observed != meta["generation"]:
            yield f"behind: {name} is at generation {observed} of {meta['generation']}"
        elif not meta.get("finalizers"):
            yield f"no finalizer: {name}"


def _children(state):
    for name, gadget in state.gadgets.items():
        uid, child = gadget["metadata"]["uid"], state.children.get(name)
        if uid not in state.records:
            yield f"missing child: the record of {name}"
        if child is None:
            yield f"missing child: configmaps/{name}"
        elif (_owners(child), child["data"]) != ([uid], {"size": str(gadget["spec"]["size"])}):
            yield f"wrong child: configmaps/{name}"


def _orphans(state):
    uids = {gadget["metadata"]["uid"] for gadget in state.gadgets.values()}
    for name, child in state.children.items():
        if uids.isdisjoint(_owners(child)):
            yield f"orphan: configmaps/{name}"
    for uid in sorted(state.records - uids):
        yield f"orphan: the record {uid}"


def _owners(child):
    return [owner["uid"] for owner in child["metadata"].get("ownerReferences", ())]


def _caches(state):
    """A lost event shows here even if it needed no pass, like the deletion of an orphan."""
    stored = {
        f"{resource}/{name}": one["metadata"]["resourceVersion"]
        for resource, objects in {"gadgets": state.gadgets, "configmaps": state.children}.items()
        for name, one in objects.items()
    }
    copies = collections.Counter()
    for replica, cache in state.caches.items():
        if not cache:
            yield f"idle replica: {replica} has no objects"
        for path, version in (cache or {}).items():
            copies[path] += 1
            if version != stored.get(path):
                yield f"stale cache: {path} is at {version} in {replica}, not {stored.get(path)}"
    for path in stored:
        if copies[path] != 1:
            yield f"not shared out: {path} is in {copies[path]} caches"


def levels(samples, seconds):
    """Each measure's median in the third and the fourth quarter, from `(second, usage)` pairs.

    Empty if there are too few to tell.
    """
    third = [usage for at, usage in samples if seconds * 0.5 <= at < seconds * 0.75]
    fourth = [usage for at, usage in samples if seconds * 0.75 <= at]
    if min(len(third), len(fourth)) < _SAMPLES_A_QUARTER:
        return {}
    return {
        measure: tuple(
            statistics.median_low(usage[measure] for usage in quarter)
            for quarter in (third, fourth)
        )
        for measure in _ALLOWED_RISE
    }


def growth(levels):
    if not levels:
        yield f"too few samples: each of the last two quarters needs {_SAMPLES_A_QUARTER}"
    for measure, (before, after) in levels.items():
        part, number = _ALLOWED_RISE[measure]
        if after > before * (1 + part) + number:
            yield f"growth: {measure} went from {before} to {after}"


def shortfall(faults, minutes):
    if faults < FAULTS_A_MINUTE * minutes:
        yield f"too few faults: {faults} in {minutes:g} minutes"
