"""One cluster as a Manager uses it: a client, informers, Events and the namespaces in scope."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any, Self

import anyio
from anyio.abc import TaskGroup

from reconcilekit.api.errors import ApiError
from reconcilekit.api.listwatch import list_pages
from reconcilekit.api.rest import RestClient, connect
from reconcilekit.cache.factory import InformerFactory
from reconcilekit.cache.informer import ALL_NAMESPACES, SharedInformer
from reconcilekit.cache.writes import Delta
from reconcilekit.concurrency import Notifier, background_tasks
from reconcilekit.model.codec import Codec, codec_for
from reconcilekit.model.selector import Selector
from reconcilekit.model.untyped import Untyped
from reconcilekit.runtime.events import EventRecorder
from reconcilekit.runtime.settings import Settings

HOME = ""
"""The name of the cluster that the Manager was started on, where its Leases are."""

_FLUSH_EVENTS_SECONDS = 2.0
MANY_NAMESPACES = 50
_RECOUNT_SECONDS = 2.0


class Cluster:
    """A connection to one cluster, with the informers that all controllers share there.

    Open it, let the controllers ask for their informers, and then `start` it.
    """

    def __init__(self, name: str, client: RestClient, settings: Settings, tasks: TaskGroup) -> None:
        self.name = name
        self.client = client
        self.informers = InformerFactory(client)
        self.namespace_informers = InformerFactory(client)
        """Holds the watch on namespaces, if they are chosen by a selector."""
        self.recorder = EventRecorder(client, settings.replica_name)
        self.has_synced = False
        self._settings = settings
        self._tasks = tasks

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, name: str, settings: Settings) -> AsyncIterator[Self]:
        """The end of the block stops all its watches and closes its connections."""
        async with (
            connect(settings.kubeconfig, settings.context) as client,
            cls.using(client, name, settings) as cluster,
        ):
            yield cluster

    @classmethod
    @contextlib.asynccontextmanager
    async def using(cls, client: RestClient, name: str, settings: Settings) -> AsyncIterator[Self]:
        """As `open`, on a client that somebody else closes."""
        async with background_tasks() as tasks:
            cluster = cls(name, client, settings, tasks)
            tasks.start_soon(cluster.recorder.run)
            yield cluster
            with anyio.move_on_after(_FLUSH_EVENTS_SECONDS):
                await cluster.recorder.flush()

    async def start(self) -> None:
        """Starts the informers, and returns once they have synced."""
        await self._watch_namespaces_in_scope()
        await self.informers.wait_started()
        self.has_synced = True

    def all_informers(self) -> list[SharedInformer]:
        return [*self.informers, *self.namespace_informers]

    def is_idle(self) -> bool:
        """Whether every write of ours has come back as an event, and every Event is posted."""
        return self.recorder.is_idle() and all(one.writes.is_idle() for one in self.informers)

    async def relist(self) -> None:
        await self.namespace_informers.relist()
        await self.informers.relist()

    async def primary_informer(self, codec: Codec[Any], selector: Selector) -> SharedInformer:
        """For a reconciled kind, which the Manager's selector limits too."""
        selector &= Selector.parse(self._settings.selector)
        return await self.informers.get(codec, selector, metadata_only=False)

    def describe_scope(self, informer: SharedInformer) -> str:
        """Equal for two processes only if they see the same objects. Batch records store it."""
        parts = {"labels": str(informer.selector)}
        if informer.resource.namespaced:
            parts["namespaces"] = ",".join(sorted(self._settings.named_namespaces))
            parts["namespace-labels"] = str(Selector.parse(self._settings.namespace_selector))
        return "; ".join(f"{name} {text}" for name, text in parts.items() if text)

    async def _watch_namespaces_in_scope(self) -> None:
        named, tasks = set(self._settings.named_namespaces), self._tasks
        if not self._settings.namespace_selector:
            self.informers.add_namespaces(sorted(named) or [ALL_NAMESPACES], tasks)
            return
        selector = Selector.parse(self._settings.namespace_selector)
        codec = codec_for(Untyped.of("v1", "Namespace"))
        # One that is terminating stays in scope, so that its objects can still be finalized.
        selected = await self.namespace_informers.get(codec, selector, metadata_only=True)
        changed = Notifier()

        def update(delta: Delta) -> None:
            if selected.store.get(delta.key) is None:
                self.informers.remove_namespaces([delta.key.name], tasks)
            elif not named or delta.key.name in named:
                self.informers.add_namespaces([delta.key.name], tasks)
            changed.fire()

        async def widen_when_most_are_selected() -> None:
            while True:
                lately = selected.last_change
                if await _are_many_and_most(selected):
                    self.informers.add_namespaces((), tasks, widely=True)
                    return
                await anyio.sleep(_RECOUNT_SECONDS)
                await changed.until(lambda: selected.last_change != lately)  # noqa: B023

        self.namespace_informers.add_namespaces([ALL_NAMESPACES], tasks)
        await self.namespace_informers.wait_started()
        # Names are a promise that nothing is asked of other namespaces.
        widely = not named and await _are_many_and_most(selected)
        names = {entry.key.name for entry in selected.store.entries()}
        self.informers.add_namespaces(sorted(names & (named or names)), tasks, widely=widely)
        selected.subscribe(update)
        if not (named or widely):
            tasks.start_soon(widen_when_most_are_selected)


async def _are_many_and_most(selected: SharedInformer) -> bool:
    """Whether one watch of the cluster would cost less than one for each selected namespace."""
    if len(selected.store) < MANY_NAMESPACES:
        return False
    pages = list_pages(
        selected.client.connection, selected.resource, metadata_only=True, page_size=1
    )
    try:
        async with contextlib.aclosing(pages):
            page = await anext(pages)
    except ApiError:
        return False
    return page.remaining is not None and 2 * len(selected.store) > len(page.items) + page.remaining
