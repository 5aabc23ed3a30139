"""Reads through the cache, and puts the responses to our writes into it at once."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import msgspec

from reconcilekit.api.collection import Deleted, deleted_in
from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, Forbidden, KindNotServed, NotFound
from reconcilekit.api.listwatch import ListBody, list_pages
from reconcilekit.api.responses import decode_reply
from reconcilekit.api.rest import RestClient
from reconcilekit.api.write import Write
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.cache.queries import matching
from reconcilekit.cache.relist import Relister
from reconcilekit.cache.store import ANY_UID, AssumedState, Entry, is_newer
from reconcilekit.cache.writes import PendingWrite, WriteSource
from reconcilekit.model.field_selector import FieldSelector
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector

# With more stale keys than this, one list is cheaper than a read of each.
_MOST_SINGLE_READS = 8


@attrs.define(eq=False, repr=False, on_setattr=attrs.setters.NO_OP)
class CachedClient(RestClient):
    """A client that reads from the informers where they have the answer, and writes through."""

    # Field by field: on the class, older releases of attrs apply kw_only to inherited fields too.
    informers: Mapping[tuple[str, str], Sequence[SharedInformer]] = attrs.field(kw_only=True)
    """By apiVersion and kind."""
    origin: WriteSource | None = attrs.field(default=None, kw_only=True)
    applied: set[tuple[str, str, Key]] | None = attrs.field(default=None, kw_only=True)
    """If given, it collects the group, kind and key of each apply."""

    async def read(self, resource: ApiResource, key: Key, *, live: bool) -> bytes:
        informers = self.informers_of(resource, key.namespace)
        is_live = live or (len(informers) > 1 and _disagree(informers, key))
        for informer in () if is_live else informers:
            if key in informer.store.stale_keys or not informer.has_synced(key.namespace):
                continue
            entry = informer.store.get(key)
            if entry and informer.is_whole:
                return entry.body
            if entry is None and not informer.selector and informer.has_all_of(key.namespace):
                raise NotFound(f"There is no {resource.kind} {key}.")

        began = {informer: informer.store.next_sequence() for informer in informers}
        try:
            body = await super().read(resource, key, live=True)
        except KindNotServed:
            raise
        except NotFound:
            with contextlib.suppress(ApiError):
                await self._confirm_not_found(resource, key)
            raise
        for informer, sequence in began.items():
            on_found(informer, body, sequence)
        return body

    async def _confirm_not_found(self, resource: ApiResource, key: Key) -> None:
        """Clears a stale key that got a 404, by listing that one name.

        A 404 has no version to compare with the events still on their way, but a list has.
        """
        informers = self.informers_of(resource, key.namespace)
        stale_in = [
            (one, one.store.next_sequence()) for one in informers if key in one.store.stale_keys
        ]
        if not stale_in:
            return
        body = await self.connection.request(
            "GET",
            resource.path(key.namespace),
            params={"fieldSelector": str(FieldSelector.parse({"metadata.name": key.name}))},
        )
        reply = decode_reply(body, ListBody, self.connection.server)
        for informer, began in () if reply.items else stale_in:
            on_absent(informer, key, reply.metadata.resource_version, began)

    def cached_parts(self, resource: ApiResource, key: Key) -> list[bytes]:
        informers = [one for one in self.informers_of(resource, key.namespace) if not one.is_whole]
        return [entry.body for one in informers if (entry := one.store.get(key))]

    async def read_all(
        self,
        resource: ApiResource,
        namespace: str,
        selector: Selector,
        *,
        live: bool,
        fields: FieldSelector | None = None,
    ) -> list[bytes]:
        kind = resource.api_version, resource.kind
        # Only the server knows which fields select, and a misspelt one must not match quietly.
        for informer in () if live or fields else self.informers.get(kind, ()):
            complete = informer.has_all_of(namespace) and selector.implies(informer.selector)
            if complete and informer.is_whole:
                await self._refresh_stale_keys(informer, namespace)
                if not any(namespace in ("", key.namespace) for key in informer.store.stale_keys):
                    return _matching(informer, namespace, selector)
        return await super().read_all(resource, namespace, selector, live=True, fields=fields)

    async def _refresh_stale_keys(self, informer: SharedInformer, namespace: str) -> None:
        """Reads each stale key live. It keeps lists off the cache, and may never get an event."""
        stale = [key for key in informer.store.stale_keys if namespace in ("", key.namespace)]
        if len(stale) > _MOST_SINGLE_READS:
            await self._refresh_by_list(informer, namespace, {key for key in stale if key.name})
        for key in stale:
            if key not in informer.store.stale_keys:
                continue
            if key.name:
                with contextlib.suppress(
                    NotFound, Forbidden
                ):  # The role may have `list` but no `get`.
                    await self.read(informer.resource, key, live=True)
                if key in informer.store.stale_keys:
                    return  # The list goes live anyway.
            else:
                # A create with generateName: it could be any object in the namespace.
                began = informer.store.next_sequence()
                scope = informer.resource, key.namespace, informer.selector
                for body in await super().read_all(*scope, live=True):
                    learn(informer, informer.parse(body))
                informer.store.revalidate(key, began)

    async def _refresh_by_list(
        self, informer: SharedInformer, namespace: str, keys: set[Key]
    ) -> None:
        began, version = informer.store.next_sequence(), ""
        found: dict[Key, Entry] = {}
        scope = self.connection, informer.resource
        async for page in list_pages(*scope, namespace=namespace, selector=informer.selector):
            if page.first:
                found.clear()
            version = page.resource_version
            found |= {one.key: one for one in map(informer.parse, page.items) if one.key in keys}
        for key in keys & informer.store.stale_keys.keys():
            if entry := found.get(key):
                informer.store.revalidate(key, began)
                learn(informer, entry)
            else:
                on_absent(informer, key, version, began)

    async def write(self, write: Write) -> bytes:
        if write.dry_run or (write.subresource == "token" and not write.resource.group):
            return await super().write(write)  # It changes no object.
        if write.verb == "delete" and not write.key.name:
            return await self._delete_collection(write)
        if self.applied is not None and write.verb == "apply":
            self.applied.add((write.resource.group, write.resource.kind, write.key))
        writes = [
            (informer, before_write(informer, write, self.origin))
            for informer in self.informers_of(write.resource, write.key.namespace)
        ]
        try:
            response = await super().write(write)
        except BaseException as error:
            for informer, pending in writes:
                on_error(informer, pending, error)
            raise
        for informer, pending in writes:
            on_response(informer, pending, write, response)
        return response

    async def _delete_collection(self, write: Write) -> bytes:
        """Counts as a delete of each object. Events can come first, so all that may go is held."""
        selector, namespace = Selector.parse(write.params.get("labelSelector")), write.key.namespace
        expected = {
            informer: {
                entry.key: _before_delete(informer, entry.key, self.origin)
                for entry in matching(informer.store, namespace, selector)
            }
            for informer in self.informers_of(write.resource, namespace)
        }
        deleted = None  # Even a refusal can come after some have gone.
        try:
            response = await super().write(write)
            deleted = deleted_in(response)
        finally:
            for informer, writes in expected.items():
                _on_collection_deleted(informer, writes, deleted, self.origin)
        return response

    def informers_of(self, resource: ApiResource, namespace: str) -> list[SharedInformer]:
        """The informers that watch a kind in a namespace."""
        of_kind = self.informers.get((resource.api_version, resource.kind), ())
        return [one for one in of_kind if one.watches_namespace(namespace)]


def _disagree(informers: Sequence[SharedInformer], key: Key) -> bool:
    """Whether one watch is ahead of another. It may have woken the pass that asks."""
    entries = {one: one.store.get(key) for one in informers if one.has_synced(key.namespace)}
    found = next(filter(None, entries.values()), None)
    return found is not None and any(
        entry.resource_version != found.resource_version
        if entry
        else one.has_all_of(key.namespace) and not one.narrowing.fields and one.selects(found)
        for one, entry in entries.items()
    )


def _matching(informer: SharedInformer, namespace: str, selector: Selector) -> list[bytes]:
    # All that an informer stores matches its own selector.
    entries = matching(
        informer.store, namespace, Selector() if selector == informer.selector else selector
    )
    return [entry.body for entry in sorted(entries, key=lambda entry: entry.key)]


class _DeletionFields(msgspec.Struct, rename="camel"):
    """The fields that tell whether a deleted object is gone or lingers."""

    uid: str = ""
    finalizers: list[str] | None = None
    deletion_grace_period_seconds: int | None = None


class _DeletionReply(msgspec.Struct):
    """The response to a delete: the object, or else a Status whose details name it."""

    metadata: _DeletionFields = msgspec.field(default_factory=_DeletionFields)
    details: _DeletionFields = msgspec.field(default_factory=_DeletionFields)


class _DeletingObject(msgspec.Struct):
    """The response to a write to an object that has a deletionTimestamp."""

    metadata: _DeletionFields


def before_write(
    informer: SharedInformer, write: Write, origin: WriteSource | None
) -> PendingWrite:
    """Registers a write before it is sent. `on_response` or `on_error` must follow."""
    fields: dict[str, Any] = write.body if isinstance(write.body, dict) else {}
    metadata = given if isinstance(given := fields.get("metadata"), dict) else {}
    touched = (fields.keys() - {"metadata"}) | (metadata.keys() - {"resourceVersion"})
    is_patch = write.verb == "patch"
    if "finalizers" in touched and "resourceVersion" in metadata:
        touched.discard("annotations")  # A finalizer may keep notes beside it.
    pending = PendingWrite(
        write.key,
        origin,
        generate_name=str(metadata.get("generateName") or ""),
        to_status=write.subresource == "status" or (is_patch and touched == {"status"}),
        to_finalizers=is_patch and touched == {"finalizers"},
        lock=metadata.get("resourceVersion") or "",
        patch=fields or None,
        spares_status=write.resource.has_status and informer.is_whole,
        is_seen_whole=informer.is_whole,
        before=informer.store.get(write.key),
    )
    informer.writes.begin(pending)
    return pending


def on_response(
    informer: SharedInformer, pending: PendingWrite, write: Write, response: bytes
) -> None:
    """Stores the response to a write, and notes which event to expect."""
    pending.answered_at = informer.store.next_sequence()
    if uid := _evicted_uid(write):
        _on_deleted(informer, pending, uid)
        return
    if write.subresource not in ("", "status"):
        _on_unknown_outcome(informer, pending)  # The reply is not the object.
        return
    try:
        entry = None if write.verb == "delete" else informer.parse(response)
        gone = _deleted_uid(pending, entry, response)
    except msgspec.MsgspecError:
        _on_unknown_outcome(informer, pending)
        return
    if entry and not gone:
        _on_stored(informer, pending, entry)
    else:
        _on_deleted(informer, pending, gone)


def _evicted_uid(write: Write) -> str:
    """The reply to an eviction does not say which pod went, so only a precondition does."""
    if write.subresource != "eviction" or not isinstance(write.body, dict):
        return ""
    options = write.body.get("deleteOptions", {})
    return "" if options.get("dryRun") else options.get("preconditions", {}).get("uid", "")


def _before_delete(informer: SharedInformer, key: Key, origin: WriteSource | None) -> PendingWrite:
    return before_write(informer, Write(informer.resource, key, "delete", {}), origin)


def _on_collection_deleted(
    informer: SharedInformer,
    writes: dict[Key, PendingWrite],
    deleted: list[Deleted] | None,
    origin: WriteSource | None,
) -> None:
    """Ends the write of each cached object that might go. None stands for an unknown outcome."""
    for key, uid, body in deleted or ():
        if key in writes or informer.store.get(key) or informer.selects(informer.parse(body)):
            pending = writes.pop(key, None) or _before_delete(informer, key, origin)
            pending.answered_at = informer.store.next_sequence()
            _on_deleted(informer, pending, uid)
        else:
            informer.store.invalidate_if_seen(uid)
    for key, pending in writes.items():
        if deleted is None:
            _on_unknown_outcome(informer, pending)
        else:
            informer.writes.complete(pending, key, event_is_to_come=False)


def on_error(informer: SharedInformer, pending: PendingWrite, error: BaseException) -> None:
    """Ends a failed write, and marks its key stale if the cache may be wrong."""
    if not isinstance(error, ApiError) or error.status in (0, 408) or error.status >= 500:
        _on_unknown_outcome(informer, pending)
        return
    # The write did not land, but its refusal may show that the cache is behind.
    if error.status == 409 or (error.status == 404 and informer.store.get(pending.key)):
        informer.store.invalidate(pending.key, ends_with=ANY_UID)
    informer.writes.complete(pending, pending.key, event_is_to_come=False)


def on_found(informer: SharedInformer, body: bytes, read_began: int) -> None:
    """Stores an object that a live read returned, if its key was stale."""
    if informer.store.stale_keys:
        entry = informer.parse(body)
        if entry.key in informer.store.stale_keys:
            informer.store.revalidate(entry.key, read_began)
            learn(informer, entry)


def on_absent(informer: SharedInformer, key: Key, version: str, read_began: int) -> None:
    """Stores that a stale key named no object at `version`."""
    informer.store.revalidate(key, read_began)
    _learn(informer, key, None, version)


def learn(informer: SharedInformer, entry: Entry) -> bool:
    """Stores an object from a response. Returns whether the watch is going to deliver it."""
    return _learn(
        informer, entry.key, entry if informer.selects(entry) else None, entry.resource_version
    )


def _learn(informer: SharedInformer, key: Key, entry: Entry | None, version: str) -> bool:
    relister = informer.relister(key.namespace)
    if relister is None:
        return False
    ahead = _is_ahead(relister, version)
    # A list that is partly stored knows better than a late response, but may not have said so yet.
    is_behind_list = relister.applying_list_version and not ahead
    if ahead is None or relister.reflector.version_went_backwards or is_behind_list:
        informer.store.invalidate(key)
        return False
    if not ahead:
        return False  # Late: the watch knows better, perhaps that the object has gone.
    informer.store.apply_response(key, entry and informer.indexed(entry), version)
    return entry is not None


def _is_ahead(relister: Relister, version: str) -> bool | None:
    """Whether a version is newer than all that lists and watches have stored. None if unknown."""
    stored = relister.applying_list_version or relister.reflector.last_resource_version
    return is_newer(version, stored or "0")


def _deleted_uid(pending: PendingWrite, entry: Entry | None, response: bytes) -> str:
    """The UID of the object that a write deleted, if any.

    Removing the last finalizer deletes too, though the response shows the object's old version.
    """
    if entry is None:
        reply = msgspec.json.decode(response, type=_DeletionReply)
        return reply.metadata.uid or reply.details.uid or ANY_UID
    if pending.to_status or not entry.deleting:
        return ""
    remains = msgspec.json.decode(response, type=_DeletingObject).metadata
    return "" if remains.finalizers or remains.deletion_grace_period_seconds else entry.uid


def _on_stored(informer: SharedInformer, pending: PendingWrite, entry: Entry) -> None:
    known = pending.before.resource_version if pending.before else None
    relister = informer.relister(entry.key.namespace)
    if known and relister and is_newer(known, entry.resource_version):
        relister.reflector.distrust_version()
    # A version that was there before the write is somebody else's.
    if entry.resource_version not in (known, pending.lock):
        pending.uid, pending.resource_version = entry.uid, entry.resource_version
    is_to_come = learn(informer, entry)
    informer.writes.complete(pending, entry.key, event_is_to_come=is_to_come)
    if relister and pending.resource_version and not is_to_come:
        _note_if_skipped(informer, relister, pending, entry)


def _note_if_skipped(
    informer: SharedInformer, relister: Relister, pending: PendingWrite, entry: Entry
) -> None:
    """Makes sure that subscribers hear of a write whose response came too late to be stored.

    Usually its event came first, and there is nothing to do. But a list may have jumped over it.
    """
    key, has_gone = entry.key, entry.uid in pending.deletions_seen
    went_backwards = relister.reflector.version_went_backwards
    if not went_backwards:
        has_changed = has_gone or informer.store.get(key) is not pending.before
        if has_changed and not pending.overlapped_list:
            return  # Only the watch can have brought that.
        if _is_ahead(relister, entry.resource_version) is not False:
            return
    if (
        has_gone
        and informer.shard_filter
        and pending.before
        and pending.before.owner == entry.owner
    ):
        return  # Its owner has heard, and it may have moved rather than been deleted.
    ours = entry if informer.selects(entry) else None
    is_listing = went_backwards or relister.applying_list_version or key in relister.unreported
    if pending.overlapped_list and not is_listing:
        relister.emit_skipped_state(key, ours)
    elif ours or is_listing:
        # With no list under way, etcd may have been restored. Only the next list can tell.
        relister.skip(AssumedState(key, ours, entry.resource_version, pending.answered_at))


def _on_deleted(informer: SharedInformer, pending: PendingWrite, uid: str) -> None:
    key, before = pending.key, pending.before
    known = [one for one in (informer.store.watched(key), informer.store.get(key)) if one]
    if uid not in pending.deletions_seen and informer.watches_namespace(key.namespace):
        if informer.is_filtered and not known and uid != ANY_UID:
            informer.store.invalidate_if_seen(uid)
        else:
            informer.store.invalidate(key, ends_with=uid)
    is_repeat = before and before.uid == uid and before.deleting and not pending.to_finalizers
    if not is_repeat:
        pending.uid = uid
    # If its event came first, that was held back, and is matched as this write completes.
    is_to_come = any(
        one.uid == uid and (pending.to_finalizers or not one.deleting) for one in known
    )
    informer.writes.complete(pending, key, event_is_to_come=is_to_come)


def _on_unknown_outcome(informer: SharedInformer, pending: PendingWrite) -> None:
    """The write may or may not have happened, so its key is read live until we know."""
    if informer.watches_namespace(pending.key.namespace):
        informer.store.invalidate(pending.key)
    informer.writes.complete(pending, pending.key, event_is_to_come=False)
