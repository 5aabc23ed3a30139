"""Lists and watches one kind in one namespace, or in all, and yields what the server says."""

import asyncio
import enum
import math
import random
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING

import anyio
import anyio.lowlevel
import attrs
import msgspec

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, Gone, KindNotServed, NotFound, Unreachable
from reconcilekit.api.listwatch import Page, WatchEvent, list_pages, watch
from reconcilekit.api.rest import RestClient
from reconcilekit.cache.narrowing import Narrowing
from reconcilekit.model.selector import Selector
from reconcilekit.scheduling.policy import Backoff, backoff_delay
from reconcilekit.telemetry.logs import get_logger

if TYPE_CHECKING:
    from reconcilekit.cache.storage_view import StorageView

# The server ends each watch after this long, and the client gives up just after. That bounds how
# long a connection can be dead without our knowing.
WATCH_SECONDS = (60, 110)
# After a restore of etcd, a watch from a version that no longer exists stays silent. Only a list
# finds that out, so one follows each outage, and one comes this often in case we missed an outage.
RELIST_SECONDS = (3600.0, 7200.0)
RETRY = Backoff(first=0.25, cap=30)
# A gateway's Retry-After can be hours, long after the server is back.
LONGEST_ASKED_SECONDS = 120.0
# A watch that ends sooner than this, with nothing said, is not resumed without a pause.
_HEALTHY_WATCH_SECONDS = 1.0
_EVENTS_WITHOUT_PAUSE = 16
# No progress for this long fails the health check. No single request or pause takes as long.
STUCK_SECONDS = 600.0
# An optional kind whose API has said nothing for so long is not waited for.
SILENCE_SECONDS = 10.0
_WIDE_ATTEMPTS = 3


@attrs.define
class ListWatch:
    """What the reflectors of one informer ask the server for, and how often that has failed."""

    client: RestClient
    api_version: str
    kind: str
    selector: Selector
    metadata_only: bool
    is_optional: bool = False
    """Whether the kind counts as empty while the cluster does not serve it."""
    narrowing: Narrowing = attrs.Factory(Narrowing)
    view: "StorageView | None" = None
    """If given, the storage version is read, and converted here."""
    errors: int = 0


class Marker(enum.Enum):
    """The events of a reflector that carry no data."""

    LIST_STARTED = enum.auto()
    """Comes before a list's first request. If the list fails, no `LIST_DONE` follows."""
    LIST_DONE = enum.auto()
    """The pages since `LIST_STARTED` are the whole collection. An unserved kind has none."""


Event = Marker | ApiResource | Page | list[WatchEvent]
"""An `ApiResource` says how the kind is served now. A list holds the watch events of one read."""
Consumer = Callable[[AsyncIterator[Event]], Awaitable[None]]


