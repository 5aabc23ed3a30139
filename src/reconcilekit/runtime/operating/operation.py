"""A Manager at work: starts its parts in order, and stops them in order."""

import contextlib
import hashlib
import socket
import time
from collections.abc import Iterator, Sequence

import anyio

from reconcilekit.api.client import Client
from reconcilekit.cache.client import CachedClient
from reconcilekit.cache.mirror import Mirror
from reconcilekit.cache.mirrors import Mirrors
from reconcilekit.coordination.coordinator import Membership
from reconcilekit.coordination.sharding import Sharding
from reconcilekit.coordination.standing import Timings
from reconcilekit.runtime.controllers.batches import BatchWork
from reconcilekit.runtime.controllers.controller import Controller
from reconcilekit.runtime.operating.assembly import Registration, build_controller
from reconcilekit.runtime.operating.freshness import Freshness
from reconcilekit.runtime.operating.handover import Handover
from reconcilekit.runtime.operating.scope import chosen_by_mode, follow_namespaces
from reconcilekit.runtime.operating.settings import Settings
from reconcilekit.runtime.operating.watchdog import Watchdog
from reconcilekit.runtime.passes.events import Recorder
from reconcilekit.runtime.passes.partition import Partition
from reconcilekit.runtime.passes.territory import Territory
from reconcilekit.scheduling.signal import Signal
from reconcilekit.scheduling.tasks import background_tasks
from reconcilekit.telemetry.logs import get_logger
from reconcilekit.telemetry.metrics import Metrics

_FLUSH_EVENTS_SECONDS = 2.0
# How much of the shutdown's grace may go on serving slots while their next holders load them.
_HANDOVER_SHARE = 0.25


