"""What is wanted for each key, in which lane and when."""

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
    after_unfinished,
    backoff_delay,
    retry_after,
)

K = TypeVar("K", bound=Hashable)

# A rank, a number that keeps equal ranks in order, and the node.
HeapEntry = tuple[float, int, Any]


@attrs.define(eq=False, weakref_slot=False)
class HeapNode:
    """Something that can be in a `Heap`, though in only one at a time."""

    heap_entry: HeapEntry | None = attrs.field(default=None, kw_only=True)


N = TypeVar("N", bound=HeapNode)


@attrs.define(eq=False, weakref_slot=False)
class Heap(Generic[N]):
    """A min-heap with lazy deletion. Nodes of equal rank come out in the order they went in."""

    _entries: list[HeapEntry] = attrs.Factory(list)
    _pushes: int = 0
    size: int = 0

    def push(self, rank: float, node: N) -> None:
        self._pushes += 1
        self.size += 1
        node.heap_entry = entry = (rank, self._pushes, node)
        heapq.heappush(self._entries, entry)

    def top(self) -> N:
        """The first node of a heap that is not empty."""
        entries = self._entries
        while (entry := entries[0]) is not entry[2].heap_entry:
            heapq.heappop(entries)
        node: N = entry[2]
        return node

    def pop(self) -> N:
        """Takes the first node out of a heap that is not empty."""
        entries = self._entries
        while (entry := heapq.heappop(entries)) is not entry[2].heap_entry:
            pass
        node: N = entry[2]
        node.heap_entry = None
        self.size -= 1
        if len(entries) > 2 * self.size:
            self._sweep()
        return node

    def rerank(self, rank: float, node: N) -> None:
        entries = self._entries
        if node.heap_entry is entries[0]:
            self._pushes += 1
            node.heap_entry = entry = (rank, self._pushes, node)
            heapq.heapreplace(entries, entry)
        else:
            self.remove(node)
            self.push(rank, node)

    def remove(self, node: N) -> None:
        assert node.heap_entry is not None
        node.heap_entry = None
        self.size -= 1
        if not self.size:
            self._entries.clear()
        elif len(self._entries) > 2 * self.size:
            self._sweep()

    def nodes(self) -> list[N]:
        """Every node, in no order."""
        return [entry[2] for entry in self._entries if entry is entry[2].heap_entry]

    def _sweep(self) -> None:
        self._entries = [entry for entry in self._entries if entry is entry[2].heap_entry]
        heapq.heapify(self._entries)


class State(enum.Enum):
    """Where a key is: new, on a timer, ready, running, or stopped by a terminal error."""

    NEW = enum.auto()
    TIMED = enum.auto()
    READY = enum.auto()
    RUNNING = enum.auto()
    TERMINAL = enum.auto()


class TriggerSource(enum.IntEnum):
    """Who asked for a run, which decides what the request may override."""

    ROUTINE = 0
    """A timer, a list or the key's own pass. It overrides nothing."""
    OTHER_PASS = 1
    """A write by another key's pass. It ends the wait after a terminal error."""
    OUTSIDE = 2
    """A change that none of our passes made. It also cuts a backoff short."""


class Priority(enum.IntEnum):
    """Orders the changes of one group. The lowest value goes first."""

    EDIT = 0
    """The object itself changed, or was enqueued by hand."""
    WOKEN = 1
    """Only a child changed, or something that it watches."""
    FAN_OUT = 2
    """As `WOKEN`, along with many other objects. It takes no seat."""


# A group with more changes than this, waiting or running, is in a burst and gets no seat.
MOST_CHANGES_FOR_A_SEAT = 4
# After so many edits in a row, a woken key has its turn.
MOST_EDITS_IN_A_ROW = 9
_WAKING_CAUSES = (Cause.CHILD, Cause.WATCH)

# Reading an enum's attribute is slow enough to show in a dispatch.
_EDIT, _WOKEN, _FAN_OUT = Priority
_NEW, _TIMED, _READY, _RUNNING, _TERMINAL = State
_ROUTINE, _OTHER_PASS, _OUTSIDE = TriggerSource
_CHANGE = Lane.CHANGE


