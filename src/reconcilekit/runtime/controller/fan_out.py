"""Maps the events of watched objects to keys, without holding the event loop or repeating work.

Most events wake a few keys, and are handled at once. One that wakes many, or whose `to` is slow,
opens a burst: further events of that object are collected until it has been quiet for a moment,
and its keys are then woken once, in steps.
"""

import collections
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import anyio.lowlevel
import attrs

from reconcilekit.cache.store import Entry
from reconcilekit.concurrency import Notifier
from reconcilekit.model.key import Key
from reconcilekit.runtime.reconciler.watch import WatchSpec
from reconcilekit.scheduling.key_queue import ActiveJob
from reconcilekit.scheduling.loop_share import SLICE_SECONDS

# An event that wakes more keys than this is a fan-out.
MOST_KEYS_AT_ONCE = 64
QUIET_SECONDS = 0.2
LONGEST_BURST_SECONDS = 5.0
# A `to` that takes longer is not called for every state of a burst.
SLOW_SECONDS = 0.02
_MOST_BURST_BYTES = 16 * 1024 * 1024


class Reason(NamedTuple):
    """What the keys are woken for."""

    origin: ActiveJob[Any] | None
    """The job whose write caused the event. `None` if somebody else caused it."""
    is_initial: bool
    is_bookkeeping: bool
    """This controller wrote a status or a finalizer."""
    fought_over: str = ""
    """The UID of the watched object, if there is a fight over it."""

    def merged(self, later: "Reason") -> "Reason":
        """A reason that wakes every key that either would, and as urgently."""
        origins = self.origin, later.origin
        return Reason(
            None if None in origins else min(filter(None, origins), key=lambda job: job.lane),
            self.is_initial and later.is_initial,
            self.is_bookkeeping and later.is_bookkeeping and self.origin is later.origin,
            self.fought_over and later.fought_over,
        )


@attrs.define(eq=False)
class _Burst:
    """The events of one watched object that have not woken anything yet."""

    watch: WatchSpec
    began: float
    due: float
    states: list[Entry] = attrs.Factory(list)
    size: int = 0
    reason: Reason | None = None


Wake = Callable[[Any, Key, Reason, bool], None]
"""Is given the key to wake, the watched object's key, the reason, and whether it is a fan-out."""


