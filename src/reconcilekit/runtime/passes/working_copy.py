"""A pass's private copy of an object, and how its changes are written back."""

import contextlib
import functools
import math
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import anyio
import msgspec

from reconcilekit.api.errors import Conflict, Invalid, KindNotServed, NotFound
from reconcilekit.api.write import JSON_PATCH, MERGE_PATCH, Write, pruned_fields
from reconcilekit.cache.store import Entry
from reconcilekit.concurrency import scope_class
from reconcilekit.model.codec import Codec, decode_metadata, metadata_of
from reconcilekit.model.encoding import to_json
from reconcilekit.model.errors import DecodeError
from reconcilekit.model.key import Key
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.patch import NullBearingPatch, is_same, merge_patch
from reconcilekit.model.storable import discard_unstorable
from reconcilekit.runtime.passes.deps import Request
from reconcilekit.runtime.passes.failures import PassTimeout, describe_error
from reconcilekit.runtime.passes.lifecycle import (
    ActivePass,
    failure_from,
    is_cancelled,
)
from reconcilekit.scheduling.key_queue import ActiveJob
from reconcilekit.scheduling.policy import Outcome, TerminalError

Document = dict[str, Any]

HasMoved = Callable[[Entry, Entry], bool]
"""Whether an object has gone to another replica between these two states."""

_ATTEMPTS = 5
# How long a status may take to save once its pass was cancelled.
SAVE_GRACE_SECONDS = 5.0


class ObjectWriter:
    """Patches one object, locked on a version: lists are replaced whole, and names get reused."""

    def __init__(
        self,
        active: ActivePass,
        entry: Entry,
        job: ActiveJob[Any] | None = None,
        has_moved: HasMoved | None = None,
    ) -> None:
        self.entry = entry
        self.client = active.client(entry.key.namespace, job)
        self.body = entry.body
        """The newest state that this writer knows."""
        self._active = active
        self._informer = active.deps.primary
        self._codec = active.deps.codec
        self._moves = has_moved

    async def patch(self, patch_for: Callable[[Document], Document]) -> None:
        """Patches the state that it knows. Raises Conflict, or Invalid if a field is pruned."""
        stored = msgspec.json.decode(self.body)
        if pruned := await self._send(stored, patch_for(stored)):
            raise pruned

    async def rebase(self, patch_for: Callable[[Document], Document]) -> bool:
        """Patches the newest state. Returns False if the object has gone, or changed replica."""
        key = self.entry.key
        newest = self._informer.store.get(key)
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
                self.body = await self.client.read(self._informer.resource, key, live=True)
        except KindNotServed:
            raise  # The object may live on, in a version that is served.
        except NotFound:
            return False

    async def rebase_metadata(self, patch_for: Callable[[ObjectMeta], Document]) -> bool:
        try:
            return await self.rebase(lambda _: patch_for(decode_metadata(self.body)))
        except Invalid:
            is_deleting = decode_metadata(self.body).deletion_timestamp
            shape = await self.client.shape_of(self._informer.resource) if is_deleting else None
            if shape is None:
                raise

        # A value that only an earlier CRD let in can fail every write, even this last.
        def removals(stored: Document, *, in_status: bool) -> Document:
            part = {name: one for name, one in stored.items() if (name == "status") == in_status}
            return dict(merge_patch(part, shape.made_to_fit(part), part))

        await self.rebase(lambda stored: removals(stored, in_status=True))
        return await self.rebase(
            lambda stored: removals(stored, in_status=False) | patch_for(decode_metadata(self.body))
        )

    async def storable(self, document: Document) -> Document:
        """`document` with only those nulls that the kind can store as values."""
        kept: Document = await self.client.storable(self._informer.resource, document)
        return kept

    def _has_moved(self) -> bool:
        """Whether another replica serves it now. Our replay could undo that one's status."""
        if self._moves is None or self.body is self.entry.body:
            return False
        return self._moves(self.entry, self._informer.parse(self.body))

    async def _send(self, stored: Document, patch: Document) -> Invalid | None:
        """Returns the error that it has reported, if the server pruned a part of the status."""
        if not patch:
            return None
        lock = {"resourceVersion": stored["metadata"]["resourceVersion"]}
        body = {**patch, "metadata": {**patch.get("metadata", {}), **lock}}
        write = Write(self._informer.resource, self.entry.key, "patch", body, MERGE_PATCH)
        if "status" not in patch:
            self.body = await self.client.write(write)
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
        self.body = await self.client.write_status(write, patch["status"])
        if fields := self._pruned(patch["status"], write.warnings):
            error = Invalid(
                f"The API server did not store {', '.join(fields[:10])}. The installed CRD of "
                f"{write.resource.kind} may lack the field. Update the CRD, or correct the name.",
                reason="StatusPruned",
                fields=tuple(fields),
            )
            self._report_pruned(error)
            return error
        return None

    def _report_pruned(self, error: Invalid) -> None:
        active, request = self._active, Request(self._active.subject.cluster, self.entry.key)
        if active.warnings.get(request) != error.message:
            active.warnings[request] = error.message
            active.record_event(self.entry, error.reason, error.message, warning=True)
            active.deps.warn_once("a status was not stored whole", error=error.message)

    def _pruned(self, sent: object, warnings: list[str]) -> list[str]:
        stored = msgspec.json.decode(self.body).get("status")
        if not pruned_fields(sent, stored, None, warnings):
            return []  # As usual, so the object need not be decoded.
        as_read = None
        with contextlib.suppress(DecodeError):  # The class may require the very field.
            as_read = self._codec.encode(self._codec.decode(self.body)).get("status")
        return pruned_fields(sent, stored, as_read, warnings)


