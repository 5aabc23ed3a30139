"""What is wanted for each key, in which lane and when.

A `KeyQueue` merges causes, runs the timers and wears urgency off. It sorts keys that are ready into
their group's lanes, and leaves the choice between groups and lanes to its owner.
"""

import enum
import heapq
import math
import random
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import attrs

from reconcilekit.scheduling.policy import (
    Backoff,
    Cause,
    Debounce,
    Lane,
    LanePolicy,
    Outcome,
    Poll,
    Requeue,
    TerminalError,
    backoff_delay,
    lane_after_failures,
    lane_after_unfinished,
    unfinished_delay,
)

# A rank, a number that keeps equal ranks in order, and the member.
Slot = tuple[float, int, Any]


class Member:
    """Is in at most one heap at a time."""

    __slots__ = ("slot",)

    slot: Slot | None


M = TypeVar("M", bound=Member)


class Heap(Generic[M]):
    """Lowest rank first, then first come. A slot that its member has left is swept up later."""

    __slots__ = ("_pushes", "_slots", "size")

    def __init__(self) -> None:
        self._slots: list[Slot] = []
        self._pushes = 0
        self.size = 0

    def push(self, rank: float, member: M) -> None:
        self._pushes += 1
        self.size += 1
        member.slot = slot = (rank, self._pushes, member)
        heapq.heappush(self._slots, slot)

    def top(self) -> M:
        """The first member of a heap that is not empty."""
        slots = self._slots
        while (slot := slots[0]) is not slot[2].slot:
            heapq.heappop(slots)
        member: M = slot[2]
        return member

    def pop(self) -> M:
        """Takes the first member out of a heap that is not empty."""
        slots = self._slots
        while (slot := heapq.heappop(slots)) is not slot[2].slot:
            pass
        member: M = slot[2]
        member.slot = None
        self.size -= 1
        if len(slots) > 2 * self.size:
            self._sweep()
        return member

    def rerank(self, rank: float, member: M) -> None:
        slots = self._slots
        if member.slot is slots[0]:
            self._pushes += 1
            member.slot = slot = (rank, self._pushes, member)
            heapq.heapreplace(slots, slot)
        else:
            self.remove(member)
            self.push(rank, member)

    def remove(self, member: M) -> None:
        assert member.slot is not None
        member.slot = None
        self.size -= 1
        if not self.size:
            self._slots.clear()
        elif len(self._slots) > 2 * self.size:
            self._sweep()

    def members(self) -> list[M]:
        """Every member, in no order."""
        return [slot[2] for slot in self._slots if slot is slot[2].slot]

    def _sweep(self) -> None:
        self._slots = [slot for slot in self._slots if slot is slot[2].slot]
        heapq.heapify(self._slots)


K = TypeVar("K", bound=Hashable)


class State(enum.Enum):
    NEW = enum.auto()
    TIMED = enum.auto()
    READY = enum.auto()
    RUNNING = enum.auto()
    HALTED = enum.auto()


# Reading an enum's attribute is slow enough to show in a dispatch.
_NEW, _TIMED, _READY, _RUNNING, _HALTED = State
_CHANGE = Lane.CHANGE

# How much a request may override. Only an outside change cuts a backoff short; after a terminal
# error, the write of some other pass counts as well.
_ROUTINE, _OTHER_PASS, _OUTSIDE = range(3)


class Group(Generic[K]):
    """The keys of one tenant or batch."""

    __slots__ = ("keys", "name", "ready", "running_changes")

    def __init__(self, name: str) -> None:
        self.name = name
        self.keys = 0
        self.running_changes = 0
        self.ready: tuple[Heap[Item[K]], ...] = (Heap(), Heap(), Heap())

    def changed(self, now: float) -> None:
        """Called when the group may have work to offer that it did not have before."""

    def emptied(self) -> None:
        """Called when the group's last key has gone, and the key_queue has dropped the group."""


