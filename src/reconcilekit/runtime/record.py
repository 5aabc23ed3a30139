"""Notes on an object which batches may hold it, so that a move or deletion outlasts a restart.

The annotation has the finalizer's name, and is written with the finalizer. Format 1:
`{"v": 1, "scope": "<the operator's selector>", "batches": ["<batch key>", ...]}`.
"""

from collections.abc import Iterable
from typing import Any

import attrs
import msgspec

from reconcilekit.model.metadata import ObjectMeta

_VERSION = 1


class _Stored(msgspec.Struct):
    v: int
    scope: str
    batches: list[str]


@attrs.frozen
class Record:
    finalizer: str
    scope: str

    def batches(self, metadata: ObjectMeta) -> set[str] | None:
        """`None` if there is no record of ours.

        One from another scope is not ours to act on: we cannot see the other members of its
        batches, so a call for one of them would empty it.
        """
        stored = self._read(metadata.annotations.get(self.finalizer))
        return set(stored.batches) if stored and stored.scope == self.scope else None

    def covers(self, metadata: ObjectMeta, batch: str) -> bool:
        return self.finalizer in metadata.finalizers and batch in (self.batches(metadata) or ())

    def patch_to_join(self, metadata: ObjectMeta, batch: str) -> dict[str, Any]:
        if metadata.deletion_timestamp or self.covers(metadata, batch):
            return {}
        finalizers = list(dict.fromkeys([*metadata.finalizers, self.finalizer]))
        return self._patch(finalizers, {*(self.batches(metadata) or ()), batch})

    def patch_to_leave(
        self, metadata: ObjectMeta, batch: str, *, is_wanted: bool, in_scope: bool
    ) -> dict[str, Any]:
        """The finalizer goes with the last batch, unless the object is about to join another."""
        recorded = self.batches(metadata)
        is_taken_over = not in_scope and recorded is None
        if self.finalizer not in metadata.finalizers or is_taken_over:
            return {}
        rest = (recorded or set()) - {batch}
        if rest or is_wanted:
            return {} if rest == recorded else self._patch(metadata.finalizers, rest)
        finalizers = [name for name in metadata.finalizers if name != self.finalizer]
        return {"metadata": {"finalizers": finalizers, "annotations": {self.finalizer: None}}}

    def _patch(self, finalizers: list[str], batches: Iterable[str]) -> dict[str, Any]:
        text = msgspec.json.encode(_Stored(_VERSION, self.scope, sorted(batches))).decode()
        return {"metadata": {"finalizers": finalizers, "annotations": {self.finalizer: text}}}

    @staticmethod
    def _read(text: str | None) -> _Stored | None:
        try:
            stored = msgspec.json.decode(text or "", type=_Stored)
        except msgspec.MsgspecError:
            return None
        return stored if stored.v == _VERSION else None
