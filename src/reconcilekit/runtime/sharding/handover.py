"""Keeps the caches and controllers in step with what a shard group or an election decides."""

import contextlib
import operator
import time
from collections.abc import AsyncIterator, Hashable, Sequence
from typing import Protocol

import anyio

from reconcilekit.concurrency import background_tasks
from reconcilekit.coordination.assigners import LoadAverage
from reconcilekit.coordination.coordinator import CoordinationConfig, Coordinator
from reconcilekit.coordination.participant import Assignment
from reconcilekit.runtime.sharding.barrier import CacheBarrier
from reconcilekit.runtime.sharding.slots import OwnedSlots
from reconcilekit.runtime.sharding.states import Data, Phase
from reconcilekit.telemetry.logs import get_logger

_LOAD_WINDOW_IN_DURATIONS = 4
# For `released`, when passes have used up the shutdown's grace.
_LEAST_HOOK_SECONDS = 1.0
_GATHER_SECONDS = 0.25


class SlotUser(Protocol):
    """Follows the slots that this replica serves: a controller, or the fleet."""

    async def open_slots(self, slots: set[int]) -> None: ...

    def close_slots(self, slots: set[int]) -> None: ...

    async def release_slots(self, slots: set[int]) -> None:
        """No pass runs in these closed slots any more. They are handed over when it returns."""


