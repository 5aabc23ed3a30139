"""One use of a member's informers: fills them, and keeps them as fresh as handover needs."""

import abc
import contextlib
import random
from collections.abc import Callable

import anyio

from reconcilekit.api.errors import ApiError
from reconcilekit.api.rest import RestClient
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.concurrency import Notifier, background_tasks, paced
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.cluster import Cluster
from reconcilekit.runtime.fleet.connection import MemberConnection
from reconcilekit.runtime.fleet.cycles import dismantle
from reconcilekit.runtime.fleet.health import RETRY
from reconcilekit.runtime.fleet.listing import Access
from reconcilekit.runtime.fleet.shared import FleetDeps
from reconcilekit.runtime.passes.failures import describe_error
from reconcilekit.runtime.settings import Settings
from reconcilekit.runtime.sharding.barrier import CacheBarrier
from reconcilekit.scheduling.policy import backoff_delay
from reconcilekit.telemetry.logs import get_logger

_PROBED_NAME = "reconcilekit-probe"


class MemberCache(abc.ABC):
    """Runs while it is wanted. A subclass says what is watched, and who hears of it.

    A slot is fresh once the informers have caught up with the member, in a read that began after
    this replica was given the slot. So its passes see all that the slot's last holder wrote there.
    """

    def __init__(
        self,
        name: str,
        access: Access,
        client: RestClient,
        deps: FleetDeps,
        on_change: Callable[[], None],
    ) -> None:
        assert isinstance(client.connection, MemberConnection)
        self.name = name
        self.cluster: Cluster | None = None
        self.fresh: set[int] = set()
        self.problem = ""
        """Why the member cannot be used. Empty while it is only connecting."""
        self.is_wanted = False
        self._access = access
        self._client, self._connection = client, client.connection
        self._prober = client.connection.prober
        self._deps = deps
        self._on_change = on_change
        self._catching_up: set[int] = set()
        self._failure = ""
        self._attempts = 0
        self._is_closed = self._is_opening = False
        self._attempt, self._pause = anyio.CancelScope(), anyio.CancelScope()
        self._changed = Notifier()

    @property
    def is_connecting(self) -> bool:
        return self.is_wanted and not self.problem and self.fresh != self._slots()

    def informers(self) -> list[SharedInformer]:
        return self.cluster.all_informers() if self.cluster else []

    def want(self, is_wanted: bool) -> None:
        self.is_wanted = is_wanted
        if not is_wanted:
            self.close_slots(set(self.fresh))
            self._attempt.cancel()
            self._failure = ""
        self._changed.fire()

    def close(self) -> None:
        """Makes `run` return, once all has been released."""
        self._is_closed = True
        self.want(False)

    def close_slots(self, slots: set[int]) -> None:
        self._catching_up -= slots
        if closed := self.fresh & slots:
            self.fresh -= closed
            self._slots_closed(closed)

    def retry(self) -> None:
        """For when the member is back, or has new credentials. It lists nothing by itself."""
        self._pause.cancel()
        for informer in self.informers():
            for reflector in informer.reflectors.values():
                reflector.rewatch()

    def review(self) -> None:
        """Call when the probe or a watch has news."""
        probe = self._prober.error
        problem = probe.message if probe else self._failure or self._watch_problem()
        has_flipped, self.problem = bool(problem) != bool(self.problem), problem
        if has_flipped:
            self._availability_changed()
        self._changed.fire()
        self._on_change()

    def is_settled(self) -> bool:
        is_idle = self.cluster is None or (self.cluster.is_idle() and not self._is_opening)
        return bool(self.problem) or (is_idle and not self.is_connecting)

    async def relist(self) -> None:
        """Returns once all that was written before the call is cached, or the member is down."""
        attempts = self._attempts
        self.retry()
        await self._changed.until(
            lambda: (
                not (self._failure and self.is_wanted and self._attempts == attempts)
                or self._prober.error
            )
        )

        async def list_anew(cluster: Cluster, scope: anyio.CancelScope) -> None:
            await cluster.relist()
            scope.cancel()

        if (cluster := self.cluster) and cluster.has_synced and not self._prober.error:
            async with background_tasks() as tasks:
                tasks.start_soon(list_anew, cluster, tasks.cancel_scope)
                await self._changed.until(lambda: self.cluster is not cluster or self._prober.error)

    async def run(self) -> None:
        failures, rng = 0, random.Random()
        while True:
            await self._changed.until(lambda: self._is_closed or self._may_start())
            if self._is_closed:
                return
            try:
                await self._serve()
                failures, self._failure = 0, ""
            except Exception as error:
                if not isinstance(error, ApiError | SetupError):
                    get_logger().exception("cannot serve a cluster", cluster=self.name)
                failures, self._failure = failures + 1, describe_error(error)
            self._attempts += 1
            self.review()
            with anyio.move_on_after(
                failures and backoff_delay(RETRY, failures, rng)
            ) as self._pause:
                await self._changed.until(lambda: not self.is_wanted)

    def _may_start(self) -> bool:
        return self.is_wanted and self._prober.has_answered and not self._prober.error

    async def _serve(self) -> None:
        self._attempt = attempt = anyio.CancelScope()
        informers: list[SharedInformer] = []
        try:
            async with Cluster.using(self._client, self.name, self._settings()) as cluster:
                self.cluster, cluster.informers.views = cluster, self._deps.home.informers.views
                try:
                    with attempt:
                        await self._follow_slots(cluster)
                finally:
                    informers, self.cluster = cluster.all_informers(), None
                    self._deps.retire(informers)
                    self._connection.probe_path = "/api"
                    self.close_slots(self.fresh | self._catching_up)
                    with anyio.CancelScope(shield=True):
                        await self._detach()
        finally:
            for informer in informers:
                dismantle(informer)
                # In steps, since freeing a large store at once would stall the event loop.
                async for entry in paced(informer.store.entries()):
                    informer.store.drop(entry.key)

    async def _follow_slots(self, cluster: Cluster) -> None:
        async with background_tasks() as tasks, contextlib.AsyncExitStack() as watching:
            await self._attach(cluster)
            tasks.start_soon(self._follow_watches, cluster)
            async with self._deps.turns.turn(self._connection.server, self._until_down):
                self._catching_up = set(self._slots())
                await cluster.start()
            self._probe_a_watched_kind(cluster)
            self._failure, self._attempts = "", self._attempts + 1
            barrier = CacheBarrier(cluster.informers, cluster.namespace_informers, False)
            while True:
                opened, self._catching_up = self._catching_up, set()
                self.fresh |= opened
                self._is_opening = True
                self.review()
                await self._slots_opened(opened, watching)
                self._is_opening = False
                await self._changed.until(lambda: self._slots() - self.fresh)
                self._catching_up = self._slots() - self.fresh
                await barrier.reach_present()

    async def _until_down(self) -> None:
        await self._changed.until(lambda: self._prober.error or self._watch_problem())

    async def _follow_watches(self, cluster: Cluster) -> None:
        errors = 0
        while True:
            await cluster.informers.progress.wait()
            before, errors = errors, sum(one.list_watch.errors for one in cluster.informers)
            if errors != before and not self._prober.error:
                self._prober.ask()
            self.review()

    def _watch_problem(self) -> str:
        """One forbidden namespace beside others that work is none, nor is a watch that was cut."""
        for informer in self.informers():
            reflectors = informer.reflectors.values()
            errors = [
                one.error
                for one in reflectors
                if one.error and (one.is_refused or not one.has_synced)
            ]
            if errors and len(errors) == len(reflectors):
                return errors[0].message
        return ""

    def _probe_a_watched_kind(self, cluster: Cluster) -> None:
        for informer in cluster.informers:
            if informer.resource.group == "" or not informer.is_optional:
                namespace = next(iter(informer.reflectors), "") or "default"
                self._connection.probe_path = informer.resource.path(namespace, _PROBED_NAME)
                return

    @abc.abstractmethod
    def _slots(self) -> set[int]:
        """Those that this replica serves, and that may have something to do with the member."""

    @abc.abstractmethod
    def _settings(self) -> Settings:
        """They say which namespaces to watch."""

    @abc.abstractmethod
    async def _attach(self, cluster: Cluster) -> None:
        """Asks for informers, and subscribes to them."""

    @abc.abstractmethod
    async def _detach(self) -> None:
        """Undoes `_attach`, which may have been cut short. All slots are closed by now."""

    @abc.abstractmethod
    async def _slots_opened(self, slots: set[int], watching: contextlib.AsyncExitStack) -> None:
        """What is put on `watching` lasts until the member is let go."""

    @abc.abstractmethod
    def _slots_closed(self, slots: set[int]) -> None: ...

    @abc.abstractmethod
    def _availability_changed(self) -> None:
        """It has a `problem` now and had none, or the other way round."""
