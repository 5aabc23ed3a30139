"""Judges what was observed. Each finding is one line that starts with its kind."""

import collections
import statistics

import attrs

FAULTS_A_MINUTE = 5
COPY = "copy-"
"""With the UID of an object at home, the name of its ConfigMap in a member."""
# How far each may rise from the third quarter of a run to the fourth: a part, and a number.
_ALLOWED_RISE = {
    "resident KiB": (0.03, 0),
    "heap blocks": (0.02, 0),
    "tasks": (0, 1),
    "threads": (0, 1),
    "sockets": (0, 4),
}
_SAMPLES_A_QUARTER = 3


@attrs.define(kw_only=True)
class State:
    """That of one cluster."""

    names: set[str]
    """The objects that should exist."""
    gadgets: dict[str, dict]
    children: dict[str, dict]
    records: set[str]
    caches: dict[str, dict[str, str] | None]
    """For each replica, the version that it has of each `resource/name`."""
    holders: dict[str, int]
    """For each resource, how many replicas must cache an object. If it is not here, any may."""
    copies: dict[str, dict] = attrs.Factory(dict)
    """In a member, the children of objects at home."""
    secrets: dict[str, dict] = attrs.Factory(dict)
    """At home, those that name the members."""
    has_been_away: bool = False


def audit(home, members):
    """All that is not as it should be once the work is done."""
    found = [*_cluster(home), *_idle_replicas(home), *(f"stray copy: {one}" for one in home.copies)]
    for name, member in members.items():
        found += [
            f"{line}, in {name}" for line in (*_cluster(member), *_copies(home, name, member))
        ]
    return found


def strays(home, name, member):
    """The copies in a member that no object at home asks for."""
    return sorted(member.copies.keys() - _wanted_copies(home, name).keys())


def _cluster(state):
    return [*_objects(state), *_children(state), *_orphans(state), *_caches(state)]


def _wanted_copies(home, member):
    return {
        COPY + gadget["metadata"]["uid"]: {"size": str(gadget["spec"]["size"])}
        for gadget in home.gadgets.values()
        if member in gadget["spec"].get("source", "").split(",")
    }


def _copies(home, name, member):
    for copy, data in _wanted_copies(home, name).items():
        if copy not in member.copies:
            yield f"missing copy: {copy}"
        elif member.copies[copy]["data"] != data:
            yield f"wrong copy: {copy}"
    # Children in a member that leaves are let go.
    for copy in () if member.has_been_away else strays(home, name, member):
        yield f"stray copy: {copy}"


def _idle_replicas(home):
    for replica, cache in home.caches.items():
        if not any(path.startswith("gadgets/") for path in cache or ()):
            yield f"idle replica: {replica} has no objects"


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
    resources = {"gadgets": state.gadgets, "configmaps": state.children}
    resources |= {"copies": state.copies, "secrets": state.secrets}
    stored = {
        f"{resource}/{name}": one["metadata"]["resourceVersion"]
        for resource, objects in resources.items()
        for name, one in objects.items()
    }
    holders = collections.Counter()
    for replica, cache in state.caches.items():
        for path, version in (cache or {}).items():
            holders[path] += 1
            if version != stored.get(path):
                yield f"stale cache: {path} is at {version} in {replica}, not {stored.get(path)}"
    for path in stored:
        if holders[path] != state.holders.get(path.partition("/")[0], holders[path]):
            yield f"not shared out: {path} is in {holders[path]} caches"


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
