"""Which slot each object is in, and so which objects a replica stores."""

from collections.abc import Callable

import attrs

from reconcilekit.cache.entry import Entry, Owner
from reconcilekit.cache.mirror import Mirror
from reconcilekit.coordination.sharding import Sharding, by_object
from reconcilekit.coordination.slots import slot_of
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.failures import as_exception, encodable, text_of
from reconcilekit.model.key import Key
from reconcilekit.scheduling.grouping import by_namespace
from reconcilekit.telemetry.logs import get_logger


class Partition:
    """Without sharding there is one slot, and everything is stored."""

    def __init__(self, sharding: Sharding | None) -> None:
        self.stored: frozenset[int] = frozenset()
        self.is_sharded = sharding is not None
        self._slots = sharding.slots if sharding else 0
        self._by = sharding.by if sharding else by_namespace
        self._portions: dict[Mirror, _Portion] = {}
        self._whole: set[Mirror] = set()

    def slot_of(self, entry: Entry) -> int:
        if not self._slots:
            return 0
        if entry.slot is None:
            entry.slot = slot_of(self._shard_key(entry), self._slots)
        return entry.slot

    def slot_of_batch(self, batch: str) -> int:
        return slot_of(batch, self._slots) if self._slots else 0

    # What each controller needs of its mirrors. One that several use stores what any needs.

    def store_own(self, mirror: Mirror) -> None:
        self._add(mirror, lambda entry: self.slot_of(entry) in self.stored, mirror)

    def store_children(self, mirror: Mirror, of: Mirror) -> None:
        if self._by in (by_namespace, by_object):
            self._add(mirror, lambda child: self._is_owner_stored(child, of), of)
        else:
            # A child does not tell its owner's key, and that can change with no event of its own.
            self.store_whole(mirror)

    def store_whole(self, mirror: Mirror) -> None:
        self._whole.add(mirror)
        self._portions.pop(mirror, None)
        mirror.portion = None

    def _add(self, mirror: Mirror, test: Callable[[Entry], bool], owner: Mirror) -> None:
        if self._slots and mirror not in self._whole:
            mirror.portion = portion = self._portions.setdefault(mirror, _Portion(self))
            portion.tests.append(test)
            portion.follows_namespaces |= self._by is by_namespace and owner.resource.namespaced

    def _is_owner_stored(self, child: Entry, primary: Mirror) -> bool:
        kind = primary.resource
        namespace = child.key.namespace if kind.namespaced else ""
        if self._by is by_namespace and kind.namespaced:
            # Strays too, so that the cache can answer for the whole namespace.
            return self._is_stored(namespace)
        if child.owner is None or child.owner != Owner(kind.group, kind.kind, child.owner.name):
            return False
        shard_key = self._shard_key_from(Key(namespace, child.owner.name))
        return shard_key is not None and self._is_stored(shard_key)

    def _is_stored(self, shard_key: str) -> bool:
        return slot_of(shard_key, self._slots) in self.stored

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
class _Portion:
    partition: Partition
    tests: list[Callable[[Entry], bool]] = attrs.Factory(list)
    follows_namespaces: bool = False

    def is_empty(self) -> bool:
        return not self.partition.stored

    def has(self, entry: Entry) -> bool:
        return any(test(entry) for test in self.tests)

    def has_all_of(self, namespace: str) -> bool:
        return bool(namespace) and self.follows_namespaces and self.partition._is_stored(namespace)
