"""A client that reads from the mirrors where they have the answer, and tells them of its writes."""

import builtins
from typing import Any

from reconcilekit.api.client import Client
from reconcilekit.api.connection import Guard
from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, NotFound
from reconcilekit.api.write import Write
from reconcilekit.cache.echoes import Flight, Origin
from reconcilekit.cache.mirror import Mirror
from reconcilekit.cache.mirrors import Mirrors
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector


class CachedClient(Client):
    def __init__(
        self,
        live: Client,
        mirrors: Mirrors,
        *,
        field_manager: str,
        namespace: str = "",
        origin: Origin | None = None,
        guard: Guard | None = None,
    ) -> None:
        super().__init__(
            live._connection,
            live._discovery,
            field_manager=field_manager,
            namespace=namespace or live._namespace,
            guard=guard,
        )
        self._mirrors = mirrors
        self._origin = origin

    async def _read(self, resource: ApiResource, key: Key, *, live: bool) -> bytes:
        mirrors = self._mirrors_of(resource, key.namespace)
        for mirror in () if live else mirrors:
            if key in mirror.store.doubts or not mirror.is_filled(key.namespace):
                continue
            entry = mirror.store.get(key)
            if entry and not mirror.metadata_only:
                return entry.body
            if entry is None and not mirror.selector:
                raise NotFound(f"There is no {resource.kind} {key}.")

        began = [mirror.store.moment() for mirror in mirrors]
        try:
            body = await super()._read(resource, key, live=True)
        except NotFound:
            for mirror, moment in zip(mirrors, began, strict=True):
                mirror.read_live(key, None, moment)
            raise
        for mirror, moment in zip(mirrors, began, strict=True):
            mirror.read_live(key, body, moment)
        return body

    async def _read_all(
        self, resource: ApiResource, namespace: str, selector: Selector, *, live: bool
    ) -> builtins.list[bytes]:
        for mirror in () if live else self._mirrors.of(resource):
            complete = mirror.is_filled(namespace) and selector.implies(mirror.selector)
            if complete and not mirror.metadata_only:
                await self._end_doubts(mirror, namespace)
                doubts = mirror.store.doubts
                if not any(namespace in ("", key.namespace) for key in doubts):
                    return _matching(mirror, namespace, selector)
        return await super()._read_all(resource, namespace, selector, live=True)

    async def _end_doubts(self, mirror: Mirror, namespace: str) -> None:
        """A lost reply may never be followed by an event. Left in doubt, lists would stay live."""
        for key in [key for key in mirror.store.doubts if namespace in ("", key.namespace)]:
            began = mirror.store.moment()
            if not key.name:
                # A create with generateName: it could be any object in the namespace.
                scope = mirror.resource, key.namespace, mirror.selector
                for body in await super()._read_all(*scope, live=True):
                    mirror.learn(body)
                mirror.read_live(key, None, began)
            else:
                try:
                    await self._read(mirror.resource, key, live=True)
                except NotFound:
                    if key in mirror.store.doubts:
                        return  # Its deletion is still on the way, so the list goes live anyway.

    async def _write(self, write: Write) -> bytes:
        flights = [
            (mirror, _flight(write, mirror, self._origin))
            for mirror in self._mirrors_of(write.resource, write.key.namespace)
        ]
        for mirror, flight in flights:
            mirror.begin_write(flight)
        try:
            response = await super()._write(write)
        except BaseException as error:
            for mirror, flight in flights:
                mirror.write_failed(flight, casts_doubt=_casts_doubt(error, flight))
            raise
        for mirror, flight in flights:
            if write.subresource not in ("", "status"):
                mirror.write_failed(flight, casts_doubt=True)  # The reply is not the object.
            elif write.verb == "delete" or _ends_deletion(flight, response):
                mirror.deleted(flight)
            else:
                mirror.wrote(flight, response)
        return response

    def _mirrors_of(self, resource: ApiResource, namespace: str) -> builtins.list[Mirror]:
        return [mirror for mirror in self._mirrors.of(resource) if mirror.follows(namespace)]


def _flight(write: Write, mirror: Mirror, origin: Origin | None) -> Flight:
    fields: dict[str, Any] = write.body if isinstance(write.body, dict) else {}
    metadata = fields.get("metadata") or {}
    touched = (fields.keys() - {"metadata"}) | (metadata.keys() - {"resourceVersion"})
    is_patch = write.verb == "patch"
    to_status = write.subresource == "status" or (is_patch and touched == {"status"})
    return Flight(
        write.key,
        origin,
        generate_name=metadata.get("generateName") or "",
        to_status=to_status,
        to_finalizers=is_patch and touched == {"finalizers"},
        locked="resourceVersion" in metadata,
        spares_status=write.resource.has_status and not mirror.metadata_only,
    )


def _ends_deletion(flight: Flight, response: bytes) -> bool:
    """Removing the last finalizer deletes the object, but the reply shows it at its old version."""
    if flight.to_status or b'"deletionTimestamp"' not in response:
        return False
    metadata = decode_metadata(response)
    before = flight.before
    had_finalizers = before is None or bool(decode_metadata(before.body).finalizers)
    return had_finalizers and bool(metadata.deletion_timestamp) and not metadata.finalizers


def _casts_doubt(error: BaseException, flight: Flight) -> bool:
    """Whether the write may have landed, or showed that the cache is behind."""
    if not isinstance(error, ApiError):
        return True
    if error.status == 404:
        return flight.before is not None
    return error.status in (0, 408, 409) or error.status >= 500


def _matching(mirror: Mirror, namespace: str, selector: Selector) -> list[bytes]:
    entries = sorted(mirror.store.entries(namespace), key=lambda entry: entry.key)
    bodies = [entry.body for entry in entries]
    if selector == mirror.selector:
        return bodies
    return [body for body in bodies if selector.matches(decode_metadata(body).labels)]
