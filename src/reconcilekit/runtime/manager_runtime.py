"""A Manager at work: starts its parts in order, and stops them in order."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING

import anyio

from reconcilekit.api.client import Client
from reconcilekit.cache.client import CachedClient
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.concurrency import Notifier, background_tasks
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.builder import (
    ManagerSpec,
    build_handover,
    chosen_by_mode,
    controller_class,
)
from reconcilekit.runtime.cluster import HOME, Cluster
from reconcilekit.runtime.controller.controller import Controller
from reconcilekit.runtime.observers.history import PassHistory
from reconcilekit.runtime.observers.metrics import Metrics, PassMetrics
from reconcilekit.runtime.passes.lifecycle import PassLifecycle, Slots
from reconcilekit.runtime.passes.turns import Turns
from reconcilekit.runtime.settings import Settings
from reconcilekit.runtime.sharding.handover import Handover, SlotUser
from reconcilekit.runtime.watchdog import Watchdog
from reconcilekit.telemetry.logs import STDERR, get_logger

if TYPE_CHECKING:
    from reconcilekit.runtime.fleet.runtime import FleetRuntime

Server = Callable[["ManagerRuntime", Settings], contextlib.AbstractAsyncContextManager[object]]
"""Serves for the length of a block: from before the caches sync, and on a standby too."""

# How much of the shutdown's grace may go on serving slots while their next holders load them.
_HANDOVER_SHARE = 0.25


class ManagerRuntime:
    """One run of a `ManagerSpec`. It starts servers, caches, controllers and last its Lease."""

    def __init__(self, spec: ManagerSpec, servers: Sequence[Server]) -> None:
        self.spec = spec
        self.metrics = Metrics()
        self.changed = Notifier()
        self.clusters: dict[str, Cluster] = {}
        self.controllers: list[Controller] = []
        self.histories: dict[str, PassHistory] = {}
        self.client: Client | None = None
        self.handover: Handover | None = None
        self.fleet: FleetRuntime | None = None
        self.slots = Slots()
        self.has_begun = self.has_started = self.has_ended = False
        self.identity = ""
        self.began = time.monotonic()
        self.stopped_at: float | None = None
        self.webhook_port: int | None = None
        """Set once the webhook server listens."""
        self.is_webhook_probed = False
        """Whether anything routes by `/readyz/webhooks`, so that draining is worth the wait."""
        self.task_errors: dict[str, str] = {}
        self._servers = list(servers)

    @property
    def _is_stopping(self) -> bool:
        return self.stopped_at is not None

    def add_server(self, server: Server) -> None:
        """It starts after the others, and stops before them."""
        self._servers.append(server)

    async def run(self, settings: Settings) -> None:
        self.has_begun, self.identity = True, settings.replica_name
        try:
            async with contextlib.AsyncExitStack() as started:
                started.enter_context(STDERR.guarding())
                for server in self._servers:
                    await started.enter_async_context(server(self, settings))
                home = await started.enter_async_context(self._connected(HOME, settings))
                async with background_tasks() as tasks:
                    tasks.start_soon(self._abort_start_on_stop, tasks.cancel_scope)
                    await self._build_controllers(home, settings)
                    tasks.start_soon(
                        Watchdog(self.controllers, self.metrics.loop_lag_seconds.observe).run
                    )
                    if self.fleet:
                        await tasks.start(self.fleet.follow_provider)
                    await home.start()
                    await self._run_controllers(home, settings)
        finally:
            self.client, self.has_ended = None, True
            self.changed.fire()

    def stop(self) -> None:
        self.stopped_at = self.stopped_at or time.monotonic()
        self.changed.fire()
        self.slots.changed.fire()

    def all_informers(self) -> list[SharedInformer]:
        return [one for cluster in self.clusters.values() for one in cluster.all_informers()]

    def health(self) -> dict[str, str | None]:
        """Each check, with what is wrong if it fails. Only what a restart would mend counts."""
        # A member's informers are left out: a member must not be able to restart the operator.
        secrets = self.fleet.provider.informers if self.fleet else ()
        informers = [] if self._is_stopping else [*self.all_informers(), *secrets]
        kinds = [m.kind for m in informers if any(one.is_dead for one in m.reflectors.values())]
        # The process is ending, but a thread or a lifespan may keep it from exiting.
        names = [one.name for one in self.controllers if one.dispatcher.has_failed]
        return {
            "informers": f"dead for {', '.join(kinds)}" if kinds else None,
            "dispatchers": f"dead for {', '.join(names)}" if names else None,
        }

    def readiness(self) -> dict[str, str | None]:
        """Each check, with what is wrong if it fails."""
        has_synced = HOME in self.clusters and self.clusters[HOME].has_synced
        checks = {
            "caches": None if has_synced else "not filled yet",
            "controllers": None if has_synced and self._all_started() else "not started yet",
            "shutdown": "stopping" if self._is_stopping else None,
        }
        if self.handover:
            checks["lease"] = None if self.handover.is_in_touch() else "no fresh heartbeat"
        return checks

    def webhook_readiness(self) -> dict[str, str | None]:
        """It leaves out the caches, which may need a conversion in order to fill."""
        self.is_webhook_probed = True
        return {
            "webhooks": None if self.webhook_port else "not listening yet",
            "shutdown": "stopping" if self._is_stopping else None,
        }

    def is_idle(self) -> bool:
        return (
            all(cluster.is_idle() for cluster in self.clusters.values())
            and all(controller.is_settled() for controller in self.controllers)
            and (self.handover is None or self.handover.is_settled())
            and (self.fleet is None or self.fleet.is_settled())
        )

    async def relist(self) -> None:
        for cluster in list(self.clusters.values()):
            await cluster.relist()
        if self.fleet:
            await self.fleet.relist()

    @contextlib.asynccontextmanager
    async def _connected(self, name: str, settings: Settings) -> AsyncIterator[Cluster]:
        try:
            async with Cluster.open(name, settings) as self.clusters[name]:
                if self.spec.conversions:
                    from reconcilekit.cache.storage_view import storage_views

                    self.clusters[name].informers.views = storage_views(self.spec.conversions)
                yield self.clusters[name]
        finally:
            self.clusters.pop(name, None)

    async def _build_controllers(self, home: Cluster, settings: Settings) -> None:
        live = home.client
        names = await chosen_by_mode(live, self.spec.declarations, settings)
        specs = [one for one in self.spec.controllers if one.declaration.name in names]
        shared = live.connection, live.discovery, live.schemas, live.field_manager, live.namespace
        self.client = Client(CachedClient(*shared, informers=home.informers.by_kind))
        sharding = self.spec.sharding_for(settings)
        if self.spec.fleet:
            from reconcilekit.runtime.fleet.runtime import FleetRuntime

            self.fleet = FleetRuntime(self.spec.fleet, home, settings, sharding)
            sharding = self.fleet.sharding
        self.handover = await build_handover(home, specs, settings, sharding)
        self.slots = self.handover.slots if self.handover else self.slots
        controllers: list[Controller] = []
        turns = Turns()
        for spec in specs:
            name = spec.declaration.name
            history = self.histories[name] = PassHistory()
            extra = (new_observer(name) for new_observer in self.spec.observers)
            lifecycle = PassLifecycle(
                self.slots, turns, [PassMetrics(name, self.metrics), history, *extra]
            )
            controllers.append(controller_class(spec)(spec, lifecycle))
            if self.fleet:
                self.fleet.add_controller(controllers[-1])
            if not spec.declaration.in_fleet:
                await controllers[-1].add_cluster(home, self.slots)
        for codec in (codec for one in self.spec.webhooks for codec in one.cached):
            await home.informers.get(codec, Selector(), metadata_only=False)
        self.controllers += controllers

    async def _run_controllers(self, home: Cluster, settings: Settings) -> None:
        handover, fleet = self.handover, self.fleet
        users: list[SlotUser] = [*self.controllers, *([fleet] if fleet else ())]
        async with background_tasks(wait=True) as running:
            for controller in self.controllers:
                running.start_soon(controller.run, self.changed)
            await self.changed.until(self._all_started)
            # It joins last, so that a replica that cannot start is given no work.
            async with (
                fleet.running(has_lease=bool(handover)) if fleet else contextlib.nullcontext(),
                handover.running(users) if handover else contextlib.nullcontext(),
                self._running_tasks(home),
            ):
                await self.slots.changed.until(
                    lambda: self._is_stopping or handover is None or handover.is_in_touch()
                )
                self.has_started = True
                self.changed.fire()
                get_logger().info(
                    "running",
                    controllers=[controller.name for controller in self.controllers],
                    server=home.client.connection.server,
                    namespaces=settings.named_namespaces or settings.namespace_selector or "all",
                )
                await self.changed.until(lambda: self._is_stopping)
                await self._wind_down()
            self.close_queues()

    def _running_tasks(self, home: Cluster) -> contextlib.AbstractAsyncContextManager[None]:
        if not self.spec.tasks:
            return contextlib.nullcontext()
        from reconcilekit.runtime.tasks import Tasks

        tasks = Tasks(home, self.slots, self.metrics.registry, self.task_errors)
        return tasks.running(self.spec.tasks, lambda: self._is_stopping)

    def close_queues(self) -> None:
        for controller in self.controllers:
            controller.queue.close()

    def _all_started(self) -> bool:
        return all(controller.has_started for controller in self.controllers)

    async def _wind_down(self) -> None:
        """Lets passes end, and cancels those that outlast the grace. Slots go as they drain."""
        grace = self.spec.shutdown_grace
        deadline = anyio.current_time() + grace
        if self.handover:
            await self.handover.stop_serving(patience=grace * _HANDOVER_SHARE)
        else:
            self.close_queues()
        with anyio.CancelScope(deadline=deadline):
            await self.slots.drain()
        if self.slots.running:
            get_logger().warning(
                "cancelling the passes that outlasted the shutdown's grace",
                passes=sorted(str(active.subject.key) for active in self.slots.running),
            )
            await self.slots.drain(cancel=True)
        if self.handover and self.has_started:
            await self.handover.wait_left(deadline)

    async def _abort_start_on_stop(self, everything: anyio.CancelScope) -> None:
        await self.changed.until(lambda: self._is_stopping)
        if self.has_started or (self.controllers and self._all_started()):
            return
        # One is stuck in its lifespan, perhaps, while others have passes running.
        if any(controller.has_started for controller in self.controllers):
            await self._wind_down()
        everything.cancel()
