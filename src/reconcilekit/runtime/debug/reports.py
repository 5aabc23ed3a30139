"""What the debug routes answer and `--json` prints, and its wording. Times are seconds."""

from collections.abc import Iterator

import msgspec

from reconcilekit.telemetry.logs import one_line

MOST_ROWS = 20
CLUSTER_STATES = (
    "refused",
    "down",
    "connecting",
    "ready",
    "between replicas",
    "on another replica",
    "unused",
)
"""When replicas see one member differently, the earlier state says more."""


class _Report(msgspec.Struct, kw_only=True, rename="camel"):
    """The base of all reports, whose JSON is in camelCase."""


class PassReport(_Report):
    """One pass that has ended."""

    ended_ago: float
    took: float
    waited: float
    cause: str
    lane: str
    result: str


class ClusterState(_Report):
    """One member of the fleet, and how it bears on an object."""

    name: str
    state: str
    detail: str = ""


class Explanation(_Report):
    """Where one object stands with one controller."""

    controller: str
    kind: str
    key: str
    state: str
    detail: str = ""
    """Why it is out of scope or not ready, or which quota holds it."""
    replica: str | None = None
    cause: str | None = None
    lane: str | None = None
    group: str | None = None
    seconds: float | None = None
    """How long it has run or waited, or how long until its timer."""
    ahead_in_group: int = 0
    ahead_in_other_groups: int = 0
    rival_groups: int = 0
    failures: int = 0
    last_error: str | None = None
    passes: list[PassReport] = msgspec.field(default_factory=list)
    """The newest first."""
    cluster: str = ""
    """The member that it is in, or `""` at home."""
    clusters: list[ClusterState] = msgspec.field(default_factory=list)
    """The members that its passes use and cannot, or else those that have such an object."""


class ControllerReport(_Report):
    """The totals of one controller."""

    name: str
    objects: int
    workers: int
    running: int
    depth: dict[str, int]
    passes: int
    failing: int


class GroupReport(_Report):
    """The work of one group in one controller."""

    controller: str
    name: str
    running: int
    depth: dict[str, int]
    longest_wait: dict[str, float]
    held_by: str | None
    cluster: str = ""
    """Of a batch in a member. Any other group can have objects in several."""


class RunReport(_Report):
    """One pass that is running."""

    controller: str
    key: str
    cause: str
    lane: str
    seconds: float
    cluster: str = ""


class FailureReport(_Report):
    """One object whose last pass failed."""

    controller: str
    key: str
    error: str
    cluster: str = ""


class LeaseReport(_Report):
    """This replica's view of its election or shard group."""

    name: str
    is_election: bool
    is_fresh: bool
    slots: int
    held: int
    served: int
    unowned: int
    holders: dict[str, int]


class ClusterReport(_Report):
    """One member of the fleet, as `replica` sees it."""

    name: str
    state: str
    replica: str
    origin: str
    labels: dict[str, str]
    holder: str | None = None
    """The replica that has all its objects, if one has."""
    seconds: float | None = None
    """Since it was connected to, went down, came back or was refused."""
    objects: int | None = None
    """Those that are cached from it."""
    parked: int = 0
    last_error: str | None = None
    duplicates: list[str] = msgspec.field(default_factory=list)
    """The origins of those that have its name too, and are ignored."""


class FleetReport(_Report):
    """All the members, as one or more replicas see them."""

    replicas: list[str]
    lease: str | None
    """The name of their election or shard group."""
    clusters: list[ClusterReport]


class FleetSummary(_Report):
    """The fleet in a few figures."""

    states: dict[str, int]
    down: list[str]
    refused: list[str]
    duplicates: int
    parked: int


class Snapshot(_Report):
    """A whole process. The lists hold only the busiest, longest or first few."""

    identity: str
    uptime: float
    controllers: list[ControllerReport]
    groups: list[GroupReport]
    running: list[RunReport]
    failures: list[FailureReport]
    lease: LeaseReport | None
    fleet: FleetSummary | None = None


_HEADLINES = {
    "running": "running for {time}",
    "queued": "queued for {time}",
    "held": "held by a quota for {time}",
    "backing off": "backing off; the next try is in {time}",
    "halted": "halted until it, or something that it owns or watches, changes",
    "polling": "settled and polling; the next pass is in {time}",
    "waiting": "not finished; the next pass is in {time}",
    "on another replica": "on another replica: {replica}",
    "parked": "parked until its cluster is back",
    "cluster down": "out of reach, because its cluster is down",
    "cluster refused": "out of reach, because its cluster is refused",
    "cluster connecting": "waiting for its cluster to connect",
}


def describe(explanation: Explanation) -> str:
    return "".join(f"{one_line(line)}\n" for line in _lines(explanation))


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _lines(it: Explanation) -> Iterator[str]:
    time = duration(it.seconds or 0)
    headline = _HEADLINES.get(it.state, "{state}").format(
        time=time, replica=it.replica, state=it.state
    )
    where = f" in {it.cluster}" if it.cluster else ""
    yield f"{it.kind} {it.key}{where} is {headline}"
    facts = {
        "Reason": it.detail,
        "Controller": it.controller,
        "Queue": it.lane
        and it.state != "halted"
        and f"lane {it.lane}, cause {it.cause}, group {it.group!r}",
        "Ahead": it.state in ("queued", "held") and _ahead(it),
        "Failures": it.failures and f"{it.failures} in a row",
        "Last error": it.last_error,
    }
    yield from (f"  {name + ':':<12}{fact}" for name, fact in facts.items() if fact)
    for position, cluster in enumerate(_clusters(it)):
        yield f"  {'' if position else 'Clusters:':<12}{cluster}"
    if it.passes:
        yield f"  {'ENDED':<12}{'WAITED':<9}{'TOOK':<9}{'LANE':<12}{'CAUSE':<10}RESULT"
    for past in it.passes:
        yield (
            f"  {duration(past.ended_ago) + ' ago':<12}{duration(past.waited):<9}"
            f"{duration(past.took):<9}{past.lane:<12}{past.cause:<10}{past.result}"
        )


def _clusters(it: Explanation) -> Iterator[str]:
    for one in it.clusters[:MOST_ROWS]:
        yield f"{one.name}: {one.state}" + (f". {one.detail}" if one.detail else "")
    if len(it.clusters) > MOST_ROWS:
        yield f"and {len(it.clusters) - MOST_ROWS} more, which --json lists"


def _ahead(it: Explanation) -> str:
    parts = [f"{it.ahead_in_group} in its group"]
    if it.ahead_in_other_groups:
        parts.append(f"{it.ahead_in_other_groups} more urgent in others")
    if it.rival_groups:
        parts.append(f"other groups sharing its lane: {it.rival_groups}")
    return "; ".join(parts)
