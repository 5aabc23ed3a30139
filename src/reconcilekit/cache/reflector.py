"""Lists and watches one kind in one namespace, or in all, for ever."""

import asyncio
import contextlib
import math
import random
from typing import Protocol

import anyio
import anyio.lowlevel
import attrs
import msgspec

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, Gone, KindNotServed, NotFound, Unreachable
from reconcilekit.api.listwatch import list_pages, watch
from reconcilekit.api.rest import RestClient
from reconcilekit.cache.store import Entry, Shown, is_newer, version_of
from reconcilekit.concurrency import paced
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector
from reconcilekit.scheduling.policy import Backoff, backoff_delay
from reconcilekit.telemetry.logs import get_logger

# The server ends each watch after this long, and the client gives up just after. That bounds how
# long a connection can be dead without our knowing.
WATCH_SECONDS = (60, 110)
# A watch from a version that a restored etcd has not reached stays silent. Only a list finds out,
# so one follows each outage. This is for an outage that went unseen.
RELIST_SECONDS = (3600.0, 7200.0)
RETRY = Backoff(first=0.25, cap=30)
# A gateway's Retry-After can be hours, long after the server is back.
LONGEST_ASKED_SECONDS = 120.0
# A watch that ends sooner than this, with nothing said, is not resumed without a pause.
_HEALTHY_WATCH_SECONDS = 1.0
_EVENTS_WITHOUT_PAUSE = 16
# Longer than any one request or pause, so that an API server that is away never gets it there.
STUCK_SECONDS = 600.0
# An optional kind whose API has said nothing for so long is not waited for.
SILENCE_SECONDS = 10.0
# The position of a kind that is not served: older than any object.
NO_VERSION = "0"


@attrs.define(kw_only=True)
class Listing:
    """One list, from its first request until it is stored."""

    began: int
    """The store's moment before the first request."""
    resource_version: str = NO_VERSION
    entries: dict[Key, Entry] = attrs.Factory(dict)
    elsewhere: set[Key] = attrs.Factory(set)
    """Stored objects that are now in another replica's portion."""

    def is_older_than(self, version: str, moment: int) -> bool:
        """Whether the watch that follows is to tell of a version that we learned at `moment`."""
        return moment > self.began and bool(is_newer(version, self.resource_version))


class Sink(Protocol):
    client: RestClient
    resource: ApiResource
    api_version: str
    kind: str
    selector: Selector
    metadata_only: bool
    is_optional: bool
    errors: int

    def served_as(self, resource: ApiResource) -> None: ...
    def stores_nothing(self) -> bool: ...
    def begin_list(self) -> Listing: ...
    def read_listed(self, listing: Listing, data: msgspec.Raw) -> None: ...
    async def commit_list(self, reflector: "Reflector", listing: Listing) -> None: ...
    def apply_event(self, data: msgspec.Raw, kind: str) -> str: ...
    def catch_up(self, reflector: "Reflector") -> None: ...
    def progressed(self) -> None: ...


