"""A pass's private copy of an object, and which of its changes are written back."""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

from reconcilekit.cache.entry import Entry
from reconcilekit.model.codec import Codec, metadata_of
from reconcilekit.model.encoding import to_json
from reconcilekit.model.errors import DecodeError
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.patch import is_same, merge_patch
from reconcilekit.runtime.passes.writer import Document, Writer

T = TypeVar("T")
Part = Callable[[Document], Document]
Replay = Callable[[Document], Document]

_SAVED_METADATA = ("labels", "annotations")


class Draft(Generic[T]):
    """Most passes change nothing, so what it takes to write is made only when it is needed."""

    def __init__(self, codec: Codec[T], entry: Entry, new_writer: Callable[[], Writer]) -> None:
        self.misfit: DecodeError | None = None
        """Why `obj` lacks attributes. Only an object that is being deleted can."""
        try:
            self.obj, self._stand_ins = codec.decode_for_editing(entry.body)
        except DecodeError as error:
            if not entry.deleting:
                raise
            # Nobody is going to correct it, and its finalizer would hold it for ever.
            codec, self.misfit = codec.salvaging(), error.with_traceback(None)
            self.obj, self._stand_ins = codec.decode_for_editing(entry.body)
        self.entry = entry
        self._codec = codec
        self._new_writer = new_writer
        self._owes_metadata = False
        self._note_state(entry.body)

    @functools.cached_property
    def writer(self) -> Writer:
        return self._new_writer()

    def is_untouched(self) -> bool:
        """If not, it may still have nothing to save."""
        known = self._fingerprint
        if known is None or known != self._codec.fingerprint(self.obj):
            return False
        return not (self._stand_ins and self._stand_ins.set_in(self._current_status))

    async def save(self) -> list[str]:
        """Writes status, labels and annotations, or raises Conflict. Returns what else changed."""
        after = self._codec.encode(self.obj)
        # If this fails, the end of the pass tries again: it may hold an external ID.
        self._owes_metadata = True
        for patch_for in await self._patches(self._before, after):
            await self.writer.patch(patch_for)
        unsaved = self._unsaved(after)
        self._owes_metadata = False
        self._refresh()
        return unsaved

    async def save_at_end(self) -> list[str]:
        """Replays the status changes on the newest state. Returns the changes that are dropped."""
        if self._has_changed_status_alone():
            for patch_for in await self._patches(*self._codec.status_change(self._body, self.obj)):
                await self.writer.rebase(patch_for)
            return []
        after = self._codec.encode(self.obj)
        for patch_for in await self._patches(self._before, after):
            await self.writer.rebase(patch_for)
        return self._unsaved(after)

    def _has_changed_status_alone(self) -> bool:
        """The usual end of a pass that writes, for which the rest need not be encoded."""
        known, now = self._fingerprint, self._codec.fingerprint(self.obj)
        return bool(known and now and self._codec.differ_in_status_alone(known, now))

    def has_finalizer(self, name: str) -> bool:
        return name in metadata_of(self.obj).finalizers

    async def add_finalizer(self, name: str) -> bool:
        """Whether the object now has it. One that is gone, or on its way out, cannot get it."""

        def patch(metadata: ObjectMeta) -> Document:
            if name in metadata.finalizers or metadata.deletion_timestamp:
                return {}
            return {"metadata": {"finalizers": [*metadata.finalizers, name]}}

        if not await self.writer.rebase_metadata(patch):
            return False
        self._refresh()
        metadata = metadata_of(self.obj)
        return name in metadata.finalizers and not metadata.deletion_timestamp

    async def remove_finalizer(self, name: str) -> None:
        def patch(metadata: ObjectMeta) -> Document:
            rest = [other for other in metadata.finalizers if other != name]
            return {} if rest == metadata.finalizers else {"metadata": {"finalizers": rest}}

        await self.writer.rebase_metadata(patch)

    async def _patches(self, before: Document, after: Document) -> list[Replay]:
        """For each part that changed, what makes that change on a stored state."""
        changes: list[tuple[Part, Document, Document]] = [
            (_status, *await self._status_change(_status(before), _status(after)))
        ]
        if self._owes_metadata:
            changes.append((_saved_metadata, _saved_metadata(before), _saved_metadata(after)))
        return [_replay(part, old, new) for part, old, new in changes if not is_same(old, new)]

    async def _status_change(self, before: Document, after: Document) -> tuple[Document, Document]:
        """The two states, so that they differ in just what the pass has set and can be stored."""
        if self._stand_ins:
            before, after = to_json([before, after], nulls=True)  # Copies, to be edited.
            self._stand_ins.leave_out(
                before, after, self._current_status, unchanged_too=self._codec.is_external
            )
        if is_same(before, after):
            return after, after
        return await self.writer.storable(before), await self.writer.storable(after)

    @property
    def _current_status(self) -> object:
        return getattr(self.obj, "status", None)

    def _refresh(self) -> None:
        self._stand_ins = self._codec.refresh(self.obj, self.writer.body)
        self._note_state(self.writer.body)

    def _note_state(self, body: bytes) -> None:
        """The object is as `body` has it. Changes are counted from here."""
        self._body = body
        self._fingerprint = self._codec.fingerprint(self.obj)
        self._encoded = None if self._fingerprint else self._codec.encode(self.obj)

    @property
    def _before(self) -> Document:
        if self._encoded is None:
            self._encoded = self._codec.encode(self._codec.decode(self._body))
        return self._encoded

    def _unsaved(self, after: Document) -> list[str]:
        fields = _changed(self._before, after) - {"status", "metadata"}
        metadata = _changed(self._before["metadata"], after.get("metadata") or {})
        metadata -= set(_SAVED_METADATA if self._owes_metadata else ())
        return sorted(fields | {f"metadata.{name}" for name in metadata})


def _replay(part: Part, before: Document, after: Document) -> Replay:
    return lambda stored: merge_patch(before, after, part(stored))


def _status(document: Document) -> Document:
    return {"status": document["status"]} if "status" in document else {}


def _saved_metadata(document: Document) -> Document:
    metadata = document.get("metadata") or {}
    return {"metadata": {name: metadata[name] for name in _SAVED_METADATA if name in metadata}}


def _changed(before: Document, after: Document) -> set[str]:
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}