T = TypeVar("T")
Send = Callable[[Callable[[Document], Document]], Awaitable[object]]
"""`ObjectWriter.patch` or `ObjectWriter.rebase`."""

_SAVED_METADATA = ("labels", "annotations")


class WorkingCopy(Generic[T]):
    """The object that a pass is given, and the state that its changes are counted from.

    Most passes change nothing, so what it takes to write is made only when it is needed.
    """

    def __init__(
        self,
        active: ActivePass,
        entry: Entry,
        job: ActiveJob[Any] | None = None,
        has_moved: HasMoved | None = None,
    ) -> None:
        codec: Codec[T] = active.deps.codec
        try:
            self.obj, self._stand_ins = codec.decode_for_editing(entry.body)
        except DecodeError as error:
            active.record_event(entry, "InvalidObject", str(error), warning=True)
            if not entry.deleting:
                raise
            # Nobody is going to correct it, and its finalizer would hold it for ever.
            codec = codec.salvaging()
            self.obj, self._stand_ins = codec.decode_for_editing(entry.body)
        self.entry = entry
        self._codec = codec
        self._active, self._job, self._has_moved = active, job, has_moved
        active.copies[id(self.obj)] = self
        self._owes_metadata = False
        self._note_state(entry.body)

    @functools.cached_property
    def writer(self) -> ObjectWriter:
        return ObjectWriter(self._active, self.entry, self._job, self._has_moved)

    async def save(self) -> None:
        """Writes status, labels and annotations, or raises Conflict."""
        after = self._codec.encode(self.obj)
        # If this fails, the end of the pass tries again: it may hold an external ID.
        self._owes_metadata = True
        await self._write(self._before, after, self.writer.patch)
        self._warn_of_unsaved(after)
        self._owes_metadata = False
        self._refresh()

    async def save_at_end(self, outcome: Outcome) -> Outcome:
        """Replays the status changes on the newest state, even in a pass that is being cancelled.

        Returns the outcome of the pass, which a failed save turns into a failure.
        """
        known, now = self._fingerprint, self._codec.fingerprint(self.obj)
        stand_ins = self._stand_ins
        if known and known == now and not (stand_ins and stand_ins.set_in(self._current_status)):
            return outcome
        is_cut_short = self._active.scope.cancel_called
        deadline = anyio.current_time() + SAVE_GRACE_SECONDS if is_cut_short else math.inf
        try:
            with scope_class()(shield=True, deadline=deadline):
                # At the usual end of a pass only the status differs, and the rest is not encoded.
                is_usual = known and now and self._codec.differ_in_status_alone(known, now)
                before, after = (
                    self._codec.status_change(self._body, self.obj)
                    if is_usual
                    else (self._before, self._codec.encode(self.obj))
                )
                await self._write(before, after, self.writer.rebase)
                if not is_usual:
                    self._warn_of_unsaved(after)
                return outcome
            raise PassTimeout(f"No answer within {SAVE_GRACE_SECONDS:g} s.")
        except BaseException as raised:
            error = failure_from(raised)
            if isinstance(outcome, Exception) or is_cancelled():
                self._active.log.error("cannot save the status", error=describe_error(error))
            # After a TerminalError the save's error counts, so that the pass is retried.
            is_retried = isinstance(outcome, Exception) and not isinstance(outcome, TerminalError)
            return outcome if is_retried else error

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

    async def _write(self, before: Document, after: Document, send: Send) -> None:
        """Sends the change of status, and then that of labels and annotations if it is owed."""
        old, new = _status(before), _status(after)
        try:
            await self._write_status(old, new, send)
        except ValueError:
            # One NaN must not lose the rest of the status, which may hold an external ID.
            old, new = to_json([old, new], nulls=True)  # Copies, to be edited.
            if discard_unstorable(old, new):
                await self._write_status(old, new, send)
            raise
        if self._owes_metadata:
            old, new = _saved_metadata(before), _saved_metadata(after)
            if not is_same(old, new):
                await send(lambda stored: merge_patch(old, new, _saved_metadata(stored)))

    async def _write_status(self, old: Document, new: Document, send: Send) -> None:
        """Sends what the pass has set, defaults included, less the nulls that cannot be stored."""
        stand_ins, status = self._stand_ins, self._current_status
        if is_same(old, new) and not (stand_ins and stand_ins.set_in(status)):
            return
        old, new = await self.writer.storable(old), await self.writer.storable(new)
        if stand_ins:
            old, new = to_json([old, new], nulls=True)  # Copies, to be edited.
            stand_ins.mark_as_changes(old, new, status, omit_rest=self._codec.is_external)
        if not is_same(old, new):
            await send(lambda stored: merge_patch(old, new, _status(stored)))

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

    def _warn_of_unsaved(self, after: Document) -> None:
        fields = _changed(self._before, after) - {"status", "metadata"}
        metadata = _changed(self._before["metadata"], after.get("metadata") or {})
        metadata -= set(_SAVED_METADATA if self._owes_metadata else ())
        if unsaved := sorted(fields | {f"metadata.{name}" for name in metadata}):
            self._active.log.warning(
                "changes to the object were not saved",
                fields=unsaved,
                hint="Only status is saved by itself. Use ctx.save(obj) for labels and "
                "annotations, and ctx.client.patch for the rest.",
            )


def _status(document: Document) -> Document:
    return {"status": document["status"]} if "status" in document else {}


def _saved_metadata(document: Document) -> Document:
    metadata = document.get("metadata") or {}
    return {"metadata": {name: metadata[name] for name in _SAVED_METADATA if name in metadata}}


def _changed(before: Document, after: Document) -> set[str]:
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


async def newest_entry(active: ActivePass, key: Key) -> Entry | None:
    """From the cache, unless a lost reply or a conflict has shown that to be stale."""
    primary = active.deps.primary
    if key in primary.store.stale_keys:
        try:
            body = await active.client().read(primary.resource, key, live=True)
        except KindNotServed:
            raise
        except NotFound:
            return None
        if key in primary.store.stale_keys:
            return primary.selected(body)
    return primary.store.get(key)
