"""What a mirror learns from the responses to our own writes and live reads."""

from typing import Any

import msgspec

from reconcilekit.api.errors import ApiError
from reconcilekit.api.write import Write
from reconcilekit.cache.echoes import Flight, Origin
from reconcilekit.cache.entry import Entry, is_newer
from reconcilekit.cache.mirror import Mirror
from reconcilekit.cache.store import ANY_UID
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
    ahead = is_newer(version, reflector.arriving or reflector.position or "0")
    # A list that is partly stored knows better than a late response, but may not have said so yet.
    if ahead is None or reflector.is_rewound or (reflector.arriving and not ahead):
        mirror.store.doubt(key)
        return False
    if not ahead:
        return False  # Late: the watch knows better, perhaps that the object has gone.
    mirror.store.apply_response(key, entry and mirror.indexed(entry), version)
    return entry is not None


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
    if not is_to_come and entry.uid not in flight.deletions_seen and _is_missed(mirror, entry):
        mirror.report_missed(entry)


def _is_missed(mirror: Mirror, entry: Entry) -> bool:
    """Whether the mirror has passed the object's version, and has nothing by its name."""
    key, store = entry.key, mirror.store
    reflector = mirror.reflector(key.namespace)
    if reflector is None or reflector.arriving or key in reflector.unreported:
        return False
    has_passed = is_newer(entry.version, reflector.position or "0") is False
    is_empty = not (store.get(key) or store.watched(key))
    return has_passed and is_empty and not reflector.is_rewound and mirror.selects(entry)


def _deleted(mirror: Mirror, flight: Flight, uid: str) -> None:
    key, before = flight.key, flight.before
    if uid not in flight.deletions_seen and mirror.follows(key.namespace):
        mirror.store.doubt(key, ends_with=uid)
    is_repeat = before and before.uid == uid and before.deleting and not flight.to_finalizers
    if not is_repeat:
        flight.uid = uid
    # If its event came first, that was held back, and is matched as this lands.
    known = [one for one in (mirror.store.watched(key), mirror.store.get(key)) if one]
    is_to_come = any(one.uid == uid and (flight.to_finalizers or not one.deleting) for one in known)
    mirror.echoes.land(flight, key, event_is_to_come=is_to_come)


def _lost(mirror: Mirror, flight: Flight) -> None:
    if mirror.follows(flight.key.namespace):
        mirror.store.doubt(flight.key)
    mirror.echoes.land(flight, flight.key, event_is_to_come=False)
