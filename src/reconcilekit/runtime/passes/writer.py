"""Patches one object, locked on a version: lists are replaced whole, and names get reused."""

from collections.abc import Callable
from typing import Any

import msgspec

from reconcilekit.api.client import Client
from reconcilekit.api.errors import Conflict, NotFound
from reconcilekit.api.write import MERGE_PATCH, Write
from reconcilekit.cache.entry import Entry
from reconcilekit.cache.mirror import Mirror
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.metadata import ObjectMeta

Document = dict[str, Any]

_ATTEMPTS = 5


class Writer:
    def __init__(
        self, entry: Entry, mirror: Mirror, client: Client, is_ours: Callable[[Entry], bool]
    ) -> None:
        self.entry = entry
        self.client = client
        self.body = entry.body
        """The newest state that this writer knows."""
        self._mirror = mirror
        self._is_ours = is_ours

    async def patch(self, patch_for: Callable[[Document], Document]) -> None:
        """Patches the state that it knows, or raises Conflict."""
        stored = msgspec.json.decode(self.body)
        await self._send(stored, patch_for(stored))

    async def rebase(self, patch_for: Callable[[Document], Document]) -> bool:
        """Patches the newest state. Returns False if the object has gone, or changed replica."""
        key = self.entry.key
        newest = self._mirror.store.get(key)
        if newest and newest is not self.entry:
            self.body = newest.body
        attempt = 0
        try:
            while True:
                stored = msgspec.json.decode(self.body)
                if stored["metadata"]["uid"] != self.entry.uid or self._has_moved():
                    return False
                try:
                    await self._send(stored, patch_for(stored))
                    return True
                except Conflict:
                    if (attempt := attempt + 1) == _ATTEMPTS:
                        raise
                self.body = await self.client._read(self._mirror.resource, key, live=True)
        except NotFound:
            return False

    async def rebase_metadata(self, patch_for: Callable[[ObjectMeta], Document]) -> bool:
        return await self.rebase(lambda _: patch_for(decode_metadata(self.body)))

    def _has_moved(self) -> bool:
        """Its new holder may have written a newer status, which a replay would undo."""
        return self.body is not self.entry.body and not self._is_ours(self._mirror.parse(self.body))

    async def _send(self, stored: Document, patch: Document) -> None:
        if not patch:
            return
        resource = self._mirror.resource
        subresource = "status" if "status" in patch and resource.has_status else ""
        lock = {"resourceVersion": stored["metadata"]["resourceVersion"]}
        body = {**patch, "metadata": {**patch.get("metadata", {}), **lock}}
        write = Write(resource, self.entry.key, "patch", body, MERGE_PATCH, subresource)
        self.body = await self.client._write(write)
