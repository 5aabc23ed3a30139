"""A client that reads from the mirrors where they have the answer, and tells them of its writes."""

import builtins
import contextlib
import re

import msgspec

from reconcilekit.api.client import Client
from reconcilekit.api.connection import Guard
from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, Forbidden, KindNotServed, NotFound
from reconcilekit.api.replies import decode_reply
from reconcilekit.api.write import Write
from reconcilekit.cache import responses
from reconcilekit.cache.echoes import Origin
from reconcilekit.cache.mirror import Mirror
from reconcilekit.cache.mirrors import Mirrors
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector


class _Version(msgspec.Struct, rename="camel"):
    resource_version: str


class _ListOfOne(msgspec.Struct):
    metadata: _Version
    items: list[msgspec.Raw] | None = None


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
            if entry is None and not mirror.selector and mirror.has_all_of(key.namespace):
                raise NotFound(f"There is no {resource.kind} {key}.")

        began = [mirror.store.moment() for mirror in mirrors]
        try:
            body = await super()._read(resource, key, live=True)
        except KindNotServed:
            raise
        except NotFound:
            with contextlib.suppress(ApiError):
                await self._date_absence(resource, key)
            raise
        for mirror, moment in zip(mirrors, began, strict=True):
            responses.found(mirror, body, moment)
        return body

    async def _date_absence(self, resource: ApiResource, key: Key) -> None:
        """A 404 has no version to set against the events still on their way, but a list has."""
        mirrors = self._mirrors_of(resource, key.namespace)
        doubting = [(one, one.store.moment()) for one in mirrors if key in one.store.doubts]
        if not doubting:
            return
        body = await self._connection.request(
            "GET",
            resource.path(key.namespace),
            params={"fieldSelector": f"metadata.name={_escaped(key.name)}"},
        )
        reply = decode_reply(body, _ListOfOne, self._connection.server)
        for mirror, began in () if reply.items else doubting:
            responses.absent(mirror, key, reply.metadata.resource_version, began)

    async def _read_all(
        self, resource: ApiResource, namespace: str, selector: Selector, *, live: bool
    ) -> builtins.list[bytes]:
        for mirror in () if live else self._mirrors.of(resource):
            complete = mirror.has_all_of(namespace) and selector.implies(mirror.selector)
            if complete and not mirror.metadata_only:
                await self._end_doubts(mirror, namespace)
                doubts = mirror.store.doubts
                if not any(namespace in ("", key.namespace) for key in doubts):
                    return _matching(mirror, namespace, selector)
        return await super()._read_all(resource, namespace, selector, live=True)

    async def _end_doubts(self, mirror: Mirror, namespace: str) -> None:
        """A lost reply may never be followed by an event. Left in doubt, lists would stay live."""
        for key in [key for key in mirror.store.doubts if namespace in ("", key.namespace)]:
            if key not in mirror.store.doubts:
                continue
            if key.name:
                with contextlib.suppress(NotFound, Forbidden):  # Listing does not take `get`.
                    await self._read(mirror.resource, key, live=True)
                if key in mirror.store.doubts:
                    return  # The list goes live anyway.
            else:
                # A create with generateName: it could be any object in the namespace.
                began = mirror.store.moment()
                scope = mirror.resource, key.namespace, mirror.selector
                for body in await super()._read_all(*scope, live=True):
                    responses.learn(mirror, mirror.parse(body))
                mirror.store.end_doubt(key, began)

    async def _write(self, write: Write) -> bytes:
        flights = [
            (mirror, responses.begin(mirror, write, self._origin))
            for mirror in self._mirrors_of(write.resource, write.key.namespace)
        ]
        try:
            response = await super()._write(write)
        except BaseException as error:
            for mirror, flight in flights:
                responses.failed(mirror, flight, error)
            raise
        for mirror, flight in flights:
            responses.answered(mirror, flight, write, response)
        return response

    def _mirrors_of(self, resource: ApiResource, namespace: str) -> builtins.list[Mirror]:
        return [mirror for mirror in self._mirrors.of(resource) if mirror.follows(namespace)]


def _escaped(value: str) -> str:
    """As a field selector needs it. The names of roles, for one, can hold these characters."""
    return re.sub(r"[\\,=]", r"\\\g<0>", value)


def _matching(mirror: Mirror, namespace: str, selector: Selector) -> list[bytes]:
    entries = sorted(mirror.store.entries(namespace), key=lambda entry: entry.key)
    bodies = [entry.body for entry in entries]
    if selector == mirror.selector:
        return bodies
    return [body for body in bodies if selector.matches(decode_metadata(body).labels)]
