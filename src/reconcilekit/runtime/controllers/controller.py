"""Feeds one reconciler: from watched changes, through its queue, to its workers."""

import asyncio
import contextlib
import functools
import random
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any

import anyio

from reconcilekit.cache.echoes import Delta
from reconcilekit.cache.entry import Entry
from reconcilekit.cache.mirror import ALL_NAMESPACES, Mirror
from reconcilekit.cache.pacing import paced
from reconcilekit.cache.reflector import Reflector
from reconcilekit.model.key import Key
from reconcilekit.runtime.authoring.declaration import Declaration
from reconcilekit.runtime.authoring.reconciler import BaseReconciler, receiving_enqueues
from reconcilekit.runtime.authoring.watch import Watch
from reconcilekit.runtime.controllers.batches import BatchWork
from reconcilekit.runtime.controllers.options import Options
from reconcilekit.runtime.controllers.triggers import Triggers
from reconcilekit.runtime.controllers.work import Work
from reconcilekit.runtime.passes.context import Workplace
from reconcilekit.scheduling.agenda import Job
from reconcilekit.scheduling.lanes import Cause, Lane
from reconcilekit.scheduling.tasks import background_tasks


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
        self.workplace = workplace
        self.options = options
        self._primary = workplace.primary
        self._partition = workplace.territory.partition
        self._others = [mirror for _, mirror in watched]
        self._triggers = Triggers(
            self._primary.resource, workplace.cache, workplace.log, isinstance(work, BatchWork)
        )
        # Namespaces whose caches are all filled, or "" for all of them.
        self._open: dict[str, Reflector] = {}
        # Live changes to keys whose caches were still filling.
        self._early: dict[Key, Cause] = {}
        # Asked for by hand before then, as from `lifespan`.
        self._early_requests: dict[Key | str, tuple[Lane, float]] = {}

        self._primary.subscribers.append(self._on_own_change)
        for watch, mirror in watched:
            mirror.subscribers.append(functools.partial(self._on_related_change, watch))

    async def run(self) -> None:
        """Dispatches until its work is closed, and returns when the last pass has ended."""
        with receiving_enqueues(self._reconciler, self._enqueuer()), contextlib.closing(self.work):
            async with self._reconciler.lifespan(), background_tasks() as chores:
                await self._open_filled_namespaces()
                chores.start_soon(self._follow_namespaces)
                if self.options.resync:
                    chores.start_soon(self._resync, self.options.resync)
                self.is_started = True
                self.workplace.mirrors.progress.fire()
                await self.work.dispatcher.run()

    async def open_slots(self, slots: set[int]) -> None:
        """Enqueues their objects as an initial list does."""
        with self.work.gathering():
            await self._open_filled_namespaces()
            self._replay_early_requests()
            async for key in self._stored_keys(ALL_NAMESPACES):
                if self.is_open(key.namespace) and (entry := self._primary.store.get(key)):
                    self.work.gain(entry, self._initial_lane(entry), slots)

    def is_settled(self) -> bool:
        return self._filled_namespaces() == self._open and self.work.is_settled()

    def is_open(self, namespace: str) -> bool:
        return ALL_NAMESPACES in self._open or namespace in self._open

    def _on_own_change(self, delta: Delta) -> None:
        if delta.cause is Cause.INITIAL:
            return  # Each gets its pass when its namespace opens.
        if delta.superseded:
            return
        if delta.new is None:
            assert delta.old is not None
            self._early.pop(delta.key, None)
            if self.is_started or self.is_open(delta.key.namespace):
                self.work.gone(delta.old, _origin_job(delta), has_moved=delta.moved)
            return
        if self._partition.is_sharded and delta.old and self.is_open(delta.key.namespace):
            self.work.follow_move(delta.old, delta.new)
        declaration = self._declaration
        if not self._is_own_bookkeeping(delta) and self._triggers.passes(
            delta, declaration.when, declaration.codec, False
        ):
            cause = Cause.DELETE if delta.new.deleting else delta.cause
            # Even a pass that deleted its own object, and then failed for good, must finalize it.
            began_deleting = delta.new.deleting and not (delta.old and delta.old.deleting)
            is_news = began_deleting and self._is_own_write(delta)
            self._wake(delta.key, cause, None if is_news else _origin_job(delta))
        elif self.is_open(delta.key.namespace) and (newest := self._primary.store.get(delta.key)):
            self.work.reclassify(newest)

    def _on_related_change(self, watch: Watch[Any], delta: Delta) -> None:
        is_initial = delta.cause is Cause.INITIAL
        is_bookkeeping = self._is_own_bookkeeping(delta)
        if (is_initial and not self._open) or (is_bookkeeping and not watch._to):
            return
        cause = Cause.WATCH if watch._to else Cause.CHILD
        for key in self._triggers.keys_for(delta, watch):
            if is_bookkeeping and not _is_bystander(key, delta):
                continue
            if isinstance(key, str):
                lane = Lane.BACKGROUND if is_initial else Lane.CHANGE
                self._wake_batch(key, cause, lane, origin=_origin_job(delta))
            elif not is_initial:
                self._wake(key, cause, _origin_job(delta))
            else:
                # From a namespace that opened late, about an object elsewhere.
                self._request(key, Cause.INITIAL, Lane.BACKGROUND)

    def _is_own_write(self, delta: Delta) -> bool:
        origin = delta.echo_of.origin if delta.echo_of else None
        return origin is not None and origin.controller is self.workplace

    def _is_own_bookkeeping(self, delta: Delta) -> bool:
        return bool(delta.echo_of and delta.echo_of.is_bookkeeping and self._is_own_write(delta))

    def _wake(self, key: Key, cause: Cause, origin: Job[Any] | None) -> None:
        entry = self._primary.store.get(key)
        if entry is None:
            return
        if not self.is_open(key.namespace):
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
        if self.is_open(key.namespace) and (entry := self._primary.store.get(key)):
            self.work.add(entry, cause, lane, after)

    def _enqueuer(self) -> Callable[[Key | str, Lane, float], None]:
        loop, thread = asyncio.get_running_loop(), threading.get_ident()

        def enqueue(key: Key | str, lane: Lane, after: float) -> None:
            if threading.get_ident() != thread:
                with contextlib.suppress(RuntimeError):  # The Manager has just ended.
                    loop.call_soon_threadsafe(enqueue, key, lane, after)
            else:
                self._enqueue(key, lane, after)

        return enqueue

    def _enqueue(self, key: Key | str, lane: Lane, after: float) -> None:
        # Once started with no namespace to serve, an object's first pass will do for its requests.
        if not self._open and (isinstance(key, str) or not self.is_started):
            self._early_requests[key] = min(
                self._early_requests.get(key, (lane, after)), (lane, after)
            )
        elif isinstance(key, str):
            self._wake_batch(key, Cause.EXTERNAL, lane, after=after)
        else:
            key = key if self._primary.resource.namespaced else Key("", key.name)
            self._request(key, Cause.EXTERNAL, lane, after)

    def _filled_namespaces(self) -> dict[str, Reflector]:
        filled = {
            namespace: reflector
            for namespace, reflector in self._primary.reflectors.items()
            if reflector.filled
            and (not namespace or all(mirror.is_filled(namespace) for mirror in self._others))
        }
        # A call that lacked a namespace's members could remove them from the shared thing.
        must_wait = isinstance(self.work, BatchWork) and not self._open
        return {} if must_wait and len(filled) < len(self._primary.reflectors) else filled

    async def _follow_namespaces(self) -> None:
        progress = self.workplace.mirrors.progress
        while True:
            await progress.until(lambda: self._filled_namespaces() != self._open)
            await self._open_filled_namespaces()

    async def _open_filled_namespaces(self) -> None:
        filled = self._filled_namespaces()
        # One that has left the scope and come back has a new reflector.
        opening = [name for name in filled if filled[name] is not self._open.get(name)]
        self._open = filled
        store = self._primary.store
        with self.work.gathering():
            async for key in self._stored_keys(*opening):
                if cause := self._early.pop(key, None):
                    self._request(key, cause, Lane.CHANGE)
                elif entry := store.get(key):
                    self._request(key, Cause.INITIAL, self._initial_lane(entry))
            self._replay_early_requests()

    def _replay_early_requests(self) -> None:
        """A batch may have no members to bring it back, so its request waits for its slot."""
        serves = self.workplace.territory.serves_batch
        for asked in list(self._early_requests) if self._open else ():
            if isinstance(asked, Key) or serves(asked):
                self._enqueue(asked, *self._early_requests.pop(asked))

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
            async for key in self._stored_keys(ALL_NAMESPACES):
                keys_by_slice[hash((salt, key)) % slices].append(key)
            for keys in keys_by_slice:
                await anyio.sleep(period / slices)
                async for key in paced(keys):
                    self._request(key, Cause.RESYNC, Lane.BACKGROUND)

    def _stored_keys(self, *namespaces: str) -> AsyncIterator[Key]:
        """As they are now. By the time that one's turn comes, its object may have gone."""
        stored = [self._primary.store.entries(namespace) for namespace in namespaces]
        return paced(entry.key for entries in stored for entry in entries)


def _is_bystander(key: Key | str, delta: Delta) -> bool:
    """Whether a status that we wrote is news to this object, as to one that depends on it."""
    writer = _origin_job(delta)
    return isinstance(key, Key) and key != delta.key and (writer is None or key != writer.key)


def _origin_job(delta: Delta) -> Job[Any] | None:
    return delta.echo_of.origin.job if delta.echo_of and delta.echo_of.origin else None
