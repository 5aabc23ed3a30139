"""Which requests a fault catches, and for how long."""

import asyncio
from collections.abc import Callable, Mapping

import attrs

from reconcilekit.model.errors import SetupError


@attrs.frozen
class Request:
    method: str
    path: str
    query: Mapping[str, str]
    body: bytes = attrs.field(repr=False)

    @property
    def is_watch(self) -> bool:
        return self.query.get("watch") in ("true", "1")


Filter = Callable[[Request], object]


def matching(*, method: str | None = None, path: str = "", watch: bool | None = None) -> Filter:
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
