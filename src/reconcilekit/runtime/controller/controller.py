"""Runs one reconciler: its queue, its workers, and a source for each of its clusters."""

import abc
import asyncio
import contextlib
import math
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import anyio
import attrs

from reconcilekit.cache.informer import SharedInformer
from reconcilekit.cache.typed import Cache
from reconcilekit.concurrency import Notifier, background_tasks
from reconcilekit.model.checks import optional, positive
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.cluster import HOME, Cluster
from reconcilekit.runtime.controller.source import Source
from reconcilekit.runtime.passes.deps import ControllerDeps, OwnedType, PassInFleet, Request
from reconcilekit.runtime.passes.lifecycle import (
    ActivePass,
    Dispatcher,
    PassLifecycle,
    Slots,
    call_hook,
    stepped,
)
from reconcilekit.runtime.reconciler.base import (
    BaseReconciler,
    BatchReconciler,
    Enqueue,
    Reconciler,
    receiving_enqueues,
)
from reconcilekit.runtime.reconciler.declaration import Declaration, overrides
from reconcilekit.runtime.reconciler.watch import WatchSpec
from reconcilekit.scheduling.fairness import Fairness, internals_of
from reconcilekit.scheduling.policy import Backoff, Cause, Debounce, Lane, LanePolicy
from reconcilekit.scheduling.priority_queue import PriorityQueue
from reconcilekit.scheduling.scheduler import check_options
from reconcilekit.scheduling.stats import QueueStats
from reconcilekit.telemetry.logs import get_logger

Watched = Sequence[tuple[WatchSpec, SharedInformer]]

# Fan-out takes turns on the event loop with the groups. No namespace or label has this name.
_FAN_OUT_GROUP = "(fan-out)"


@attrs.frozen(kw_only=True)
class ControllerSpec:
    """One call of `Manager.add`: a reconciler, and how it is to be run."""

    reconciler: BaseReconciler[Any]
    declaration: Declaration
    workers: int
    timeout: float | None
    resync: float | None
    selector: Selector
    fairness: Fairness | None
    lanes: LanePolicy | None
    backoff: Backoff | None
    debounce: Debounce | None
    new_queue: Callable[..., PriorityQueue[Any]] = PriorityQueue
    only: Key | None = None
    """If set, no other object is ever due. The test kit runs a single pass that way."""

    def __attrs_post_init__(self) -> None:
        check_options(self.workers, self.fairness, self.lanes, self.backoff, self.debounce)
        optional(positive)("timeout", self.timeout)
        optional(positive)("resync", self.resync)


