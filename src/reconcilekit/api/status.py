"""Writes a status to where the server takes it now, and finds what the server did not store.

A CRD can gain or lose its status subresource at any time, and the server reports neither. It
ignores a status that is sent to the object itself, or answers 404 as if the object had gone.
"""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import attrs
import msgspec

from reconcilekit.api.discovery import ApiResource, Discovery
from reconcilekit.api.errors import ApiError, NotFound
from reconcilekit.api.write import Write
from reconcilekit.model.key import Key

_ABSENT: Any = object()


@attrs.frozen
class StatusWriter:
    """Sends a patch of a status, and follows a change in the kind's subresources."""

    discovery: Discovery
    send: Callable[[Write], Awaitable[bytes]]
    read: Callable[[ApiResource, Key], Awaitable[bytes]]

    async def write(self, write: Write, status: Any) -> bytes:
        """`status` is what `write` sets. Raises NotFound only if the object has gone."""
        resource = await self.discovery.resolve(write.resource.api_version, write.resource.kind)
        reply: bytes | None
        try:
            reply = await self._send(write, resource)
        except NotFound:
            if not resource.has_status:
                raise
            await self.read(resource, write.key)
            reply = None
        if reply and (resource.has_status or _holds(_status_in(reply), status)):
            return reply
        self.discovery.forget(resource.api_version)
        current = await self.discovery.resolve(resource.api_version, resource.kind)
        if current.has_status != resource.has_status:
            return await self._send(write, current)
        # Pruning and defaults alter a status too, and are no sign that it was ignored.
        if reply and (write.warnings or _holds(_status_in(reply), status, loosely=True)):
            return reply
        raise ApiError(
            f"The API server did not take the status of {resource.kind} {write.key}. "
            "Its CRD may be changing. If this lasts, check the CRD's `subresources`.",
            status=503,
        )

    async def _send(self, write: Write, resource: ApiResource) -> bytes:
        write.resource, write.subresource = resource, "status" if resource.has_status else ""
        return await self.send(write)


def _status_in(reply: bytes) -> Any:
    return msgspec.json.decode(reply).get("status")


def _holds(stored: Any, sent: Any, *, loosely: bool = False) -> bool:
    """Whether `stored` shows all of a merge patch. `loosely` allows for the server's defaults."""
    if isinstance(sent, dict):
        fields = stored if isinstance(stored, dict) else {}
        return all(_holds(fields.get(name), one, loosely=loosely) for name, one in sent.items())
    if isinstance(sent, list) and isinstance(stored, list) and len(sent) == len(stored):
        return all(_holds(*pair, loosely=loosely) for pair in zip(stored, sent, strict=True))
    return bool(stored == sent) or (loosely and sent is None)


def pruned_fields(sent: Any, stored: Any, as_read: Any, warnings: list[str]) -> list[str]:
    """The paths of the status fields that were sent and not stored.

    `as_read` is the stored status as its class reads it. A field that the class fills in with the
    very value that was sent is not lost.
    """

    def walk(path: str, sent: Any, stored: Any, as_read: Any) -> Iterator[str]:
        if isinstance(sent, dict) and (isinstance(stored, dict) or stored is _ABSENT):
            for name, value in sent.items():
                yield from walk(f"{path}.{name}", value, _at(stored, name), _at(as_read, name))
        elif isinstance(sent, list) and isinstance(stored, list):
            for index, item in enumerate(sent):
                yield from walk(f"{path}[{index}]", item, _at(stored, index), _at(as_read, index))
        elif stored is _ABSENT and sent is not None and sent != as_read:
            # Built-in kinds leave out empty values and may reorder lists, so there we need a
            # warning to be sure.
            is_plain = bool(sent) and "[" not in path
            if is_plain or any(f"{path}.".startswith(f"{field}.") for field in unknown):
                yield path

    unknown = [text.removeprefix("unknown field ").strip('"') for text in warnings]
    return list(walk("status", sent, _ABSENT if stored is None else stored, as_read))


def _at(container: Any, step: Any) -> Any:
    try:
        return container[step]
    except (LookupError, TypeError):
        return _ABSENT
