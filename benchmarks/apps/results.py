"""What a turn measures, and how that stands against the targets."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

import attrs

from benchmarks.parameters import FIFO

AT_REST, RESTART, CHANGE = PHASES = ("at rest", "restart", "change")
_MOST_MEDIAN, _MOST_P99, _MEGABYTES_UNDER = 1, 2, 300


@attrs.define(kw_only=True)
class Probe:
    """One new App of the quiet tenant: how long it took, and behind what backlog."""

    backlog: int
    load: float
    seconds: float = math.nan


@attrs.define
class Record:
    """All that was measured in one contender's turn."""

    probes: dict[str, list[Probe]] = attrs.Factory(lambda: {phase: [] for phase in PHASES})
    drain_seconds: dict[str, list[float]] = attrs.Factory(lambda: {RESTART: [], CHANGE: []})
    start_seconds: list[float] = attrs.Factory(list)
    peak_megabytes: list[float] = attrs.Factory(list)
    """Of each process."""
    idle_writes: int | None = None
    """The write requests while every App had a sync that changes nothing."""
    seconds: float = math.nan


def p99(samples: Sequence[float]) -> float:
    """By nearest rank, so always a sample: of 100, the second highest."""
    return sorted(samples)[math.ceil(len(samples) * 99 / 100) - 1]


def latency_rows(records: Mapping[str, Record]) -> Iterator[tuple[str, ...]]:
    yield "contender", "phase", "median (s)", "p99 (s)", "most (s)", "backlog", "load", "verdict"
    for name, record in records.items():
        for phase, probes in record.probes.items():
            if not probes:
                continue
            seconds, backlogs = [one.seconds for one in probes], [one.backlog for one in probes]
            median, tail = statistics.median(seconds), p99(seconds)
            yield (
                name,
                phase,
                *(f"{figure:.2f}" for figure in (median, tail, max(seconds))),
                f"{min(backlogs)} to {max(backlogs)}",
                f"{statistics.mean(one.load for one in probes):.1f}",
                _verdict(name, is_met=median <= _MOST_MEDIAN and tail <= _MOST_P99),
            )


def process_rows(records: Mapping[str, Record]) -> Iterator[tuple[str, ...]]:
    drains = f"{RESTART} drain (s)", f"{CHANGE} drain (s)"
    yield (
        "contender",
        "took (s)",
        "start (s)",
        *drains,
        "idle writes",
        "peak memory (MB)",
        "verdict",
    )
    for name, record in records.items():
        times = [record.seconds], record.start_seconds, *record.drain_seconds.values()
        peak = max(record.peak_megabytes)
        yield (
            name,
            *(f"{statistics.median(samples):.1f}" if samples else "-" for samples in times),
            "-" if record.idle_writes is None else str(record.idle_writes),
            f"{peak:.0f}",
            _verdict(name, is_met=peak < _MEGABYTES_UNDER and not record.idle_writes),
        )


def _verdict(name: str, *, is_met: bool) -> str:
    if name == FIFO:
        return "-"
    return "met" if is_met else "missed"