class Handover:
    """Does the I/O that moves each slot to its next state, and reports back to the coordinator.

    A gained slot is loaded, brought up to date and then served. A lost one is closed, drained and
    then released.
    """

    def __init__(self, config: CoordinationConfig, barrier: CacheBarrier) -> None:
        self.config = config
        self.slots = OwnedSlots(config.sharding, self._holds_lease, self._lose_everything)
        self.slots_opened = 0
        self._states = self.slots.states
        self._changed = self.slots.changed
        self._coordinator = Coordinator(config)
        self._barrier = barrier
        self._controllers: Sequence[SlotUser] = ()
        self._log = get_logger(identity=config.identity, lease=config.name)
        self._told_loaded: Hashable = None
        self._is_winding_down = False
        self._hooks = anyio.CancelScope()

    @contextlib.asynccontextmanager
    async def running(self, controllers: Sequence[SlotUser]) -> AsyncIterator[None]:
        self._controllers = controllers
        async with self._coordinator.running(self._on_assignment), background_tasks() as tasks:
            for loop in (self._load, self._open, self._release, self._watch_clock, self._measure):
                tasks.start_soon(loop)
            try:
                yield
            finally:
                # However it ends, the Lease is renewed for as long as a pass may be running.
                self._is_winding_down = True
                with anyio.CancelScope(shield=True):
                    await self.slots.drain(cancel=True)

    @property
    def assignment(self) -> Assignment:
        return self._states.assignment

    @property
    def served(self) -> set[int]:
        return set() if self.slots.is_draining else self._states.having(Phase.SERVING)

    def is_in_touch(self) -> bool:
        return time.monotonic() < self._coordinator.assignment.in_touch_until

    def holder_of(self, slot: int) -> str | None:
        assignment = self.assignment
        holder = assignment.holders[slot] if assignment.holders else ""
        return assignment.identities.get(holder, holder) or None

    def holds(self, slot: int) -> bool:
        """Whether the Lease names us, which it does before we serve the slot, and after."""
        holders = self.assignment.holders
        return bool(holders) and holders[slot].endswith(self.assignment.incarnation)

    def is_settled(self) -> bool:
        newest = self._coordinator.assignment
        is_placed = self.config.sharding is None or newest.keep == newest.serve
        return is_placed and newest.serve == self.served and not self._states.having(Phase.CLOSING)

    async def stop_serving(self, *, patience: float) -> None:
        """Serves each slot until its next holder is ready for it, or `patience` runs out."""
        self._coordinator.leave(patience=patience)
        self._is_winding_down = True
        with anyio.move_on_after(patience):
            await self._changed.until(lambda: not self.served)
        self._close(self.served)

    async def wait_left(self, deadline: float) -> None:
        """Call once passes have ended. If the server does not answer, the Lease will expire."""
        self._hooks.deadline = max(deadline, anyio.current_time() + _LEAST_HOOK_SECONDS)
        await self._changed.until(lambda: not self._states.having(Phase.CLOSING))
        with anyio.move_on_after(self.config.timings.request_timeout):
            await self._changed.until(lambda: self._coordinator.has_left)

    def _holds_lease(self) -> bool:
        newest = self._coordinator.assignment
        is_same = newest.incarnation == self._states.assignment.incarnation
        return is_same and time.monotonic() < newest.valid_until

    def _on_assignment(self, assignment: Assignment) -> None:
        if assignment.incarnation != self.assignment.incarnation:
            self._lose_everything()
        self._states.assign(assignment)
        self._close(self.served - assignment.serve)
        self._changed.fire()

    def _lose_everything(self) -> None:
        """Cancels all passes, and refuses their writes from now on."""
        running = self.slots.occupants()
        if self.served or any(not active.is_revoked for active in running):
            self._log.warning("lost the Lease; cancelling passes", passes=len(self.slots.running))
        for active in running:
            active.is_revoked = True
            active.scope.cancel()
        self._states.set_phase(self._states.having(Phase.OPENING), Phase.IDLE)
        self._close(self.served)

    def _close(self, slots: set[int]) -> None:
        if slots:
            self._states.set_phase(slots, Phase.CLOSING)
            for controller in self._controllers:
                controller.close_slots(slots)
            self._announce(f"giving up {len(slots)} slots", "standing by")
            self._changed.fire()

    async def _watch_clock(self) -> None:
        while True:
            if not self._holds_lease():
                self._lose_everything()
            left = self._coordinator.assignment.valid_until - time.monotonic()
            await self._changed.wait(left if left > 0 else None)

    async def _load(self) -> None:
        states, barrier = self._states, self._barrier
        while True:
            # Replicas often leave together, and one list can then do for all their slots. The wait
            # costs nothing while they still serve them.
            if self.served and states.unloaded():
                with anyio.move_on_after(_GATHER_SECONDS):
                    await self._changed.until(lambda: states.unloaded() & self.assignment.serve)
            assignment = self.assignment
            if states.needs_load():
                must_list, is_stale = states.unloaded(), states.is_stale
                states.begin_load()
                chosen = [one for one in barrier.informers if one.shard_filter or is_stale]
                await (barrier.relist(chosen) if must_list else barrier.reach_present())
                states.end_load()
                self._changed.fire()
            elif self._told_loaded != (
                told := (assignment.incarnation, assignment.epoch, assignment.keep)
            ):
                self._told_loaded = told
                self._coordinator.tell(told[0], operator.methodcaller("loaded", assignment.epoch))
            elif states.having(Data.UNLOADING):
                states.unload()
                for informer in barrier.informers:
                    await informer.prune()
            else:
                await self._changed.wait()

    def _openable(self) -> set[int]:
        may_open = self._holds_lease() and not self._is_winding_down
        return self._states.openable() if may_open else set()

    async def _open(self) -> None:
        states = self._states
        while True:
            await self._changed.until(self._openable)
            states.set_phase(self._openable(), Phase.OPENING)
            await self._barrier.reach(self.assignment.watermarks)
            slots = states.having(Phase.OPENING) & self._openable()
            states.set_phase(states.having(Phase.OPENING), Phase.IDLE)
            if slots:
                states.set_phase(slots, Phase.SERVING)
                self.slots_opened += len(slots)
                self._announce(f"serving {len(slots)} more slots", "leading")
                for controller in self._controllers:
                    await controller.open_slots(slots)
                self._changed.fire()

    def _releasable(self) -> set[int]:
        # If a lost slot is ours again, a pass that is stuck in a thread blocks only its own key.
        is_back = self._holds_lease() and not self._is_winding_down
        resumed = self.assignment.serve if is_back else frozenset()
        occupants = self.slots.occupants()
        busy = (one for one in occupants if not (one.is_revoked and one.slot in resumed))
        return self._states.to_release() - {active.slot for active in busy}

    async def _release(self) -> None:
        states = self._states
        while True:
            await self._changed.until(self._releasable)
            states.set_phase(slots := self._releasable(), Phase.CLOSING)
            with anyio.CancelScope(deadline=self._hooks.deadline) as self._hooks:
                for controller in self._controllers:
                    await controller.release_slots(slots)
            if self._hooks.cancelled_caught:
                self._log.warning("cancelled a `released` hook that outlasted the shutdown's grace")
            states.set_phase(slots, Phase.IDLE)
            busy = {active.slot for active in self.slots.occupants()}
            self._tell_drained((self.assignment.drain & slots) - busy)
            self._changed.fire()

    def _tell_drained(self, slots: frozenset[int]) -> None:
        if slots:
            self._states.set_phase(slots, Phase.DRAINED)
            # If we never caught up, we cannot say how far the holder before us had got.
            can_tell = all(self._states.states[slot].has_caught_up for slot in slots)
            watermarks = self._barrier.watermarks(self.assignment.watermarks) if can_tell else None
            self._coordinator.tell(
                self.assignment.incarnation, lambda one: one.drained(slots, watermarks)
            )

    async def _measure(self) -> None:
        timings = self.config.timings
        average = LoadAverage(timings.duration * _LOAD_WINDOW_IN_DURATIONS)
        while True:
            began, served = time.monotonic(), self.served
            await anyio.sleep(timings.renew_every)
            used = self.slots.take_worker_seconds()
            average.add(served & self.served, used, time.monotonic() - began)
            self._coordinator.tell(None, operator.methodcaller("measured", average.loads()))

    def _announce(self, in_a_group: str, in_an_election: str) -> None:
        if self.config.sharding:
            self._log.info(in_a_group, slots=len(self.served))
        else:
            self._log.info(in_an_election)
