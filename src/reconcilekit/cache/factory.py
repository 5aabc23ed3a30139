"""The informers of one program: one for each kind and scope, however many use it."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import anyio
from anyio.abc import TaskGroup

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError
from reconcilekit.api.rest import RestClient
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.cache.narrowing import Narrowing
from reconcilekit.cache.reflector import ListWatch, Reflector
from reconcilekit.concurrency import Notifier
from reconcilekit.model.codec import Codec
from reconcilekit.model.resource import plural_of
from reconcilekit.model.selector import Selector

if TYPE_CHECKING:
    from reconcilekit.cache.storage_view import StorageView

# How long the start waits to learn where an optional kind is served. Its watch asks again.
DISCOVERY_SECONDS = 5.0


class InformerFactory:
    """Makes and finds the informers of one cluster, like client-go's SharedInformerFactory."""

    def __init__(self, client: RestClient) -> None:
        self.progress = Notifier()
        """Fires whenever a reflector has listed, begun to watch or failed."""
        self.by_kind: dict[tuple[str, str], list[SharedInformer]] = {}
        """By apiVersion and kind."""
        self.views: dict[tuple[str, str], StorageView] = {}
        """For the versions that are made from the stored one, by apiVersion and kind."""
        self._client = client

    def __iter__(self) -> Iterator[SharedInformer]:
        return (informer for informers in self.by_kind.values() for informer in informers)

    async def get(
        self,
        codec: Codec[Any],
        selector: Selector,
        *,
        metadata_only: bool,
        optional: bool = False,
        narrowing: Narrowing | None = None,
    ) -> SharedInformer:
        """The informer for a kind and selector, which is made if there is none yet."""
        resource = await self.resolve(codec, optional=optional)
        kind = resource.api_version, resource.kind
        narrowing = narrowing or Narrowing()
        wanted = selector, metadata_only, narrowing
        for informer in self.by_kind.get(kind, ()):
            if (informer.selector, informer.metadata_only, informer.narrowing) == wanted:
                if not optional:
                    informer.require()
                return informer
        list_watch = ListWatch(self._client, *kind, selector, metadata_only, optional, narrowing)
        if not narrowing.fields:  # A field has its name in one version.
            list_watch.view = self.views.get(kind)
        informer = SharedInformer(list_watch, resource, self.progress)
        self.by_kind.setdefault(kind, []).append(informer)
        return informer

    async def resolve(self, codec: Codec[Any], *, optional: bool) -> ApiResource:
        """Guesses for an optional kind that cannot be found. Its watch reports a refusal."""
        with anyio.move_on_after(DISCOVERY_SECONDS if optional else None):
            try:
                return await self._client.discovery.resolve(codec.api_version, codec.kind)
            except ApiError:
                if not optional:
                    raise
        plural = plural_of(codec.kind)
        return ApiResource(codec.api_version, codec.kind, plural, True, has_status=False)

    def add_namespaces(
        self, namespaces: Collection[str], tasks: TaskGroup, *, widely: bool = False
    ) -> None:
        """With `widely`, all share one watch of the cluster from now on, where that is allowed."""
        for informer in self:
            informer.change_namespaces(namespaces, (), tasks, widely=widely)
        self.progress.fire()

    def remove_namespaces(self, namespaces: Collection[str], tasks: TaskGroup) -> None:
        for informer in self:
            informer.change_namespaces((), namespaces, tasks)
        self.progress.fire()

    async def wait_started(self) -> None:
        # A list, so that a refusal is raised even while another informer is still filling.
        await self.progress.until(lambda: all([one.scope.has_started() for one in self]))  # noqa: C419

    async def relist(self) -> None:
        """Returns once the informers hold everything that was written before the call.

        It does not wait for a namespace that may not be listed, nor for an optional kind whose API
        is down.
        """
        await self._list_anew(self, may_skip=lambda _: True)

    async def refresh(self, chosen: Iterable[SharedInformer], *, needs_all: bool) -> None:
        """As `relist`, for a caller that will act on the result, so it waits out a refusal too.

        Unless it `needs_all`, it does not wait for a refused namespace beside others that work.
        That namespace counts as not synced until its list is in.
        """

        def may_skip(informer: SharedInformer) -> bool:
            return not (needs_all or all(one.is_refused for one in informer.reflectors.values()))

        for reflector in await self._list_anew(chosen, may_skip=may_skip):
            reflector.mark_unsynced()
        self.progress.fire()

    async def _list_anew(
        self, chosen: Iterable[SharedInformer], *, may_skip: Callable[[SharedInformer], bool]
    ) -> list[Reflector]:
        """Asks for lists and waits. Returns the refused reflectors that it did not wait for."""
        refused: list[Reflector] = []
        while moves := {informer: informer.scope.moves for informer in chosen}:
            refused += await self._list_once(moves, may_skip)
            # A reflector that was replaced meanwhile has not brought its list.
            chosen = [informer for informer in moves if informer.scope.moves != moves[informer]]
        return refused

    async def _list_once(
        self, chosen: Iterable[SharedInformer], may_skip: Callable[[SharedInformer], bool]
    ) -> list[Reflector]:
        asked = [
            (informer, one, one.relist())
            for informer in chosen
            for one in informer.reflectors.values()
        ]
        # The last look's place. Starting there each time keeps thousands of lists from being slow.
        stuck_at = 0

        def is_settled(one: Reflector, wanted: int) -> bool:
            return one.has_listed(wanted) or one.has_given_up(wanted)

        def is_over() -> bool:
            nonlocal stuck_at
            skips = functools.cache(may_skip)
            for _ in asked:
                informer, one, wanted = asked[stuck_at]
                if not (is_settled(one, wanted) or (one.is_refused and skips(informer))):
                    return False
                stuck_at = (stuck_at + 1) % len(asked)
            return True

        await self.progress.until(is_over)
        # The whole server may have been away. It is back, so the optional kinds get another try.
        for at, (informer, one, wanted) in enumerate(asked):
            if one.has_given_up(wanted) and not one.has_listed(wanted):
                asked[at] = informer, one, one.relist()
        await self.progress.until(is_over)
        return [one for _, one, wanted in asked if not is_settled(one, wanted)]

    async def wait_synced(self) -> None:
        await self.progress.until(lambda: not any(one.scope.unsynced for one in self))
