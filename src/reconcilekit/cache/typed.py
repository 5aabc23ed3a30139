"""The cache as users get it: `Cache` for typed reads, and `Informer` for use without a Manager."""

import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, Generic, Self, TypeVar, overload

from reconcilekit.api.client import Client, rest_client_of
from reconcilekit.cache.factory import InformerFactory
from reconcilekit.cache.index import Index, codec_of_index, decode, is_of_kind
from reconcilekit.cache.informer import ALL_NAMESPACES, SharedInformer
from reconcilekit.cache.narrowing import Narrowing, checked_transform
from reconcilekit.cache.queries import matching
from reconcilekit.cache.store import Entry
from reconcilekit.cache.writes import Delta
from reconcilekit.concurrency import background_tasks
from reconcilekit.model.checks import checked_namespaces
from reconcilekit.model.codec import Codec, codec_for
from reconcilekit.model.errors import SetupError
from reconcilekit.model.field_selector import FieldSelector, FieldSelectorLike
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector, SelectorLike
from reconcilekit.scheduling.policy import Cause

T = TypeVar("T")
_Found = dict[Key, tuple[Entry, SharedInformer]]


class Cache:
    """What is cached of the types that are watched. Each object read is a private copy.

    It never asks the server, so an object outside the namespaces or selector is simply absent.
    """

    def __init__(self, informers: Sequence[SharedInformer]) -> None:
        # Whole objects are preferred to transformed ones, and those to their metadata.
        self._informers = sorted(informers, key=lambda one: (one.metadata_only, not one.is_whole))

    def get(self, cls: type[T], name: str, /, *, namespace: str | None = None) -> T | None:
        """One object, or `None`. A namespaced kind needs `namespace`."""
        codec = codec_for(cls)
        for informer in self._informers_of(codec):
            if informer.resource.namespaced and not namespace:
                raise SetupError(f"A {codec.kind} is in a namespace. Pass namespace= to cache.get.")
            if entry := informer.store.get(Key(_namespace_for(informer, namespace), name)):
                return decode(codec, entry, informer.metadata_only)
        return None

    @overload
    def keys(self, cls: type[Any], /, *, namespace: str | None = None) -> list[Key]: ...

    @overload
    def keys(
        self, index: Index[Any], value: str, /, *, namespace: str | None = None
    ) -> list[Key]: ...

    def keys(self, which: Any, value: Any = None, /, *, namespace: str | None = None) -> list[Key]:
        """The keys of a type, or those that an index files under `value`. Nothing is decoded."""
        if isinstance(which, Index):
            return sorted(self._found(which, value, namespace))
        return sorted(self._all(codec_for(which), namespace, Selector()))

    def find(self, index: Index[T], value: str, /, *, namespace: str | None = None) -> list[T]:
        """The objects that an index files under `value`."""
        return _decoded(codec_of_index(index), self._found(index, value, namespace))

    def list(
        self, cls: type[T], /, *, namespace: str | None = None, selector: SelectorLike = None
    ) -> list[T]:
        """The objects whose labels match `selector`, in one namespace or else in all, by key."""
        codec = codec_for(cls)
        return _decoded(codec, self._all(codec, namespace, Selector.parse(selector)))

    def _all(
        self, codec: Codec[Any], namespace: str | None, selector: Selector
    ) -> dict[Key, tuple[Entry, SharedInformer]]:
        return {
            entry.key: (entry, informer)
            for informer in reversed(self._informers_of(codec))
            for entry in matching(informer.store, _namespace_for(informer, namespace), selector)
        }

    def _found(self, index: Index[Any], value: str, namespace: str | None) -> _Found:
        informers = [informer for informer in self._informers if index in informer.indexes]
        if not informers:
            raise SetupError(f"{index!r} is not declared. Add it to `indexes`.")
        return {
            key: (entry, one)
            for one in reversed(informers)
            for key in one.store.indexes.keys(index, value, _namespace_for(one, namespace) or None)
            if (entry := one.store.get(key))
        }

    def _informers_of(self, codec: Codec[Any]) -> Sequence[SharedInformer]:
        kind = codec.api_version, codec.kind
        informers = [one for one in self._informers if (one.api_version, one.kind) == kind]
        if not informers:
            raise SetupError(
                f"{codec.kind} is not cached here. Watch it, or read it with the client."
            )
        return informers