@attrs.define(eq=False, weakref_slot=False)
class Changes:
    """The `CHANGE` lane of one group. It works like a `Heap` that lets edits out first."""

    edits: "Heap[QueuedKey[Any]]" = attrs.Factory(Heap)
    woken: "Heap[QueuedKey[Any]]" = attrs.Factory(Heap)
    size: int = 0
    running: int = 0
    running_edits: int = 0
    _edits_in_a_row: int = 0

    def may_take_seat(self) -> bool:
        """Edits are counted by themselves, so that a burst of wakes does not cost them the seat."""
        if waiting := self.edits.size:
            return waiting + self.running_edits <= MOST_CHANGES_FOR_A_SEAT
        is_few = self.size > 0 and self.size + self.running <= MOST_CHANGES_FOR_A_SEAT
        return is_few and self.woken.top().priority is _WOKEN

    def push(self, rank: float, item: "QueuedKey[Any]") -> None:
        self.size += 1
        (self.woken if item.priority else self.edits).push(rank, item)

    def remove(self, item: "QueuedKey[Any]") -> None:
        self.size -= 1
        (self.woken if item.priority else self.edits).remove(item)

    def pop(self) -> "QueuedKey[Any]":
        self.size -= 1
        if self.woken.size:
            if not self.edits.size or self._edits_in_a_row >= MOST_EDITS_IN_A_ROW:
                self._edits_in_a_row = 0
                return self.woken.pop()
            self._edits_in_a_row += 1
        return self.edits.pop()

    def top(self) -> "QueuedKey[Any]":
        """The key that has waited longest."""
        tops = (heap.top() for heap in (self.edits, self.woken) if heap.size)
        return min(tops, key=lambda item: item.sequence)

    def nodes(self) -> "list[QueuedKey[Any]]":
        return self.edits.nodes() + self.woken.nodes()


@attrs.define(eq=False, weakref_slot=False)
class Group(Generic[K]):
    """The keys that share a group name, with a heap of the ready ones for each lane."""

    name: str
    keys: int = attrs.field(default=0, init=False)
    """How many keys and running jobs refer to it. At zero it is dropped."""
    ready: "tuple[Changes, Heap[QueuedKey[K]], Heap[QueuedKey[K]]]" = attrs.field(
        factory=lambda: (Changes(), Heap(), Heap()), init=False
    )

    def changed(self, now: float) -> None:
        """Called when the group may have work to offer that it did not have before."""

    def emptied(self, now: float) -> None:
        """Called when the group's last key has gone, and the queue has dropped the group."""


@attrs.define(eq=False, weakref_slot=False)
class QueuedKey(HeapNode, Generic[K]):
    """One key in a queue. While it runs, the fields describe the next run, if one is `wanted`."""

    key: K
    group: Group[K]
    state: State = _NEW
    wanted: bool = False
    forgotten: bool = False
    failures: int = 0
    cause: Cause = attrs.field(init=False)
    lane: Lane = attrs.field(init=False)
    due: float = attrs.field(init=False)
    trigger: TriggerSource = attrs.field(init=False)
    priority: Priority = attrs.field(init=False)
    sequence: int = attrs.field(init=False)
    """Its order among the ready keys of its lane, or 0 for the back."""
    sequence_kept: int = attrs.field(init=False)
    """How many requeues in a row have kept that number."""
    unfinished: int = attrs.field(init=False)
    burst_began: float | None = attrs.field(init=False)
    """When the first of the changes that are being debounced came."""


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
    sequence: int
    due: float
    held_group: Group[K]
    key_queue: object
    priority: Priority
    is_urgent: bool
    """It is a change, and not part of a burst. Others leave the event loop to it."""


