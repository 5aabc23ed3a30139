"""A pass's private copy of an object, and how its changes are written back."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from reconcilekit.api.client import Client
from reconcilekit.api.errors import Conflict, NotFound
from reconcilekit.api.write import MERGE_PATCH, Write
from reconcilekit.cache.entry import Entry
from reconcilekit.cache.mirror import Mirror
from reconcilekit.model.codec import Codec
from reconcilekit.model.patch import merge_patch

T = TypeVar("T")
Document = dict[str, Any]

_ATTEMPTS = 5
_SAVED_METADATA = ("labels", "annotations")


class Draft(Generic[T]):
    """Each write is locked on a version: a patch replaces lists whole, and names get reused."""

    def __init__(self, codec: Codec[T], entry: Entry, mirror: Mirror, client: Client) -> None:
        self.obj = codec.decode(entry.body)
        self.entry = entry
        self._codec = codec
        self._mirror = mirror
        self._client = client
        self._body = entry.body
        self._before = codec.encode(self.obj)
        self._owes_metadata = False

    async def save(self) -> list[str]:
        """Writes status, labels and annotations, or raises Conflict. Returns what else changed."""
        after = self._codec.encode(self.obj)
        # If this fails, the end of the pass tries again: it may hold an external ID.
        self._owes_metadata = True
        for part in (_status, _saved_metadata):
            if part(after) != part(self._before):
                stored = msgspec.json.decode(self._body)
                await self._patch(stored, self._patch_for(part, after, stored))
        self._owes_metadata = False
        unsaved = self._unsaved(after, with_metadata=True)
        self._refresh()
        return unsaved

    async def save_at_end(self) -> list[str]:
        """Replays the status changes on the newest state. Returns the changes that are dropped."""
        after = self._codec.encode(self.obj)
        if after == self._before:
            return []
        for part in (_status, _saved_metadata) if self._owes_metadata else (_status,):
            if part(after) != part(self._before):
                await self._rebase(lambda stored, part=part: self._patch_for(part, after, stored))  # type: ignore[misc]
        return self._unsaved(after, with_metadata=self._owes_metadata)

    def has_finalizer(self, name: str) -> bool:
        return name in self._before["metadata"].get("finalizers", ())

    async def add_finalizer(self, name: str) -> bool:
        """Whether the object now has it. One that is gone, or on its way out, cannot get it."""

        def patch(stored: Document) -> Document:
            names = stored["metadata"].get("finalizers") or []
            if name in names or stored["metadata"].get("deletionTimestamp"):
                return {}
            return {"metadata": {"finalizers": [*names, name]}}

        if not await self._rebase(patch):
            return False
        self._refresh()
        return self.has_finalizer(name) and "deletionTimestamp" not in self._before["metadata"]

    async def remove_finalizer(self, name: str) -> None:
        def patch(stored: Document) -> Document:
            names = stored["metadata"].get("finalizers") or []
            rest = [other for other in names if other != name]
            return {} if rest == names else {"metadata": {"finalizers": rest}}

        await self._rebase(patch)

    async def _rebase(self, patch_for: Callable[[Document], Document]) -> bool:
        """Patches the newest state. Returns False if the object has gone."""
        key = self.entry.key
        newest = self._mirror.store.get(key)
        if newest and newest is not self.entry:
            self._body = newest.body
        attempt = 0
        try:
            while True:
                stored = msgspec.json.decode(self._body)
                if stored["metadata"]["uid"] != self.entry.uid:
                    return False
                try:
                    await self._patch(stored, patch_for(stored))
                    return True
                except Conflict:
                    if (attempt := attempt + 1) == _ATTEMPTS:
                        raise
                self._body = await self._client._read(self._mirror.resource, key, live=True)
        except NotFound:
            return False

    async def _patch(self, stored: Document, patch: Document) -> None:
        if not patch:
            return
        resource = self._mirror.resource
        subresource = "status" if "status" in patch and resource.has_status else ""
        lock = {"resourceVersion": stored["metadata"]["resourceVersion"]}
        body = {**patch, "metadata": {**patch.get("metadata", {}), **lock}}
        write = Write(resource, self.entry.key, "patch", body, MERGE_PATCH, subresource)
        self._body = await self._client._write(write)

    def _patch_for(
        self, part: Callable[[Document], Document], after: Document, stored: Document
    ) -> Document:
        return merge_patch(part(self._before), part(after), part(stored))

    def _refresh(self) -> None:
        self._codec.refresh(self.obj, self._body)
        self._before = self._codec.encode(self.obj)

    def _unsaved(self, after: Document, *, with_metadata: bool) -> list[str]:
        fields = _changed(self._before, after) - {"status", "metadata"}
        metadata = _changed(self._before["metadata"], after.get("metadata") or {})
        metadata -= set(_SAVED_METADATA if with_metadata else ())
        return sorted(fields | {f"metadata.{name}" for name in metadata})


def _status(document: Document) -> Document:
    return {"status": document["status"]} if "status" in document else {}


def _saved_metadata(document: Document) -> Document:
    metadata = document.get("metadata") or {}
    return {"metadata": {name: metadata[name] for name in _SAVED_METADATA if name in metadata}}


def _changed(before: Document, after: Document) -> set[str]:
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}
