"""The errors that the proxy makes up, in the shapes of the API server and of a gateway."""

import json
from typing import Any

import attrs
from aiohttp import web

_REASONS = {
    400: "BadRequest",
    401: "Unauthorized",
    403: "Forbidden",
    404: "NotFound",
    409: "Conflict",
    410: "Expired",
    422: "Invalid",
    429: "TooManyRequests",
    503: "ServiceUnavailable",
    504: "Timeout",
}


@attrs.frozen(kw_only=True)
class Answer:
    status: int
    retry_after: int | None = None
    html: bool = False
    cause: str | None = None

    def as_response(self) -> web.Response:
        headers = {} if self.retry_after is None else {"Retry-After": str(self.retry_after)}
        if not self.html:
            return web.json_response(self._document(), status=self.status, headers=headers)
        page = f"<html><body>\n<h1>{self.status}</h1>\n</body></html>\n"
        return web.Response(
            status=self.status, text=page, content_type="text/html", headers=headers
        )

    def as_watch_event(self) -> bytes:
        return json.dumps({"type": "ERROR", "object": self._document()}).encode() + b"\n"

    def _document(self) -> dict[str, Any]:
        causes = [{"reason": self.cause}] if self.cause else []
        return {
            "kind": "Status",
            "apiVersion": "v1",
            "status": "Failure",
            "code": self.status,
            "reason": _REASONS.get(self.status, "InternalError"),
            "message": f"the proxy answered {self.status}",
            # A 404 that names no object would mean that the kind is not served.
            "details": {"name": "proxied", "causes": causes},
        }
