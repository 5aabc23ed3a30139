"""What a mirror learns from the responses to our own writes and live reads."""

from typing import Any

import msgspec

from reconcilekit.api.errors import ApiError
from reconcilekit.api.write import Write
from reconcilekit.cache.echoes import Flight, Origin
from reconcilekit.cache.entry import Entry, is_newer
from reconcilekit.cache.mirror import Mirror
from reconcilekit.cache.reflector import Reflector
from reconcilekit.cache.store import ANY_UID, Shown
from reconcilekit.model.key import Key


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


def begin(mirror: Mirror, write: Write, origin: Origin | None) -> Flight:
    """Call before sending. The flight must end in `answered` or `failed`."""
    fields: dict[str, Any] = write.body if isinstance(write.body, dict) else {}
    metadata = given if isinstance(given := fields.get("metadata"), dict) else {}
    touched = (fields.keys() - {"metadata"}) | (metadata.keys() - {"resourceVersion"})
    is_patch = write.verb == "patch"
    if "finalizers" in touched and "resourceVersion" in metadata:
        touched.discard("annotations")  # A finalizer may keep notes beside it.
    flight = Flight(
        write.key,
        origin,
        generate_name=str(metadata.get("generateName") or ""),
        to_status=write.subresource == "status" or (is_patch and touched == {"status"}),
        to_finalizers=is_patch and touched == {"finalizers"},
        lock=metadata.get("resourceVersion") or "",
        patch=fields or None,
        spares_status=write.resource.has_status and not mirror.metadata_only,
        before=mirror.store.get(write.key),
    )
    mirror.echoes.begin(flight)
    return flight


def answered(mirror: Mirror, flight: Flight, write: Write, response: bytes) -> None:
    flight.answered = mirror.store.moment()
    if write.subresource not in ("", "status"):
        _lost(mirror, flight)  # The reply is not the object.
        return
    try:
        entry = None if write.verb == "delete" else mirror.parse(response)
        gone = _deleted_uid(flight, entry, response)
    except msgspec.MsgspecError:
        _lost(mirror, flight)
        return
    if entry and not gone:
        _wrote(mirror, flight, entry)
    else:
        _deleted(mirror, flight, gone)


def failed(mirror: Mirror, flight: Flight, error: BaseException) -> None:
    if not isinstance(error, ApiError) or error.status in (0, 408) or error.status >= 500:
        _lost(mirror, flight)
        return
    # The write did not land, but its refusal may show that the cache is behind.
    if error.status == 409 or (error.status == 404 and mirror.store.get(flight.key)):
        mirror.store.doubt(flight.key, ends_with=ANY_UID)
    mirror.echoes.land(flight, flight.key, event_is_to_come=False)


def found(mirror: Mirror, body: bytes, read_began: int) -> None:
    """Ends the doubt about an object that a live read returned."""
    if mirror.store.doubts:
        entry = mirror.parse(body)
        if entry.key in mirror.store.doubts:
            mirror.store.end_doubt(entry.key, read_began)
            learn(mirror, entry)


def absent(mirror: Mirror, key: Key, version: str, read_began: int) -> None:
    """Ends the doubt about a key that named nothing at `version`."""
    mirror.store.end_doubt(key, read_began)
    _learn(mirror, key, None, version)


def learn(mirror: Mirror, entry: Entry) -> bool:
    """Takes in a response, and says whether the watch is going to deliver it."""
    return _learn(mirror, entry.key, entry if mirror.selects(entry) else None, entry.version)


def _learn(mirror: Mirror, key: Key, entry: Entry | None, version: str) -> bool:
    reflector = mirror.reflector(key.namespace)
    if reflector is None:
        return False
    ahead = _is_ahead(reflector, version)
    # A list that is partly stored knows better than a late response, but may not have said so yet.
    if ahead is None or reflector.is_rewound or (reflector.arriving and not ahead):
        mirror.store.doubt(key)
        return False
    if not ahead:
        return False  # Late: the watch knows better, perhaps that the object has gone.
    mirror.store.apply_response(key, entry and mirror.indexed(entry), version)
    return entry is not None


def _is_ahead(reflector: Reflector, version: str) -> bool | None:
    return is_newer(version, reflector.arriving or reflector.position or "0")


def _deleted_uid(flight: Flight, entry: Entry | None, response: bytes) -> str:
    """Removing the last finalizer deletes too, but the reply shows the object's old version."""
    if entry is None:
        reply = msgspec.json.decode(response, type=_DeletionReply)
        return reply.metadata.uid or reply.details.uid or ANY_UID
    if flight.to_status or not entry.deleting:
        return ""
    remains = msgspec.json.decode(response, type=_DeletingObject).metadata
    return "" if remains.finalizers or remains.deletion_grace_period_seconds else entry.uid


def _wrote(mirror: Mirror, flight: Flight, entry: Entry) -> None:
    known = flight.before.version if flight.before else None
    reflector = mirror.reflector(entry.key.namespace)
    if known and reflector and is_newer(known, entry.version):
        reflector.rewind()
    # A version that was there before the write is somebody else's.
    if entry.version not in (known, flight.lock):
        flight.uid, flight.version = entry.uid, entry.version
    is_to_come = learn(mirror, entry)
    mirror.echoes.land(flight, entry.key, event_is_to_come=is_to_come)
    if reflector and flight.version and not is_to_come:
        _note_if_skipped(mirror, reflector, flight, entry)


def _note_if_skipped(mirror: Mirror, reflector: Reflector, flight: Flight, entry: Entry) -> None:
    """For a write that the store has not taken. As a rule, its event came before its response."""
    key, has_gone = entry.key, entry.uid in flight.deletions_seen
    if not reflector.is_rewound:
        has_changed = has_gone or mirror.store.get(key) is not flight.before
        if has_changed and not flight.met_list:
            return  # Only the watch can have brought that.
        if _is_ahead(reflector, entry.version) is not False:
            return
    if has_gone and mirror.portion and flight.before and flight.before.owner == entry.owner:
        return  # Its owner has heard, and it may have moved rather than been deleted.
    ours = entry if mirror.selects(entry) else None
    is_listing = reflector.is_rewound or reflector.arriving or key in reflector.unreported
    if flight.met_list and not is_listing:
        mirror.report_overtaken(key, ours)
    elif ours or is_listing:
        # With no list in sight, etcd may have been restored. Until the next, it only looks gone.
        reflector.skip(Shown(key, ours, entry.version, flight.answered))


def _deleted(mirror: Mirror, flight: Flight, uid: str) -> None:
    key, before = flight.key, flight.before
    known = [one for one in (mirror.store.watched(key), mirror.store.get(key)) if one]
    if uid not in flight.deletions_seen and mirror.follows(key.namespace):
        if mirror.selector and not known and uid != ANY_UID:
            mirror.store.doubt_if_seen(uid)
        else:
            mirror.store.doubt(key, ends_with=uid)
    is_repeat = before and before.uid == uid and before.deleting and not flight.to_finalizers
    if not is_repeat:
        flight.uid = uid
    # If its event came first, that was held back, and is matched as this lands.
    is_to_come = any(one.uid == uid and (flight.to_finalizers or not one.deleting) for one in known)
    mirror.echoes.land(flight, key, event_is_to_come=is_to_come)


def _lost(mirror: Mirror, flight: Flight) -> None:
    if mirror.follows(flight.key.namespace):
        mirror.store.doubt(flight.key)
    mirror.echoes.land(flight, flight.key, event_is_to_come=False)