class Reflector:
    """Keeps a list and then a watch going, with retries, like kube-rs's `watcher`.

    It stores nothing. Each discovery, list or watch is a stream of events for a consumer, which
    calls `advance_to` as it stores them, so that the next watch resumes from there.
    """

    def __init__(
        self,
        list_watch: ListWatch,
        namespace: str,
        needs_items: Callable[[], bool],
    ) -> None:
        """Without `needs_items`, as on a replica that holds no slot, a list ends at once, empty."""
        self.namespace = namespace
        self.last_resource_version = ""
        """The consumer has every change up to this version. Empty until the first list is in."""
        self.has_synced = False
        """It has listed once, and was allowed to watch."""
        self.is_absent = False
        """The kind is optional, and was not served at the last try, or has never answered."""
        self.error: ApiError | None = None
        self.on_progress: Callable[[Reflector], None] = lambda _: None
        """Called whenever it has listed, begun to watch or failed."""
        self.on_too_wide: Callable[[], None] | None = None
        """If set, it is called, and stops the reflector, when namespaces might fare better."""
        self._spec = list_watch
        self._needs_items = needs_items
        self._resource: ApiResource | None = None
        self._running, self._watching = anyio.CancelScope(), anyio.CancelScope()
        self._alive_until = anyio.current_time() + STUCK_SECONDS
        self._failures = 0
        self._relist_at = math.inf
        # Lists are numbered, so that a caller can wait for one that began after it asked.
        self._lists_wanted, self._lists_done, self._trusted_from_list = 1, 0, 0
        # For an optional kind whose API is down: the last list that is not worth waiting for.
        self._given_up_list: float = 0
        self._silence: asyncio.TimerHandle | None = None
        where = {"namespace": namespace} if namespace else {}
        self._log = get_logger(kind=list_watch.kind, **where)

    def advance_to(self, version: str) -> None:
        self.last_resource_version = version

    def stop(self) -> None:
        self._running.cancel()

    def mark_unsynced(self) -> None:
        """Keeps readers off this namespace until a watch of it opens again."""
        self.has_synced = False
        self.on_progress(self)

    def do_without(self) -> None:
        """Lets those who wait go on with what is stored, which at the start is nothing."""
        self.is_absent |= not self.last_resource_version
        self.has_synced = True

    def relist(self) -> int:
        """Asks for a list that begins after now. Returns its number, for `has_listed`."""
        self._lists_wanted += 1
        self._watching.cancel()
        return self._lists_wanted

    def rewatch(self) -> None:
        """Starts its watch anew where it was, or ends its pause after a failure."""
        self._watching.cancel()

    def has_listed(self, wanted: int) -> bool:
        """Whether the list that `relist` promised is in, or is no longer needed."""
        return (self.has_synced and self._lists_done >= wanted) or self._running.cancel_called

    def has_given_up(self, wanted: int) -> bool:
        """Whether the kind is optional, and its API has been down since that list was asked for."""
        return self._given_up_list >= wanted

    @property
    def is_listed(self) -> bool:
        """Whether every list that was asked for is in."""
        return self._lists_done == self._lists_wanted

    @property
    def is_refused(self) -> bool:
        """Whether its last error is one that a retry alone will not mend."""
        status = self.error.status if self.error else 0
        if status == 404 and self._spec.is_optional:
            return False  # Its CRD is coming or going, and discovery has yet to agree.
        return 0 < status < 500 and status not in (408, 410, 429)

    @property
    def version_went_backwards(self) -> bool:
        """Whether `last_resource_version` belongs to a history that the server has lost."""
        return self._lists_done < self._trusted_from_list

    def distrust_version(self) -> None:
        """For when a response is older than what is cached. Only a new list restores trust."""
        if not self.version_went_backwards:
            self._log.warning("versions went backwards, as after a restore of etcd; listing again")
        self._trusted_from_list = self.relist()

    @property
    def is_dead(self) -> bool:
        """Whether its task has ended or is stuck."""
        return anyio.current_time() > self._alive_until

    async def run(self, consume: Consumer) -> None:
        """Runs until `stop`. An unreadable object that `consume` meets is retried by a list."""
        rng = random.Random()
        try:
            with self._running:
                while not self._running.cancel_called:
                    asked = await self._try_once(consume, rng)
                    self._show_life(asked)
                    if self._failures:
                        await self._back_off(asked, backoff_delay(RETRY, self._failures, rng))
        finally:
            self._alive_until = -math.inf

    async def _try_once(self, consume: Consumer, rng: random.Random) -> float:
        """Returns how many seconds the server asked us to wait."""
        asked = 0.0
        try:
            self._expect_answer()
            await self._list_and_watch(consume, rng)
        except ApiError as error:
            self._failed(error)
            asked = min(error.retry_after or 0.0, LONGEST_ASKED_SECONDS)
        except msgspec.MsgspecError as error:
            self._log.warning("the server sent something unreadable", error=str(error))
            self._failures += 1
            self._spec.errors += 1
            self.relist()
            if self._spec.is_optional and self._failures > 1:
                self.error = Unreachable(f"Cannot read a list of {self._spec.kind}: {error}")
                self._give_up(self._lists_wanted)
        finally:
            self._stop_expecting()
        if asked > SILENCE_SECONDS and self._spec.is_optional and not self.is_refused:
            self._give_up(math.inf)
        return asked

    def _expect_answer(self) -> None:
        """For an optional kind, starts the timer after which nobody waits for the request.

        The request itself runs on, so a slow API still fills the cache.
        """
        self._stop_expecting()
        if self._spec.is_optional:
            loop = asyncio.get_running_loop()
            self._silence = loop.call_later(SILENCE_SECONDS, self._heard_nothing)

    def _stop_expecting(self) -> None:
        self._given_up_list = min(self._given_up_list, self._lists_wanted)
        if self._silence:
            self._silence.cancel()

    def _heard_nothing(self) -> None:
        if not self.error:
            self._log.warning("the API of this optional kind does not answer; going on without it")
        self.error = Unreachable(f"No answer about {self._spec.kind} in {SILENCE_SECONDS:g} s.")
        self._give_up(math.inf)

    def _give_up(self, last_list: float) -> None:
        self._given_up_list = last_list
        self.do_without()
        self.on_progress(self)

    async def _back_off(self, asked: float, delay: float) -> None:
        """Sleeps before a retry. `relist` cuts that short, but not the server's Retry-After."""
        until = anyio.current_time() + asked
        with anyio.CancelScope() as self._watching:
            await anyio.sleep(max(asked, delay))
        await anyio.sleep_until(until)

    def _show_life(self, pause: float = 0.0) -> None:
        self._alive_until = anyio.current_time() + pause + STUCK_SECONDS

    async def _list_and_watch(self, consume: Consumer, rng: random.Random) -> None:
        async with aclosing(self._discover()) as events:
            await consume(events)
        if (resource := self._resource) is None:
            return
        if view := self._spec.view:
            resource = await view.source(self._spec.client.discovery, resource)
        if self.is_absent or anyio.current_time() >= self._relist_at:
            self._relist_at = math.inf
            self.relist()
        while not self.is_listed:
            async with aclosing(self._list(resource)) as events:
                await consume(events)
            self._relist_at = anyio.current_time() + rng.uniform(*RELIST_SECONDS)
        # The scope is out here because one inside a generator must not span a `yield`.
        with anyio.CancelScope() as self._watching:
            async with aclosing(self._watch(resource, rng.randint(*WATCH_SECONDS))) as events:
                await consume(events)

    async def _discover(self) -> AsyncGenerator[Event]:
        """Finds the kind. If an optional one is not served, this counts as an empty list."""
        spec, wanted, self._resource = self._spec, self._lists_wanted, None
        yield Marker.LIST_STARTED
        try:
            self._resource = await spec.client.discovery.resolve(spec.api_version, spec.kind)
        except KindNotServed:
            if not spec.is_optional:
                raise
        else:
            yield self._resource
            return
        self._stop_expecting()
        if not self.is_absent:
            self._log.info("the cluster does not serve this optional kind; waiting for its CRD")
        await anyio.lowlevel.checkpoint_if_cancelled()
        self.is_absent = True
        yield Marker.LIST_DONE
        self.error, self.has_synced, self._lists_done = None, True, wanted
        # A list that was asked for meanwhile does not wait for a pause.
        self._failures = self._failures + 1 if self.is_listed else 0
        self.on_progress(self)

    async def _list(self, resource: ApiResource) -> AsyncGenerator[Event]:
        spec, wanted = self._spec, self._lists_wanted
        yield Marker.LIST_STARTED
        pages = list_pages(
            spec.client.connection,
            resource,
            namespace=self.namespace,
            selector=spec.selector,
            field_selector=spec.narrowing.fields,
            metadata_only=spec.metadata_only,
        )
        async with aclosing(pages):
            async for page in pages:
                self._show_life()
                self._stop_expecting()
                if not self._needs_items():
                    yield attrs.evolve(page, items=[])
                    break
                yield await spec.view.page(page) if spec.view else page
                self._expect_answer()
        self._stop_expecting()
        await anyio.lowlevel.checkpoint_if_cancelled()
        yield Marker.LIST_DONE
        if self.is_absent:
            self._log.info("the cluster now serves this optional kind")
            self._failures = 0
        self._lists_done, self.is_absent = wanted, False
        self._expect_answer()
        self.on_progress(self)

    async def _watch(self, resource: ApiResource, seconds: int) -> AsyncGenerator[Event]:
        spec, start = self._spec, self.last_resource_version
        async with watch(
            spec.client.connection,
            resource,
            resource_version=start,
            namespace=self.namespace,
            selector=spec.selector,
            field_selector=spec.narrowing.fields,
            metadata_only=spec.metadata_only,
            timeout_seconds=seconds,
        ) as batches:
            healthy_at = anyio.current_time() + _HEALTHY_WATCH_SECONDS
            self._stop_expecting()
            if self.error and self._is_reported():
                self._log.info("watching again")
            self.error, self.has_synced = None, True
            self.on_progress(self)
            try:
                async for events in batches:
                    # Bytes that were already read must not refill a namespace that was left, nor
                    # start a pass whose write the next list would take for somebody else's.
                    if self._running.cancel_called or self._watching.cancel_called:
                        return
                    yield spec.view.events(events) if spec.view else events
                    if len(events) > _EVENTS_WITHOUT_PAUSE:
                        await anyio.lowlevel.checkpoint()
            finally:
                healthy = self.last_resource_version != start or anyio.current_time() > healthy_at
                if healthy:
                    self._failures = 0
        self._failures += not healthy

    def _is_reported(self) -> bool:
        """Whether to log errors. A first error at the start is raised by whoever waits for sync."""
        return self.has_synced or self._failures > 1

    def _needs_list(self, error: ApiError) -> bool:
        if isinstance(error, Gone | NotFound) or "ResourceVersionTooLarge" in error.causes:
            return True
        # A second failure in a row is more than a cut connection. The server may be back with
        # another history, or the next event is unreadable, and resuming would meet it again.
        return self._failures > 1 and (error.status == 0 or error.status >= 500)

    def _may_be_too_wide(self, error: ApiError) -> bool:
        """One unreadable object, in any namespace, fails a list of the cluster.

        But once that has worked, a failure is likelier an outage, which more watches would worsen.
        """
        if error.status in (400, 403, 405):
            return True
        is_on_trial = not (self.last_resource_version or self._spec.is_optional)
        return is_on_trial and error.status != 429 and self._failures >= _WIDE_ATTEMPTS

    def _failed(self, error: ApiError) -> None:
        self._failures += 1
        if self.on_too_wide and self._may_be_too_wide(error):
            self._log.info(
                "cannot watch the whole cluster; watching each namespace instead", error=str(error)
            )
            self.on_too_wide()
            return
        if isinstance(error, NotFound):
            self._spec.client.discovery.forget(self._spec.api_version)
            if self._spec.view:
                self._spec.client.discovery.forget(self._spec.view.stored)
        if self._needs_list(error):
            self.relist()
        is_routine = isinstance(error, Gone) or (error.status == 404 and self._spec.is_optional)
        if is_routine and self._failures == 1:
            self._log.debug("the watch cannot be resumed; listing again")
            return
        self.error = error
        self._spec.errors += 1
        if self._is_reported():
            self._log.warning("cannot list or watch; retrying", error=str(error))
        if self._spec.is_optional and self._failures > 1 and not self.is_refused:
            self._give_up(self._lists_wanted)
        self.on_progress(self)
