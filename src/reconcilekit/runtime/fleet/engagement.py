"""This replica's connection to one member, for as long as it needs one."""

import contextlib
import time

import structlog

from reconcilekit.api.discovery import Discovery
from reconcilekit.api.openapi import SchemaCache
from reconcilekit.api.rest import RestClient
from reconcilekit.concurrency import background_tasks
from reconcilekit.runtime.fleet.connection import MemberConnection
from reconcilekit.runtime.fleet.cycles import drop_callbacks
from reconcilekit.runtime.fleet.listing import Access
from reconcilekit.runtime.fleet.member_children import MemberChildren
from reconcilekit.runtime.fleet.member_objects import MemberObjects
from reconcilekit.runtime.fleet.shared import FleetDeps
from reconcilekit.telemetry.logs import get_logger


class Engagement:
    """The connection, its prober and the two caches that share it. Each runs only while wanted."""

    def __init__(self, name: str, access: Access, deps: FleetDeps) -> None:
        """Raises SetupError if the credentials cannot be loaded."""
        self.name = name
        self.access = access
        self.is_closed = False
        self.problem = ""
        """Why it is down, if it is."""
        self.last_error = ""
        self.since = time.monotonic()
        """When it was engaged, went down or came back."""
        self.connection = MemberConnection(name, access.config, deps.fleet.timeout, self._probed)
        self.connection.replies = deps.replies
        self.connection.flow_control.delayed_seconds = deps.delayed_seconds
        shared = Discovery(self.connection), SchemaCache(), deps.home.client.field_manager
        client = RestClient(self.connection, *shared, access.config.namespace)
        self.objects = MemberObjects(name, access, client, deps, self._note_problem)
        self.children = MemberChildren(name, access, client, deps, self._note_problem)
        self.caches = self.objects, self.children
        self._was_answering = True

    async def run(self) -> None:
        """Until `close`. By then its passes have ended, and its tasks and sockets are gone."""
        structlog.contextvars.bind_contextvars(cluster=self.name)
        async with contextlib.aclosing(self.connection), background_tasks() as tasks:
            tasks.start_soon(self.connection.prober.run)
            async with background_tasks(wait=True) as caches:
                for cache in self.caches:
                    caches.start_soon(cache.run)
        drop_callbacks(self.connection.prober, *self.caches)

    def close(self) -> None:
        self.is_closed = True
        for cache in self.caches:
            cache.close()

    def swap_credentials(self, access: Access) -> None:
        """Raises SetupError if they cannot be loaded."""
        self.connection.swap_credentials(access.config)
        self.access = access
        self.connection.prober.ask()
        for cache in self.caches:
            if cache.problem:
                cache.retry()
        get_logger().info("using a cluster's new credentials", cluster=self.name)

    async def relist(self) -> None:
        """Tries now what would be tried later, so that a member that is back counts as back."""
        await self.connection.prober.check()
        for cache in self.caches:
            await cache.relist()

    def _probed(self) -> None:
        is_answering = self.connection.prober.error is None
        for cache in self.caches:
            if is_answering and not self._was_answering:
                cache.retry()  # A watch may have died in silence.
            cache.review()
        self._was_answering = is_answering

    def _note_problem(self) -> None:
        problem = next((one.problem for one in self.caches if one.is_wanted and one.problem), "")
        if bool(problem) != bool(self.problem) and not self.is_closed:
            self.since, log = time.monotonic(), get_logger(cluster=self.name)
            if problem:
                log.warning("a cluster is down; its objects wait", error=problem)
            else:
                log.info("a cluster is back")
        self.problem, self.last_error = problem, problem or self.last_error
