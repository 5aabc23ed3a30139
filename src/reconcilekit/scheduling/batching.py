"""Gathers keys that share a batch into calls. Each key keeps its own lane, timer and backoff."""

import contextlib
import itertools
import math
import random
from collections.abc import Iterator, Mapping
from typing import Any, Generic

import attrs

from reconcilekit.scheduling.key_queue import ActiveJob, Group, K, KeyQueue, State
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
    retry_after,
)
from reconcilekit.scheduling.priority_queue import PriorityQueue
from reconcilekit.scheduling.shares import LaneShares
from reconcilekit.scheduling.stats import QueueStats

# The number of the retry group for the keys that no failed call has made suspect.
_TRUSTED = 0


@attrs.frozen(eq=False)
class Call(Generic[K]):
    """One call of a batch reconciler: a job for each key in it, and the batch's own job."""

    batch: str
    jobs: Mapping[K, ActiveJob[tuple[str, K]]]
    """The most urgent comes first."""
    turn: ActiveJob[str]


@attrs.define(eq=False)
class _Batch:
    """One batch's retry groups, and the backoff of its failed calls."""

    name: str
    lanes: LaneShares
    groups: list["_RetryGroup"] = attrs.Factory(list)
    failed_calls: int = 0
    suspects_wait_until: float = -math.inf
    on_time: set[Any] = attrs.Factory(set)
    """The keys that poll without jitter. Their call does not wait for the window."""


@attrs.define(eq=False, weakref_slot=False)
class _RetryGroup(Group[Any]):
    """Keys that may share a call: the trusted keys of a batch, or half of a failed call."""

    batch: _Batch
    is_suspect: bool
    batcher: "Batcher[Any]"
    may_rejoin: list[Any] = attrs.Factory(list)
    """The suspects put here that have not yet been retried together with all the others."""

    def changed(self, now: float) -> None:
        self.batcher.ask_for_call(self, now, gather=True)

    def emptied(self, now: float) -> None:
        self.batch.groups.remove(self)
        if not self.batch.groups:
            del self.batcher.batches[self.batch.name]


class _SharedJitter(random.Random):
    """A random source that is drawn once for a call, so its keys poll or retry together."""

    drawn = 0.5

    def random(self) -> float:
        return self.drawn


