"""Which slot each object is in, and so which objects a replica stores and serves."""

import functools
import math
import time
from collections.abc import Callable

import attrs

from reconcilekit.cache.informer import SharedInformer
from reconcilekit.cache.store import Entry
from reconcilekit.coordination.formats import slot_of
from reconcilekit.coordination.sharding import Sharding, by_object
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.errors import as_exception, encodable, text_of
from reconcilekit.model.key import Key
from reconcilekit.runtime.passes.lifecycle import ActivePass, Slots
from reconcilekit.runtime.sharding.states import Data, Phase, SlotStates
from reconcilekit.scheduling.fairness import by_namespace
from reconcilekit.scheduling.policy import Cause
from reconcilekit.telemetry.logs import get_logger


class OwnedSlots(Slots):
    """The slots of a replica that has a Lease. An election has one, and stores everything.

    `holds_lease` says whether the Lease is sure to be ours at this moment. If a pass finds that it
    is not, `on_lapse` closes all slots, so that what is dropped is queued again when they are back.
    """

    def __init__(
        self,
        sharding: Sharding | None,
        holds_lease: Callable[[], bool],
        on_lapse: Callable[[], None],
    ) -> None:
        super().__init__()
        self.is_sharded = sharding is not None
        self.states = SlotStates(sharding.slots if sharding else 1)
        self._holds_lease, self._on_lapse = holds_lease, on_lapse
        self._slots = sharding.slots if sharding else 0
        self._by = sharding.by if sharding else by_namespace
        # `None` for an informer that has to store everything.
        self._filters: dict[SharedInformer, _ShardFilter | None] = {}
        self._worker_seconds: dict[int, float] = {}
        self._measured_at = -math.inf

    def serves(self, slot: int) -> bool:
        return self.states.states[slot].phase is Phase.SERVING and not self.is_draining

    def may_start(self, slot: int) -> bool:
        if self.serves(slot) and not self._holds_lease():
            self._on_lapse()
        return self.serves(slot)

    def holds_lease(self) -> bool:
        return self._holds_lease()

    def pass_ended(self, active: ActivePass) -> None:
        self.running.remove(active)
        self._charge(active, time.monotonic())
        if not self.serves(active.slot):
            self.changed.fire()

    def take_worker_seconds(self) -> dict[int, float]:
        """What each slot has used since the last call, passes still running included."""
        now = time.monotonic()
        for active in self.running:
            self._charge(active, now)
        used, self._worker_seconds, self._measured_at = self._worker_seconds, {}, now
        return used

    def slot_of(self, entry: Entry) -> int:
        if not self._slots:
            return 0
        if entry.slot is None:
            entry.slot = slot_of(self._shard_key(entry), self._slots)
        return entry.slot

    def slot_of_batch(self, batch: str) -> int:
        return slot_of(batch, self._slots) if self._slots else 0

    def store_objects(
        self, informer: SharedInformer, *, everything: bool, owned_by: SharedInformer | None = None
    ) -> None:
        """An informer that several controllers use stores what any of them needs."""
        # A child does not tell its owner's shard key, unless that follows from the owner's name.
        if (
            everything
            or not self._slots
            or (owned_by and self._by not in (by_namespace, by_object))
        ):
            self._filters[informer] = None
        if shard_filter := self._filters.setdefault(informer, _ShardFilter(self)):
            shard_filter.tests.append(
                functools.partial(self._is_owner_stored, primary=owned_by)
                if owned_by
                else lambda entry: self._stores(self.slot_of(entry))
            )
            is_namespaced = (owned_by or informer).resource.namespaced
            shard_filter.keeps_namespaces_whole |= self._by is by_namespace and is_namespaced
        informer.set_shard_filter(shard_filter)

    def _charge(self, active: ActivePass, now: float) -> None:
        """A slot's first passes say nothing of its lasting load."""
        if self.is_sharded and active.job.cause is not Cause.INITIAL:
            seconds = now - max(active.began, self._measured_at)
            self._worker_seconds[active.slot] = self._worker_seconds.get(active.slot, 0.0) + seconds

    def _stores(self, slot: int) -> bool:
        return self.states.states[slot].data is not Data.ABSENT

    def _is_owner_stored(self, child: Entry, primary: SharedInformer) -> bool:
        kind, owner = primary.resource, child.owner
        # Objects without an owner too, so that the cache can answer for the whole namespace.
        if self._by is by_namespace and kind.namespaced and self.stores_key(child.key.namespace):
            return True
        if owner is None or (owner.group, owner.kind) != (kind.group, kind.kind):
            return False
        namespace = (owner.namespace or child.key.namespace) if kind.namespaced else ""
        shard_key = self._shard_key_from(Key(namespace, owner.name))
        return shard_key is not None and self.stores_key(shard_key)

    def stores_key(self, shard_key: str) -> bool:
        return self._stores(slot_of(shard_key, self._slots))

    def _shard_key_from(self, key: Key) -> str | None:
        if self._by is by_namespace:
            return key.namespace
        return f"{key.namespace}/{key.name}" if self._by is by_object else None

    def _shard_key(self, entry: Entry) -> str:
        if (shard_key := self._shard_key_from(entry.key)) is not None:
            return shard_key
        try:
            given: object = self._by(decode_metadata(entry.body))
            if not isinstance(given, str):
                raise TypeError(f"It must give a str, not {type(given).__name__}.")
        except BaseException as error:
            # Every replica comes to the same answer, so the object still has one owner.
            get_logger().error(
                'Sharding(by=) failed; using the shard key ""',
                key=str(entry.key),
                error=f"{type(error).__name__}: {text_of(as_exception(error))}",
            )
            return ""
        return encodable(given)


@attrs.define
class _ShardFilter:
    """Tells one informer which objects to store: those that pass any of `tests`."""

    slots: OwnedSlots
    tests: list[Callable[[Entry], bool]] = attrs.Factory(list)
    keeps_namespaces_whole: bool = False

    def is_empty(self) -> bool:
        return all(state.data is Data.ABSENT for state in self.slots.states.states)

    def has(self, entry: Entry) -> bool:
        return any(test(entry) for test in self.tests)

    def has_all_of(self, namespace: str) -> bool:
        return bool(namespace) and self.keeps_namespaces_whole and self.slots.stores_key(namespace)
