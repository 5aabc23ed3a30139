"""Keeps the caches and controllers in step with what a shard group or an election decides.

A gained slot is loaded, brought up to date and then served. A lost one is closed, drained and
then released.
"""

import contextlib
import operator
import time
from collections.abc import AsyncIterator, Hashable, Sequence

import anyio

from reconcilekit.cache.mirrors import Mirrors
from reconcilekit.coordination.coordinator import Coordinator, Membership
from reconcilekit.coordination.meter import Meter
from reconcilekit.coordination.standing import Standing
from reconcilekit.runtime.controller import Controller
from reconcilekit.runtime.marks import marks_of, reach, reach_present
from reconcilekit.runtime.territory import Territory
from reconcilekit.scheduling.tasks import background_tasks
from reconcilekit.telemetry.logs import get_logger

_LOAD_WINDOW_IN_DURATIONS = 4


class Handover:
    def __init__(
        self,
        membership: Membership,
        territory: Territory,
        mirrors: Mirrors,
        controllers: Sequence[Controller],
    ) -> None:
        self.membership = membership
        self.standing = Standing()
        self.slots_opened = 0
        self._coordinator = Coordinator(membership)
        self.territory = territory
        self._mirrors = mirrors
        self._controllers = controllers
        self._changed = territory.changed
        self._log = get_logger(identity=membership.identity, lease=membership.name)
        self._refreshed_after: Hashable = None
        self._told_loaded: Hashable = None
        self._is_winding_down = False
        # Each loses a slot the moment that a standing lacks it, even if the next has it again.
        self._loading: set[int] = set()
        self._loaded: set[int] = set()
        self._opening: set[int] = set()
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

    async def wait_left(self) -> None:
        """Call once passes have ended. If the server does not answer, the Lease will expire."""
        with anyio.move_on_after(self.membership.timings.request_timeout):
            await self._changed.until(lambda: self._coordinator.has_left and not self._closing)

    def _is_valid(self) -> bool:
        newest = self._coordinator.standing
        is_same = newest.incarnation == self.standing.incarnation
        return is_same and time.monotonic() < newest.valid_until

    def _follow(self, standing: Standing) -> None:
        if standing.incarnation != self.standing.incarnation:
            self._lose_everything()
        self.standing = standing
        self._loading &= standing.keep
        self._loaded &= standing.keep
        self._opening &= standing.serve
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
            standing, is_stale = self.standing, self._is_stale()
            is_grown = not standing.keep <= self._loaded
            if is_grown or (is_stale and standing.keep - self.territory.served):
                self._loading = set(standing.keep)
                partition.stored |= standing.keep
                await self._refresh(is_grown=is_grown, is_stale=is_stale)
                self._loaded = set(self._loading)
                self._refreshed_after = standing.takeover if is_stale else self._refreshed_after
                self._changed.fire()
            elif self._told_loaded != (
                told := (standing.incarnation, standing.epoch, standing.keep)
            ):
                self._told_loaded = told
                self._tell_loaded(standing)
            elif partition.stored != standing.keep:
                partition.stored = standing.keep
                for stage in partition.stages():
                    for mirror in stage:
                        await mirror.prune()
            else:
                await self._changed.wait()

    def _tell_loaded(self, standing: Standing) -> None:
        self._coordinator.tell(standing.incarnation, lambda one: one.loaded(standing.epoch))

    async def _refresh(self, *, is_grown: bool, is_stale: bool) -> None:
        first, *rest = self.territory.partition.stages()
        whole = [mirror for mirror in self._mirrors if mirror.portion is None and is_stale]
        for stage in (first + whole, *rest):
            if is_grown:
                await self._mirrors.relist(stage)
            else:
                await reach_present(self._mirrors, stage)

    def _openable(self) -> set[int]:
        if self._is_winding_down or self._is_stale() or not self._is_valid():
            return set()
        return (self._loaded & self.standing.serve) - self.territory.served - self._closing

    async def _open(self) -> None:
        while True:
            await self._changed.until(self._openable)
            self._opening = self._openable()
            # After a takeover there are none, and the refresh that followed it stands in for them.
            if marks := self.standing.marks:
                await reach(self._mirrors, marks)
            if slots := self._opening & self._openable():
                self.territory.served |= slots
                self.slots_opened += len(slots)
                self._announce(f"serving {len(slots)} more slots", "leading")
                for controller in self._controllers:
                    await controller.open_slots(slots)
                self._changed.fire()

    def _drained(self) -> set[int]:
        waiting = self._closing | (self.standing.drain - self._told_drained)
        return waiting and waiting - {hold.slot for hold in self.territory.holds}

    async def _release(self) -> None:
        while True:
            await self._changed.until(self._drained)
            slots = self._drained()
            self._closing |= slots
            for controller in self._controllers:
                await controller.work.release_slots(slots)
            self._closing -= slots
            self._tell_drained(self.standing.drain & slots)
            self._changed.fire()

    def _tell_drained(self, slots: frozenset[int]) -> None:
        if slots:
            self._told_drained |= slots
            marks = marks_of(self._mirrors, self.standing.marks)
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