class Reflector:
    def __init__(self, sink: Sink, namespace: str) -> None:
        self.namespace = namespace
        # The store has every change up to this version. Empty until the first list is in.
        self.last_resource_version = ""
        # The version of a list of which only a part has been stored so far.
        self.arriving = ""
        # What subscribers last heard of each key that a list has changed, until they are told.
        self.unreported: dict[Key, Entry | None] = {}
        # What responses showed and no watch will, by key and version, until a list has been told.
        self.skipped: dict[tuple[Key, str], Shown] = {}
        # Listed once, and allowed to watch.
        self.has_synced = False
        # The kind is optional, and the cluster did not serve it when last listed, or never has.
        self.is_absent = False
        self.error: ApiError | None = None
        self.scope = anyio.CancelScope()
        self._sink = sink
        self._alive_until = anyio.current_time() + STUCK_SECONDS
        self._lists_wanted, self.lists_done = 1, 0
        self._watching = anyio.CancelScope()
        self._failures = 0
        self._relist_at = math.inf
        self._trusted_from_list = 0
        # For an optional kind whose API is down: the last list that is not worth waiting for.
        self._given_up_list: float = 0
        self._silence: asyncio.TimerHandle | None = None
        self._log = get_logger(kind=sink.kind, **({"namespace": namespace} if namespace else {}))

    def relist(self) -> int:
        """Asks for a list that begins after now. `lists_done` reaches the result when it is in."""
        self._lists_wanted += 1
        self._watching.cancel()
        return self._lists_wanted

    def skip(self, shown: Shown) -> None:
        self.skipped[shown.key, shown.resource_version] = shown

    def has_listed(self, wanted: int) -> bool:
        """Whether the list that `relist` promised is in, or is no longer needed."""
        return (self.has_synced and self.lists_done >= wanted) or self.scope.cancel_called

    def has_given_up(self, wanted: int) -> bool:
        """Whether the kind is optional, and its API has been down since that list was asked for."""
        return self._given_up_list >= wanted

    @property
    def is_listed(self) -> bool:
        return self.lists_done == self._lists_wanted

    @property
    def is_refused(self) -> bool:
        """Whether its last error is one that a retry alone will not mend."""
        status = self.error.status if self.error else 0
        if status == 404 and self._sink.is_optional:
            return False  # Its CRD is coming or going, and discovery has yet to agree.
        return 0 < status < 500 and status not in (408, 410, 429)

    @property
    def is_rewound(self) -> bool:
        """Whether `position` belongs to a history that the server has lost."""
        return self.lists_done < self._trusted_from_list

    def rewind(self) -> None:
        if not self.is_rewound:
            self._log.warning("versions went backwards, as after a restore of etcd; listing again")
        self._trusted_from_list = self.relist()

    @property
    def is_dead(self) -> bool:
        return anyio.current_time() > self._alive_until

    async def run(self) -> None:
        rng = random.Random()
        try:
            with self.scope:
                while True:
                    asked = await self._try_once(rng)
                    self._show_life(asked)
                    if self._failures:
                        await self._back_off(asked, backoff_delay(RETRY, self._failures, rng))
        finally:
            self._alive_until = -math.inf

    async def _try_once(self, rng: random.Random) -> float:
        """Returns how long the server asked us to wait."""
        asked = 0.0
        try:
            self._expect_answer()
            await self._list_and_watch(rng)
        except ApiError as error:
            self._failed(error)
            asked = min(error.retry_after or 0.0, LONGEST_ASKED_SECONDS)
        except msgspec.MsgspecError as error:
            self._log.warning("the server sent something unreadable", error=str(error))
            self._failures += 1
            self._sink.errors += 1
            self.relist()
            if self._sink.is_optional and self._failures > 1:
                self.error = Unreachable(f"Cannot read a list of {self._sink.kind}: {error}")
                self._give_up(self._lists_wanted)
        finally:
            self._stop_expecting()
        if asked > SILENCE_SECONDS and self._sink.is_optional and not self.is_refused:
            self._give_up(math.inf)
        return asked

    def _expect_answer(self) -> None:
        """The request is left to run when the time is up, so a slow API still fills the cache."""
        self._stop_expecting()
        if self._sink.is_optional:
            loop = asyncio.get_running_loop()
            self._silence = loop.call_later(SILENCE_SECONDS, self._heard_nothing)

    def _stop_expecting(self) -> None:
        self._given_up_list = min(self._given_up_list, self._lists_wanted)
        if self._silence:
            self._silence.cancel()

    def _heard_nothing(self) -> None:
        if not self.error:
            self._log.warning("the API of this optional kind does not answer; going on without it")
        self.error = Unreachable(f"No answer about {self._sink.kind} in {SILENCE_SECONDS:g} s.")
        self._give_up(math.inf)

    def _give_up(self, last_list: float) -> None:
        """Lets those who wait go on with what is stored, which at the start is nothing."""
        self._given_up_list = last_list
        self.is_absent |= not self.last_resource_version
        self.has_synced = True
        self._sink.progressed()

    async def _back_off(self, asked: float, delay: float) -> None:
        """Whoever asks for a list ends the pause, but for the part that the server asked for."""
        until = anyio.current_time() + asked
        with anyio.CancelScope() as self._watching:
            await anyio.sleep(max(asked, delay))
        await anyio.sleep_until(until)

    def _show_life(self, pause: float = 0.0) -> None:
        self._alive_until = anyio.current_time() + pause + STUCK_SECONDS

    async def _list_and_watch(self, rng: random.Random) -> None:
        sink = self._sink
        wanted, nothing = self._lists_wanted, sink.begin_list()
        try:
            resource = await sink.client.discovery.resolve(sink.api_version, sink.kind)
        except KindNotServed:
            if not sink.is_optional:
                raise
            await self._list_nothing(wanted, nothing)
            return
        sink.served_as(resource)
        if self.is_absent or anyio.current_time() >= self._relist_at:
            self._relist_at = math.inf
            self.relist()
        while self.lists_done < self._lists_wanted:
            await self._list(resource)
            self._relist_at = anyio.current_time() + rng.uniform(*RELIST_SECONDS)
        with anyio.CancelScope() as self._watching:
            await self._watch(resource, rng.randint(*WATCH_SECONDS))

    async def _list_nothing(self, wanted: int, nothing: Listing) -> None:
        self._stop_expecting()
        if not self.is_absent:
            self._log.info("the cluster does not serve this optional kind; waiting for its CRD")
        await anyio.lowlevel.checkpoint_if_cancelled()
        self.is_absent = True
        await self._sink.commit_list(self, nothing)
        self.error, self.has_synced, self.lists_done = None, True, wanted
        # A list that was asked for meanwhile does not wait for a pause.
        self._failures = self._failures + 1 if self.is_listed else 0
        self._sink.progressed()

    async def _list(self, resource: ApiResource) -> None:
        sink = self._sink
        wanted, listing = self._lists_wanted, sink.begin_list()
        pages = list_pages(
            sink.client.connection,
            resource,
            namespace=self.namespace,
            selector=sink.selector,
            metadata_only=sink.metadata_only,
        )
        async with contextlib.aclosing(pages):
            async for page in pages:
                if page.first:
                    listing = Listing(began=listing.began, resource_version=page.resource_version)
                self._show_life()
                self._stop_expecting()
                if sink.stores_nothing():
                    break
                async for item in paced(page.items):
                    sink.read_listed(listing, item)
                self._expect_answer()
        self._stop_expecting()
        await anyio.lowlevel.checkpoint_if_cancelled()
        await sink.commit_list(self, listing)
        if self.is_absent:
            self._log.info("the cluster now serves this optional kind")
            self._failures = 0
        self.lists_done, self.is_absent = wanted, False
        self._expect_answer()
        sink.progressed()

    async def _watch(self, resource: ApiResource, seconds: int) -> None:
        sink = self._sink
        start = self.last_resource_version
        async with watch(
            sink.client.connection,
            resource,
            resource_version=start,
            namespace=self.namespace,
            selector=sink.selector,
            metadata_only=sink.metadata_only,
            timeout_seconds=seconds,
        ) as chunks:
            healthy_at = anyio.current_time() + _HEALTHY_WATCH_SECONDS
            self._opened()
            try:
                async for events in chunks:
                    # Bytes that were already read must not refill a namespace that was left, nor
                    # start a pass whose write the next list would take for somebody else's.
                    if self.scope.cancel_called or self._watching.cancel_called:
                        return
                    for event in events:
                        if event.type == "BOOKMARK":
                            self.last_resource_version = version_of(event.object)
                            sink.catch_up(self)
                        else:
                            self.last_resource_version = sink.apply_event(event.object, event.type)
                    if len(events) > _EVENTS_WITHOUT_PAUSE:
                        await anyio.lowlevel.checkpoint()
            finally:
                sink.catch_up(self)
                healthy = self.last_resource_version != start or anyio.current_time() > healthy_at
                if healthy:
                    self._failures = 0
        self._failures += not healthy

    def _opened(self) -> None:
        self._stop_expecting()
        if self.error and self._is_reported():
            self._log.info("watching again")
        self.error, self.has_synced = None, True
        self._sink.progressed()

    def _is_reported(self) -> bool:
        """Whoever waits for the first list reports what stops it, unless it goes on."""
        return self.has_synced or self._failures > 1

    def _needs_list(self, error: ApiError) -> bool:
        if isinstance(error, Gone | NotFound) or "ResourceVersionTooLarge" in error.causes:
            return True
        # More than a cut. Either the server was away, and may be back with another history, or
        # the next event cannot be read, and resuming would meet it again.
        return self._failures > 1 and (error.status == 0 or error.status >= 500)

    def _failed(self, error: ApiError) -> None:
        self._failures += 1
        if isinstance(error, NotFound):
            self._sink.client.discovery.forget(self._sink.api_version)
        if self._needs_list(error):
            self.relist()
        is_routine = isinstance(error, Gone) or (error.status == 404 and self._sink.is_optional)
        if is_routine and self._failures == 1:
            self._log.debug("the watch cannot be resumed; listing again")
            return
        self.error = error
        self._sink.errors += 1
        if self._is_reported():
            self._log.warning("cannot list or watch; retrying", error=str(error))
        if self._sink.is_optional and self._failures > 1 and not self.is_refused:
            self._give_up(self._lists_wanted)
        self._sink.progressed()
