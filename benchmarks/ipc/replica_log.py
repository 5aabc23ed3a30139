"""What the driver knows of several operator processes, from their reports."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from benchmarks.ipc.pass_log import PassLog
from benchmarks.ipc.process import Process
from reconcilekit import Key


@attrs.frozen(kw_only=True)
class Usage:
    """What a replica has used and done so far."""

    cpu_seconds: float
    passes: int
    stored: int


@attrs.define(eq=False)
class Replica:
    """One replica's process, with the passes and slots that it has reported."""

    identity: str
    process: Process = attrs.field(init=False)
    pass_log: PassLog = attrs.Factory(PassLog)
    slots: set[int] = attrs.Factory(set)
    openings: list[tuple[float, int]] = attrs.Factory(list)
    """Each time that it began to serve a slot, and the slot."""
    usage: Usage | None = None
    killed_at: float = math.inf

    def record(self, _read_at: float, *, event: str, at: float, **fields: Any) -> None:
        if event == "opened":
            self.slots.update(fields["slots"])
            self.openings += [(at, slot) for slot in fields["slots"]]
        elif event == "closed":
            self.slots.difference_update(fields["slots"])
        elif event == "usage":
            self.usage = Usage(**fields)
        else:
            self.pass_log.record(at, event=event, **fields)

    @property
    def last_pass_ended_at(self) -> float:
        return max(itertools.chain(*self.pass_log.ends.values()))

    def passes(self) -> Iterator[tuple[Key, float, float]]:
        """Each with its start and end. One that has not ended lasts as long as the process."""
        for key, starts in self.pass_log.starts.items():
            ends = self.pass_log.ends.get(key, ())
            for start, end in itertools.zip_longest(starts, ends, fillvalue=self.killed_at):
                yield key, start, end

    def count_running(self, since: float) -> int:
        return sum(start < since and end == math.inf for _, start, end in self.passes())

    def count_passes(self, since: float, until: float) -> float:
        """Workers end their passes in waves, so one that crosses an edge counts in part."""
        return sum(
            max(0.0, min(end, until) - max(start, since)) / (end - start)
            for _, start, end in self.passes()
        )


def count_moves(members: Iterable[Replica], *, since: float) -> int:
    """A slot that moves twice counts twice."""
    return sum(at >= since for member in members for at, _ in member.openings)


def served_again_at(slots: set[int], members: Iterable[Replica], *, since: float) -> float:
    """When the last of `slots` was taken up by one of `members`."""
    first = dict.fromkeys(slots, math.inf)
    for member in members:
        for at, slot in member.openings:
            if at >= since and slot in first:
                first[slot] = min(first[slot], at)
    return max(first.values())


def count_overlaps(members: Iterable[Replica]) -> int:
    """The passes that began before an earlier one on their object had ended."""
    spans: dict[Key, list[tuple[float, float]]] = collections.defaultdict(list)
    for member in members:
        for key, start, end in member.passes():
            spans[key].append((start, end))
    overlaps = 0
    for passes in spans.values():
        busy_until = -math.inf
        for start, end in sorted(passes):
            overlaps += start < busy_until
            busy_until = max(busy_until, end)
    return overlaps
