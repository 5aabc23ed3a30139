"""Answers a ConversionReview."""

from typing import Any, Literal

import anyio.lowlevel
import msgspec

from reconcilekit.model.versions import (
    ConversionError,
    EditableMetadata,
    Versions,
    Wire,
    name_of,
)
from reconcilekit.telemetry.logs import get_logger

_OBJECTS_WITHOUT_PAUSE = 16


class _Header(msgspec.Struct, rename="camel"):
    """What even a partial object has."""

    api_version: str
    kind: str
    metadata: EditableMetadata | None = None


class _Request(msgspec.Struct):
    """The objects stay JSON until their turn."""

    uid: str
    desired: str = msgspec.field(name="desiredAPIVersion")
    objects: list[msgspec.Raw] = []


class _Envelope(msgspec.Struct, rename="camel"):
    """A ConversionReview, as the API server sends it."""

    api_version: Literal["apiextensions.k8s.io/v1"]
    kind: Literal["ConversionReview"]
    request: _Request


async def review(kinds: dict[tuple[str, str], Versions], body: bytes) -> tuple[bool, bytes]:
    """Whether it succeeded, and the reply. Raises `ValueError` if `body` is no ConversionReview."""
    request = _decoded(body, _Envelope).request
    converted: list[msgspec.Raw] = []
    try:
        for item in request.objects:
            _decoded(item, _Header)
            wire = _converted(kinds, _decoded(item, dict), request.desired)
            converted.append(msgspec.Raw(msgspec.json.encode(wire)))
            if len(converted) % _OBJECTS_WITHOUT_PAUSE == 0:
                await anyio.lowlevel.checkpoint()
    except ConversionError as error:
        get_logger().error("a conversion failed", error=str(error), exc_info=error.__cause__)
        return False, _reply(uid=request.uid, result={"status": "Failure", "message": str(error)})
    return True, _reply(uid=request.uid, result={"status": "Success"}, convertedObjects=converted)


def _converted(kinds: dict[tuple[str, str], Versions], wire: Wire, api_version: str) -> Wire:
    versions = kinds.get((wire["apiVersion"].partition("/")[0], wire["kind"]))
    if versions is None:
        raise ConversionError(
            f"{name_of(wire)} is of a kind that this operator does not convert. "
            "Call manager.add_conversion, or apply this release's CRD."
        )
    return versions.convert(wire, api_version)


def _decoded(body: bytes | msgspec.Raw, shape: type) -> Any:
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError("It is no ConversionReview.") from None


def _reply(**response: Any) -> bytes:
    return msgspec.json.encode(
        {"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "response": response}
    )
