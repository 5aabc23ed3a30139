"""The passes of one operator process, timed by the driver's clock."""

import collections
import itertools
from collections.abc import Iterable

from reconcilekit import Key


class PassLog:
    """The start and end of each pass that one operator process has reported."""

    def __init__(self) -> None:
        self.starts: dict[Key, list[float]] = collections.defaultdict(list)
        self.ends: dict[Key, list[float]] = collections.defaultdict(list)
        self.lanes: set[str] = set()
        self.running = 0
        self.most_at_once = 0

    def record(self, now: float, *, event: str, namespace: str, name: str, lane: str) -> None:
        self.lanes.add(lane)
        {"start": self.starts, "end": self.ends}[event][Key(namespace, name)].append(now)
        self.running += 1 if event == "start" else -1
        self.most_at_once = max(self.most_at_once, self.running)

    def short_of(self, passes: int, keys: Iterable[Key]) -> list[Key]:
        return [key for key in keys if len(self.ends[key]) < passes]

    def count_unstarted(self, keys: Iterable[Key]) -> int:
        return sum(not self.starts[key] for key in keys)

    def count_idle_since(self, moment: float, keys: Iterable[Key]) -> int:
        return sum(
            len(self.starts[key]) == len(self.ends[key]) > 0 and self.ends[key][-1] < moment
            for key in keys
        )

    def drain_seconds(self, keys: list[Key]) -> float:
        """From the first pass over any of `keys` until each has had one."""
        return max(self.ends[key][0] for key in keys) - min(self.starts[key][0] for key in keys)

    def worker_seconds(self, keys: Iterable[Key], since: float, until: float) -> float:
        """Of a pass that crosses either moment, only the part between them counts."""
        return sum(
            max(0.0, min(end, until) - max(start, since))
            for key in keys
            for start, end in itertools.zip_longest(
                self.starts[key], self.ends[key], fillvalue=until
            )
        )

    def passes_a_second(self, keys: Iterable[Key], since: float, until: float) -> float:
        return sum(since <= end < until for key in keys for end in self.ends[key]) / (until - since)
