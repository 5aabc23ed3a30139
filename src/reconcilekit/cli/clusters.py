"""Merges what replicas know of their fleet, and prints it."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import click
import msgspec

from reconcilekit.cli.tables import print_plainly, table
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.debug.reports import (
    CLUSTER_STATES,
    ClusterReport,
    FleetReport,
    duration,
)
from reconcilekit.telemetry.logs import one_line


def gather(
    addresses: Sequence[str], ask: Callable[[str], FleetReport]
) -> tuple[FleetReport | None, list[str]]:
    """What those say that answer, and the errors of the others. One silent replica hides none."""
    reports, errors = [], []
    with ThreadPoolExecutor(len(addresses)) as threads:
        for answer in [threads.submit(ask, address) for address in dict.fromkeys(addresses)]:
            try:
                reports.append(answer.result())
            except SetupError as error:
                errors.append(str(error))
    return merged(reports) if reports else None, errors


def merged(reports: Sequence[FleetReport]) -> FleetReport:
    """Each member as the replica sees it that has the most to say: the worst of the connected."""
    if len(leases := {report.lease or "none" for report in reports}) > 1:
        raise SetupError(
            f"These replicas have different elections or shard groups: {', '.join(sorted(leases))}"
            ". Ask those of one operator at a time."
        )
    views: dict[str, list[ClusterReport]] = {}
    for report in {tuple(one.replicas): one for one in reports}.values():
        for cluster in report.clusters:
            views.setdefault(cluster.name, []).append(cluster)
    return FleetReport(
        replicas=sorted({replica for report in reports for replica in report.replicas}),
        lease=reports[0].lease,
        clusters=[
            msgspec.structs.replace(min(seen, key=_rank), parked=sum(one.parked for one in seen))
            for _, seen in sorted(views.items())
        ],
    )


def only(names: Sequence[str], fleet: FleetReport) -> FleetReport:
    known = {one.name: one for one in fleet.clusters}
    for name in (name for name in names if name not in known):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "Give no name to list them all."
        raise SetupError(f"The fleet has no cluster named {name!r}. {hint}")
    return msgspec.structs.replace(fleet, clusters=[known[name] for name in dict.fromkeys(names)])


def print_fleet(fleet: FleetReport) -> None:
    if not fleet.clusters:
        click.echo("The fleet has no clusters.")
        return
    is_obvious = len(fleet.replicas) == 1 or all(
        one.replica == one.holder for one in fleet.clusters if one.objects is not None
    )
    unused = {
        "HOLDER": not any(one.holder for one in fleet.clusters),
        "SEEN_BY": is_obvious,
        ">PARKED": not any(one.parked for one in fleet.clusters),
    }
    print_plainly(
        table(
            "CLUSTER STATE HOLDER SEEN_BY >FOR >OBJECTS >PARKED LAST_ERROR",
            (row for one in fleet.clusters for row in _rows(one)),
            without=" ".join(header for header, is_unused in unused.items() if is_unused),
        )
    )
    _name_the_unasked(fleet)


def print_details(fleet: FleetReport) -> None:
    """Not as a table, which would cut the errors."""
    blocks = ["".join(f"{one_line(line)}\n" for line in _details(one)) for one in fleet.clusters]
    click.echo("\n".join(blocks), nl=False)
    _name_the_unasked(fleet)


def _rank(cluster: ClusterReport) -> tuple[int, bool]:
    """A state of a later release comes first, since it may be news."""
    known = cluster.state in CLUSTER_STATES
    return CLUSTER_STATES.index(cluster.state) if known else -1, cluster.replica != cluster.holder


def _rows(it: ClusterReport) -> Iterator[tuple[object, ...]]:
    time = "" if it.seconds is None else duration(it.seconds)
    seen_by, objects = ("", "") if it.objects is None else (it.replica, it.objects)
    error = it.last_error or ""
    yield it.name, it.state, it.holder or "", seen_by, time, objects, it.parked or "", error
    for origin in it.duplicates:
        yield it.name, "duplicate", "", "", "", "", "", _ignored(origin, it)


def _details(it: ClusterReport) -> Iterator[str]:
    time = "" if it.seconds is None else f" for {duration(it.seconds)}"
    yield f"{it.name} {'is' if it.seconds is None else 'has been'} {it.state}{time}"
    facts = [
        ("From", it.origin),
        ("Labels", ",".join(f"{name}={value}" for name, value in sorted(it.labels.items()))),
        ("Holder", it.holder),
        ("Seen by", it.replica != it.holder and it.replica),
        ("Objects", it.objects is not None and f"{it.objects} cached, {it.parked} parked"),
        ("Last error", it.last_error),
        *(("Duplicate", _ignored(origin, it)) for origin in it.duplicates),
    ]
    yield from (f"  {name + ':':<12}{fact}" for name, fact in facts if fact)


def _ignored(origin: str, cluster: ClusterReport) -> str:
    return f"{origin} is ignored: {cluster.origin} has its name."


def _name_the_unasked(fleet: FleetReport) -> None:
    holders = {one.holder for one in fleet.clusters if one.state == "on another replica"}
    if unasked := sorted(filter(None, holders - set(fleet.replicas))):
        hint = f"For the state of their clusters, add an --http for each of: {', '.join(unasked)}"
        click.echo(f"\n{one_line(hint)}")
