"""Turns the events of one cluster's informers into requests for one controller."""

import collections
import functools
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import anyio

from reconcilekit.cache.index import decode
from reconcilekit.cache.informer import ALL_NAMESPACES, SharedInformer
from reconcilekit.cache.store import Entry, is_newer
from reconcilekit.cache.writes import Delta
from reconcilekit.concurrency import paced
from reconcilekit.model.codec import Codec
from reconcilekit.model.errors import DecodeError, as_exception, text_of
from reconcilekit.model.key import Key
from reconcilekit.runtime.controller.fan_out import FanOut, Reason
from reconcilekit.runtime.controller.fights import WRITES_FOR_A_SUSPECT, Fights
from reconcilekit.runtime.passes.deps import ControllerDeps, Request
from reconcilekit.runtime.passes.lifecycle import PassSteps
from reconcilekit.runtime.reconciler.base import check_key
from reconcilekit.runtime.reconciler.declaration import Declaration
from reconcilekit.runtime.reconciler.watch import Predicate, WatchSpec, lets_through
from reconcilekit.scheduling.key_queue import ActiveJob
from reconcilekit.scheduling.policy import Cause, Lane
from reconcilekit.scheduling.stats import KeyStatus

Origin = ActiveJob[Any] | None
"""The job whose write caused an event. `None` if somebody else caused it."""


class Runner(PassSteps[Any], Protocol):
    """Queues and runs one controller's passes in one cluster. Its source tells it what happened."""

    def add(
        self,
        entry: Entry,
        cause: Cause,
        lane: Lane,
        after: float = 0.0,
        origin: Origin = None,
        is_fan_out: bool = False,
    ) -> None:
        """Asks for a pass. With an `origin`, the lane follows from that job's."""

    def on_update(self, old: Entry, new: Entry) -> None:
        """Any update may have moved the object to another slot."""

    def reclassify(self, entry: Entry) -> None:
        """The object changed in a way that needs no pass, but may have changed its group."""

    def on_delete(self, last: Entry, origin: Origin, *, has_moved: bool) -> None:
        """It was deleted or left the scope, or else has moved to a slot that is not stored."""

    def paused(self) -> AbstractContextManager[None]:
        """Surrounds the enqueuing of a whole list."""

    def add_if_in(self, slots: set[int], entry: Entry, lane: Lane) -> None:
        """Asks for an initial pass, if the object has anything to do with these slots."""

    def close_slots(self, slots: set[int]) -> None:
        """Drops their waiting passes, timers and backoffs."""

    async def release_slots(self, slots: set[int]) -> None:
        """Tells the reconciler what it had in these closed slots, where no pass runs any more."""

    def slot_of(self, entry: Entry) -> int | None:
        """The slot that its passes run in. `None` if it gets none."""

    def subjects_of(self, key: Key) -> list[Request]:
        """What its passes are for: the object itself, or its batches."""

    def status_of(self, key: Key) -> KeyStatus | None: ...

    def errors(self) -> dict[Request, str]:
        """Those of objects that could not even be queued."""