class Operation:
    _mirrors: Mirrors
    _namespace_watch: Mirrors
    _recorder: Recorder
    _territory: Territory

    def __init__(self, grace: float) -> None:
        self.changed = Signal()
        self.client: CachedClient | None = None
        self.controllers: list[Controller] = []
        self.handover: Handover | None = None
        self.has_started = self.has_ended = self._is_stopping = False
        self.metrics = Metrics()
        self.identity = ""
        self.began = time.monotonic()
        self._grace = grace
        self._are_caches_filled = False

    def stop(self) -> None:
        self._is_stopping = True
        self.changed.fire()
        if self.client:
            self._territory.changed.fire()

    def all_mirrors(self) -> list[Mirror]:
        return [*self._mirrors, *self._namespace_watch] if self.client else []

    def health(self) -> dict[str, str | None]:
        """Only what a restart would mend."""
        mirrors = [] if self._is_stopping else self.all_mirrors()
        kinds = [m.kind for m in mirrors if any(one.is_dead for one in m.reflectors.values())]
        # The process is ending, but a thread or a lifespan may keep it from exiting.
        names = [one.name for one in self.controllers if one.work.dispatcher.has_failed]
        return {
            "informers": f"dead for {', '.join(kinds)}" if kinds else None,
            "dispatchers": f"dead for {', '.join(names)}" if names else None,
        }

    def readiness(self) -> dict[str, str | None]:
        """Each check, with what is wrong if it fails."""
        are_started = self._are_caches_filled and all(one.is_started for one in self.controllers)
        checks = {
            "caches": None if self._are_caches_filled else "not filled yet",
            "controllers": None if are_started else "not started yet",
            "shutdown": "stopping" if self._is_stopping else None,
        }
        if self.handover:
            checks["lease"] = None if self.handover.is_in_touch() else "no fresh heartbeat"
        return checks

    def is_idle(self) -> bool:
        return (
            all(mirror.echoes.is_idle() for mirror in self._mirrors)
            and all(controller.is_settled() for controller in self.controllers)
            and self._recorder.is_idle()
            and (self.handover is None or self.handover.is_settled())
        )

    async def relist(self) -> None:
        await self._namespace_watch.relist()
        await self._mirrors.relist()

    @contextlib.contextmanager
    def lifetime(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.client, self.has_ended = None, True
            self.changed.fire()

    async def run(
        self, added: Sequence[Registration], settings: Settings, sharding: Sharding | None
    ) -> None:
        async with (
            Client.connect(kubeconfig=settings.kubeconfig, context=settings.context) as client,
            background_tasks() as tasks,
        ):
            tasks.start_soon(self._abort_start_on_stop, tasks.cancel_scope)
            await self._assemble(client, added, settings, sharding)
            tasks.start_soon(self._recorder.run)
            tasks.start_soon(Watchdog(self.controllers, self.metrics.loop_lag_seconds.observe).run)
            await follow_namespaces(self._namespace_watch, self._mirrors, settings, tasks)
            await self._mirrors.wait_started()
            self._are_caches_filled = True
            await self._run_controllers(client, settings)
            with anyio.move_on_after(_FLUSH_EVENTS_SECONDS):
                await self._recorder.flush()

    async def _assemble(
        self,
        client: Client,
        added: Sequence[Registration],
        settings: Settings,
        sharding: Sharding | None,
    ) -> None:
        chosen = await chosen_by_mode(client, [one.declaration for one in added], settings)
        self.identity = identity = settings.identity or socket.gethostname()
        self._mirrors = mirrors = Mirrors(client)
        self._namespace_watch = Mirrors(client)
        self._territory = territory = Territory(Partition(sharding))
        self._recorder = recorder = Recorder(client, identity)
        self.client = CachedClient(client, mirrors, field_manager=client._field_manager)
        self.controllers = [
            await build_controller(
                one,
                settings,
                client=client,
                mirrors=mirrors,
                recorder=recorder,
                territory=territory,
                metrics=self.metrics,
            )
            for one in added
            if one.declaration.name in chosen
        ]
        if not (name := settings.shard_group or settings.leader_election):
            territory.served.add(0)
            return
        assert settings.lease_duration
        scopes = sorted((one.name, one.workplace.scope) for one in self.controllers)
        membership = Membership(
            name=name,
            sharding=sharding,
            identity=identity,
            scope=hashlib.blake2b(repr(scopes).encode(), digest_size=6).hexdigest(),
            namespace=settings.lease_namespace or client._namespace,
            timings=Timings(settings.lease_duration),
            kubeconfig=settings.kubeconfig,
            context=settings.context,
        )
        has_batches = any(isinstance(one.work, BatchWork) for one in self.controllers)
        freshness = Freshness(mirrors, self._namespace_watch, needs_all_namespaces=has_batches)
        self.handover = Handover(membership, territory, freshness, self.controllers)

    async def _run_controllers(self, client: Client, settings: Settings) -> None:
        async with background_tasks(wait=True) as running:
            for controller in self.controllers:
                running.start_soon(controller.run)
            await self._mirrors.progress.until(
                lambda: all(controller.is_started for controller in self.controllers)
            )
            # It joins last, so that a replica that cannot start is given no work.
            async with self.handover.running() if self.handover else contextlib.nullcontext():
                await self._territory.changed.until(self._has_joined_or_stopped)
                self.has_started = True
                self.changed.fire()
                get_logger().info(
                    "running",
                    controllers=[controller.name for controller in self.controllers],
                    server=client._connection.server,
                    namespaces=settings.named_namespaces or settings.namespace_selector or "all",
                )
                await self.changed.until(lambda: self._is_stopping)
                await self._wind_down()
            self._close_queues()

    def _close_queues(self) -> None:
        for controller in self.controllers:
            controller.work.close()

    def _has_joined_or_stopped(self) -> bool:
        return self._is_stopping or self.handover is None or self.handover.is_in_touch()

    async def _wind_down(self) -> None:
        """Stops dispatching, drains, cancels, and only then gives up its slots."""
        deadline = anyio.current_time() + self._grace
        if self.handover:
            await self.handover.stop_serving(patience=self._grace * _HANDOVER_SHARE)
        else:
            self._close_queues()
        with anyio.CancelScope(deadline=deadline):
            await self._territory.drain()
        if holds := self._territory.holds:
            get_logger().warning(
                "cancelling the passes that outlasted the shutdown's grace",
                passes=sorted(str(hold.subject) for hold in holds),
            )
            await self._territory.vacate()
        if self.handover and self.has_started:
            await self.handover.wait_left(deadline)

    async def _abort_start_on_stop(self, everything: anyio.CancelScope) -> None:
        await self.changed.until(lambda: self._is_stopping)
        if self.controllers and all(controller.is_started for controller in self.controllers):
            return
        # One is stuck in its lifespan, perhaps, while others have passes running.
        if any(controller.is_started for controller in self.controllers):
            await self._wind_down()
        everything.cancel()
