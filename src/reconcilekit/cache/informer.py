"""A typed, live copy of one kind, for use without a Manager."""

import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Iterable
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from reconcilekit.api.client import Client
from reconcilekit.cache.echoes import Delta
from reconcilekit.cache.index import Index, decode
from reconcilekit.cache.mirror import ALL_NAMESPACES, Mirror
from reconcilekit.cache.mirrors import Mirrors
from reconcilekit.cache.reader import Cache
from reconcilekit.model.codec import Codec, codec_for
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.namespaces import checked_namespaces
from reconcilekit.model.selector import Selector, SelectorLike
from reconcilekit.scheduling.lanes import Cause
from reconcilekit.scheduling.tasks import background_tasks

T = TypeVar("T")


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
    ) -> None:
        self._client = client
        self._codec = codec_for(cls)
        self._namespaces = checked_namespaces(namespaces) or (ALL_NAMESPACES,)
        self._selector = Selector.parse(selector)
        self._metadata_only = metadata_only
        self._indexes = list(dict.fromkeys(indexes))
        kind = self._codec.api_version, self._codec.kind
        for index in self._indexes:
            if (
                not isinstance(index, Index)
                or (index._codec.api_version, index._codec.kind) != kind
            ):
                raise SetupError(
                    f"`indexes` takes rk.Index({cls.__name__}, by=...) here, not {index!r}."
                )
        self._subscribers: list[Callable[[Delta], None]] = []
        self._mirror: Mirror | None = None

    @property
    def cache(self) -> Cache:
        """The objects, while the informer runs."""
        if self._mirror is None:
            raise SetupError("This Informer is not running. Read it inside `async with informer:`.")
        return Cache([self._mirror])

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

        if self._mirror:
            self._mirror.subscribe_late(subscriber)
        else:
            self._subscribers.append(subscriber)

    async def __aenter__(self) -> Self:
        if self._mirror:
            raise SetupError("This Informer is already running. Share it, or make another.")
        self._running = self._run()
        await self._running.__aenter__()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Any:
        return await self._running.__aexit__(kind, error, traceback)

    @contextlib.asynccontextmanager
    async def _run(self) -> AsyncIterator[None]:
        mirrors = Mirrors(self._client)
        mirror = await mirrors.get(self._codec, self._selector, metadata_only=self._metadata_only)
        mirror.indexes, mirror.subscribers = self._indexes, self._subscribers
        self._mirror = mirror
        try:
            async with background_tasks() as tasks:
                mirrors.follow(self._namespaces, tasks)
                await mirrors.wait_started()
                yield
        finally:
            self._mirror = None
