"""Posts Kubernetes Events, off the reconcile path and never at a pass's expense."""

import collections
import contextlib
import functools
import time
from typing import Any, NamedTuple

import attrs
import msgspec

from reconcilekit.api.connection import Guard
from reconcilekit.api.errors import ApiError, NotFound
from reconcilekit.api.rest import RestClient
from reconcilekit.api.write import MERGE_PATCH
from reconcilekit.concurrency import Notifier
from reconcilekit.model.key import Key
from reconcilekit.model.metadata import micro_time_now
from reconcilekit.scheduling.policy import Lane, Quota, current_lane
from reconcilekit.scheduling.shares import Limiter
from reconcilekit.telemetry.logs import get_logger

_MOST_WAITING = 1000
_MOST_REMEMBERED = 4096
_NOTE_BYTES = 1024
_FIELD_CHARACTERS = 128
# For each object and type, as in client-go.
_ALLOWANCE = Quota(rate=1 / 300, burst=25)
# A repeat after this long is a new Event.
_SERIES_SECONDS = 360


class Event(NamedTuple):
    """What an Event says, and of which object. Equal ones are repeats."""

    controller: str
    api_version: str
    kind: str
    key: Key
    uid: str
    type: str
    reason: str
    message: str


@attrs.define
class _Series:
    """The one stored Event that counts the repeats."""

    name: str
    last_seen: float
    count: int = 1
    was_sent: bool = False


class EventRecorder:
    """Posts Events from a queue. Repeats are counted on one Event, and a flood is dropped."""

    def __init__(self, client: RestClient, instance: str) -> None:
        self._connection = client.connection
        self._instance = instance[:_FIELD_CHARACTERS]
        self._waiting: dict[Event, tuple[_Series, Guard | None]] = {}
        self._series: collections.OrderedDict[Event, _Series] = collections.OrderedDict()
        self._allowances: collections.OrderedDict[object, Limiter] = collections.OrderedDict()
        self._changed = Notifier()
        self._posting = False
        self._last_error: int | None = None
        self._log = get_logger()

    def record(self, event: Event, guard: Guard | None) -> None:
        now = time.monotonic()
        series = self._series.get(event)
        if series and now - series.last_seen < _SERIES_SECONDS:
            series.count, series.last_seen = series.count + 1, now
        else:
            series = _Series(_event_name(event.key.name), now)
        _remember(self._series, event, series)
        has_room = event not in self._waiting and len(self._waiting) < _MOST_WAITING
        if has_room and self._allows(event, series, now):
            self._waiting[event] = series, guard
            self._changed.fire()

    async def run(self) -> None:
        current_lane.set(Lane.BACKGROUND)  # Events give way when the server is overloaded.
        while True:
            await self._changed.until(lambda: self._waiting)
            event = next(iter(self._waiting))
            self._posting = True
            try:
                await self._post(event, *self._waiting.pop(event))
            except ApiError as error:
                self._complain(error)
            self._posting = False
            self._changed.fire()

    def is_idle(self) -> bool:
        return not (self._waiting or self._posting)

    async def flush(self) -> None:
        await self._changed.until(self.is_idle)

    def _allows(self, event: Event, series: _Series, now: float) -> bool:
        # Repeats draw on an allowance of their own, so that they cannot silence news.
        subject = event.uid, event.type, series.was_sent
        limiter = self._allowances.get(subject)
        if limiter is None:
            limiter = Limiter()
            limiter.set_quota(_ALLOWANCE, now)
        _remember(self._allowances, subject, limiter)
        allowed = limiter.admits(now, False)
        if allowed:
            limiter.leave(limiter.enter(now))
        return allowed

    async def _post(self, event: Event, series: _Series, guard: Guard | None) -> None:
        path = f"/apis/events.k8s.io/v1/namespaces/{event.key.namespace or 'default'}/events"
        now = micro_time_now()
        repeats = {"series": {"count": series.count, "lastObservedTime": now}}
        body = self._body(event, series.name, now) | (repeats if series.count > 1 else {})
        request = functools.partial(self._connection.request, guard=guard)
        # The reply to the first post may have been lost, and an Event that landed may have expired.
        if series.was_sent:
            with contextlib.suppress(NotFound):
                patch = msgspec.json.encode(repeats)
                await request(
                    "PATCH", f"{path}/{series.name}", body=patch, content_type=MERGE_PATCH
                )
                return
        series.was_sent = True
        await request("POST", path, body=msgspec.json.encode(body))

    def _body(self, event: Event, name: str, now: str) -> dict[str, Any]:
        return {
            "metadata": {"name": name},
            "eventTime": now,
            "reportingController": event.controller,
            "reportingInstance": self._instance,
            "action": "Reconcile",
            "type": event.type,
            "reason": _cut(event.reason, _FIELD_CHARACTERS),
            "note": _cut(event.message, _NOTE_BYTES),
            "regarding": {
                "apiVersion": event.api_version,
                "kind": event.kind,
                "namespace": event.key.namespace,
                "name": event.key.name,
                "uid": event.uid,
            },
        }

    def _complain(self, error: ApiError) -> None:
        if "NamespaceTerminating" not in error.causes and error.status != self._last_error:
            self._last_error = error.status
            self._log.warning("cannot post Events", error=str(error))


def _event_name(object_name: str) -> str:
    # Some kinds allow characters that an Event's name does not.
    stem = "".join(c if c.isascii() and c.isalnum() else "-" for c in object_name.lower())
    return f"{stem[:200].strip('-') or 'event'}.{time.time_ns():x}"


def _cut(text: str, size: int) -> str:
    return text.encode(errors="replace")[:size].decode(errors="ignore")


def _remember(recent: collections.OrderedDict[Any, Any], key: object, value: object) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _MOST_REMEMBERED:
        recent.popitem(last=False)