def _namespace_for(informer: SharedInformer, namespace: str | None) -> str:
    """As with the client, a cluster-scoped kind ignores the namespace."""
    return (namespace or "") if informer.resource.namespaced else ""


def _decoded(codec: Codec[T], found: _Found) -> list[T]:
    pairs = (found[key] for key in sorted(found))
    return [decode(codec, entry, informer.metadata_only) for entry, informer in pairs]


class Change(Generic[T]):
    """What happened to one object. `old` and `new` are decoded each time they are read."""

    def __init__(self, delta: Delta, codec: Codec[T], metadata_only: bool) -> None:
        self.key: Key = delta.key
        self.cause: Cause = delta.cause
        """`INITIAL`, `CREATE`, `UPDATE`, or `DELETE`, which includes leaving the selector."""
        self._delta = delta
        self._codec = codec
        self._metadata_only = metadata_only

    @property
    def old(self) -> T | None:
        """The object before the change, or `None` if it is new here."""
        entry = self._delta.old
        return decode(self._codec, entry, self._metadata_only) if entry else None

    @property
    def new(self) -> T | None:
        """The object after the change, or `None` if it is gone."""
        entry = self._delta.new
        return decode(self._codec, entry, self._metadata_only) if entry else None

    def __repr__(self) -> str:
        return f"Change({self.cause}, {self.key})"


class Informer(Generic[T]):
    """Lists and watches one type. `async with` waits until it is filled, and stops it at the end.

    An error that stops the first list is raised. After that it retries for ever.
    """

    def __init__(
        self,
        client: Client,
        cls: type[T],
        /,
        *,
        namespaces: Iterable[str] | None = None,
        selector: SelectorLike = None,
        metadata_only: bool = False,
        indexes: Iterable[Index[T]] = (),
        field_selector: FieldSelectorLike = None,
        transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    ) -> None:
        self._client = client
        self._codec = codec_for(cls)
        self._namespaces = checked_namespaces(namespaces) or (ALL_NAMESPACES,)
        self._selector = Selector.parse(selector)
        self._metadata_only = metadata_only
        self._narrowing = Narrowing(
            fields=FieldSelector.parse(field_selector),
            transform=checked_transform("Informer(transform=)", transform),
        )
        self._indexes = list(dict.fromkeys(indexes))
        kind = self._codec.api_version, self._codec.kind
        for index in self._indexes:
            if not (isinstance(index, Index) and is_of_kind(index, *kind)):
                raise SetupError(
                    f"`indexes` takes rk.Index({cls.__name__}, by=...) here, not {index!r}."
                )
        self._subscribers: list[Callable[[Delta], None]] = []
        self._informer: SharedInformer | None = None

    @property
    def cache(self) -> Cache:
        """The objects, while the informer runs."""
        if self._informer is None:
            raise SetupError("This Informer is not running. Read it inside `async with informer:`.")
        return Cache([self._informer])

    def subscribe(self, handler: Callable[[Change[T]], object], /) -> None:
        """Calls `handler` for each object that is there as `INITIAL`, and then for each change.

        It runs on the event loop, so it should only note the key, as in a `Workqueue`.
        """
        if inspect.iscoroutinefunction(handler):
            raise SetupError(
                "An Informer's handler must be a plain function. "
                "For async work, have it add the key to an rk.Workqueue."
            )

        def subscriber(delta: Delta) -> None:
            handler(Change(delta, self._codec, self._metadata_only))

        self._subscribers.append(subscriber)
        if self._informer:
            self._informer.subscribe_late(subscriber)

    async def __aenter__(self) -> Self:
        if self._informer:
            raise SetupError("This Informer is already running. Share it, or make another.")
        self._running = self._run()
        await self._running.__aenter__()
        return self

    async def __aexit__(self, *exc_info: Any) -> Any:
        return await self._running.__aexit__(*exc_info)

    @contextlib.asynccontextmanager
    async def _run(self) -> AsyncIterator[None]:
        informers = InformerFactory(rest_client_of(self._client))
        informer = await informers.get(
            self._codec,
            self._selector,
            metadata_only=self._metadata_only,
            narrowing=self._narrowing,
        )
        for index in self._indexes:
            informer.add_index(index)
        for subscriber in self._subscribers:
            informer.subscribe(subscriber)
        self._informer = informer
        try:
            async with background_tasks() as tasks:
                informers.add_namespaces(self._namespaces, tasks)
                await informers.wait_started()
                yield
        finally:
            self._informer = None
