"""The mirrors of one program: one for each kind and scope, however many use it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import anyio
from anyio.abc import TaskGroup

from reconcilekit.api.client import Client
from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError
from reconcilekit.cache.mirror import Mirror
from reconcilekit.cache.reflector import Reflector
from reconcilekit.model.codec import Codec
from reconcilekit.model.resource import plural_of
from reconcilekit.model.selector import Selector
from reconcilekit.scheduling.signal import Signal

# How long the start waits to learn where an optional kind is served. Its watch asks again.
DISCOVERY_SECONDS = 5.0


class Mirrors:
    def __init__(self, client: Client) -> None:
        self.progress = Signal()
        self._client = client
        self._by_kind: dict[tuple[str, str], list[Mirror]] = {}

    def __iter__(self) -> Iterator[Mirror]:
        return (mirror for mirrors in self._by_kind.values() for mirror in mirrors)

    def of(self, resource: ApiResource) -> Sequence[Mirror]:
        return self._by_kind.get((resource.api_version, resource.kind), ())

    async def get(
        self, codec: Codec[Any], selector: Selector, *, metadata_only: bool, optional: bool = False
    ) -> Mirror:
        resource = await self._resolve(codec, optional=optional)
        for mirror in self.of(resource):
            if (mirror.selector, mirror.metadata_only) == (selector, metadata_only):
                mirror.is_optional &= optional
                return mirror
        mirror = Mirror(self._client, resource, selector, metadata_only, self.progress)
        mirror.is_optional = optional
        self._by_kind.setdefault((resource.api_version, resource.kind), []).append(mirror)
        return mirror

    async def _resolve(self, codec: Codec[Any], *, optional: bool) -> ApiResource:
        """Guesses for an optional kind that cannot be found. Its watch reports a refusal."""
        with anyio.move_on_after(DISCOVERY_SECONDS if optional else None):
            try:
                return await self._client._discovery.resolve(codec.api_version, codec.kind)
            except ApiError:
                if not optional:
                    raise
        plural = plural_of(codec.kind)
        return ApiResource(codec.api_version, codec.kind, plural, True, has_status=False)

    def follow(self, namespaces: Collection[str], tasks: TaskGroup) -> None:
        for mirror in self:
            mirror.follow(namespaces, tasks)
        self.progress.fire()

    async def wait_started(self) -> None:
        # A list, so that a refusal is raised even while another mirror is still filling.
        await self.progress.until(lambda: all([mirror.has_started() for mirror in self]))  # noqa: C419

    async def relist(self) -> None:
        """Returns once the mirrors hold everything that was written before the call.

        It does not wait for a namespace that may not be listed, nor for an optional kind whose API
        is down.
        """
        await self._list_anew(self, may_skip=lambda _: True)

    async def refresh(self, chosen: Iterable[Mirror], *, needs_all: bool) -> None:
        """As `relist`, for one who is about to act on the result, so a refusal is not enough.

        Unless it `needs_all`, a refused namespace beside others counts as unfilled until its list
        is in.
        """

        def may_skip(mirror: Mirror) -> bool:
            return not (needs_all or all(one.is_refused for one in mirror.reflectors.values()))

        for reflector in await self._list_anew(chosen, may_skip=may_skip):
            reflector.filled = False
        self.progress.fire()

    async def _list_anew(
        self, chosen: Iterable[Mirror], *, may_skip: Callable[[Mirror], bool]
    ) -> list[Reflector]:
        """Gives those that were refused, and not waited for."""
        asked = [
            (mirror, one, one.relist()) for mirror in chosen for one in mirror.reflectors.values()
        ]

        def is_over() -> bool:
            return all(
                one.has_listed(wanted)
                or one.has_given_up(wanted)
                or (one.is_refused and may_skip(mirror))
                for mirror, one, wanted in asked
            )

        await self.progress.until(is_over)
        # The whole server may have been away. It is back, so the optional kinds get another try.
        for at, (mirror, one, wanted) in enumerate(asked):
            if one.has_given_up(wanted) and not one.has_listed(wanted):
                asked[at] = mirror, one, one.relist()
        await self.progress.until(is_over)
        return [
            one
            for _, one, wanted in asked
            if not (one.has_listed(wanted) or one.has_given_up(wanted))
        ]

    async def wait_filled(self) -> None:
        await self.progress.until(
            lambda: all(one.filled for mirror in self for one in mirror.reflectors.values())
        )
