"""What a user subclasses."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

from reconcilekit.cache.index import Index
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.runtime.authoring.permissions import Permission
from reconcilekit.runtime.authoring.predicates import When
from reconcilekit.runtime.authoring.watch import Watch
from reconcilekit.runtime.passes.context import Context
from reconcilekit.scheduling.checks import instance_of, not_negative
from reconcilekit.scheduling.lanes import Lane
from reconcilekit.scheduling.results import Result

T = TypeVar("T")
Enqueue = Callable[[Any, Lane, float], None]

# By the `id` of each running reconciler. One may be frozen or unhashable, and in several Managers.
_enqueuers: dict[int, list[Enqueue]] = {}
_enqueuers_lock = threading.Lock()


@contextlib.contextmanager
def receiving_enqueues(reconciler: object, enqueue: Enqueue) -> Iterator[None]:
    """Passes the reconciler's calls of `enqueue` on, for the length of the block."""
    with _enqueuers_lock:
        (receivers := _enqueuers.setdefault(id(reconciler), [])).append(enqueue)
    try:
        yield
    finally:
        with _enqueuers_lock:
            receivers.remove(enqueue)
            if not receivers:
                del _enqueuers[id(reconciler)]


class BaseReconciler(Generic[T]):
    """What every sort of reconciler declares."""

    name: str = ""
    """Names it in logs and as field manager: keep it stable. By default the kind, lower-case."""
    owns: Sequence[type[Any] | Watch[Any]] = ()
    """Types of children. A change to a child wakes its owner."""
    watches: Sequence[Watch[Any]] = ()
    """Other types whose changes wake its objects."""
    indexes: Sequence[Index[Any]] = ()
    """Indexes on its cached types, for `cache.find` and `cache.keys`."""
    when: When = ()
    """If given, an update of the object itself wakes it only when one of these is true."""
    finalizer: str | None = None
    """A name such as `"example.com/cleanup"`. It is stored on objects, so never change it."""
    takes_over: Sequence[str] = ()
    """Earlier field managers, whose fields on a child become ours when `ctx.apply` meets them."""
    permissions: Sequence[Permission] = ()
    """What else it does through `ctx.client`, for the RBAC of `reconcilekit manifests`."""

    def lifespan(self) -> AbstractAsyncContextManager[Any]:
        """A context for connections and event sources: from before the first pass to the last."""
        return contextlib.nullcontext()

    def _rk_request(self, key: object, lane: Lane, after: float) -> None:
        instance_of(Lane)("lane", lane)
        not_negative("after", after)
        # Before the start there is nothing to do: every object is about to get a pass.
        for enqueue in tuple(_enqueuers.get(id(self), ())):
            enqueue(key, lane, after)


def check_key(key: object) -> Key:
    if not (
        isinstance(key, Key)
        and isinstance(key.namespace or "", str)
        and isinstance(key.name or "", str)
    ):
        raise SetupError(f"key must be an rk.Key of two strings, not {key!r}.")
    return key


class Reconciler(BaseReconciler[T]):
    """Brings the world in line with one type of object, one object at a time."""

    async def reconcile(self, obj: T, ctx: Context, /) -> Result | None:
        """Does what the object asks for. It may be called at any time, so it must be idempotent.

        `obj` is a private copy. A changed `status` is saved when the pass ends, however it ends.
        """
        raise NotImplementedError

    async def finalize(self, obj: T, ctx: Context, /) -> Result | None:
        """Cleans up for an object that is being deleted. Returning `None` removes `finalizer`."""
        raise NotImplementedError

    async def deleted(self, key: Key, ctx: Context, /) -> None:
        """The object is gone, or left the scope. Best effort: not retried, and lost in downtime."""

    async def released(self, keys: Sequence[Key], /) -> None:
        """Another replica takes these objects over, and their last passes here have ended.

        Drop what you hold for them in memory. They still exist, so remove nothing outside.
        """

    def enqueue(self, key: Key, *, lane: Lane = Lane.CHANGE, after: float = 0.0) -> None:
        """Asks for a pass, from a webhook, a queue or any thread. An unknown key is ignored."""
        check_key(key)
        self._rk_request(key, lane, after)
