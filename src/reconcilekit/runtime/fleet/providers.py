"""Follows the list of members: in Secrets at home, or as a user's own provider gives it."""

import contextlib
import random
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from typing import Any, Protocol, cast

import anyio
import attrs

from reconcilekit.api.client import Client
from reconcilekit.api.kubeconfig import load_config
from reconcilekit.api.rest import RestClient
from reconcilekit.cache.factory import InformerFactory
from reconcilekit.cache.narrowing import Narrowing
from reconcilekit.cache.writes import Delta
from reconcilekit.concurrency import Notifier, background_tasks
from reconcilekit.model.checks import checked_namespaces
from reconcilekit.model.codec import codec_for, decode_metadata
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector
from reconcilekit.model.untyped import Untyped
from reconcilekit.runtime.fleet import secret_formats
from reconcilekit.runtime.fleet.base import ClusterConfig, ClusterProvider, Fleet
from reconcilekit.runtime.fleet.listing import (
    Access,
    Listing,
    checked_for_safety,
    is_name,
    listing_of,
)
from reconcilekit.runtime.passes.failures import describe_error
from reconcilekit.scheduling.policy import Backoff, backoff_delay
from reconcilekit.telemetry.logs import get_logger

Publish = Callable[[list[Listing]], None]
"""Takes all the members. Of two with one name, the first counts."""

_RETRY = Backoff(first=0.25, cap=30)


class Provider(Protocol):
    """Where the fleet learns its members."""

    informers: InformerFactory

    async def run(self) -> None:
        """Publishes the members at the start, and after each change."""

    async def refresh(self) -> None:
        """Returns once all changes from before the call are published, as far as it can know."""


def provider_for(fleet: Fleet, home: RestClient, publish: Publish) -> Provider:
    if fleet.provider is not None:
        return UsersProvider(fleet, fleet.provider, home, publish)
    return SecretProvider(fleet, home, publish)


class SecretProvider:
    """Watches the Secrets of each format. An error that stops the first list is raised."""

    def __init__(self, fleet: Fleet, home: RestClient, publish: Publish) -> None:
        self.informers = InformerFactory(home)
        self._fleet = fleet
        self._publish = publish
        # With the time of their Secrets' creation, so that a copy cannot displace a member.
        self._listings: dict[Key, tuple[str, Listing]] = {}
        self._unread: set[Key] = set()
        self._changed = Notifier()

    async def run(self) -> None:
        codec = codec_for(Untyped.of("v1", "Secret"))
        for text in secret_formats.SELECTORS:
            transform = None if "=" in text else secret_formats.without_other_data
            informer = await self.informers.get(
                codec,
                Selector.parse(text) & Selector.parse(self._fleet.selector),
                metadata_only=False,
                narrowing=Narrowing(transform=transform),
            )
            informer.subscribe(self._note)
        async with background_tasks() as tasks:
            self.informers.add_namespaces([self._fleet.namespace or ""], tasks)
            await self.informers.wait_started()
            while True:
                self._read()
                await self._changed.until(lambda: self._unread)

    async def refresh(self) -> None:
        await self.informers.relist()
        self._read()

    def _note(self, delta: Delta) -> None:
        self._unread.add(delta.key)
        self._changed.fire()

    def _read(self) -> None:
        informers = sorted(self.informers, key=lambda informer: not informer.is_whole)
        while self._unread:
            key = self._unread.pop()
            self._listings.pop(key, None)
            entry = next(filter(None, (one.store.get(key) for one in informers)), None)
            if entry and (listing := secret_formats.listing_in(entry.body, self._fleet)):
                created = decode_metadata(entry.body).creation_timestamp
                self._listings[key] = f"{created} {key}", listing
        ordered = sorted(self._listings.values(), key=lambda pair: pair[0])
        self._publish([listing for _, listing in ordered])


@attrs.define
class UsersProvider:
    """Runs a `ClusterProvider`, and calls it again when it fails."""

    _fleet: Fleet
    _provider: ClusterProvider
    _home: RestClient
    _publish: Publish
    informers: InformerFactory = attrs.field(init=False)

    @informers.default
    def _no_informers(self) -> InformerFactory:
        return InformerFactory(self._home)

    async def run(self) -> None:
        failures, has_yielded, rng = 0, False, random.Random()
        while True:
            lists = cast(AsyncGenerator[Any], self._provider.clusters(Client(self._home)))
            try:
                async with contextlib.aclosing(lists):
                    async for configs in lists:
                        self._publish(self._listings_of(configs))
                        failures, has_yielded = 0, True
                if has_yielded:
                    return
                raise SetupError("The fleet's provider ended without a `yield`. Yield a list.")
            except Exception as error:
                if isinstance(error, SetupError) and not has_yielded:
                    raise
                failures += 1
                get_logger().error(
                    "the fleet's provider failed; keeping the members that it last gave",
                    error=describe_error(error),
                )
            await anyio.sleep(backoff_delay(_RETRY, failures, rng))

    async def refresh(self) -> None:
        """It cannot be asked."""

    def _listings_of(self, configs: Iterable[ClusterConfig]) -> list[Listing]:
        configs = list(configs) if isinstance(configs, Iterable) else [configs]
        if not all(isinstance(one, ClusterConfig) and is_name(one.name) for one in configs):
            raise SetupError(
                "A fleet's provider must yield a list of rk.ClusterConfig, each with a name of up "
                "to 253 printable characters."
            )
        selector = Selector.parse(self._fleet.selector)
        return [self._listing_of(one) for one in configs if selector.matches(one.labels)]

    def _listing_of(self, given: ClusterConfig) -> Listing:
        def read() -> Access:
            if not isinstance(given.kubeconfig, Mapping) and not given.kubeconfig:
                raise SetupError("it has no kubeconfig. Give a path, or a parsed kubeconfig.")
            config = load_config(given.kubeconfig, context=given.context)
            if isinstance(given.kubeconfig, Mapping):
                checked_for_safety(config, self._fleet)
            return Access(config=config, namespaces=checked_namespaces(given.namespaces))

        origin = f"The provider's cluster {given.name!r}"
        return listing_of(given.name, dict(given.labels), origin, read)
