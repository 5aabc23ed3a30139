"""Notes on an object which batches may hold it, so that a move or deletion outlasts a restart.

The annotation has the finalizer's name, and is written with the finalizer. Format 1:
`{"v": 1, "uid": "<the object's>", "scope": "<what the operator sees>", "batches": ["<key>", ...]}`.
The batch that it joined last comes last.
"""

from typing import Any

import attrs
import msgspec

from reconcilekit.model.metadata import ObjectMeta

_VERSION = 1


class _Stored(msgspec.Struct):
    v: int
    uid: str
    scope: str
    batches: list[str]


@attrs.frozen
class Record:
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
