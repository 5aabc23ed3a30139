"""Runs the controllers that have `in_fleet=True` on the objects of one member."""

import asyncio
import contextlib
from typing import Any, NamedTuple

import anyio
import attrs

from reconcilekit.cache.store import Entry
from reconcilekit.concurrency import background_tasks
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.cluster import Cluster
from reconcilekit.runtime.controller.controller import Controller
from reconcilekit.runtime.controller.source import Source
from reconcilekit.runtime.fleet.cycles import drop_callbacks
from reconcilekit.runtime.fleet.member_cache import MemberCache
from reconcilekit.runtime.passes.deps import Request
from reconcilekit.runtime.passes.lifecycle import ActivePass, PassSteps, Slots
from reconcilekit.runtime.settings import Settings
from reconcilekit.scheduling.policy import Cause, Lane


class Parked(NamedTuple):
    """A job that waits outside the queue, so that it holds no worker, for its member to be back."""

    cause: Cause
    lane: Lane
    group: str
    slot: int


class MemberObjects(MemberCache):
    """Gives each of those controllers a source in this member."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.parked: dict[tuple[Controller, Request, Request], Parked] = {}
        """By controller, subject and object."""
        self._sources: dict[Controller, Source] = {}
        self._is_watching = False
        self._unreleased: set[int] = set()

    @property
    def is_draining(self) -> bool:
        """Whether a slot that was closed may still have passes."""
        return bool(self._unreleased)

    async def release_slots(self, slots: set[int]) -> None:
        if released := self._unreleased & slots:
            for source in list(self._sources.values()):
                await source.runner.release_slots(released)
            self._unreleased -= released

    def park(self, controller: Controller, active: ActivePass) -> None:
        for request, job in active.jobs.items():
            name = controller, active.subject, request
            if name not in self.parked or job.lane < self.parked[name].lane:
                self.parked[name] = Parked(job.cause, job.lane, job.group, active.slot)

    def _slots(self) -> set[int]:
        slot, served = self._deps.slot_of(self.name), self._deps.served
        return served if slot is None else served & {slot}

    def _settings(self) -> Settings:
        settings, theirs = self._deps.settings, self._access.namespaces
        if theirs is None:
            return settings
        if both := [name for name in theirs if name in (settings.named_namespaces or theirs)]:
            return attrs.evolve(settings, namespaces=tuple(both))
        raise SetupError(
            f"It allows only the namespaces {', '.join(theirs)}, and the operator watches none of "
            "them. Add one to either list."
        )

    async def _attach(self, cluster: Cluster) -> None:
        for controller in self._deps.controllers:
            if controller.spec.declaration.in_fleet and await self._may_serve(controller):
                slots = _MemberSlots(
                    controller.lifecycle.slots, self, self._deps.slot_of(self.name)
                )
                source = self._sources[controller] = await controller.add_cluster(cluster, slots)
                source.steps = _ParkingSteps(source.runner, controller, slots, self)

    async def _may_serve(self, controller: Controller) -> bool:
        codec = controller.spec.declaration.codec
        kind = await self._client.discovery.resolve(codec.api_version, codec.kind)
        return kind.namespaced or self._access.has_cluster_scope

    async def _detach(self) -> None:
        for source in self._sources.values():
            source.stop()
        running = [
            active
            for controller in self._sources
            for active in controller.running()
            if active.subject.cluster == self.name
        ]
        for active in running:
            active.scope.cancel()
        if tasks := [active.task for active in running if active.task]:
            await asyncio.wait(tasks)
        if not self._deps.is_stopping:  # By then, handover has released all that it may.
            async with background_tasks() as hooks:
                hooks.start_soon(self._cancel_at_shutdown, hooks.cancel_scope)
                await self.release_slots(set(self._unreleased))
        for controller in self._sources:
            drop_callbacks(controller.sources.pop(self.name).fan_out)
        self._sources, self._is_watching = {}, False

    async def _cancel_at_shutdown(self, scope: anyio.CancelScope) -> None:
        await self._changed.until(lambda: self._deps.is_stopping)
        scope.cancel()

    async def _slots_opened(self, slots: set[int], watching: contextlib.AsyncExitStack) -> None:
        was_watching, self._is_watching = self._is_watching, True
        for controller, source in self._sources.items():
            if was_watching:
                await source.open_slots(slots)
            else:
                await watching.enter_async_context(controller.watching(source))

    def _slots_closed(self, slots: set[int]) -> None:
        self._unreleased |= slots
        self.parked = {name: job for name, job in self.parked.items() if job.slot not in slots}
        for source in self._sources.values():
            source.close_slots(slots)

    def _availability_changed(self) -> None:
        if not self.problem:
            parked, self.parked = self.parked, {}
            for (controller, subject, request), job in parked.items():
                controller.requeue(subject, request, job.cause, job.lane, job.group)


class _MemberSlots(Slots):
    """The Manager's slots as one member's runners see them. It caches all of its objects."""

    def __init__(self, slots: Slots, member: MemberObjects, only_slot: int | None) -> None:
        super().__init__()
        self.is_sharded = only_slot is None
        self._slots, self._member, self._only_slot = slots, member, only_slot

    def slot_of(self, entry: Entry) -> int:
        return self._slots.slot_of(entry) if self._only_slot is None else self._only_slot

    def slot_of_batch(self, batch: str) -> int:
        return self._slots.slot_of_batch(batch) if self._only_slot is None else self._only_slot

    def serves(self, slot: int) -> bool:
        return slot in self._member.fresh and self._slots.serves(slot)


@attrs.frozen
class _ParkingSteps:
    """A runner's steps, but for the jobs that come due or fail while the member is down."""

    _runner: PassSteps[Any]
    _controller: Controller
    _slots: Slots
    _member: MemberObjects

    def begin(self, work: Any, scope: anyio.CancelScope) -> ActivePass | None:
        active = self._runner.begin(work, scope)
        if active is None or not self._slots.serves(active.slot) or self._parks(active):
            return None
        return active

    async def run(self, work: Any, active: ActivePass) -> None:
        await self._runner.run(work, active)

    def finish(self, work: Any, active: ActivePass | None) -> None:
        # The outage is no reason for the object to back off.
        results = active.results.values() if active else ()
        if active and any(isinstance(one, Exception) for one in results) and self._parks(active):
            active = None
        self._runner.finish(work, active)

    def is_ours(self, active: ActivePass, request: Request) -> bool:
        return self._runner.is_ours(active, request)

    def retry_in(self, active: ActivePass, request: Request) -> float | None:
        return self._runner.retry_in(active, request)

    def _parks(self, active: ActivePass) -> bool:
        if parks := bool(self._member.problem) and self._slots.serves(active.slot):
            self._member.park(self._controller, active)
        return parks
