"""Reads through the cache, and puts the responses to our writes into it at once."""

import contextlib
import re
from typing import Any

import attrs
import msgspec

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, Forbidden, KindNotServed, NotFound
from reconcilekit.api.responses import decode_reply
from reconcilekit.api.rest import RestClient
from reconcilekit.api.write import Write
from reconcilekit.cache.factory import InformerFactory
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.cache.reflector import Reflector
from reconcilekit.cache.store import ANY_UID, Entry, Shown, is_newer
from reconcilekit.cache.writes import PendingWrite, WriteSource
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector


class _Version(msgspec.Struct, rename="camel"):
    resource_version: str


class _ListOfOne(msgspec.Struct):
    metadata: _Version
    items: list[msgspec.Raw] | None = None


@attrs.define(eq=False, repr=False, kw_only=True, on_setattr=attrs.setters.NO_OP)
class CachedClient(RestClient):
    """A client that reads from the informers where they have the answer, and writes through."""

    informers: InformerFactory
    origin: WriteSource | None = None

    async def read(self, resource: ApiResource, key: Key, *, live: bool) -> bytes:
        informers = self.informers_of(resource, key.namespace)
        for informer in () if live else informers:
            if key in informer.store.stale_keys or not informer.has_synced(key.namespace):
                continue
            entry = informer.store.get(key)
            if entry and not informer.metadata_only:
                return entry.body
            if entry is None and not informer.selector and informer.has_all_of(key.namespace):
                raise NotFound(f"There is no {resource.kind} {key}.")

        began = [informer.store.moment() for informer in informers]
        try:
            body = await super().read(resource, key, live=True)
        except KindNotServed:
            raise
        except NotFound:
            with contextlib.suppress(ApiError):
                await self._date_absence(resource, key)
            raise
        for informer, moment in zip(informers, began, strict=True):
            found(informer, body, moment)
        return body

    async def _date_absence(self, resource: ApiResource, key: Key) -> None:
        """A 404 has no version to set against the events still on their way, but a list has."""
        informers = self.informers_of(resource, key.namespace)
        doubting = [(one, one.store.moment()) for one in informers if key in one.store.stale_keys]
        if not doubting:
            return
        body = await self.connection.request(
            "GET",
            resource.path(key.namespace),
            params={"fieldSelector": f"metadata.name={_escaped(key.name)}"},
        )
        reply = decode_reply(body, _ListOfOne, self.connection.server)
        for informer, began in () if reply.items else doubting:
            absent(informer, key, reply.metadata.resource_version, began)

    async def read_all(
        self, resource: ApiResource, namespace: str, selector: Selector, *, live: bool
    ) -> list[bytes]:
        for informer in (
            () if live else self.informers.by_kind.get((resource.api_version, resource.kind), ())
        ):
            complete = informer.has_all_of(namespace) and selector.implies(informer.selector)
            if complete and not informer.metadata_only:
                await self._end_doubts(informer, namespace)
                doubts = informer.store.stale_keys
                if not any(namespace in ("", key.namespace) for key in doubts):
                    return _matching(informer, namespace, selector)
        return await super().read_all(resource, namespace, selector, live=True)

    async def _end_doubts(self, informer: SharedInformer, namespace: str) -> None:
        """A lost reply may never be followed by an event. Left in doubt, lists would stay live."""
        for key in [key for key in informer.store.stale_keys if namespace in ("", key.namespace)]:
            if key not in informer.store.stale_keys:
                continue
            if key.name:
                with contextlib.suppress(NotFound, Forbidden):  # Listing does not take `get`.
                    await self.read(informer.resource, key, live=True)
                if key in informer.store.stale_keys:
                    return  # The list goes live anyway.
            else:
                # A create with generateName: it could be any object in the namespace.
                began = informer.store.moment()
                scope = informer.resource, key.namespace, informer.selector
                for body in await super().read_all(*scope, live=True):
                    learn(informer, informer.parse(body))
                informer.store.end_doubt(key, began)

    async def write(self, write: Write) -> bytes:
        flights = [
            (informer, begin(informer, write, self.origin))
            for informer in self.informers_of(write.resource, write.key.namespace)
        ]
        try:
            response = await super().write(write)
        except BaseException as error:
            for informer, flight in flights:
                failed(informer, flight, error)
            raise
        for informer, flight in flights:
            answered(informer, flight, write, response)
        return response

    def informers_of(self, resource: ApiResource, namespace: str) -> list[SharedInformer]:
        return [
            informer
            for informer in self.informers.by_kind.get((resource.api_version, resource.kind), ())
            if informer.watches_namespace(namespace)
        ]


