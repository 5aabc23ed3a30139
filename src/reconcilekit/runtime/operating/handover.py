"""Keeps the caches and controllers in step with what a shard group or an election decides.

A gained slot is loaded, brought up to date and then served. A lost one is closed, drained and
then released.
"""

import contextlib
import operator
import time
from collections.abc import AsyncIterator, Hashable, Sequence

import anyio

from reconcilekit.coordination.coordinator import Coordinator, Membership
from reconcilekit.coordination.meter import Meter
from reconcilekit.coordination.standing import Standing
from reconcilekit.runtime.controllers.controller import Controller
from reconcilekit.runtime.operating.freshness import Freshness
from reconcilekit.runtime.passes.territory import Territory
from reconcilekit.scheduling.tasks import background_tasks
from reconcilekit.telemetry.logs import get_logger

_LOAD_WINDOW_IN_DURATIONS = 4
# For `released`, when passes have used up the shutdown's grace.
_LEAST_HOOK_SECONDS = 1.0
_GATHER_SECONDS = 0.25


class Handover:
    def __init__(
        self,
        membership: Membership,
        territory: Territory,
        freshness: Freshness,
        controllers: Sequence[Controller],
    ) -> None:
        self.membership = membership
        self.standing = Standing()
        self.slots_opened = 0
        self._coordinator = Coordinator(membership)
        self.territory = territory
        self._freshness = freshness
        self._controllers = controllers
        self._changed = territory.changed
        self._log = get_logger(identity=membership.identity, lease=membership.name)
        self._refreshed_after: Hashable = None
        self._told_loaded: Hashable = None
        self._is_winding_down = False
        self._hooks = anyio.CancelScope()
        # Each loses a slot the moment that a standing lacks it, even if the next has it again.
        self._loading: set[int] = set()
        self._loaded: set[int] = set()
        self._refreshing: set[int] = set()
        self._refreshed: set[int] = set()
        self._opening: set[int] = set()
        self._caught_up: set[int] = set()
        self._told_drained: set[int] = set()
        # Closed, and the reconcilers have yet to hear of it.
        self._closing: set[int] = set()
        territory.is_valid, territory.on_lapse = self._is_valid, self._lose_everything

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._coordinator.running(self._follow), background_tasks() as tasks:
            for loop in (self._load, self._open, self._release, self._watch_clock, self._measure):
                tasks.start_soon(loop)
            try:
                yield
            finally:
                # However it ends, the Lease is renewed for as long as a pass may be running.
                self._is_winding_down = True
                with anyio.CancelScope(shield=True):
                    await self.territory.vacate()

    def is_in_touch(self) -> bool:
        return time.monotonic() < self._coordinator.standing.in_touch_until

    def holder_of(self, slot: int) -> str | None:
        standing = self.standing
        holder = standing.holders[slot] if standing.holders else ""
        return standing.identities.get(holder, holder) or None

    def holds(self, slot: int) -> bool:
        """Whether the Lease names us, which it does before we serve the slot, and after."""
        standing = self.standing
        return bool(standing.holders) and standing.holders[slot].endswith(standing.incarnation)

    def is_settled(self) -> bool:
        standing = self._coordinator.standing
        is_placed = self.membership.sharding is None or standing.keep == standing.serve
        return is_placed and standing.serve == self.territory.served and not self._closing

    async def stop_serving(self, *, patience: float) -> None:
        """Serves each slot until its next holder is ready for it, or `patience` runs out."""
        self._coordinator.leave(patience=patience)
        self._is_winding_down = True
        with anyio.move_on_after(patience):
            await self._changed.until(lambda: not self.territory.served)
        self._close(set(self.territory.served))

    async def wait_left(self, deadline: float) -> None:
        """Call once passes have ended. If the server does not answer, the Lease will expire."""
        self._hooks.deadline = max(deadline, anyio.current_time() + _LEAST_HOOK_SECONDS)
        await self._changed.until(lambda: not self._closing)
        with anyio.move_on_after(self.membership.timings.request_timeout):
            await self._changed.until(lambda: self._coordinator.has_left)

    def _is_valid(self) -> bool:
        newest = self._coordinator.standing
        is_same = newest.incarnation == self.standing.incarnation
        return is_same and time.monotonic() < newest.valid_until

    def _follow(self, standing: Standing) -> None:
        if standing.incarnation != self.standing.incarnation:
            self._lose_everything()
            self._refreshing, self._refreshed = set(), set()
        self.standing = standing
        self._loading &= standing.keep
        self._loaded &= standing.keep
        self._refreshing &= standing.serve
        self._refreshed &= standing.serve
        self._opening &= standing.serve
        self._caught_up &= standing.serve | standing.drain
        self._told_drained &= standing.drain
        self._close(self.territory.served - standing.serve)
        self._changed.fire()

    def _lose_everything(self) -> None:
        territory = self.territory
        if territory.served or any(not hold.is_revoked for hold in territory.holds):
            self._log.warning("lost the Lease; cancelling passes", passes=len(territory.holds))
        territory.revoke()
        self._opening.clear()
        self._close(set(territory.served))

    def _close(self, slots: set[int]) -> None:
        if slots:
            self.territory.served -= slots
            self._closing |= slots
            for controller in self._controllers:
                controller.work.close_slots(slots)
            self._announce(f"giving up {len(slots)} slots", "standing by")
            self._changed.fire()

    async def _watch_clock(self) -> None:
        territory = self.territory
        while True:
            if not self._is_valid():
                self._lose_everything()
            left = self._coordinator.standing.valid_until - time.monotonic()
            await territory.changed.wait(left if left > 0 else None)

    def _is_stale(self) -> bool:
        return self.standing.takeover not in (None, self._refreshed_after)

    async def _load(self) -> None:
        partition = self.territory.partition
        while True:
            await self._gather_plans()
            standing, is_stale = self.standing, self._is_stale()
            is_grown = not standing.keep <= self._loaded
            if is_grown or (is_stale and standing.keep - self.territory.served):
                self._loading = set(standing.keep)
                self._refreshing = set(standing.serve if is_stale else ())
                partition.stored |= standing.keep
                await self._refresh(is_grown=is_grown, is_stale=is_stale)
                self._loaded = set(self._loading)
                self._refreshed |= self._refreshing
                self._refreshed_after = standing.takeover if is_stale else self._refreshed_after
                self._changed.fire()
            elif self._told_loaded != (
                told := (standing.incarnation, standing.epoch, standing.keep)
            ):
                self._told_loaded = told
                self._tell_loaded(standing)
            elif partition.stored != standing.keep:
                partition.stored = standing.keep
                for mirror in self._freshness.mirrors:
                    await mirror.prune()
            else:
                await self._changed.wait()

    async def _gather_plans(self) -> None:
        """Replicas often leave together, and one list can then do for all their slots.

        It costs nothing while their holders still serve them.
        """
        if self.territory.served and not self.standing.keep <= self._loaded:
            with anyio.move_on_after(_GATHER_SECONDS):
                await self._changed.until(lambda: not self.standing.serve <= self._loaded)

    def _tell_loaded(self, standing: Standing) -> None:
        self._coordinator.tell(standing.incarnation, lambda one: one.loaded(standing.epoch))

    async def _refresh(self, *, is_grown: bool, is_stale: bool) -> None:
        freshness = self._freshness
        if is_grown:
            await freshness.relist(one for one in freshness.mirrors if one.portion or is_stale)
        else:
            await freshness.reach_present()

    def _openable(self) -> set[int]:
        if self._is_winding_down or not self._is_valid():
            return set()
        # A later takeover does not concern the slots that were ours before the last refresh.
        fresh = self._refreshed if self._is_stale() else self.standing.serve
        return (self._loaded & fresh) - self.territory.served - self._closing

    async def _open(self) -> None:
        while True:
            await self._changed.until(self._openable)
            self._opening = self._openable()
            await self._freshness.reach(self.standing.marks)
            if slots := self._opening & self._openable():
                self.territory.served |= slots
                self._caught_up |= slots
                self.slots_opened += len(slots)
                self._announce(f"serving {len(slots)} more slots", "leading")
                for controller in self._controllers:
                    await controller.open_slots(slots)
                self._changed.fire()

    def _drained(self) -> set[int]:
        waiting = self._closing | (self.standing.drain - self._told_drained)
        if not waiting:
            return waiting
        # After a lapse, a thread that cannot be cancelled holds up only its key, by the queue.
        is_back = self._is_valid() and not self._is_winding_down
        resumed = self.standing.serve if is_back else frozenset()
        return waiting - {
            hold.slot
            for hold in self.territory.holds
            if not (hold.is_revoked and hold.slot in resumed)
        }

    async def _release(self) -> None:
        while True:
            await self._changed.until(self._drained)
            slots = self._drained()
            self._closing |= slots
            with anyio.CancelScope(deadline=self._hooks.deadline) as self._hooks:
                for controller in self._controllers:
                    await controller.work.release_slots(slots)
            if self._hooks.cancelled_caught:
                self._log.warning("cancelled a `released` hook that outlasted the shutdown's grace")
            self._closing -= slots
            busy = {hold.slot for hold in self.territory.holds}
            self._tell_drained((self.standing.drain & slots) - busy)
            self._changed.fire()

    def _tell_drained(self, slots: frozenset[int]) -> None:
        if slots:
            self._told_drained |= slots
            # One that never caught up cannot say how far the holder before it had got.
            is_behind = not slots <= self._caught_up
            marks = None if is_behind else self._freshness.marks(self.standing.marks)
            self._coordinator.tell(self.standing.incarnation, lambda one: one.drained(slots, marks))

    async def _measure(self) -> None:
        timings = self.membership.timings
        meter = Meter(timings.duration * _LOAD_WINDOW_IN_DURATIONS)
        while True:
            began, served = time.monotonic(), set(self.territory.served)
            await anyio.sleep(timings.renew_every)
            used = self.territory.take_worker_seconds()
            meter.add(served & self.territory.served, used, time.monotonic() - began)
            self._coordinator.tell(None, operator.methodcaller("measured", meter.loads()))

    def _announce(self, in_a_group: str, in_an_election: str) -> None:
        if self.membership.sharding:
            self._log.info(in_a_group, slots=len(self.territory.served))
        else:
            self._log.info(in_an_election)
