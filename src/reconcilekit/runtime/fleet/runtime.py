"""A fleet at work: knows the members, and connects to those that this replica needs."""

import contextlib
import time
from collections.abc import AsyncIterator

import anyio
import anyio.lowlevel
import attrs
from anyio.abc import TaskGroup, TaskStatus

from reconcilekit.api.errors import ClusterUnavailable
from reconcilekit.concurrency import Notifier, background_tasks
from reconcilekit.coordination.sharding import Sharding
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.cluster import HOME, Cluster
from reconcilekit.runtime.controller.controller import Controller
from reconcilekit.runtime.fleet.assigner import OccupiedFirst
from reconcilekit.runtime.fleet.base import Fleet
from reconcilekit.runtime.fleet.connection import down
from reconcilekit.runtime.fleet.engagement import Engagement
from reconcilekit.runtime.fleet.listing import Access, Listing, refusal_for
from reconcilekit.runtime.fleet.member_children import MemberChildren
from reconcilekit.runtime.fleet.observer import FleetObserver
from reconcilekit.runtime.fleet.providers import provider_for
from reconcilekit.runtime.fleet.shared import FleetDeps
from reconcilekit.runtime.passes.failures import CONNECTING
from reconcilekit.runtime.settings import Settings
from reconcilekit.runtime.sharding.slots import OwnedSlots
from reconcilekit.scheduling.fairness import by_cluster
from reconcilekit.telemetry.logs import get_logger

# How often members that no object uses any more are let go, and bad credentials read again.
SWEEP_SECONDS = 30.0
# How long a pass that is no change is put off, for members that are connecting.
_PATIENCE_SECONDS = 1.0