class Controller(abc.ABC):
    """Runs one reconciler. A subclass says what a piece of work is: an object, or a batch."""

    needs_all_objects = False
    """Whether a pass must see every object of its kind, of all namespaces and all slots."""
    stats: QueueStats
    dispatcher: Dispatcher[Any]

    def __init__(self, spec: ControllerSpec, lifecycle: PassLifecycle, **key_options: Any) -> None:
        self.name = spec.declaration.name
        self.spec = spec
        self.lifecycle = lifecycle
        self.group_by, arbiter = internals_of(spec.fairness)
        self.queue = spec.new_queue(arbiter, workers=spec.workers, lanes=spec.lanes, **key_options)
        self.sources: dict[str, Source] = {}
        """By the names of their clusters."""
        self.has_started = False
        self.fleet: Callable[[ActivePass], PassInFleet] | None = None

    @property
    def home(self) -> Source:
        return self.sources[HOME]

    async def add_cluster(self, cluster: Cluster, slots: Slots) -> Source:
        """Asks the cluster for the informers that the reconciler needs. Call before it starts."""
        declaration = self.spec.declaration
        primary = await cluster.primary_informer(declaration.codec, self.spec.selector)
        slots.store_objects(primary, everything=self.needs_all_objects)
        watched = []
        owned: dict[tuple[str, str], OwnedType] = {}
        for watch in declaration.watches:
            informer = await cluster.informers.get(
                watch.codec,
                watch.selector,
                metadata_only=watch.metadata_only,
                optional=watch.optional,
                narrowing=watch.narrowing_for(primary.resource.group, primary.kind),
            )
            watched.append((watch, informer))
            everything = bool(watch.to) or self.needs_all_objects
            slots.store_objects(informer, everything=everything, owned_by=primary)
            if watch.to is None:
                informer.keep_managed_fields({declaration.name, *declaration.takes_over})
                kind = informer.api_version, informer.kind
                owned.setdefault(kind, OwnedType(kind in declaration.prunes)).informers.append(
                    informer
                )
                owned[kind].is_anywhere |= watch.anywhere
        used = list(dict.fromkeys([primary, *(informer for _, informer in watched)]))
        for informer in used:
            for index in declaration.indexes:
                informer.add_index(index)
        deps = ControllerDeps(
            name=self.name,
            codec=declaration.codec,
            takes_over=declaration.takes_over,
            owned=owned,
            may_prune=bool(declaration.prunes),
            cluster=cluster,
            primary=primary,
            scope=cluster.describe_scope(primary),
            cache=Cache(used),
            log=get_logger(controller=self.name, **_naming(cluster.name)),
            # The workers are the cap. anyio's default of 40 threads would be a hidden one.
            threads=anyio.CapacityLimiter(math.inf),
            holds_lease=self.lifecycle.slots.holds_lease,
            fleet=self.fleet,
        )
        source = self.sources[cluster.name] = self._new_source(deps, watched, slots)
        return source

    @contextlib.asynccontextmanager
    async def watching(self, source: Source) -> AsyncIterator[None]:
        """Queues a source's objects, and goes on with new namespaces and resyncs."""
        async with background_tasks() as tasks:
            await source.start()
            tasks.start_soon(source.follow_namespaces)
            tasks.start_soon(self._fan_out, source)
            tasks.start_soon(source.fights.run)
            if self.spec.resync:
                tasks.start_soon(source.resync, self.spec.resync)
            yield

    async def run(self, started: Notifier) -> None:
        """Dispatches until its queue is closed, and returns when the last pass has ended."""
        reconciler = self.spec.reconciler
        with receiving_enqueues(reconciler, self._enqueuer()), contextlib.closing(self.queue):
            home = self.sources.get(HOME)
            async with (
                reconciler.lifespan(),
                self.watching(home) if home else contextlib.nullcontext(),
            ):
                self.has_started = True
                started.fire()
                await self.dispatcher.run()

    async def open_slots(self, slots: set[int]) -> None:
        """At home. The fleet opens, closes and releases the slots of each member."""
        if home := self.sources.get(HOME):
            await home.open_slots(slots)
        for observer in self.lifecycle.observers:
            observer.slots_opened(set(filter(self.lifecycle.slots.serves, slots)))

    def close_slots(self, slots: set[int]) -> None:
        for observer in self.lifecycle.observers:
            observer.slots_closed(slots)
        if home := self.sources.get(HOME):
            home.close_slots(slots)

    async def release_slots(self, slots: set[int]) -> None:
        if home := self.sources.get(HOME):
            await home.runner.release_slots(slots)

    def running(self) -> list[ActivePass]:
        return [one for one in self.lifecycle.slots.running.copy() if one.deps.name == self.name]

    def errors(self) -> dict[Request, str]:
        """The last error of each object whose last pass failed."""
        errors = self.lifecycle.failures.errors()
        for source in self.sources.values():
            errors |= source.runner.errors()
        return errors

    def is_settled(self) -> bool:
        sources = self.sources.values()
        return all(source.is_settled() for source in sources) and self.stats.key_queue.is_settled()

    @abc.abstractmethod
    def forget(self, subject: Request, request: Request) -> None:
        """Drops an object's waiting pass, backoff and failure."""

    @abc.abstractmethod
    def requeue(
        self, subject: Request, request: Request, cause: Cause, lane: Lane, group: str
    ) -> None:
        """Queues a job again that was taken from the queue and put aside."""

    @abc.abstractmethod
    def _new_source(self, deps: ControllerDeps, watched: Watched, slots: Slots) -> Source: ...

    async def _fan_out(self, source: Source) -> None:
        turns = self.lifecycle.turns.of(_FAN_OUT_GROUP, is_urgent=False, lane=Lane.CHANGE)
        await stepped(source.fan_out.run(), turns)

    def _enqueuer(self) -> Enqueue:
        loop, thread = asyncio.get_running_loop(), threading.get_ident()

        def enqueue(key: Key | str, lane: Lane, after: float, cluster: str | None) -> None:
            if threading.get_ident() == thread:
                for name in self.sources if cluster is None else self.sources.keys() & {cluster}:
                    self.sources[name].enqueue(key, lane, after)
                return
            with contextlib.suppress(RuntimeError):  # The Manager has just ended.
                loop.call_soon_threadsafe(enqueue, key, lane, after, cluster)

        return enqueue


async def call_released(spec: ControllerSpec, deps: ControllerDeps, keys: Sequence[Any]) -> None:
    reconciler = spec.reconciler
    base = BatchReconciler if isinstance(reconciler, BatchReconciler) else Reconciler
    if overrides(reconciler, base, "released"):
        cluster = _naming(deps.cluster.name)
        await call_hook(deps.log, reconciler, "released", keys, timeout=spec.timeout, **cluster)


def _naming(cluster: str) -> dict[str, str]:
    return {"cluster": cluster} if cluster else {}
