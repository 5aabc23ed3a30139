"""A pass's private copy of an object, and which of its changes are written back."""

import functools
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from reconcilekit.cache.entry import Entry
from reconcilekit.model.codec import Codec, metadata_of
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.patch import merge_patch
from reconcilekit.runtime.passes.writer import Document, Writer

T = TypeVar("T")
Part = Callable[[Document], Document]

_SAVED_METADATA = ("labels", "annotations")


class Draft(Generic[T]):
    """Most passes change nothing, so what it takes to write is made only when it is needed."""

    def __init__(self, codec: Codec[T], entry: Entry, new_writer: Callable[[], Writer]) -> None:
        self.obj = codec.decode(entry.body)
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
        return known is not None and known == self._codec.fingerprint(self.obj)

    async def save(self) -> list[str]:
        """Writes status, labels and annotations, or raises Conflict. Returns what else changed."""
        after = self._codec.encode(self.obj)
        # If this fails, the end of the pass tries again: it may hold an external ID.
        self._owes_metadata = True
        for patch_for in self._patches(after):
            await self.writer.patch(patch_for)
        unsaved = self._unsaved(after)
        self._owes_metadata = False
        self._refresh()
        return unsaved

    async def save_at_end(self) -> list[str]:
        """Replays the status changes on the newest state. Returns the changes that are dropped."""
        if self._has_changed_status_alone():
            before, after = self._codec.status_change(self._body, self.obj)
            if after != before:
                await self.writer.rebase(lambda stored: merge_patch(before, after, _status(stored)))
            return []
        after = self._codec.encode(self.obj)
        if after == self._before:
            return []
        for patch_for in self._patches(after):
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

    def _patches(self, after: Document) -> Iterator[Callable[[Document], Document]]:
        """For each part that changed, what makes that change on a stored state."""

        def replay(part: Part) -> Callable[[Document], Document]:
            return lambda stored: merge_patch(part(self._before), part(after), part(stored))

        parts = (_status, _saved_metadata) if self._owes_metadata else (_status,)
        return (replay(part) for part in parts if part(after) != part(self._before))

    def _refresh(self) -> None:
        self._codec.refresh(self.obj, self.writer.body)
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


def _status(document: Document) -> Document:
    return {"status": document["status"]} if "status" in document else {}


def _saved_metadata(document: Document) -> Document:
    metadata = document.get("metadata") or {}
    return {"metadata": {name: metadata[name] for name in _SAVED_METADATA if name in metadata}}


def _changed(before: Document, after: Document) -> set[str]:
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}