class Item(Member, Generic[K]):
    """One key. While it runs, the fields describe the next pass, if one is `wanted`."""

    __slots__ = (
        "burst_began",
        "cause",
        "due",
        "failures",
        "force",
        "forgotten",
        "group",
        "key",
        "lane",
        "place",
        "place_kept",
        "state",
        "unfinished",
        "wanted",
    )

    cause: Cause
    lane: Lane
    due: float
    force: int
    place: int
    place_kept: int
    unfinished: int
    burst_began: float | None

    def __init__(self, key: K, group: Group[K]) -> None:
        self.key = key
        self.group = group
        self.slot = None
        self.state = _NEW
        self.wanted = False
        self.forgotten = False
        self.failures = 0


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class Job(Generic[K]):
    """One run of one key."""

    key: K
    cause: Cause
    lane: Lane
    group: str
    failures: int
    """How many runs in a row failed before this one."""


@attrs.define(eq=False, repr=False, on_setattr=attrs.setters.NO_OP)
class ActiveJob(Job[K]):
    """A job with what its queue needs to follow it up. Users see only the `Job`."""

    unfinished: int
    """How many runs in a row have requeued, or woken themselves by their writes."""
    place: int
    due: float
    held_group: Group[K]
    key_queue: object


@attrs.define(eq=False)
class KeyQueue(Generic[K]):
    new_group: Callable[[str], Group[K]]
    policy: LanePolicy
    backoff: Backoff
    debounce: Debounce | None
    rng: random.Random
    items: dict[K, Item[K]] = attrs.field(factory=dict, init=False)
    groups: dict[str, Group[K]] = attrs.field(factory=dict, init=False)
    timers: Heap[Item[K]] = attrs.field(factory=Heap, init=False)
    readied: int = attrs.field(default=0, init=False)
    """How many times a key has become due."""
    _places: int = attrs.field(default=0, init=False)

    def add(
        self, key: K, cause: Cause, lane: Lane, group: str | None, after: float, now: float
    ) -> None:
        """Asks for a run. A request in the `CHANGE` lane is a change from outside."""
        force = _OUTSIDE if lane is _CHANGE else _ROUTINE
        self._request(self._item(key, group, now), cause, lane, now + after, force, 0, now)

    def add_echo(
        self, key: K, cause: Cause, origin: ActiveJob[K], group: str | None, now: float
    ) -> None:
        """Asks for a run because of something that `origin`, of any key_queue, wrote."""
        passes = origin.unfinished + 1
        lane = lane_after_unfinished(self.policy, origin.lane, passes)
        delay = unfinished_delay(self.policy, passes)
        force = _ROUTINE if origin.key_queue is self and origin.key == key else _OTHER_PASS
        self._request(self._item(key, group, now), cause, lane, now + delay, force, passes, now)

    def add_requeue(
        self, key: K, lane: Lane, origin: ActiveJob[K], after: float, group: str | None, now: float
    ) -> None:
        """`origin` asks for another key's run, which goes on with its count of unfinished ones."""
        passes = origin.unfinished + 1
        lane = lane_after_unfinished(self.policy, lane, passes)
        due = now + unfinished_delay(self.policy, passes, asked=after)
        self._request(self._item(key, group, now), Cause.REQUEUE, lane, due, _ROUTINE, passes, now)

    def end_wait(self, key: K, now: float) -> None:
        """Makes a waiting key due now, even in a backoff."""
        self._unfile(item := self.items[key])
        item.due = now
        self._file(item, now)

    def forget(self, key: K, now: float) -> None:
        """Drops all that is wanted for a key. If it is running, its outcome is dropped too."""
        item = self.items.get(key)
        if item is None:
            return
        if item.state is _RUNNING:
            item.wanted, item.forgotten = False, True
            return
        self._unfile(item)
        del self.items[key]
        self.leave(item.group, now)

    def regroup(self, key: K, group: str, now: float) -> None:
        """Moves what is wanted for a key, if anything, to another group."""
        if key in self.items:
            self._item(key, group, now)

    def next_due(self) -> float:
        return self.timers.top().due if self.timers.size else math.inf

    def release_due(self, now: float) -> None:
        timers = self.timers
        while timers.size and timers.top().due <= now:
            self._file(timers.pop(), now)

    def start(self, group: Group[K], lane: Lane) -> ActiveJob[K]:
        """Starts the first ready key in one of a group's lanes."""
        item = group.ready[lane].pop()
        item.state, item.wanted = _RUNNING, False
        # The job holds the group, even if the key moves to another meanwhile.
        group.keys += 1
        if lane is _CHANGE:
            group.running_changes += 1
        return ActiveJob(
            item.key,
            item.cause,
            lane,
            group.name,
            item.failures,
            item.unfinished,
            item.place,
            item.due,
            group,
            self,
        )

    def finish(self, job: ActiveJob[K], outcome: Outcome, now: float) -> None:
        item = self.items[job.key]
        item.failures = 0
        if item.forgotten:
            item.forgotten, outcome = False, None
        if outcome is not None:
            self._follow_up(item, job, outcome, now)

        if item.wanted:
            self._file(item, now)
        elif isinstance(outcome, TerminalError):
            item.state = _HALTED
        else:
            del self.items[job.key]
            if item.group is job.held_group:
                item.group.keys -= 1
            else:
                self.leave(item.group, now)
        if job.lane is _CHANGE:
            job.held_group.running_changes -= 1
        self.leave(job.held_group, now)

    def has_changed(self, key: K, now: float) -> bool:
        """Whether an outside change has come for this key's next run, and is not just planned."""
        item = self.items[key]
        if not (item.wanted and item.force == _OUTSIDE):
            return False
        return item.due <= now or item.burst_began is not None

    def seconds_until(self, key: K, now: float) -> float | None:
        item = self.items.get(key)
        return max(0.0, item.due - now) if item and item.wanted else None

    def is_settled(self) -> bool:
        """Whether every key that is left only polls, or waits after a failure."""
        return all(self._is_at_rest(item) for item in self.items.values())

    def _is_at_rest(self, item: Item[K]) -> bool:
        if item.state is _HALTED:
            return True
        if item.state is _RUNNING and item.wanted:
            return False
        keeps_failing = item.failures >= self.policy.background_after_failures
        return keeps_failing or item.cause in (Cause.POLL, Cause.RESYNC)

    def _follow_up(
        self, item: Item[K], job: ActiveJob[K], outcome: Requeue | Poll | Exception, now: float
    ) -> None:
        if isinstance(outcome, Poll):
            due = now + outcome.after * self.rng.uniform(1, 1.1)
            self._merge(item, Cause.POLL, Lane.BACKGROUND, due, _ROUTINE, 0, now)
        elif isinstance(outcome, Requeue):
            passes = job.unfinished + 1
            lane = lane_after_unfinished(self.policy, job.lane, passes)
            due = now + unfinished_delay(self.policy, passes, asked=outcome.after)
            self._merge(item, Cause.REQUEUE, lane, due, _ROUTINE, passes, now)
            # Not for ever: a key that never finishes would keep the head of its lane. That has a
            # count of its own, because each outside change resets `passes`.
            item.place_kept += 1
            kept = max(passes, item.place_kept)
            if item.lane is job.lane and kept < self.policy.catch_up_after_passes:
                item.place = job.place
        elif isinstance(outcome, TerminalError):
            item.wanted = item.wanted and item.force >= _OTHER_PASS
        elif not self.has_changed(job.key, now):
            item.failures = job.failures + 1
            lane = lane_after_failures(self.policy, job.lane, item.failures)
            due = now + backoff_delay(self.backoff, item.failures, self.rng)
            # A change that was asked for later cuts the backoff short, but never lengthens it.
            if not (item.wanted and item.force == _OUTSIDE and item.due <= due):
                item.wanted = False
                self._merge(item, Cause.RETRY, lane, due, _ROUTINE, job.unfinished, now)

    def _request(
        self,
        item: Item[K],
        cause: Cause,
        lane: Lane,
        due: float,
        force: int,
        unfinished: int,
        now: float,
    ) -> None:
        state = item.state
        if state is _RUNNING:
            self._merge(item, cause, lane, due, force, unfinished, now)
            return
        if force == _OUTSIDE:
            item.failures = 0
        elif item.failures or (state is _HALTED and force == _ROUTINE):
            return
        if state is _READY and lane >= item.lane:
            self._merge(item, cause, lane, due, force, unfinished, now)
            return
        if state is not _NEW:
            self._unfile(item)
        self._merge(item, cause, lane, due, force, unfinished, now)
        self._file(item, now)

    def _merge(
        self,
        item: Item[K],
        cause: Cause,
        lane: Lane,
        due: float,
        force: int,
        unfinished: int,
        now: float,
    ) -> None:
        """A second request can only raise the lane, or bring the run forward."""
        if not item.wanted:
            item.wanted = True
            item.cause, item.lane, item.due, item.force = cause, lane, due, force
            item.unfinished, item.place, item.burst_began = unfinished, 0, None
            if force == _OUTSIDE and self.debounce and due <= now:
                self._debounce(item, self.debounce, now)
            return

        if _outranks(cause, lane, force, item):
            item.cause = cause
        if lane < item.lane:
            item.lane, item.place = lane, 0
        item.force = max(item.force, force)
        item.unfinished = 0 if item.force == _OUTSIDE else max(item.unfinished, unfinished)
        if force == _OUTSIDE and self.debounce and due <= now and item.state is not _READY:
            self._debounce(item, self.debounce, now)
        elif item.burst_began is None:
            item.due = min(item.due, due)

    @staticmethod
    def _debounce(item: Item[K], debounce: Debounce, now: float) -> None:
        if item.burst_began is None:
            item.burst_began = now
        item.due = min(now + debounce.quiet, item.burst_began + debounce.longest)

    def _file(self, item: Item[K], now: float) -> None:
        if item.due > now:
            item.state = _TIMED
            self.timers.push(item.due, item)
            return
        if not item.place:
            item.place = self._places = self._places + 1
            item.place_kept = 0
        if item.state is not _READY:
            item.state = _READY
            self.readied += 1
        item.group.ready[item.lane].push(item.place, item)
        item.group.changed(now)

    def _unfile(self, item: Item[K]) -> None:
        if item.state is _READY:
            item.group.ready[item.lane].remove(item)
        elif item.state is _TIMED:
            self.timers.remove(item)

    def _item(self, key: K, group: str | None, now: float) -> Item[K]:
        item = self.items.get(key)
        if item is None:
            item = self.items[key] = Item(key, self._join(group or ""))
        elif group is not None and group != item.group.name:
            was_ready, old = item.state is _READY, item.group
            if was_ready:
                self._unfile(item)
            item.group = self._join(group)
            if was_ready:
                self._file(item, now)
            self.leave(old, now)
        return item

    def _join(self, name: str) -> Group[K]:
        group = self.groups.get(name)
        if group is None:
            group = self.groups[name] = self.new_group(name)
        group.keys += 1
        return group

    def leave(self, group: Group[K], now: float) -> None:
        group.keys -= 1
        if group.keys:
            group.changed(now)
        else:
            del self.groups[group.name]
            group.emptied()


def _outranks(cause: Cause, lane: Lane, force: int, item: Item[K]) -> bool:
    """Whether a new request says more about the next run than what was known."""
    if cause is Cause.DELETE or item.cause in (Cause.POLL, Cause.RESYNC):
        return cause is not Cause.RESYNC
    return force > item.force or (force == item.force and lane < item.lane)