def _escaped(value: str) -> str:
    """As a field selector needs it. The names of roles, for one, can hold these characters."""
    return re.sub(r"[\\,=]", r"\\\g<0>", value)


def _matching(informer: SharedInformer, namespace: str, selector: Selector) -> list[bytes]:
    entries = sorted(informer.store.entries(namespace), key=lambda entry: entry.key)
    bodies = [entry.body for entry in entries]
    if selector == informer.selector:
        return bodies
    return [body for body in bodies if selector.matches(decode_metadata(body).labels)]


class _Remains(msgspec.Struct, rename="camel"):
    uid: str = ""
    finalizers: list[str] | None = None
    deletion_grace_period_seconds: int | None = None


class _DeletionReply(msgspec.Struct):
    """The object, or else a Status whose details name it."""

    metadata: _Remains = msgspec.field(default_factory=_Remains)
    details: _Remains = msgspec.field(default_factory=_Remains)


class _DeletingObject(msgspec.Struct):
    metadata: _Remains


def begin(informer: SharedInformer, write: Write, origin: WriteSource | None) -> PendingWrite:
    """Call before sending. The flight must end in `answered` or `failed`."""
    fields: dict[str, Any] = write.body if isinstance(write.body, dict) else {}
    metadata = given if isinstance(given := fields.get("metadata"), dict) else {}
    touched = (fields.keys() - {"metadata"}) | (metadata.keys() - {"resourceVersion"})
    is_patch = write.verb == "patch"
    if "finalizers" in touched and "resourceVersion" in metadata:
        touched.discard("annotations")  # A finalizer may keep notes beside it.
    flight = PendingWrite(
        write.key,
        origin,
        generate_name=str(metadata.get("generateName") or ""),
        to_status=write.subresource == "status" or (is_patch and touched == {"status"}),
        to_finalizers=is_patch and touched == {"finalizers"},
        lock=metadata.get("resourceVersion") or "",
        patch=fields or None,
        spares_status=write.resource.has_status and not informer.metadata_only,
        before=informer.store.get(write.key),
    )
    informer.writes.begin(flight)
    return flight


def answered(informer: SharedInformer, flight: PendingWrite, write: Write, response: bytes) -> None:
    flight.answered = informer.store.moment()
    if write.subresource not in ("", "status"):
        _lost(informer, flight)  # The reply is not the object.
        return
    try:
        entry = None if write.verb == "delete" else informer.parse(response)
        gone = _deleted_uid(flight, entry, response)
    except msgspec.MsgspecError:
        _lost(informer, flight)
        return
    if entry and not gone:
        _wrote(informer, flight, entry)
    else:
        _deleted(informer, flight, gone)


def failed(informer: SharedInformer, flight: PendingWrite, error: BaseException) -> None:
    if not isinstance(error, ApiError) or error.status in (0, 408) or error.status >= 500:
        _lost(informer, flight)
        return
    # The write did not land, but its refusal may show that the cache is behind.
    if error.status == 409 or (error.status == 404 and informer.store.get(flight.key)):
        informer.store.doubt(flight.key, ends_with=ANY_UID)
    informer.writes.land(flight, flight.key, event_is_to_come=False)


def found(informer: SharedInformer, body: bytes, read_began: int) -> None:
    """Ends the doubt about an object that a live read returned."""
    if informer.store.stale_keys:
        entry = informer.parse(body)
        if entry.key in informer.store.stale_keys:
            informer.store.end_doubt(entry.key, read_began)
            learn(informer, entry)


def absent(informer: SharedInformer, key: Key, version: str, read_began: int) -> None:
    """Ends the doubt about a key that named nothing at `version`."""
    informer.store.end_doubt(key, read_began)
    _learn(informer, key, None, version)


def learn(informer: SharedInformer, entry: Entry) -> bool:
    """Takes in a response, and says whether the watch is going to deliver it."""
    return _learn(
        informer, entry.key, entry if informer.selects(entry) else None, entry.resource_version
    )


