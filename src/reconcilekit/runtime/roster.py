"""Which objects are in which batch, and which have yet to be taken out of one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from reconcilekit.cache.entry import Entry
from reconcilekit.model.codec import Codec, decode_metadata
from reconcilekit.model.key import Key
from reconcilekit.runtime.record import Record

# Where an object goes that has our finalizer, and no batch to be taken out of.
NO_BATCH = ""


class Placement(NamedTuple):
    batch: str
    entry: Entry
    """The last state that could be read and given a batch key."""


class Roster:
    def __init__(
        self, codec: Codec[Any], batch_key: Callable[[Any], str | None], record: Record | None
    ) -> None:
        self.placements: dict[Key, Placement] = {}
        self.members: dict[str, set[Key]] = {}
        self.leavers: dict[Key, dict[str, Entry]] = {}
        self._codec = codec
        self._batch_key = batch_key
        self._record = record

    def place(self, entry: Entry) -> None:
        """Raises if the object cannot be given a batch key. It then stays where it was."""
        key = entry.key
        placement = self.placements.get(key)
        if placement and placement.entry is entry:
            return
        batch = self._batch_of(entry)
        wanted = None if entry.deleting else batch
        holders = self._recorded_holders(entry, batch, wanted)
        if placement and placement.batch != wanted:
            holders.add(placement.batch)
            self._unplace(key)
        for holder in holders:
            self.leavers.setdefault(key, {})[holder] = entry
        if wanted:
            self.placements[key] = Placement(wanted, entry)
            self.members.setdefault(wanted, set()).add(key)
            self.left(key, wanted, entry.uid)

    def remove(self, key: Key) -> None:
        """The object has gone, or left the scope."""
        if placement := self._unplace(key):
            self.leavers.setdefault(key, {})[placement.batch] = placement.entry

    def left(self, key: Key, batch: str, uid: str) -> None:
        """It need no longer be taken out of this batch. A namesake's UID is another matter."""
        batches = self.leavers.get(key, {})
        if batch in batches and batches[batch].uid == uid:
            del batches[batch]
            if not batches:
                del self.leavers[key]

    def batches_of(self, key: Key) -> set[str]:
        """The batch that it is in, and those that it has yet to be taken out of."""
        placement = self.placements.get(key)
        return {*self.leavers.get(key, ()), *([placement.batch] if placement else ())}

    def _batch_of(self, entry: Entry) -> str | None:
        batch: object = self._batch_key(self._codec.decode(entry.body))
        if batch is None or (isinstance(batch, str) and batch):
            return batch
        raise TypeError(f"batch_key must give a str that is not empty, or None; not {batch!r:.40}.")

    def _recorded_holders(self, entry: Entry, batch: str | None, wanted: str | None) -> set[str]:
        if self._record is None:
            return set()
        metadata = decode_metadata(entry.body)
        if self._record.finalizer not in metadata.finalizers:
            return set()
        recorded = self._record.batches(metadata)
        if wanted:
            return (recorded or set()) - {wanted}
        return recorded or {batch if batch and recorded is None else NO_BATCH}

    def _unplace(self, key: Key) -> Placement | None:
        placement = self.placements.pop(key, None)
        if placement:
            self.members[placement.batch].remove(key)
            if not self.members[placement.batch]:
                del self.members[placement.batch]
        return placement
