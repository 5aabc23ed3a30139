"""Which objects are in which batch, and which have yet to be taken out of one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import msgspec

from reconcilekit.cache.store import Entry
from reconcilekit.model.codec import Codec, decode_metadata
from reconcilekit.model.errors import encodable
from reconcilekit.model.key import Key
from reconcilekit.model.metadata import ObjectMeta

_VERSION = 1


class _Stored(msgspec.Struct):
    """The JSON in the annotation."""

    v: int
    uid: str
    scope: str
    batches: list[str]


@attrs.frozen
class BatchAnnotation:
    """Notes on an object which batches may hold it, so that a move or deletion outlasts a restart.

    The annotation has the finalizer's name, and is written with the finalizer. Format 1:
    `{"v": 1, "uid": "<the object's>", "scope": "<what the operator sees>", "batches": ["<key>"]}`.
    The batch that it joined last comes last.
    """

    finalizer: str
    scope: str

    def batches(self, metadata: ObjectMeta) -> list[str] | None:
        """`None` if there is no record of ours.

        One from another scope is not ours to act on: we cannot see the other members of its
        batches, so a call for one of them would empty it. Nor is one that came with a copy of
        another object.
        """
        stored = self._read(metadata.annotations.get(self.finalizer))
        if stored and (stored.uid, stored.scope) == (metadata.uid, self.scope):
            return stored.batches
        return None

    def covers(self, metadata: ObjectMeta, batch: str) -> bool:
        return self.finalizer in metadata.finalizers and (self.batches(metadata) or [])[-1:] == [
            batch
        ]

    def patch_to_join(self, metadata: ObjectMeta, batch: str) -> dict[str, Any]:
        if metadata.deletion_timestamp or self.covers(metadata, batch):
            return {}
        finalizers = list(dict.fromkeys([*metadata.finalizers, self.finalizer]))
        others = [other for other in self.batches(metadata) or () if other != batch]
        return self._patch(metadata, finalizers, [*others, batch])

    def patch_to_leave(
        self, metadata: ObjectMeta, batch: str, *, is_wanted: bool, in_scope: bool
    ) -> dict[str, Any]:
        """The finalizer goes with the last batch, unless the object is about to join another."""
        recorded = self.batches(metadata)
        is_taken_over = not in_scope and recorded is None
        if self.finalizer not in metadata.finalizers or is_taken_over:
            return {}
        rest = [other for other in recorded or () if other != batch]
        if rest or is_wanted:
            return {} if rest == recorded else self._patch(metadata, metadata.finalizers, rest)
        finalizers = [name for name in metadata.finalizers if name != self.finalizer]
        return {"metadata": {"finalizers": finalizers, "annotations": {self.finalizer: None}}}

    def _patch(
        self, metadata: ObjectMeta, finalizers: list[str], batches: list[str]
    ) -> dict[str, Any]:
        text = msgspec.json.encode(_Stored(_VERSION, metadata.uid, self.scope, batches)).decode()
        return {"metadata": {"finalizers": finalizers, "annotations": {self.finalizer: text}}}

    @staticmethod
    def _read(text: str | None) -> _Stored | None:
        try:
            stored = msgspec.json.decode(text or "", type=_Stored)
        except msgspec.MsgspecError:
            return None
        return stored if stored.v == _VERSION else None


# An object that has our finalizer and is in no batch is queued under this name, to lose it.
NO_BATCH = ""


class Placement(NamedTuple):
    """The batch that an object is a member of."""

    batch: str
    entry: Entry
    """The last state that could be read and given a batch."""
    is_by_record: bool = False


class BatchMembership:
    """The members of each batch in one cluster, and the removals that a call has yet to make."""

    def __init__(
        self,
        codec: Codec[Any],
        batch_key: Callable[[Any], str | None],
        record: BatchAnnotation | None,
    ) -> None:
        self.placements: dict[Key, Placement] = {}
        self.members: dict[str, set[Key]] = {}
        self.pending_removals: dict[Key, dict[str, Entry]] = {}
        self.unreadable: dict[Key, str] = {}
        """The recorded batch of each object that has no state that fits its class."""
        self._codec = codec
        self._batch_key = batch_key
        self._record = record

    def place(self, entry: Entry) -> None:
        """Puts the object in its batch. If that raises, it stays where it was, unless deleting."""
        placement = self.placements.get(entry.key)
        if placement and placement.entry is entry and not placement.is_by_record:
            return
        self.unreadable.pop(entry.key, None)
        try:
            obj = self._codec.decode(entry.body)
        except BaseException:
            self._place_unreadable(entry)
            raise
        try:
            batch = self._batch_of(obj)
        except BaseException:
            self._place_by_record(entry)
            raise
        wanted = None if entry.deleting else batch
        self._move(entry, wanted, self._recorded_holders(entry, batch, wanted))

    def remove(self, key: Key) -> None:
        """The object has gone, or left the scope."""
        self.unreadable.pop(key, None)
        if placement := self._unplace(key):
            self.pending_removals.setdefault(key, {})[placement.batch] = placement.entry

    def left(self, key: Key, batch: str, uid: str) -> None:
        """Drops a pending removal, unless it is that of another object with the same name."""
        batches = self.pending_removals.get(key, {})
        if batch in batches and batches[batch].uid == uid:
            del batches[batch]
            if not batches:
                del self.pending_removals[key]

    def batches_of(self, key: Key) -> set[str]:
        """The batch that it is in, and those that it has yet to be taken out of."""
        placement = self.placements.get(key)
        return {*self.pending_removals.get(key, ()), *([placement.batch] if placement else ())}

    def _place_by_record(self, entry: Entry) -> None:
        recorded = self._recorded(entry)
        if entry.deleting:
            self._move(entry, None, {NO_BATCH} if recorded == [] else set(recorded or ()))
        elif recorded and entry.key not in self.placements:
            self._move(entry, recorded[-1], set(recorded[:-1]))
            self.placements[entry.key] = Placement(recorded[-1], entry, is_by_record=True)

    def _place_unreadable(self, entry: Entry) -> None:
        placement, recorded = self.placements.get(entry.key), self._recorded(entry)
        if placement and entry.deleting:
            self._move(placement.entry, None, set(recorded or ()))
        elif recorded and not placement and not entry.deleting:
            self.unreadable[entry.key] = recorded[-1]

    def _move(self, entry: Entry, wanted: str | None, holders: set[str]) -> None:
        key = entry.key
        placement = self.placements.get(key)
        if placement and placement.batch != wanted:
            holders.add(placement.batch)
            self._unplace(key)
        for holder in holders:
            self.pending_removals.setdefault(key, {})[holder] = entry
        if wanted:
            self.placements[key] = Placement(wanted, entry)
            self.members.setdefault(wanted, set()).add(key)
            self.left(key, wanted, entry.uid)

    def _batch_of(self, obj: object) -> str | None:
        batch: object = self._batch_key(obj)
        if batch is None:
            return None
        if isinstance(batch, str) and batch:
            return encodable(batch)
        raise TypeError(f"batch_key must give a str that is not empty, or None; not {batch!r:.40}.")

    def _recorded(self, entry: Entry) -> list[str] | None:
        metadata = decode_metadata(entry.body)
        if self._record and self._record.finalizer in metadata.finalizers:
            return self._record.batches(metadata)
        return None

    def _recorded_holders(self, entry: Entry, batch: str | None, wanted: str | None) -> set[str]:
        metadata = decode_metadata(entry.body) if self._record else None
        if not (self._record and metadata and self._record.finalizer in metadata.finalizers):
            return set()
        recorded = self._record.batches(metadata)
        if wanted:
            return set(recorded or ()) - {wanted}
        return set(recorded or ()) or {batch if batch and recorded is None else NO_BATCH}

    def _unplace(self, key: Key) -> Placement | None:
        placement = self.placements.pop(key, None)
        if placement:
            self.members[placement.batch].remove(key)
            if not self.members[placement.batch]:
                del self.members[placement.batch]
        return placement
