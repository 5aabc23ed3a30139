"""Patches one object, locked on a version: lists are replaced whole, and names get reused."""

from collections.abc import Callable
from typing import Any

import msgspec

from reconcilekit.api.client import Client
from reconcilekit.api.errors import Conflict, Invalid, KindNotServed, NotFound
from reconcilekit.api.status import pruned_fields
from reconcilekit.api.write import JSON_PATCH, MERGE_PATCH, Write
from reconcilekit.cache.entry import Entry
from reconcilekit.cache.mirror import Mirror
from reconcilekit.model.codec import Codec, decode_metadata
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.patch import NullBearingPatch, merge_patch

Document = dict[str, Any]

_ATTEMPTS = 5


class Writer:
    def __init__(
        self,
        entry: Entry,
        mirror: Mirror,
        client: Client,
        codec: Codec[Any],
        is_ours: Callable[[Entry], bool],
        on_pruned: Callable[[Invalid], None],
    ) -> None:
        self.entry = entry
        self.client = client
        self.body = entry.body
        """The newest state that this writer knows."""
        self._mirror = mirror
        self._codec = codec
        self._is_ours = is_ours
        self._on_pruned = on_pruned

    async def patch(self, patch_for: Callable[[Document], Document]) -> None:
        """Patches the state that it knows. Raises Conflict, or Invalid if a field is pruned."""
        stored = msgspec.json.decode(self.body)
        if pruned := await self._send(stored, patch_for(stored)):
            raise pruned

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
        except KindNotServed:
            raise  # The object may live on, in a version that is served.
        except NotFound:
            return False

    async def rebase_metadata(self, patch_for: Callable[[ObjectMeta], Document]) -> bool:
        try:
            return await self.rebase(lambda _: patch_for(decode_metadata(self.body)))
        except Invalid:
            is_deleting = decode_metadata(self.body).deletion_timestamp
            shape = await self.client._shapes.of(self._mirror.resource) if is_deleting else None
            if shape is None:
                raise

        # Before 1.30, a value that only an earlier CRD let in fails every write, even this last.
        def removals(stored: Document, *, in_status: bool) -> Document:
            part = {name: one for name, one in stored.items() if (name == "status") == in_status}
            return dict(merge_patch(part, shape.without_bad_quantities(part), part))

        await self.rebase(lambda stored: removals(stored, in_status=True))
        return await self.rebase(
            lambda stored: removals(stored, in_status=False) | patch_for(decode_metadata(self.body))
        )

    async def storable(self, document: Document) -> Document:
        """`document` with only those nulls that the kind can store as values."""
        kept: Document = await self.client._shapes.storable(self._mirror.resource, document)
        return kept

    def _has_moved(self) -> bool:
        """Its new holder may have written a newer status, which a replay would undo."""
        return self.body is not self.entry.body and not self._is_ours(self._mirror.parse(self.body))

    async def _send(self, stored: Document, patch: Document) -> Invalid | None:
        """Returns the error that it has reported, if the server pruned a part of the status."""
        if not patch:
            return None
        lock = {"resourceVersion": stored["metadata"]["resourceVersion"]}
        body = {**patch, "metadata": {**patch.get("metadata", {}), **lock}}
        write = Write(self._mirror.resource, self.entry.key, "patch", body, MERGE_PATCH)
        if "status" not in patch:
            self.body = await self.client._write(write)
            return None
        if isinstance(patch, NullBearingPatch) and self._codec.may_hold_nulls:
            write.content_type = JSON_PATCH
            write.operations = [
                # Unlike a `test`, this makes a stale version a Conflict.
                {
                    "op": "add",
                    "path": "/metadata/resourceVersion",
                    "value": lock["resourceVersion"],
                },
                {"op": "add", "path": "/status", "value": patch.result["status"]},
            ]
        self.body = await self.client._write_status(write, patch["status"])
        if fields := self._pruned(patch["status"], write.warnings):
            error = Invalid(
                f"The API server did not store {', '.join(fields[:10])}. The installed CRD of "
                f"{write.resource.kind} may lack the field. Update the CRD, or correct the name.",
                reason="StatusPruned",
                fields=tuple(fields),
            )
            self._on_pruned(error)
            return error
        return None

    def _pruned(self, sent: object, warnings: list[str]) -> list[str]:
        stored = msgspec.json.decode(self.body).get("status")
        if not pruned_fields(sent, stored, None, warnings):
            return []  # As usual, so the object need not be decoded.
        as_read = self._codec.encode(self._codec.decode(self.body)).get("status")
        return pruned_fields(sent, stored, as_read, warnings)
