"""The batch calls of one operator process, timed by the driver's clock."""

import collections
import math
from collections.abc import Iterable, Mapping

import attrs


@attrs.define
class Call:
    """One batch call: the Services that were due in it, and when it ended."""

    due: frozenset[str]
    end: float = math.inf


class CallLog:
    """The batch calls that one operator process has reported."""

    def __init__(self) -> None:
        self.by_balancer: dict[str, list[Call]] = collections.defaultdict(list)
        self.rules: dict[str, Mapping[str, list[int]]] = collections.defaultdict(dict)
        """What the cloud holds: for each balancer, the ports of each Service."""
        self.served: set[str] = set()
        """The Services that were due in a call that has ended."""
        self.running = 0
        self.most_at_once = 0
        self._last_report = -math.inf

    def record(
        self,
        now: float,
        *,
        event: str,
        balancer: str,
        due: Iterable[str] = (),
        rules: Mapping[str, list[int]] | None = None,
    ) -> None:
        calls = self.by_balancer[balancer]
        if event == "start":
            calls.append(Call(frozenset(due)))
        else:
            calls[-1].end = now
            self.served |= calls[-1].due
            self.rules[balancer] = rules or {}
        self.running += 1 if event == "start" else -1
        self.most_at_once = max(self.most_at_once, self.running)
        self._last_report = now

    def is_quiet_since(self, moment: float) -> bool:
        return not self.running and self._last_report < moment

    def count_waited(self, balancer: str, name: str, *, created_at: float, done_at: float) -> int:
        """The calls that ended while a Service waited, including one that was under way."""
        calls = self.by_balancer[balancer]
        # The watch may be read before the report of the call that served it.
        until = max(done_at, next(call.end for call in calls if name in call.due))
        return sum(created_at < call.end <= until for call in calls)