def _learn(informer: SharedInformer, key: Key, entry: Entry | None, version: str) -> bool:
    reflector = informer.reflector(key.namespace)
    if reflector is None:
        return False
    ahead = _is_ahead(reflector, version)
    # A list that is partly stored knows better than a late response, but may not have said so yet.
    if ahead is None or reflector.is_rewound or (reflector.arriving and not ahead):
        informer.store.doubt(key)
        return False
    if not ahead:
        return False  # Late: the watch knows better, perhaps that the object has gone.
    informer.store.apply_response(key, entry and informer.indexed(entry), version)
    return entry is not None


def _is_ahead(reflector: Reflector, version: str) -> bool | None:
    return is_newer(version, reflector.arriving or reflector.last_resource_version or "0")


def _deleted_uid(flight: PendingWrite, entry: Entry | None, response: bytes) -> str:
    """Removing the last finalizer deletes too, but the reply shows the object's old version."""
    if entry is None:
        reply = msgspec.json.decode(response, type=_DeletionReply)
        return reply.metadata.uid or reply.details.uid or ANY_UID
    if flight.to_status or not entry.deleting:
        return ""
    remains = msgspec.json.decode(response, type=_DeletingObject).metadata
    return "" if remains.finalizers or remains.deletion_grace_period_seconds else entry.uid


def _wrote(informer: SharedInformer, flight: PendingWrite, entry: Entry) -> None:
    known = flight.before.resource_version if flight.before else None
    reflector = informer.reflector(entry.key.namespace)
    if known and reflector and is_newer(known, entry.resource_version):
        reflector.rewind()
    # A version that was there before the write is somebody else's.
    if entry.resource_version not in (known, flight.lock):
        flight.uid, flight.resource_version = entry.uid, entry.resource_version
    is_to_come = learn(informer, entry)
    informer.writes.land(flight, entry.key, event_is_to_come=is_to_come)
    if reflector and flight.resource_version and not is_to_come:
        _note_if_skipped(informer, reflector, flight, entry)


def _note_if_skipped(
    informer: SharedInformer, reflector: Reflector, flight: PendingWrite, entry: Entry
) -> None:
    """For a write that the store has not taken. As a rule, its event came before its response."""
    key, has_gone = entry.key, entry.uid in flight.deletions_seen
    if not reflector.is_rewound:
        has_changed = has_gone or informer.store.get(key) is not flight.before
        if has_changed and not flight.met_list:
            return  # Only the watch can have brought that.
        if _is_ahead(reflector, entry.resource_version) is not False:
            return
    if has_gone and informer.shard_filter and flight.before and flight.before.owner == entry.owner:
        return  # Its owner has heard, and it may have moved rather than been deleted.
    ours = entry if informer.selects(entry) else None
    is_listing = reflector.is_rewound or reflector.arriving or key in reflector.unreported
    if flight.met_list and not is_listing:
        informer.report_overtaken(key, ours)
    elif ours or is_listing:
        # With no list in sight, etcd may have been restored. Until the next, it only looks gone.
        reflector.skip(Shown(key, ours, entry.resource_version, flight.answered))


def _deleted(informer: SharedInformer, flight: PendingWrite, uid: str) -> None:
    key, before = flight.key, flight.before
    known = [one for one in (informer.store.watched(key), informer.store.get(key)) if one]
    if uid not in flight.deletions_seen and informer.watches_namespace(key.namespace):
        if informer.selector and not known and uid != ANY_UID:
            informer.store.doubt_if_seen(uid)
        else:
            informer.store.doubt(key, ends_with=uid)
    is_repeat = before and before.uid == uid and before.deleting and not flight.to_finalizers
    if not is_repeat:
        flight.uid = uid
    # If its event came first, that was held back, and is matched as this lands.
    is_to_come = any(one.uid == uid and (flight.to_finalizers or not one.deleting) for one in known)
    informer.writes.land(flight, key, event_is_to_come=is_to_come)


def _lost(informer: SharedInformer, flight: PendingWrite) -> None:
    if informer.watches_namespace(flight.key.namespace):
        informer.store.doubt(flight.key)
    informer.writes.land(flight, flight.key, event_is_to_come=False)
