"""Makes requests wait as the `Throttle` decides, and tells the log about it."""

import asyncio
import bisect
import itertools
import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from reconcilekit.api.errors import ApiError, Overloaded, Throttled
from reconcilekit.api.responses import Action
from reconcilekit.api.throttle import Priority, Target, Throttle
from reconcilekit.scheduling.policy import Lane, current_lane
from reconcilekit.telemetry.logs import get_logger
from reconcilekit.telemetry.repeats import Repeats

T = TypeVar("T")

_PRIORITIES = {
    Lane.CHANGE: Priority.CHANGE,
    Lane.CATCH_UP: Priority.CATCH_UP,
    Lane.BACKGROUND: Priority.BACKGROUND,
}
# A step of priority is worth this much waiting, so that no lane starves.
_HEAD_START_SECONDS = 2.0
# A wait must leave this part of the time for the request itself.
_PART_TO_SEND = 0.1
# A pass that waits keeps its worker from those whom the server would serve.
_WORKER_PATIENCE = 3.0
_REFUSING = "the API server refuses requests; sending less"


class _Waiter(NamedTuple):
    """A request in line for a seat."""

    place: float
    number: int
    wake: asyncio.Event


class FlowControl:
    """Stands before the requests to one API server. A watch counts only until it is accepted."""

    def __init__(self, server: str) -> None:
        self._clock = asyncio.get_running_loop().time
        self.throttle = Throttle(self._clock)
        self.delayed_seconds = dict.fromkeys(Priority, 0.0)
        """How long requests have waited here, by priority."""
        self._server = server
        self._lines: dict[str, list[_Waiter]] = {}
        self._numbers = itertools.count()
        self._repeats = Repeats(in_full=1)

    def close(self) -> None:
        self._repeats.flush()

    async def send(
        self,
        attempt: Callable[[], Awaitable[T]],
        user: str,
        request: tuple[str, str, bytes | None],
        deadline: float,
    ) -> T:
        """Raises Throttled if `request`, a method, path and body, cannot go before the deadline."""
        throttle, priority = self.throttle, None
        if throttle.is_active:
            target = _target_of(user, *request)
            await self._wait(target, request, deadline)
            priority = target.priority
        throttle.begin(user, priority)
        try:
            result = await attempt()
        except Throttled as error:
            wait = 1.0 if error.retry_after is None else error.retry_after
            is_overload = isinstance(error, Overloaded)
            throttle.refused(_target_of(user, *request), wait, is_overload=is_overload)
            if is_overload:
                self.report(error, user)
            raise
        except ApiError as error:
            if throttle.is_active and 0 < error.status < 500:
                throttle.accepted(_target_of(user, *request))
            raise
        else:
            if throttle.is_active:
                throttle.accepted(_target_of(user, *request))
            return result
        finally:
            throttle.end(user, priority)
            if self._lines:
                self._wake_first(user)

    def report(self, error: Throttled, user: str) -> None:
        """Logs the first refusal, and then how many followed."""
        fields = {"server": self._server, "error": str(error)} | ({"user": user} if user else {})

        def summarise(repeats: int) -> None:
            get_logger().warning(_REFUSING, **fields, repeats=repeats)

        if self._repeats.admits(_REFUSING, summarise):
            get_logger().warning(_REFUSING, **fields, retry_after=error.retry_after)

    async def _wait(
        self, target: Target, request: tuple[str, str, bytes | None], deadline: float
    ) -> None:
        began = self._clock()
        latest = began + (deadline - began) * (1 - _PART_TO_SEND)
        place = began + target.priority * _HEAD_START_SECONDS
        try:
            while True:
                held, now = self.throttle.held_for(target), self._clock()
                others_can_go = target.user or not self.throttle.is_all_held(target)
                is_too_long = held and others_can_go and now + held > began + _patience(request[1])
                if now + held >= latest or is_too_long:
                    raise _not_sent(request, held or 1.0)
                if held:
                    # In steps, since a hold ends early if the server takes another request.
                    await asyncio.sleep(min(held, 0.25))
                elif not self.throttle.is_limited(target) or await self._wait_for_seat(
                    target, place, latest
                ):
                    return
        finally:
            self.delayed_seconds[target.priority] += self._clock() - began

    async def _wait_for_seat(self, target: Target, place: float, latest: float) -> bool:
        """False if the time ran out, or a hold began."""
        waiter = _Waiter(place, next(self._numbers), asyncio.Event())
        line = self._lines.setdefault(target.user, [])
        bisect.insort(line, waiter)
        try:
            while (left := latest - self._clock()) > 0 and not self.throttle.held_for(target):
                if line[0] is waiter:
                    if not (seat_in := self.throttle.seat_in(target)):
                        return True
                    left = min(left, seat_in)
                timer = asyncio.get_running_loop().call_later(left, waiter.wake.set)
                try:
                    await waiter.wake.wait()
                finally:
                    timer.cancel()
                waiter.wake.clear()
            return False
        finally:
            line.remove(waiter)
            if not line:
                del self._lines[target.user]
            self._wake_first(target.user)

    def _wake_first(self, user: str) -> None:
        if line := self._lines.get(user):
            line[0].wake.set()


def is_worth_a_retry(error: ApiError, user: str, path: str, seconds: float) -> bool:
    """Whether a refused request should wait in place, until `seconds` after it was first sent."""
    if not isinstance(error, Throttled) or (isinstance(error, Overloaded) and not user):
        return True
    return seconds <= _patience(path)


def is_in_a_pass() -> bool:
    return current_lane.get(None) is not None


def _patience(path: str) -> float:
    """How long to wait for what holds up only a tenant, a kind or an object."""
    # A disruption budget can refuse for hours.
    if Action.of("POST", path).subresource == "eviction":
        return 0.0
    return _WORKER_PATIENCE if is_in_a_pass() else math.inf


def _target_of(user: str, method: str, path: str, body: bytes | None) -> Target:
    action, lane = Action.of(method, path), current_lane.get(None)
    is_read = method in ("GET", "WATCH")
    if method == "WATCH" or (lane is None and is_read):
        priority = Priority.CACHE
    else:
        priority = _PRIORITIES[lane or Lane.CHANGE]
    # A webhook may refuse only one tenant's writes, and a cache that is filling only reads.
    kind = action.group, action.plural or path
    collection = kind, action.namespace, is_read
    # The creates of a collection differ only in their bodies.
    request = method, path, hash(body) if action.verb == "create" and not action.name else None
    return Target(
        user,
        priority,
        kind,
        None if action.subresource == "eviction" else collection,
        None if method == "WATCH" else request,
    )


def _not_sent(request: tuple[str, str, bytes | None], seconds: float) -> Throttled:
    method, path, _ = request
    return Throttled(
        f"Cannot {Action.of(method, path)}: the API server asked us to wait, so this was not sent. "
        "If it lasts, check the server's load, and this user's FlowSchema and priority level.",
        status=429,
        reason="TooManyRequests",
        retry_after=seconds,
    )
