"""Feeds one reconciler: from watched changes, through its queue, to its workers."""

import asyncio
import functools
import random
import threading
from collections.abc import Callable
from typing import Any

import anyio
import anyio.lowlevel

from reconcilekit.cache.echoes import Delta
from reconcilekit.cache.entry import Entry
from reconcilekit.cache.mirror import ALL_NAMESPACES, Mirror
from reconcilekit.model.key import Key
from reconcilekit.runtime.batches import BatchWork
from reconcilekit.runtime.context import Workplace
from reconcilekit.runtime.declaration import Declaration
from reconcilekit.runtime.options import Options
from reconcilekit.runtime.reconciler import BaseReconciler
from reconcilekit.runtime.triggers import Triggers
from reconcilekit.runtime.watch import Watch
from reconcilekit.runtime.work import Work
from reconcilekit.scheduling.agenda import Job
from reconcilekit.scheduling.lanes import Cause, Lane
from reconcilekit.scheduling.tasks import background_tasks

_KEYS_BETWEEN_YIELDS = 1000


class Controller:
    def __init__(
        self,
        reconciler: BaseReconciler[Any],
        declaration: Declaration,
        workplace: Workplace,
        work: Work,
        options: Options,
        watched: list[tuple[Watch[Any], Mirror]],
    ) -> None:
        self.name = declaration.name
        self.work = work
        self.is_started = False
        self._reconciler = reconciler
        self._declaration = declaration
        self._workplace = workplace
        self._options = options
        self._primary = workplace.primary
        self._others = [mirror for _, mirror in watched]
        self._triggers = Triggers(
            self._primary.resource, workplace.cache, workplace.log, isinstance(work, BatchWork)
        )
        # Namespaces whose caches are all filled, or "" for all of them.
        self._open: set[str] = set()
        # Live changes to keys whose caches were still filling.
        self._early: dict[Key, Cause] = {}
        self._passes = anyio.CancelScope()

        self._primary.subscribers.append(self._on_own_change)
        for watch, mirror in watched:
            mirror.subscribers.append(functools.partial(self._on_related_change, watch))

    async def run(self) -> None:
        """Dispatches until `stop`, and returns when the last pass has ended."""
        async with self._reconciler.lifespan(), background_tasks() as chores:
            self._reconciler._rk_enqueue = self._enqueuer()
            try:
                await self._open_filled_namespaces()
                chores.start_soon(self._follow_namespaces)
                if self._options.resync:
                    chores.start_soon(self._resync, self._options.resync)
                self.is_started = True
                self._workplace.mirrors.progress.fire()
                with self._passes:
                    await self.work.dispatch()
            finally:
                self._reconciler._rk_enqueue = None
                self.work.close()

    def stop(self, grace: float) -> None:
        """Starts no more passes, and cancels those that outlast `grace` seconds."""
        self.work.close()
        self._passes.deadline = min(self._passes.deadline, anyio.current_time() + grace)

    def _is_open(self, namespace: str) -> bool:
        return ALL_NAMESPACES in self._open or namespace in self._open

    def _on_own_change(self, delta: Delta) -> None:
        if delta.cause is Cause.INITIAL:
            return  # Each gets its pass when its namespace opens.
        if delta.new is None:
            assert delta.old is not None
            self._early.pop(delta.key, None)
            if self._is_open(delta.key.namespace):
                self.work.gone(delta.old, _origin_job(delta))
            return
        declaration = self._declaration
        if not self._is_own_bookkeeping(delta) and self._triggers.passes(
            delta, declaration.when, declaration.codec, False
        ):
            cause = Cause.DELETE if delta.new.deleting else delta.cause
            self._wake(delta.key, cause, _origin_job(delta))
        elif self._is_open(delta.key.namespace) and (newest := self._primary.store.get(delta.key)):
            self.work.reclassify(newest)

    def _on_related_change(self, watch: Watch[Any], delta: Delta) -> None:
        is_initial = delta.cause is Cause.INITIAL
        if (is_initial and not self._open) or self._is_own_bookkeeping(delta):
            return
        cause = Cause.WATCH if watch._to else Cause.CHILD
        for key in self._triggers.keys_for(delta, watch):
            if isinstance(key, str):
                lane = Lane.BACKGROUND if is_initial else Lane.CHANGE
                self._wake_batch(key, cause, lane, origin=_origin_job(delta))
            elif not is_initial:
                self._wake(key, cause, _origin_job(delta))
            elif self._is_open(key.namespace):
                # From a namespace that opened late, about an object elsewhere.
                self._request(key, Cause.INITIAL, Lane.BACKGROUND)

    def _is_own_bookkeeping(self, delta: Delta) -> bool:
        write = delta.echo_of
        if write is None or write.origin is None:
            return False
        return write.is_bookkeeping and write.origin.controller is self._workplace

    def _wake(self, key: Key, cause: Cause, origin: Job[Any] | None) -> None:
        entry = self._primary.store.get(key)
        if entry is None:
            return
        if not self._is_open(key.namespace):
            if origin is None:
                self._early.setdefault(key, cause)
        elif origin is None:
            self.work.add(entry, cause, Lane.CHANGE)
        else:
            self.work.add_echo(entry, cause, origin)

    def _wake_batch(
        self,
        batch: str,
        cause: Cause,
        lane: Lane,
        *,
        after: float = 0.0,
        origin: Job[Any] | None = None,
    ) -> None:
        if batch and self._open and isinstance(self.work, BatchWork):
            self.work.wake_batch(batch, cause, lane, after, origin)

    def _request(self, key: Key, cause: Cause, lane: Lane, after: float = 0.0) -> None:
        if self._is_open(key.namespace) and (entry := self._primary.store.get(key)):
            self.work.add(entry, cause, lane, after)

    def _enqueuer(self) -> Callable[[Key | str, Lane, float], None]:
        loop, thread = asyncio.get_running_loop(), threading.get_ident()

        def enqueue(key: Key | str, lane: Lane, after: float) -> None:
            if threading.get_ident() != thread:
                loop.call_soon_threadsafe(enqueue, key, lane, after)
            elif isinstance(key, str):
                self._wake_batch(key, Cause.EXTERNAL, lane, after=after)
            else:
                key = key if self._primary.resource.namespaced else Key("", key.name)
                self._request(key, Cause.EXTERNAL, lane, after)

        return enqueue

    def _filled_namespaces(self) -> set[str]:
        return {
            namespace
            for namespace, reflector in self._primary.reflectors.items()
            if reflector.filled
            and (not namespace or all(mirror.is_filled(namespace) for mirror in self._others))
        }

    async def _follow_namespaces(self) -> None:
        progress = self._workplace.mirrors.progress
        while True:
            await progress.until(lambda: self._filled_namespaces() != self._open)
            await self._open_filled_namespaces()

    async def _open_filled_namespaces(self) -> None:
        for namespace in self._filled_namespaces() - self._open:
            self._open.add(namespace)
            for count, entry in enumerate(self._primary.store.entries(namespace), 1):
                if cause := self._early.pop(entry.key, None):
                    self._request(entry.key, cause, Lane.CHANGE)
                else:
                    self._request(entry.key, Cause.INITIAL, self._initial_lane(entry))
                if count % _KEYS_BETWEEN_YIELDS == 0:
                    await anyio.lowlevel.checkpoint()

    def _initial_lane(self, entry: Entry) -> Lane:
        """What changed while nobody was looking goes ahead of what did not."""
        observed = entry.observed_generation
        if observed is None:
            is_behind = self._declaration.codec.tracks_generation
        else:
            is_behind = observed < entry.generation
        return Lane.CATCH_UP if entry.deleting or is_behind else Lane.BACKGROUND

    async def _resync(self, period: float) -> None:
        """Gives each object one pass in each period, at a moment of its own."""
        slices = max(10, min(1000, round(period)))
        salt = random.random()
        while True:
            keys_by_slice: list[list[Key]] = [[] for _ in range(slices)]
            for count, entry in enumerate(self._primary.store.entries(), 1):
                keys_by_slice[hash((salt, entry.key)) % slices].append(entry.key)
                if count % (10 * _KEYS_BETWEEN_YIELDS) == 0:
                    await anyio.lowlevel.checkpoint()
            for keys in keys_by_slice:
                await anyio.sleep(period / slices)
                for count, key in enumerate(keys, 1):
                    self._request(key, Cause.RESYNC, Lane.BACKGROUND)
                    if count % _KEYS_BETWEEN_YIELDS == 0:
                        await anyio.lowlevel.checkpoint()


def _origin_job(delta: Delta) -> Job[Any] | None:
    return delta.echo_of.origin.job if delta.echo_of and delta.echo_of.origin else None