class Source:
    """Subscribes to the informers of one controller in one cluster, and wakes the right objects.

    A namespace is open once all those informers have synced it. Until then, its objects wait.
    """

    def __init__(
        self,
        deps: ControllerDeps,
        declaration: Declaration,
        runner: Runner,
        watched: Sequence[tuple[WatchSpec, SharedInformer]],
    ) -> None:
        self.deps = deps
        self.runner = runner
        self.steps: PassSteps[Any] = runner
        """In a member of the fleet, the runner's steps are wrapped."""
        self._declaration = declaration
        self._primary = deps.primary
        self._others = [informer for _, informer in watched]
        self._has_started = self._is_stopped = False
        # The stay of each open namespace, or of "" for all of them.
        self._open: dict[str, object] = {}
        # The namespaces that an informer has news of, and those that have synced but are not open.
        self._unchecked = {ALL_NAMESPACES}
        self._openable: dict[str, object] = {}
        for informer in {deps.primary, *self._others}:
            informer.scope.listeners.append(self._unchecked.add)
        # Live changes, and calls of `enqueue`, from before their namespace was open.
        self._early_changes: dict[Key, Cause] = {}
        self._early_requests: dict[Any, tuple[Lane, float]] = {}
        self.fan_out = FanOut(self._map, self._wake_watcher, runner.paused)
        self.fights = Fights(deps)
        deps.primary.subscribe(self._on_primary_event)
        for watch, informer in watched:
            self.subscribe_to(watch, informer)

    def subscribe_to(self, watch: WatchSpec, informer: SharedInformer) -> None:
        informer.subscribe(functools.partial(self._on_related_event, watch, informer))

    def wake_among_many(self, key: Any) -> None:
        """For a change in the fleet, which counts as one to a watched object."""
        self._wake(key, Cause.WATCH, None, 0.0, True)

    async def start(self) -> None:
        await self._open_synced_namespaces()
        self._has_started = True

    def stop(self) -> None:
        """Closes every namespace, so that no event asks for a pass any more."""
        self._open, self._has_started, self._is_stopped = {}, False, True

    async def follow_namespaces(self) -> None:
        while True:
            progress = self.deps.cluster.informers.progress
            await progress.until(self._has_openable)
            await self._open_synced_namespaces()

    async def resync(self, period: float) -> None:
        """Gives each object one pass in each period, at a moment of its own."""
        slices = max(10, min(1000, round(period)))
        salt = random.random()
        while True:
            keys_by_slice: dict[int, list[Key]] = collections.defaultdict(list)
            async for key in self._stored_keys(ALL_NAMESPACES):
                keys_by_slice[hash((salt, key)) % slices].append(key)
            for number in range(slices):
                await anyio.sleep(period / slices)
                async for key in paced(keys_by_slice.pop(number, ())):
                    self._request(key, Cause.RESYNC, Lane.BACKGROUND)

    async def open_slots(self, slots: set[int]) -> None:
        """Enqueues their objects as an initial list does."""
        with self.runner.paused():
            await self._open_synced_namespaces()
            async for key in self._stored_keys(ALL_NAMESPACES):
                if self.is_open(key.namespace) and (entry := self._primary.store.get(key)):
                    self.runner.add_if_in(slots, entry, self._initial_lane(entry))

    def close_slots(self, slots: set[int]) -> None:
        self.runner.close_slots(slots)
        self.deps.rewritten.clear()  # Another replica may now apply under our name.

    def enqueue(self, target: Any, lane: Lane, after: float) -> None:
        if self._open:
            self._request(self._checked(target), Cause.EXTERNAL, lane, after)
        # After the start, one for an object is dropped: it gets a pass when its namespace opens.
        elif not (self._has_started and isinstance(target, Key)):
            earlier = self._early_requests.get(target, (lane, after))
            self._early_requests[target] = min(earlier, (lane, after))

    def is_settled(self) -> bool:
        return not self._has_openable() and self.fan_out.is_idle()

    def is_open(self, namespace: str) -> bool:
        return ALL_NAMESPACES in self._open or namespace in self._open

    def _on_primary_event(self, delta: Delta) -> None:
        # An object of the first list gets its pass when its namespace opens.
        if delta.cause is Cause.INITIAL or delta.superseded:
            return
        old, new, is_open = delta.old, delta.new, self.is_open(delta.key.namespace)
        if new is None:
            self._early_changes.pop(delta.key, None)
            if old and (self._has_started or is_open):
                self.runner.on_delete(old, _origin_of(delta), has_moved=delta.moved)
            return
        if old and is_open:
            self.runner.on_update(old, new)
        declaration, fought_over = self._declaration, self._fought_over(delta, self._primary)
        if not self._is_own_bookkeeping(delta) and self._matches_predicates(
            delta, declaration.when, declaration.codec, metadata_only=False
        ):
            # Our own delete counts as a change, so that `finalize` runs even after a TerminalError.
            is_news = new.deleting and not (old and old.deleting) and self._is_own_write(delta)
            cause = Cause.DELETE if new.deleting else delta.cause
            if not (fought_over and self._holds_off(delta.key, cause, fought_over)):
                self._wake(delta.key, cause, None if is_news else _origin_of(delta))
        elif is_open and (newest := self._primary.store.get(delta.key)):
            self.runner.reclassify(newest)

    def _on_related_event(self, watch: WatchSpec, informer: SharedInformer, delta: Delta) -> None:
        if delta.old and delta.new is None:
            self.deps.rewritten.pop(delta.old.uid, None)
        is_initial, is_bookkeeping = delta.cause is Cause.INITIAL, self._is_own_bookkeeping(delta)
        fought_over = self._fought_over(delta, informer)
        if (is_initial and not self._open) or (is_bookkeeping and not watch.to):
            return
        if not self._matches_predicates(delta, watch.when, watch.codec, watch.metadata_only):
            return
        # Both the old and the new state count: a child can change its owner.
        states, origin = list(filter(None, (delta.old, delta.new))), _origin_of(delta)
        if watch.to:
            reason = Reason(origin, is_initial, is_bookkeeping, fought_over)
            self.fan_out.add(watch, delta.key, states, reason)
            return
        for key in dict.fromkeys(key for entry in states for key in self._map(entry, watch)):
            if is_initial:  # From a namespace that opened late, about an object elsewhere.
                self._request(key, Cause.INITIAL, Lane.BACKGROUND)
            elif not (fought_over and self._holds_off(key, Cause.CHILD, fought_over)):
                self._wake(key, Cause.CHILD, origin)

    def _wake_watcher(self, key: Any, watched: Key, reason: Reason, is_fan_out: bool) -> None:
        if reason.is_bookkeeping:
            # A status that we wrote is news only to other objects, which may depend on it.
            writer = reason.origin and reason.origin.key
            if (
                not isinstance(key, Key)
                or key == watched
                or writer == (self.deps.cluster.name, key)
            ):
                return
        if reason.is_initial:
            self._request(key, Cause.INITIAL, Lane.BACKGROUND)
        elif not (reason.fought_over and self._holds_off(key, Cause.WATCH, reason.fought_over)):
            self._wake(key, Cause.WATCH, reason.origin, 0.0, is_fan_out)

    def _fought_over(self, delta: Delta, informer: SharedInformer) -> str:
        """The object's UID, if the event is part of a fight over one of its fields."""
        old, new, writes = delta.old, delta.new, self.fights.writes
        if not (old and new) or old.deleting != new.deleting:
            return ""
        if job := _origin_of(delta) if self._is_own_write(delta) else None:
            writes[new.uid] += 1
        if writes.get(new.uid, 0) < WRITES_FOR_A_SUSPECT:
            return ""
        writer = self._object_of(job) if job else None
        return new.uid if self.fights.judge(informer, old, new, writer) else ""

    def _holds_off(self, key: Key, cause: Cause, fought_over: str) -> bool:
        """Asks for a later pass, if a pass now would fight back."""
        if delay := self._fight_delay(fought_over, key):
            self._wake(key, cause, None, delay)
        return delay > 0

    def _fight_delay(self, fought_over: str, key: Key) -> float:
        return self.fights.delay(fought_over, key)

    def _object_of(self, job: ActiveJob[Any]) -> Key:
        request: Request = job.key
        return request.key

    def _is_own_write(self, delta: Delta) -> bool:
        origin = delta.echo_of.origin if delta.echo_of else None
        return origin is not None and origin.controller is self.deps

    def _is_own_bookkeeping(self, delta: Delta) -> bool:
        """Whether this controller wrote a status or a finalizer, which asks for no pass."""
        echo = delta.echo_of
        return bool(echo and echo.is_status_or_finalizer and self._is_own_write(delta))

    def _matches_predicates(
        self, delta: Delta, when: Sequence[Predicate], codec: Codec[Any], metadata_only: bool
    ) -> bool:
        old, new = delta.old, delta.new
        if not (when and old and new) or old.deleting != new.deleting:
            return True
        if is_newer(new.resource_version, old.resource_version) is False:
            return True  # etcd was restored, which may have undone what a pass wrote.
        read = functools.partial(decode, codec, metadata_only=metadata_only)
        try:
            return any(lets_through(predicate, old, new, read) for predicate in when)
        except DecodeError:
            return True
        except BaseException as error:
            changed, trace = f"{codec.kind} {new.key}", as_exception(error)
            self.deps.log.error(
                "a predicate failed; running a pass", changed=changed, exc_info=trace
            )
            return True

    def _map(self, entry: Entry, watch: WatchSpec) -> list[Any]:
        """The owner of a child, or what a watch's `to` gives."""
        if watch.to is None:
            owner, primary = entry.owner, self._primary.resource
            if owner is None or (owner.group, owner.kind) != (primary.group, primary.kind):
                return []
            return [
                Key(
                    (owner.namespace or entry.key.namespace) if primary.namespaced else "",
                    owner.name,
                )
            ]
        try:
            found = watch.to(decode(watch.codec, entry, watch.metadata_only), self.deps.cache)
            keys = [found] if isinstance(found, Key | str) else list(found or ())
            return [self._checked(key) for key in keys]
        except BaseException as error:
            self.deps.log.error(
                "a watch's `to` failed",
                changed=f"{watch.codec.kind} {entry.key}",
                error=text_of(as_exception(error)),
                exc_info=not isinstance(error, DecodeError),
            )
            return []

    def _checked(self, key: object) -> Any:
        if not isinstance(key, Key):
            raise TypeError(f"It must give rk.Key(namespace, name), not a {type(key).__name__}.")
        check_key(key)
        return key if self._primary.resource.namespaced else Key("", key.name)

    def _wake(
        self, key: Key, cause: Cause, origin: Origin, after: float = 0.0, is_fan_out: bool = False
    ) -> None:
        if entry := self._primary.store.get(key):
            if self.is_open(key.namespace):
                self.runner.add(entry, cause, Lane.CHANGE, after, origin, is_fan_out)
            elif origin is None:
                self._early_changes.setdefault(key, cause)

    def _request(self, key: Key, cause: Cause, lane: Lane, after: float = 0.0) -> None:
        if self.is_open(key.namespace) and (entry := self._primary.store.get(key)):
            self.runner.add(entry, cause, lane, after)

    def _check_namespaces(self) -> None:
        """Closes those that have left or are no longer synced, and notes those that may open."""
        stays, names = self._primary.scope.stays, set(self._unchecked)
        self._unchecked.clear()
        if ALL_NAMESPACES in names:  # News of a cluster-scoped kind concerns them all.
            names.update(stays, self._open, self._openable)
        for name in names:
            is_synced = (name in stays and not self._is_stopped) and all(
                one.has_synced(name) for one in (self._primary, *(self._others if name else ()))
            )
            # One that has left the scope and come back has a new stay.
            if not (is_synced and self._open.get(name) is stays[name]):
                self._open.pop(name, None)
                self._openable.pop(name, None)
                if is_synced:
                    self._openable[name] = stays[name]

    def _has_openable(self) -> bool:
        self._check_namespaces()
        return bool(self._openable) and self._may_open(len(self._openable))

    def _may_open(self, synced: int) -> bool:
        """Whether so many namespaces that are not open yet may be opened."""
        return not self._is_stopped

    async def _open_synced_namespaces(self) -> None:
        opening: dict[str, object] = {}
        if self._has_openable():
            opening, self._openable = self._openable, {}
        self._open |= opening
        with self.runner.paused():
            async for key in self._stored_keys(*opening):
                if cause := self._early_changes.pop(key, None):
                    self._request(key, cause, Lane.CHANGE)
                elif entry := self._primary.store.get(key):
                    self._request(key, Cause.INITIAL, self._initial_lane(entry))
            for target in list(self._early_requests) if self._open else ():
                if self._is_ready_for(target):
                    self.enqueue(target, *self._early_requests.pop(target))

    def _is_ready_for(self, target: object) -> bool:
        """Whether an early request can be made now."""
        return True

    def _initial_lane(self, entry: Entry) -> Lane:
        """What changed while nobody was looking goes ahead of what did not."""
        observed = entry.observed_generation
        if observed is None:
            is_behind = self._declaration.codec.tracks_generation
        else:
            is_behind = observed < entry.generation
        return Lane.CATCH_UP if entry.deleting or is_behind else Lane.BACKGROUND

    def _stored_keys(self, *namespaces: str) -> AsyncIterator[Key]:
        """The keys that are stored now. An object may have gone by the time of its turn."""
        stored = [self._primary.store.entries(namespace) for namespace in namespaces]
        return paced(entry.key for entries in stored for entry in entries)


def _origin_of(delta: Delta) -> Origin:
    return delta.echo_of.origin.job if delta.echo_of and delta.echo_of.origin else None
