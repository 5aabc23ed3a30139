"""Reads a queue's state, for people and for metrics. It keeps nothing, so nothing can drift."""

from collections.abc import Callable, Hashable
from typing import Any, Literal

import attrs

from reconcilekit.scheduling.key_queue import Group, KeyQueue, Priority, QueuedKey, State
from reconcilekit.scheduling.policy import Cause, Lane
from reconcilekit.scheduling.priority_queue import Arbiter

_LANES = tuple(Lane)


@attrs.define
class Backlog:
    """The keys of one group that are due. Both lists are by lane."""

    waiting: list[int] = attrs.Factory(lambda: [0] * len(_LANES))
    longest_wait: list[float] = attrs.Factory(lambda: [0.0] * len(_LANES))
    limit: str | None = None
    """The quota that holds them back, if one does."""


@attrs.frozen(kw_only=True)
class KeyStatus:
    """Where one key stands in its queue, and what it waits for."""

    state: Literal["running", "queued", "held", "backing off", "halted", "polling", "waiting"]
    cause: Cause
    lane: Lane
    group: str
    failures: int
    due_in: float
    """Negative once it is due."""
    limit: str | None = None
    ahead_in_group: int = 0
    ahead_in_other_groups: int = 0
    """Keys in more urgent lanes. Those in its own lane only share the workers with its group."""
    rival_groups: int = 0


@attrs.frozen
class QueueStats:
    """A read-only view of one queue."""

    key_queue: KeyQueue[Any]
    arbiter: Arbiter
    name_of: Callable[[Group[Any]], str] = lambda group: group.name
    """The name that a group's quota goes by."""

    def backlogs(self) -> dict[str, Backlog]:
        now = self.arbiter.clock()
        found: dict[str, Backlog] = {}
        for group in self.key_queue.groups.values():
            for lane in _LANES:
                if (ready := group.ready[lane]).size:
                    backlog = found.setdefault(self.name_of(group), Backlog())
                    backlog.waiting[lane] += ready.size
                    wait = max(backlog.longest_wait[lane], now - ready.top().due)
                    backlog.longest_wait[lane] = wait
                    backlog.limit = backlog.limit or self._limit_on(group, lane, now)
        return found

    def status_of(self, key: Hashable) -> KeyStatus | None:
        now = self.arbiter.clock()
        item = self.key_queue.items.get(key)
        if item is None:
            return None
        status = KeyStatus(
            state="running",
            cause=item.cause,
            lane=item.lane,
            group=self.name_of(item.group),
            failures=item.failures,
            due_in=item.due - now,
        )
        if item.state is State.TERMINAL:
            return attrs.evolve(status, state="halted")
        if item.state is State.TIMED:
            if item.failures:
                return attrs.evolve(status, state="backing off")
            return attrs.evolve(status, state="polling" if item.cause is Cause.POLL else "waiting")
        if item.state is State.RUNNING:
            return status
        own, lane = item.group, item.lane
        others = [group for group in self.key_queue.groups.values() if group is not own]
        earlier = sum(_place(other) < _place(item) for other in own.ready[lane].nodes())
        limit = self._limit_on(own, lane, now)
        return attrs.evolve(
            status,
            state="held" if limit else "queued",
            limit=limit,
            ahead_in_group=earlier + _more_urgent(own, lane),
            ahead_in_other_groups=sum(_more_urgent(group, lane) for group in others),
            rival_groups=sum(group.ready[lane].size > 0 for group in others),
        )

    def _limit_on(self, group: Group[Any], lane: Lane, now: float) -> str | None:
        may_take_seat = lane is Lane.CHANGE and group.ready[0].may_take_seat()
        return self.arbiter.limit_on(self.name_of(group), now, may_take_seat=may_take_seat)


def _more_urgent(group: Group[Any], lane: Lane) -> int:
    return sum(ready.size for ready in group.ready[:lane])


def _place(item: QueuedKey[Any]) -> tuple[bool, int]:
    return item.lane is Lane.CHANGE and item.priority is not Priority.EDIT, item.sequence
