"""What a fault is: which requests it catches, for how long, and what it answers."""

import asyncio
import json
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from aiohttp import web

from reconcilekit.model.errors import SetupError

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


@attrs.frozen
class Request:
    """A request that has reached the proxy."""

    method: str
    path: str
    query: Mapping[str, str]
    body: bytes = attrs.field(repr=False)

    @property
    def is_watch(self) -> bool:
        return self.query.get("watch") in ("true", "1")


Filter = Callable[[Request], object]


def matching(method: str | None = None, path: str = "", watch: bool | None = None) -> Filter:
    wanted = method and method.upper()
    if wanted not in (None, "GET", "POST", "PUT", "PATCH", "DELETE"):
        raise SetupError(f"method= takes GET, POST, PUT, PATCH or DELETE, not {method!r}.")
    if not isinstance(path, str):
        raise SetupError(f"path= takes a part of a URL's path, such as '/leases', not {path!r}.")
    return lambda request: (
        wanted in (None, request.method)
        and path in request.path
        and watch in (None, request.is_watch)
    )


class Fault:
    """Lasts until `release()`, the proxy's `heal()`, or its `times=` are used up."""

    hits: int
    """How many requests it has caught."""

    def __init__(self, wanted: Filter, times: int | None = None) -> None:
        if times is not None and not (isinstance(times, int) and times > 0):
            raise SetupError(f"times= takes a whole number above 0, or None, not {times!r}.")
        self.hits = 0
        self._wanted = wanted
        self._times = times
        self._released = asyncio.Event()

    def release(self) -> None:
        """Catches no more requests, and lets go of those that it holds."""
        self._released.set()

    def _catches(self, request: Request) -> bool:
        if self._released.is_set() or self.hits == self._times or not self._wanted(request):
            return False
        self.hits += 1
        return True


@attrs.frozen(kw_only=True)
class Answer:
    """An error that the proxy makes up, in the shape of the API server's or of a gateway's."""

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