@attrs.define(eq=False)
class FanOut:
    """Handles the events of one source's watches that have a `to`."""

    _map: Callable[[Entry, WatchSpec], list[Any]]
    _wake: Wake
    _paused: Callable[[], AbstractContextManager[None]]
    """Surrounds the wakes of one fan-out, so that they go into one batch call."""
    _clock: Callable[[], float] = time.monotonic
    _bursts: dict[tuple[int, Key], _Burst] = attrs.Factory(dict)
    # Those of them that are not due yet.
    _waiting: dict[tuple[int, Key], _Burst] = attrs.Factory(dict)
    _next_due: float = math.inf
    # The bursts that are due, by namespace, so that namespaces take turns.
    _steps: dict[str, collections.deque[Iterator[None]]] = attrs.Factory(dict)
    _busy_until: float = -math.inf
    _changed: Notifier = attrs.Factory(Notifier)

    def add(self, watch: WatchSpec, key: Key, states: list[Entry], reason: Reason) -> None:
        """Takes an event, as the old and new state of its object."""
        now = self._clock()
        burst = self._bursts.get((id(watch), key))
        if burst is None:
            if self._busy_until > now + SLICE_SECONDS:
                burst = self._open(watch, key, now, wait=0.0)
            elif self._wake_at_once(watch, key, states, reason, now):
                return
            else:
                burst = self._open(watch, key, self._clock(), wait=QUIET_SECONDS)
        elif burst.due > burst.began:
            burst.due = min(now + QUIET_SECONDS, burst.began + LONGEST_BURST_SECONDS)
        for state in states:
            if not (burst.states and burst.states[-1] is state):
                burst.states.append(state)
                burst.size += len(state.body)
        burst.reason = burst.reason.merged(reason) if burst.reason else reason
        if burst.size > _MOST_BURST_BYTES:
            burst.due = burst.began
            self._expect(now)

    def is_idle(self) -> bool:
        return not (self._bursts or self._steps)

    def step(self) -> bool:
        """Does a little of the work that is due. False if there is none."""
        if (now := self._clock()) >= self._next_due:
            self._start_due(now)
        if not self._steps:
            return False
        namespace = next(iter(self._steps))
        line = self._steps.pop(namespace)
        if next(line[0], StopIteration):
            line.popleft()
        if line:
            self._steps[namespace] = line
        return True

    async def run(self) -> None:
        while True:
            pause_at = self._clock() + SLICE_SECONDS
            while self.step():
                if self._clock() >= pause_at:
                    await anyio.lowlevel.checkpoint()
                    pause_at = self._clock() + SLICE_SECONDS
            is_timed = self._next_due < math.inf
            await self._changed.wait(self._next_due - self._clock() if is_timed else None)

    def _wake_at_once(
        self, watch: WatchSpec, key: Key, states: list[Entry], reason: Reason, began: float
    ) -> bool:
        keys: dict[Any, None] = {}
        for state in states:
            keys |= dict.fromkeys(self._map(state, watch))
            if len(keys) > MOST_KEYS_AT_ONCE:
                break
        else:
            for target in keys:
                self._wake(target, key, reason, False)
        now = self._clock()
        # Once mapping takes over half of the loop's time, events are left to `step`.
        self._busy_until = max(self._busy_until, began) + 2 * (now - began)
        is_done = len(keys) <= MOST_KEYS_AT_ONCE
        if is_done and now - began > SLICE_SECONDS:
            self._open(watch, key, now, wait=QUIET_SECONDS)
        return is_done

    def _open(self, watch: WatchSpec, key: Key, now: float, *, wait: float) -> _Burst:
        name = id(watch), key
        burst = self._bursts[name] = self._waiting[name] = _Burst(watch, now, now + wait)
        self._expect(burst.due)
        return burst

    def _expect(self, due: float) -> None:
        if due < self._next_due:
            self._next_due = due
            self._changed.fire()

    def _start_due(self, now: float) -> None:
        self._next_due = math.inf
        for name, burst in list(self._waiting.items()):
            if burst.due <= now:
                # It goes on collecting events until its first step.
                del self._waiting[name]
                line = self._steps.setdefault(name[1].namespace, collections.deque())
                line.append(self._flush(name))
            else:
                self._next_due = min(self._next_due, burst.due)

    def _flush(self, name: tuple[int, Key]) -> Iterator[None]:
        burst = self._bursts.pop(name)
        if burst.reason is None:
            return
        (first, *between), began = burst.states, self._clock()
        keys = dict.fromkeys(self._map(first, burst.watch))
        if between:
            halfway = self._clock()
            last = dict.fromkeys(self._map(between.pop(), burst.watch))
            is_slow = min(halfway - began, self._clock() - halfway) > SLOW_SECONDS
            # If the ends of a burst give the same keys, `to` does not go by what was changing.
            if (is_slow or len(keys) > MOST_KEYS_AT_ONCE) and keys.keys() == last.keys():
                between = []
            keys |= last
        yield from self._wake_in_steps(keys, name[1], burst.reason, len(keys) > MOST_KEYS_AT_ONCE)
        for state in between:
            yield
            new = dict.fromkeys(key for key in self._map(state, burst.watch) if key not in keys)
            keys |= new
            is_fan_out = len(keys) > MOST_KEYS_AT_ONCE
            yield from self._wake_in_steps(new, name[1], burst.reason, is_fan_out)

    def _wake_in_steps(
        self, keys: Iterable[Any], watched: Key, reason: Reason, is_fan_out: bool
    ) -> Iterator[None]:
        with self._paused():
            for count, target in enumerate(keys, 1):
                self._wake(target, watched, reason, is_fan_out)
                if count % (4 * MOST_KEYS_AT_ONCE) == 0:
                    yield
