"""One AdmissionReview: what was asked, what the handler has said so far, and the reply."""

from collections.abc import Callable, Collection
from typing import Any, Literal

import attrs
import msgspec

from reconcilekit.api.client import Client
from reconcilekit.model.codec import Codec
from reconcilekit.model.errors import DecodeError, encodable
from reconcilekit.model.key import Key
from reconcilekit.model.versions import ConversionError, Versions
from reconcilekit.telemetry.logs import Logger, get_logger, printable

Result = Literal["allowed", "denied", "error", "timeout"]

_NULL = msgspec.Raw(b"null")


class _User(msgspec.Struct):
    username: str = ""
    groups: list[str] = []
    extra: dict[str, list[str]] = {}


class _Kind(msgspec.Struct):
    version: str
    kind: str
    group: str = ""


class Request(msgspec.Struct, rename="camel"):
    """The objects stay JSON until they are needed."""

    uid: str
    kind: _Kind
    operation: Literal["CREATE", "UPDATE", "DELETE"]
    name: str = ""
    namespace: str = ""
    user_info: _User = msgspec.field(default_factory=_User)
    object: msgspec.Raw = _NULL
    old_object: msgspec.Raw = _NULL
    dry_run: bool = False

    @property
    def api_version(self) -> str:
        return f"{self.kind.group}/{self.kind.version}".removeprefix("/")


class _Envelope(msgspec.Struct, rename="camel"):
    api_version: Literal["admission.k8s.io/v1"]
    kind: Literal["AdmissionReview"]
    request: Request


_ENVELOPE = msgspec.json.Decoder(_Envelope)


def request_in(body: bytes, kind: str, api_versions: Collection[str]) -> Request:
    """Raises `DecodeError` for all but a review of this kind."""
    try:
        request = _ENVELOPE.decode(body).request
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise DecodeError("The body is no AdmissionReview of admission.k8s.io/v1.") from None
    if request.kind.kind != kind or request.api_version not in api_versions:
        raise DecodeError(
            f"This path reviews only {kind} ({', '.join(api_versions)}). "
            "Correct the rules of the webhook configuration."
        )
    has_objects = [
        bytes(memoryview(one)[:1]) == b"{" for one in (request.object, request.old_object)
    ]
    if has_objects != [request.operation != "DELETE", request.operation != "CREATE"]:
        raise DecodeError(f"`object` and `oldObject` do not suit a {request.operation}.")
    return request


@attrs.define(eq=False, repr=False)
class Review:
    """What stands behind an `rk.Admission`."""

    webhook: str
    codec: Codec[Any]
    versions: Versions | None
    request: Request
    _new_client: Callable[[Request], Client]
    warnings: list[str] = attrs.Factory(list)
    denials: list[tuple[str | None, str]] = attrs.Factory(list)
    """The field and the message of each."""
    patch: bytes = b""
    """A JSON patch. As bytes, it is sent in base64."""

    @property
    def log(self) -> Logger:
        request = self.request
        key = str(Key(request.namespace, request.name))
        return get_logger().bind(webhook=self.webhook, key=key, operation=request.operation)

    def client(self) -> Client:
        return self._new_client(self.request)

    def converted(self, body: bytes) -> bytes:
        """An object of the request, in the webhook's version. Raises `ConversionError`."""
        if self.versions is None or self.request.api_version == self.codec.api_version:
            return body
        wire = msgspec.json.decode(body) | {"apiVersion": self.request.api_version}
        return msgspec.json.encode(self.versions.convert(wire, self.codec.api_version))

    def old(self) -> Any:
        if self.request.operation == "CREATE":
            return None
        body = bytes(self.request.old_object)
        # It is stored already, and must stay open to repair and deletion.
        try:
            body = self.converted(body)
        except ConversionError:
            body = msgspec.json.encode({"metadata": msgspec.json.decode(body).get("metadata")})
        try:
            return self.codec.decode(body)
        except DecodeError:
            return self.codec.salvaging().decode(body)

    def verdict(self) -> bytes:
        if self.denials:
            return self._reply(allowed=False, status=self._denial())
        if self.patch:
            return self._reply(allowed=True, patchType="JSONPatch", patch=self.patch)
        return self._reply(allowed=True)

    def failure(self, message: str, *, is_ignored: bool) -> bytes:
        """A denial that was made before the failure stands."""
        if self.denials:
            return self.verdict()
        if is_ignored:
            self.warnings.append(f"The webhook {self.webhook} was skipped. {message}")
            return self._reply(allowed=True)
        status = {"code": 500, "reason": "InternalError", "message": message}
        return self._reply(allowed=False, status=status)

    def _denial(self) -> dict[str, Any]:
        denials = [(_line(str(field or "")), _line(text)) for field, text in self.denials]
        message = "; ".join(f"{field}: {text}" if field else text for field, text in denials)
        if not any(field for field, _ in denials):
            return {"code": 403, "reason": "Forbidden", "message": message}
        # Of an Invalid, kubectl prints only the causes, and other clients only the message.
        kind = self.request.kind
        causes = [
            {"reason": "FieldValueInvalid", "field": field or kind.kind, "message": text}
            for field, text in denials
        ]
        details = {"group": kind.group, "kind": kind.kind, "name": self.request.name}
        details_and_causes = {**details, "causes": causes}
        return {"code": 422, "reason": "Invalid", "message": message, "details": details_and_causes}

    def _reply(self, **response: Any) -> bytes:
        response["uid"] = self.request.uid
        if self.warnings:
            response["warnings"] = list(map(_line, self.warnings))
        return msgspec.json.encode(
            {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        )


def _line(text: str) -> str:
    """The API server drops a warning that has a control character."""
    return printable(encodable(" ".join(text.splitlines()).replace("\t", " ")))
