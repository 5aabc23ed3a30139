"""Draws a Snapshot, once or every second."""

import contextlib
import time
from collections.abc import Callable

from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from reconcilekit.cli.tables import console, table, text
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.debug.reports import FleetSummary, LeaseReport, Snapshot, duration

_LANES = ">CHANGE >CATCH-UP >BACKGROUND"


def show_live(fetch: Callable[[], Snapshot]) -> None:
    snapshot, screen = fetch(), console()
    parts = draw(snapshot, height=screen.height)
    with (
        contextlib.suppress(KeyboardInterrupt),
        Live(console=screen, screen=True, auto_refresh=False) as live,
    ):
        while True:
            live.update(Group(*parts), refresh=True)
            time.sleep(1)
            try:
                before, snapshot = snapshot, fetch()
                parts = draw(snapshot, before, height=screen.height)
            except SetupError as error:
                # A restart, or a port-forward that dropped, is what people watch for.
                parts = [text(error, "red"), *draw(snapshot, height=screen.height - 1)]


def draw(
    now: Snapshot, before: Snapshot | None = None, *, height: int | None = None
) -> list[Table | Text]:
    top: list[Table | Text] = [text(f"{now.identity}, up {duration(now.uptime)}", "bold")]
    if now.lease:
        top.append(text(_lease(now.lease)))
    if now.fleet:
        top.append(text(_fleet(now.fleet)))
    lists: dict[str, list[tuple[object, ...]]] = {
        f"GROUP CLUSTER CONTROLLER >BUSY {_LANES} >WAIT HELD": [
            (
                one.name or '""',
                one.cluster,
                one.controller,
                one.running,
                *one.depth.values(),
                duration(max(one.longest_wait.values())),
                "quota" if one.held_by else "",
            )
            for one in now.groups
        ],
        "RUNNING CLUSTER CONTROLLER LANE CAUSE >FOR": [
            (one.key, one.cluster, one.controller, one.lane, one.cause, duration(one.seconds))
            for one in now.running
        ],
        "FAILING CLUSTER CONTROLLER ERROR": [
            (one.key, one.cluster, one.controller, one.error) for one in now.failures
        ],
    }
    shown = {headers: rows for headers, rows in lists.items() if rows}
    if height:
        room = height - len(top) - len(now.controllers) - 2 * (len(shown) + 1)
        while sum(map(len, shown.values())) > max(room, len(shown)):
            max(shown.values(), key=len).pop()
    obvious = "CONTROLLER" if len(now.controllers) == 1 else ""
    tables = [_controllers(now, before)]
    for headers, rows in shown.items():
        unused = "" if any(row[1] for row in rows) else "CLUSTER"
        tables.append(table(headers, rows, without=f"{obvious} {unused}"))
    return [*top, *(part for one in tables for part in (text(""), one))]


def _controllers(now: Snapshot, before: Snapshot | None) -> Table:
    """Without an earlier snapshot of this process, the rate is that since it started."""
    earlier = before if before and before.uptime < now.uptime else None
    done = {one.name: one.passes for one in earlier.controllers} if earlier else {}
    seconds = now.uptime - (earlier.uptime if earlier else 0)
    return table(
        f"CONTROLLER >OBJECTS >BUSY {_LANES} >PASS/S >FAILING",
        [
            (
                one.name,
                one.objects,
                f"{one.running}/{one.workers}",
                *one.depth.values(),
                f"{max(0, one.passes - done.get(one.name, 0)) / seconds:.1f}",
                one.failing,
            )
            for one in now.controllers
        ],
    )


def _fleet(fleet: FleetSummary) -> str:
    """The names come last, so that a narrow screen cuts those."""
    counts = fleet.states | {"duplicate": fleet.duplicates}
    parts = [", ".join(f"{count} {state}" for state, count in counts.items() if count)]
    if fleet.parked:
        parts.append(f"objects parked: {fleet.parked}")
    for state, names in (("down", fleet.down), ("refused", fleet.refused)):
        if names:
            more = ", ..." if fleet.states[state] > len(names) else ""
            parts.append(f"{state}: {', '.join(names)}{more}")
    return f"Fleet: {'; '.join(parts) or 'no clusters'}"


def _lease(lease: LeaseReport) -> str:
    stale = "" if lease.is_fresh else " (OUT OF TOUCH)"
    if lease.is_election:
        leader = next(iter(lease.holders), "nobody")
        role = "about to lead" if lease.held else f"standing by for {leader}"
        role = "leading" if lease.served else role
        return f"Election {lease.name}{stale}: {role}"
    holders = ", ".join(f"{name} {count}" for name, count in lease.holders.items())
    return (
        f"Shards {lease.name}{stale}: {lease.served} of {lease.slots} slots here, "
        f"{lease.unowned} unowned; {holders or 'no holders'}"
    )