class FleetRuntime:
    """Keeps one `Engagement` for each member whose objects are served here, or that they use."""

    def __init__(
        self, fleet: Fleet, home: Cluster, settings: Settings, sharding: Sharding | None
    ) -> None:
        self.home = home
        self.listings: dict[str, Listing] = {}
        """The members, in order of name."""
        self.duplicates: list[Listing] = []
        """Those that are ignored, because an older one has their name."""
        self.engagements: dict[str, Engagement] = {}
        self.refused_since: dict[str, float] = {}
        """Means something only while `refusal_of` has a reason."""
        self._assigner = None
        if sharding and sharding.by is by_cluster:
            self._assigner = OccupiedFirst(sharding.assigner)
            sharding = attrs.evolve(sharding, assigner=self._assigner)
        self.sharding = sharding
        self.deps = FleetDeps(
            fleet=fleet, home=home, settings=settings, sharding=sharding, wake_users=self._wake
        )
        self.provider = provider_for(fleet, home.client, self._publish)
        self._observers: list[FleetObserver] = []
        # Refusals that show only when the credentials are loaded.
        self._unloadable: dict[str, str] = {}
        # The last one of each member, which outlasts a refusal.
        self._accesses: dict[str, Access] = {}
        self._needed_since: dict[str, float] = {}
        self._unreviewed: set[str] = set()
        self._has_list = False
        # The slots that were ours before the last list of members began, or the running one.
        self._listed_slots: set[int] = set()
        self._listing_slots: set[int] = set()
        self._refreshing = anyio.Lock()
        self._changed = Notifier()

    def add_controller(self, controller: Controller) -> None:
        self._observers.append(observer := FleetObserver(controller, self))
        self.deps.controllers.append(controller)
        controller.lifecycle.observers.append(observer)
        controller.fleet = observer.of

    async def follow_provider(self, *, task_status: TaskStatus[None]) -> None:
        """It has started once the members are known. None of them is waited for."""
        async with background_tasks(wait=True) as tasks:
            tasks.start_soon(self.provider.run)
            await self._changed.until(lambda: self._has_list)
            task_status.started()

    @contextlib.asynccontextmanager
    async def running(self, *, has_lease: bool) -> AsyncIterator[None]:
        async with background_tasks(wait=True) as engagements, background_tasks() as tasks:
            if not has_lease:
                await self.open_slots({0})
            tasks.start_soon(self._review_changes, engagements)
            try:
                yield
            finally:
                self.deps.is_stopping = True
                for engagement in self.engagements.values():
                    engagement.close()

    async def open_slots(self, slots: set[int]) -> None:
        # A slot may have been closed again while the controllers were opening it.
        for controller in self.deps.controllers[:1]:
            self.deps.served |= set(filter(controller.lifecycle.slots.serves, slots))
        self._review_soon(*self.listings)

    def close_slots(self, slots: set[int]) -> None:
        self.deps.served -= slots
        self._listed_slots -= slots
        self._listing_slots -= slots
        for engagement in self.engagements.values():
            for cache in engagement.caches:
                cache.close_slots(slots)

    async def release_slots(self, slots: set[int]) -> None:
        for engagement in list(self.engagements.values()):
            await engagement.objects.release_slots(slots)
        self._let_go_of_unused()

    def refusal_of(self, name: str) -> str:
        return self.listings[name].refusal or self._unloadable.get(name, "")

    def is_settled(self) -> bool:
        return not self._unreviewed and all(
            not one.is_closed and all(cache.is_settled() for cache in one.caches)
            for one in self.engagements.values()
        )

    async def relist(self) -> None:
        async def relist_one(engagement: Engagement) -> None:
            async with background_tasks() as tasks:
                tasks.start_soon(cancel_once_closed, engagement, tasks.cancel_scope)
                await engagement.relist()

        async def cancel_once_closed(engagement: Engagement, scope: anyio.CancelScope) -> None:
            await self._changed.until(lambda: engagement.is_closed)
            scope.cancel()

        await self.provider.refresh()
        await self._changed.until(lambda: not self._unreviewed)
        async with background_tasks(wait=True) as tasks:
            for engagement in self.engagements.values():
                tasks.start_soon(relist_one, engagement)

    def need(self, name: str, slot: int) -> float:
        engagement = self.engagements.get(name)
        children = engagement.children if engagement else None
        if name not in self.listings or self.refusal_of(name):
            return 0.0
        if not (children and children.is_wanted):
            self._review_soon(name)
        elif children.problem or slot in children.fresh:
            return 0.0
        now = time.monotonic()
        return max(0.0, self._needed_since.setdefault(name, now) + _PATIENCE_SECONDS - now)

    def children_in(self, name: str, slot: int) -> MemberChildren:
        if name not in self.listings:
            raise ClusterUnavailable(
                f"The fleet has no cluster named {name!r:.80}. Add it, or correct the name.",
                reason="NotInFleet",
            )
        if refusal := self.refusal_of(name):
            raise ClusterUnavailable(f"Cluster {name} is refused. {refusal}", reason="Refused")
        engagement = self.engagements.get(name)
        if engagement and engagement.children.problem and not engagement.is_closed:
            raise down(name, engagement.children.problem)
        if not (engagement and slot in engagement.children.fresh):
            raise ClusterUnavailable(f"Connecting to cluster {name}.", reason=CONNECTING)
        return engagement.children

    def with_children(self, slot: int) -> list[MemberChildren]:
        caches = (one.children for one in self.engagements.values() if one.name in self.listings)
        return [cache for cache in caches if slot in cache.fresh and not cache.problem]

    async def catch_up(self, slot: int) -> None:
        """A slot's last holder may have seen members and labels that our watch has not."""
        slots = self.deps.controllers[0].lifecycle.slots
        if slot in self._listed_slots or not isinstance(slots, OwnedSlots):
            return
        async with self._refreshing:
            if slot not in self._listed_slots:
                # Not `deps.served`: passes begin before the fleet is told of their slots.
                count = self.sharding.slots if self.sharding else 1
                self._listing_slots = set(filter(slots.serves, range(count)))
                await self.provider.refresh()
                self._listed_slots |= self._listing_slots

    def _publish(self, listings: list[Listing]) -> None:
        old, new, duplicates = self.listings, dict[str, Listing](), []
        for listing in listings:
            if new.setdefault(listing.name, listing) is not listing:
                refusal = f"{listing.origin}: {new[listing.name].origin} has its name. Rename it."
                duplicates.append(attrs.evolve(listing, access=None, refusal=refusal))
        for listing in duplicates:
            if listing not in self.duplicates:
                _log_refusal(listing.name, listing.refusal)
        self.listings, self.duplicates = dict(sorted(new.items())), duplicates
        for name in old.keys() | new.keys():
            if old.get(name) is not new.get(name) and old.get(name) != new.get(name):
                self._note_change(name, old.get(name), new.get(name))
        if self._assigner and old.keys() != new.keys():
            at_home = any(not one.spec.declaration.in_fleet for one in self.deps.controllers)
            slots = map(self.deps.slot_of, [*new, *([HOME] if at_home else ())])
            self._assigner.occupied = frozenset(slot for slot in slots if slot is not None)
        self._has_list = True
        self._changed.fire()

    def _note_change(self, name: str, old: Listing | None, new: Listing | None) -> None:
        if new and new.refusal and not (old and old.refusal == new.refusal):
            _log_refusal(name, new.refusal)
        elif self._has_list and not (old and new):
            get_logger().info(f"a cluster has {'joined' if new else 'left'}", cluster=name)
        if not (old and new and old.access == new.access and old.refusal == new.refusal):
            was_unloadable = self._unloadable.pop(name, None)
            self.refused_since.pop(name, None)
            if new and new.refusal:
                self.refused_since[name] = time.monotonic()
            self._review_soon(name)
            if was_unloadable or not (old and new and old.access and new.access):
                self._wake(name, None)
        if new is None:
            self._accesses.pop(name, None)
        elif new.access:
            self._warn_if_moved(name, new.access)
        if not (old and new and old.labels == new.labels):
            for observer in self._observers:
                for target in list(observer.dependents.by_target):
                    if isinstance(target, Selector) and any(
                        target.matches(one.labels) for one in (old, new) if one
                    ):
                        observer.wake(target, None)

    def _warn_if_moved(self, name: str, access: Access) -> None:
        before, self._accesses[name] = self._accesses.get(name), access
        if before is None or access.reaches_all_of(before):
            return
        get_logger().warning("a cluster has another server, or fewer namespaces", cluster=name)
        for observer in self._observers:
            observer.warn_owners(
                name,
                "ClusterChanged",
                f"Cluster {name} has another server, or fewer namespaces. Any children that can "
                "no longer be reached stay as they are.",
            )

    def _wake(self, name: str, slots: set[int] | None) -> None:
        self._needed_since.pop(name, None)
        for observer in self._observers:
            observer.wake(name, slots)

    def _is_used(self, name: str) -> bool:
        return any(name in observer.dependents.by_target for observer in self._observers)

    def _review_soon(self, *names: str) -> None:
        """Not now: a task that a pass started would inherit that pass's context."""
        self._unreviewed.update(names)
        self._changed.fire()

    def _let_go_of_unused(self) -> None:
        for name, engagement in self.engagements.items():
            if engagement.children.is_wanted and not self._is_used(name):
                engagement.children.want(False)
        self._review_soon(*self.engagements, *self._unloadable)

    async def _review_changes(self, engagements: TaskGroup) -> None:
        while True:
            with anyio.move_on_after(SWEEP_SECONDS):
                while True:
                    await self._changed.until(lambda: self._unreviewed)
                    # Loading credentials takes milliseconds, and there may be hundreds.
                    self._review(self._unreviewed.pop(), engagements)
                    self._changed.fire()
                    await anyio.lowlevel.checkpoint()
            self._let_go_of_unused()

    def _review(self, name: str, engagements: TaskGroup) -> None:
        listing, engagement = self.listings.get(name), self.engagements.get(name)
        if self.deps.is_stopping or (engagement and engagement.is_closed):
            return  # It is reviewed again when it has ended.
        has_objects = self._has_objects(name, engagement)
        has_users = self._is_used(name) or bool(engagement and engagement.children.is_wanted)
        access = listing.access if listing and (has_objects or has_users) else None
        if engagement and not (access and access.differs_only_in_credentials(engagement.access)):
            engagement.close()
        elif listing and access:
            try:
                engagement = self._engaged(name, access, engagements)
            except Exception as error:
                self._refuse(name, refusal_for(listing.origin, error))
            else:
                engagement.objects.want(has_objects)
                engagement.children.want(has_users)

    def _has_objects(self, name: str, engagement: Engagement | None) -> bool:
        if not any(one.spec.declaration.in_fleet for one in self.deps.controllers):
            return False
        slot, served = self.deps.slot_of(name), self.deps.served
        is_served = bool(served) if slot is None else slot in served
        return is_served or bool(engagement and engagement.objects.is_draining)

    def _engaged(self, name: str, access: Access, engagements: TaskGroup) -> Engagement:
        engagement = self.engagements.get(name)
        if engagement is None:
            engagement = self.engagements[name] = Engagement(name, access, self.deps)
            engagements.start_soon(self._run, engagement)
        elif engagement.access != access:
            engagement.swap_credentials(access)
        if self._unloadable.pop(name, None):
            self._wake(name, None)
        return engagement

    def _refuse(self, name: str, refusal: str) -> None:
        if self._unloadable.get(name) != refusal:
            self._unloadable[name], self.refused_since[name] = refusal, time.monotonic()
            _log_refusal(name, refusal)
            self._wake(name, None)
        if engagement := self.engagements.get(name):
            engagement.close()

    async def _run(self, engagement: Engagement) -> None:
        try:
            await engagement.run()
        finally:
            del self.engagements[engagement.name]
            self._review_soon(engagement.name)


def _log_refusal(name: str, refusal: str) -> None:
    get_logger().error("refusing a cluster", cluster=name, error=refusal)