class Batcher(Generic[K]):
    """Gathers the due keys of each batch into calls, and bisects a call that fails as a whole.

    `calls` is keyed and grouped by batch, so a batch has one call at a time, and its own quota.

    A call that fails as a whole may have been spoiled by one key. Its keys become suspects, and are
    retried in two halves, apart from all others, until that key fails alone. Or the fault was an
    outage: so when a half succeeds, the other suspects are retried together, once.
    """

    def __init__(
        self,
        calls: PriorityQueue[str],
        *,
        limit: int | None,
        window: float,
        lanes: LanePolicy,
        backoff: Backoff,
        debounce: Debounce | None,
        rng: random.Random,
    ) -> None:
        self._calls = calls
        self._clock = calls.clock
        self._limit = limit or math.inf
        self._window = window
        self._rng = rng
        self._pauses = 0
        self._jitter = _SharedJitter()
        self.batches: dict[str, _Batch] = {}
        self._group_numbers = itertools.count(_TRUSTED + 1)
        self.key_queue: KeyQueue[tuple[str, K]] = KeyQueue(
            self._new_group, lanes, backoff, debounce, self._jitter
        )

    def add(self, batch: str, key: K, cause: Cause, lane: Lane, after: float = 0.0) -> None:
        # A key that has changed is trusted again.
        is_change = lane is Lane.CHANGE
        group = _group_name(batch, _TRUSTED) if is_change else self._group_if_new(batch, key)
        self.key_queue.add((batch, key), cause, lane, group, after, self._clock())
        self._calls.wake()

    def add_echo(self, batch: str, key: K, cause: Cause, origin: ActiveJob[Any]) -> None:
        group = self._group_if_new(batch, key)
        self.key_queue.add_echo((batch, key), cause, origin, group, self._clock())
        self._calls.wake()

    def forget(self, batch: str, key: K) -> None:
        if batch in self.batches:
            self.batches[batch].on_time.discard(key)
        self.key_queue.forget((batch, key), self._clock())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """No call starts meanwhile, so that a list that is added in steps goes into one."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self._calls.wake()

    def take(self) -> Call[K] | None:
        if self._pauses:
            return None
        for item in self.key_queue.release_due(self._clock()):
            assert isinstance(item.group, _RetryGroup)
            if item.key[1] in item.group.batch.on_time:
                self.ask_for_call(item.group, self._clock(), gather=False)
        while turn := self._calls.take():
            now = self._clock()
            batch = self.batches.get(turn.key)
            jobs = self._fill(batch, now) if batch else {}
            # What asked for this call is in it. Whatever is left asks again.
            self._calls.forget(turn.key)
            for group in batch.groups if batch else ():
                self.ask_for_call(group, now, gather=False)
            if jobs:
                return Call(turn.key, jobs, turn)
            self._calls.finish(turn)
        return None

    def finish(self, call: Call[K], outcomes: Mapping[K, Outcome], *, failed_whole: bool) -> None:
        """A key that `outcomes` leaves out succeeded. It may also name keys that were not due."""
        now = self._clock()
        batch = self.batches[call.batch]
        self._jitter.drawn = self._rng.random()
        if failed_whole:
            batch.failed_calls += 1
            delay = backoff_delay(self.key_queue.backoff, batch.failed_calls, self._jitter)
            batch.suspects_wait_until = now + delay
            halves = next(self._group_numbers), next(self._group_numbers)
        else:
            batch.failed_calls, batch.suspects_wait_until = 0, -math.inf
            halves = _TRUSTED, _TRUSTED
        source = next(iter(call.jobs.values())).held_group
        assert isinstance(source, _RetryGroup)
        was_rejoined = source.is_suspect and not source.may_rejoin
        for position, (key, job) in enumerate(call.jobs.items()):
            has_changed = self.key_queue.has_changed(job.key, now)
            number = _TRUSTED if has_changed else halves[2 * position // len(call.jobs)]
            self.key_queue.regroup(job.key, _group_name(call.batch, number), now)
            if number != _TRUSTED and not was_rejoined:
                group = self.key_queue.items[job.key].group
                assert isinstance(group, _RetryGroup)
                group.may_rejoin.append(job.key)
            self.key_queue.finish(job, outcomes.get(key), now)
        if source.is_suspect and not failed_whole:
            self._rejoin_suspects(batch, now)
        for key, outcome in outcomes.items():
            if key not in call.jobs:
                self._follow_up_unasked(call, key, outcome)
            is_on_time = isinstance(outcome, Poll) and not outcome.jitter
            if is_on_time and (call.batch, key) in self.key_queue.items:
                self.batches[call.batch].on_time.add(key)  # `batch` may have emptied above.
        for group in batch.groups:
            self.ask_for_call(group, now, gather=True)
        self._calls.finish(call.turn)
        self._calls.wake()  # For the timers that were set.

    def next_due(self) -> float | None:
        if self._pauses:
            return None
        calls_due = self._calls.next_due()
        due = min(self.key_queue.next_due(), math.inf if calls_due is None else calls_due)
        return None if due == math.inf else due

    def stats(self) -> QueueStats:
        return QueueStats(
            self.key_queue, self._calls.arbiter, lambda group: group.name.partition(":")[2]
        )

    def seconds_until(self, batch: str, key: K) -> float | None:
        return self.key_queue.seconds_until((batch, key), self._clock())

    def _group_if_new(self, batch: str, key: K) -> str | None:
        return None if (batch, key) in self.key_queue.items else _group_name(batch, _TRUSTED)

    def _rejoin_suspects(self, batch: _Batch, now: float) -> None:
        name = _group_name(batch.name, next(self._group_numbers))
        for group in list(batch.groups):
            for key in group.may_rejoin:
                item = self.key_queue.items.get(key)
                if item and item.group is group and item.state is not State.TERMINAL:
                    self.key_queue.regroup(key, name, now)
                    self.key_queue.end_wait(key, now)  # Their own backoffs would part them again.

    def _follow_up_unasked(self, call: Call[K], key: K, outcome: Outcome) -> None:
        """Queues a key that was not in the call but got an outcome. A backoff is not cut short."""
        first = next(iter(call.jobs.values()))
        lane = max(Lane.CATCH_UP, first.lane)
        if isinstance(outcome, Poll):
            self.add(call.batch, key, Cause.POLL, Lane.BACKGROUND, outcome.after)
        elif isinstance(outcome, Requeue):
            member, now = (call.batch, key), self._clock()
            group = self._group_if_new(call.batch, key)
            self.key_queue.add_requeue(member, lane, first, outcome.after, group, now)
        elif outcome is not None and not isinstance(outcome, TerminalError):
            delay = backoff_delay(self.key_queue.backoff, 1, self._jitter)
            self.add(call.batch, key, Cause.RETRY, lane, max(delay, retry_after(outcome)))

    def _new_group(self, name: str) -> _RetryGroup:
        number, _, batch_name = name.partition(":")
        if batch_name not in self.batches:
            # Each call counts as one, however long it takes.
            lanes = LaneShares(self.key_queue.policy.lower_share, estimates=[1.0] * len(Lane))
            self.batches[batch_name] = _Batch(batch_name, lanes)
        batch = self.batches[batch_name]
        batch.groups.append(_RetryGroup(name, batch, int(number) != _TRUSTED, self))
        return batch.groups[-1]

    def ask_for_call(self, group: _RetryGroup, now: float, *, gather: bool) -> None:
        lane = next((lane for lane in Lane if group.ready[lane].size), None)
        if lane is None:
            return
        if group.is_suspect:
            wait = max(0.0, group.batch.suspects_wait_until - now)
        else:
            wait = self._window if gather and _size(group) < self._limit else 0.0
        self._calls.add(group.batch.name, Cause.EXTERNAL, lane, group.batch.name, wait)

    def _fill(self, batch: _Batch, now: float) -> dict[K, ActiveJob[tuple[str, K]]]:
        may_run = [
            group
            for group in batch.groups
            if _size(group) and not (group.is_suspect and now < batch.suspects_wait_until)
        ]
        if not may_run:
            return {}
        # The urgent lanes go first, but one call in ten is led by a lane that is being left out.
        leaves_some_out = len(may_run) > 1 or _size(may_run[0]) > self._limit
        waiting = sum({1 << lane for one in may_run for lane in Lane if one.ready[lane].size})
        leading = batch.lanes.pick(waiting if leaves_some_out else waiting & -waiting)
        batch.lanes.end(batch.lanes.begin(leading), 1.0)
        group = min(
            (one for one in may_run if one.ready[leading].size),
            key=lambda one: one.ready[leading].top().sequence,
        )
        jobs: list[ActiveJob[tuple[str, K]]] = []
        for lane in dict.fromkeys((leading, *Lane)):
            while group.ready[lane].size and len(jobs) < self._limit:
                jobs.append(self.key_queue.start(group, lane))
        batch.on_time.difference_update(job.key[1] for job in jobs)
        return {job.key[1]: job for job in sorted(jobs, key=lambda job: job.lane)}


def _group_name(batch: str, number: int) -> str:
    return f"{number}:{batch}"


def _size(group: _RetryGroup) -> int:
    return sum(ready.size for ready in group.ready)