@attrs.define(eq=False)
class KeyQueue(Generic[K]):
    """Holds each key once, with its timer and backoff, like client-go's rate-limiting workqueue.

    It merges the requests for a key, and moves a key that keeps failing or requeuing to a lower
    lane. Keys that are due go into their group's lanes. Its owner chooses between groups and lanes.
    """

    new_group: Callable[[str], Group[K]]
    policy: LanePolicy
    backoff: Backoff
    debounce: Debounce | None
    rng: random.Random
    items: dict[K, QueuedKey[K]] = attrs.field(factory=dict, init=False)
    groups: dict[str, Group[K]] = attrs.field(factory=dict, init=False)
    timers: Heap[QueuedKey[K]] = attrs.field(factory=Heap, init=False)
    readied: int = attrs.field(default=0, init=False)
    """How many times a key has become due."""
    _last_sequence: int = attrs.field(default=0, init=False)

    def add(
        self,
        key: K,
        cause: Cause,
        lane: Lane,
        group: str | None,
        after: float,
        now: float,
        is_fan_out: bool = False,
    ) -> None:
        """Asks for a run. A request in the `CHANGE` lane is a change from outside."""
        trigger = _OUTSIDE if lane is _CHANGE else _ROUTINE
        priority = _FAN_OUT if is_fan_out else _WOKEN if cause in _WAKING_CAUSES else _EDIT
        item = self._item(key, group, now)
        self._request(item, cause, lane, priority, now + after, trigger, 0, now)

    def add_echo(
        self,
        key: K,
        cause: Cause,
        origin: ActiveJob[K],
        group: str | None,
        now: float,
        is_fan_out: bool = False,
    ) -> None:
        """Asks for a run because of something that `origin`, a job of any queue, wrote."""
        lane, delay, passes = after_unfinished(self.policy, origin.lane, origin.unfinished, 0.0)
        trigger = _ROUTINE if origin.key_queue is self and origin.key == key else _OTHER_PASS
        # The passes that an edit needs to finish go first, as it did.
        priority = _FAN_OUT if is_fan_out else origin.priority
        if trigger is _OTHER_PASS and cause in _WAKING_CAUSES:
            priority = max(priority, _WOKEN)
        item = self._item(key, group, now)
        self._request(item, cause, lane, priority, now + delay, trigger, passes, now)

    def add_requeue(
        self, key: K, lane: Lane, origin: ActiveJob[K], after: float, group: str | None, now: float
    ) -> None:
        """Requeues a key for the job of another, and carries on that job's `unfinished` count."""
        lane, delay, passes = after_unfinished(self.policy, lane, origin.unfinished, after)
        item = self._item(key, group, now)
        self._request(item, Cause.REQUEUE, lane, _WOKEN, now + delay, _ROUTINE, passes, now)

    def end_wait(self, key: K, now: float) -> None:
        """Makes a waiting key due now, even in a backoff."""
        self._remove(item := self.items[key])
        item.due = now
        self._push(item, now)

    def forget(self, key: K, now: float) -> None:
        """Drops all that is wanted for a key. If it is running, its outcome is dropped too."""
        item = self.items.get(key)
        if item is None:
            return
        if item.state is _RUNNING:
            item.wanted, item.forgotten = False, True
            return
        self._remove(item)
        del self.items[key]
        self.leave(item.group, now)

    def regroup(self, key: K, group: str, now: float) -> None:
        """Moves what is wanted for a key, if anything, to another group."""
        if key in self.items:
            self._item(key, group, now)

    def next_due(self) -> float:
        return self.timers.top().due if self.timers.size else math.inf

    def release_due(self, now: float) -> list[QueuedKey[K]]:
        """Makes the keys whose timers have run out ready, and returns them."""
        timers, released = self.timers, []
        while timers.size and timers.top().due <= now:
            released.append(item := timers.pop())
            self._push(item, now)
        return released

    def start(self, group: Group[K], lane: Lane) -> ActiveJob[K]:
        """Starts the first ready key in one of a group's lanes."""
        changes = group.ready[0]
        is_urgent = lane is _CHANGE and changes.may_take_seat()
        item: QueuedKey[K] = group.ready[lane].pop()
        item.state, item.wanted = _RUNNING, False
        # The job holds the group, even if the key moves to another meanwhile.
        group.keys += 1
        if lane is _CHANGE:
            changes.running += 1
            changes.running_edits += not item.priority
        return ActiveJob(
            item.key,
            item.cause,
            lane,
            group.name,
            item.failures,
            item.unfinished,
            item.sequence,
            item.due,
            group,
            self,
            item.priority,
            is_urgent,
        )

    def finish(self, job: ActiveJob[K], outcome: Outcome, now: float) -> None:
        """Ends a job, and queues the key again if its outcome or a request meanwhile asks so."""
        item = self.items[job.key]
        item.failures = 0
        if item.forgotten:
            item.forgotten, outcome = False, None
        if outcome is not None:
            self._follow_up(item, job, outcome, now)

        if item.wanted:
            self._push(item, now)
        elif isinstance(outcome, TerminalError):
            item.state = _TERMINAL
        else:
            del self.items[job.key]
            if item.group is job.held_group:
                item.group.keys -= 1  # The job still holds it.
            else:
                self.leave(item.group, now)
        if job.lane is _CHANGE:
            changes = job.held_group.ready[0]
            changes.running -= 1
            changes.running_edits -= not job.priority
        self.leave(job.held_group, now)

    def has_changed(self, key: K, now: float) -> bool:
        """Whether an outside change has come for this key's next run, and is not just planned."""
        item = self.items[key]
        if not (item.wanted and item.trigger is _OUTSIDE):
            return False
        return item.due <= now or item.burst_began is not None

    def seconds_until(self, key: K, now: float) -> float | None:
        item = self.items.get(key)
        return max(0.0, item.due - now) if item and item.wanted else None

    def is_settled(self) -> bool:
        """Whether every key that is left only polls, or waits after a failure."""
        return all(self._is_at_rest(item) for item in self.items.values())

    def _is_at_rest(self, item: QueuedKey[K]) -> bool:
        if item.state is _TERMINAL:
            return True
        if item.state is _RUNNING and item.wanted:
            return False
        keeps_failing = item.failures >= self.policy.background_after_failures
        return keeps_failing or item.cause in (Cause.POLL, Cause.RESYNC)

    def _follow_up(
        self, item: QueuedKey[K], job: ActiveJob[K], outcome: Requeue | Poll | Exception, now: float
    ) -> None:
        if isinstance(outcome, Poll):
            due = now + outcome.after * self.rng.uniform(1, 1 + outcome.jitter)
            self._merge(item, Cause.POLL, Lane.BACKGROUND, _EDIT, due, _ROUTINE, 0, now)
        elif isinstance(outcome, Requeue):
            asked = outcome.after
            lane, delay, passes = after_unfinished(self.policy, job.lane, job.unfinished, asked)
            self._merge(item, Cause.REQUEUE, lane, job.priority, now + delay, _ROUTINE, passes, now)
            # A requeued key keeps its turn, but not for ever, or one that never finishes would
            # block its lane. That has its own count, because each outside change resets `passes`.
            item.sequence_kept += 1
            kept = max(passes, item.sequence_kept)
            if item.lane is job.lane and kept < self.policy.catch_up_after_passes:
                item.sequence = job.sequence
        elif isinstance(outcome, TerminalError):
            item.wanted = item.wanted and item.trigger >= _OTHER_PASS
        elif not self.has_changed(job.key, now):
            item.failures = job.failures + 1
            keeps_failing = item.failures >= self.policy.background_after_failures
            lane = Lane.BACKGROUND if keeps_failing else max(job.lane, Lane.CATCH_UP)
            due = now + backoff_delay(self.backoff, item.failures, self.rng)
            if asked := retry_after(outcome):
                due = max(due, now + asked * self.rng.uniform(1, 1.1))
            # A change that was asked for later cuts the backoff short, but never lengthens it.
            if not (item.wanted and item.trigger is _OUTSIDE and item.due <= due):
                item.wanted = False
                self._merge(item, Cause.RETRY, lane, _EDIT, due, _ROUTINE, job.unfinished, now)

    def _request(
        self,
        item: QueuedKey[K],
        cause: Cause,
        lane: Lane,
        priority: Priority,
        due: float,
        trigger: TriggerSource,
        unfinished: int,
        now: float,
    ) -> None:
        """Takes in a request for a run, unless a backoff or a terminal error overrules it."""
        state = item.state
        if state is not _RUNNING:
            if trigger is _OUTSIDE:
                item.failures = 0
            elif item.failures or (state is _TERMINAL and trigger is _ROUTINE):
                return
        stays_put = state is _RUNNING or (state is _READY and not _goes_ahead(lane, priority, item))
        if state is not _NEW and not stays_put:
            self._remove(item)
        self._merge(item, cause, lane, priority, due, trigger, unfinished, now)
        if not stays_put:
            self._push(item, now)

    def _merge(
        self,
        item: QueuedKey[K],
        cause: Cause,
        lane: Lane,
        priority: Priority,
        due: float,
        trigger: TriggerSource,
        unfinished: int,
        now: float,
    ) -> None:
        """A second request can only raise the lane, or bring the run forward."""
        if not item.wanted:
            item.wanted = True
            item.cause, item.lane, item.due, item.trigger = cause, lane, due, trigger
            item.unfinished, item.sequence, item.burst_began = unfinished, 0, None
            item.priority = priority
            if trigger is _OUTSIDE and self.debounce and due <= now:
                self._debounce(item, self.debounce, now)
            return

        if _outranks(cause, lane, trigger, item):
            item.cause = cause
        if _goes_ahead(lane, priority, item):
            if lane is not item.lane or priority is _EDIT:
                item.sequence = 0
            item.lane, item.priority = lane, priority
        item.trigger = max(item.trigger, trigger)
        item.unfinished = 0 if item.trigger is _OUTSIDE else max(item.unfinished, unfinished)
        if trigger is _OUTSIDE and self.debounce and due <= now and item.state is not _READY:
            self._debounce(item, self.debounce, now)
        elif item.burst_began is None:
            item.due = min(item.due, due)

    @staticmethod
    def _debounce(item: QueuedKey[K], debounce: Debounce, now: float) -> None:
        if item.burst_began is None:
            item.burst_began = now
        item.due = min(now + debounce.quiet, item.burst_began + debounce.longest)

    def _push(self, item: QueuedKey[K], now: float) -> None:
        """Puts a key on the timers or, if it is due, in its group's lane."""
        if item.due > now:
            item.state = _TIMED
            self.timers.push(item.due, item)
            return
        if not item.sequence:
            item.sequence = self._last_sequence = self._last_sequence + 1
            item.sequence_kept = 0
        if item.state is not _READY:
            item.state = _READY
            self.readied += 1
        item.group.ready[item.lane].push(item.sequence, item)
        item.group.changed(now)

    def _remove(self, item: QueuedKey[K]) -> None:
        if item.state is _READY:
            item.group.ready[item.lane].remove(item)
        elif item.state is _TIMED:
            self.timers.remove(item)

    def _item(self, key: K, group: str | None, now: float) -> QueuedKey[K]:
        """Finds or makes a key's record, and moves it to `group` if that is given."""
        item = self.items.get(key)
        if item is None:
            item = self.items[key] = QueuedKey(key, self._join(group or ""))
        elif group is not None and group != item.group.name:
            was_ready, old = item.state is _READY, item.group
            if was_ready:
                self._remove(item)
            item.group = self._join(group)
            if was_ready:
                self._push(item, now)
            self.leave(old, now)
        return item

    def _join(self, name: str) -> Group[K]:
        group = self.groups.get(name)
        if group is None:
            group = self.groups[name] = self.new_group(name)
        group.keys += 1
        return group

    def leave(self, group: Group[K], now: float) -> None:
        """Drops one reference to a group, and with the last one the group."""
        group.keys -= 1
        if group.keys:
            group.changed(now)
        else:
            del self.groups[group.name]
            group.emptied(now)


def _outranks(cause: Cause, lane: Lane, trigger: TriggerSource, item: QueuedKey[K]) -> bool:
    """Whether a new request says more about the next run than what was known."""
    if cause is Cause.DELETE or item.cause in (Cause.POLL, Cause.RESYNC):
        return cause is not Cause.RESYNC
    return trigger > item.trigger or (trigger == item.trigger and lane < item.lane)


def _goes_ahead(lane: Lane, priority: Priority, item: QueuedKey[K]) -> bool:
    """Whether a new request moves a key forward."""
    return lane < item.lane or (lane is _CHANGE and priority < item.priority)
