"""What a user subclasses: `Reconciler`, and `BatchReconciler` for objects that share one thing."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

from reconcilekit.cache.index import Index
from reconcilekit.model.checks import instance_of, not_negative
from reconcilekit.model.errors import SetupError, encodable
from reconcilekit.model.key import Key
from reconcilekit.runtime.passes.context import Context
from reconcilekit.runtime.reconciler.permissions import Permission
from reconcilekit.runtime.reconciler.watch import Watch, When
from reconcilekit.scheduling.policy import Lane, Outcome, Result

T = TypeVar("T")
Enqueue = Callable[[Any, Lane, float, str | None], None]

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
    prunes: Sequence[type[Any]] = ()
    """Those of `owns` whose children `ctx.prune` and `ctx.apply(recreate=True)` may delete."""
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

    def _rk_request(self, key: object, lane: Lane, after: float, cluster: str | None) -> None:
        instance_of(Lane)("lane", lane)
        not_negative("after", after)
        if not isinstance(cluster, str | None):
            raise SetupError(f"cluster must be the name of a member, not {cluster!r}.")
        # Before the start there is nothing to do: every object is about to get a pass.
        for enqueue in tuple(_enqueuers.get(id(self), ())):
            enqueue(key, lane, after, cluster)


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
        return None

    async def deleted(self, key: Key, ctx: Context, /) -> None:
        """The object is gone, or left the scope. Best effort: not retried, and lost in downtime."""

    async def released(self, keys: Sequence[Key], /) -> None:
        """Another replica takes these objects over, and their last passes here have ended.

        Drop what you hold for them in memory. They still exist, so remove nothing outside.
        In a fleet, add the parameter `cluster=""`. It is called too when that member leaves.
        """

    def enqueue(
        self, key: Key, *, lane: Lane = Lane.CHANGE, after: float = 0.0, cluster: str | None = None
    ) -> None:
        """Asks for a pass, from a webhook, a queue or any thread. An unknown key is ignored.

        In a fleet, `cluster` names the object's member. Without it, every member is meant.
        """
        check_key(key)
        self._rk_request(key, lane, after, cluster)


class Batch(Generic[T]):
    """The objects of one call. Each is a private copy, and a changed status is saved."""

    def __init__(
        self,
        *,
        key: str,
        due: list[T],
        removed: list[T],
        members: Callable[[], list[T]],
        unreadable: Sequence[Key] = (),
    ) -> None:
        self.key = key
        """The batch key."""
        self.due = due
        """The members that asked for this call, the most urgent first."""
        self.removed = removed
        """Former members that are being deleted, are gone, or have moved, as last seen."""
        self.unreadable: list[Key] = list(unreadable)
        """Members by their record that do not fit their class, and so are not in `members()`."""
        self._members = members

    def members(self) -> list[T]:
        """Every live member when the call began, for APIs that replace everything."""
        return self._members()


class BatchReconciler(BaseReconciler[T]):
    """Reconciles together the objects that share a batch key, in one call at a time for each.

    With a `finalizer`, an object is kept until a call has had it in `removed` and succeeded.
    """

    batch_limit: int | None = None
    """The most objects in `due` and `removed` together."""
    batch_window: float = 0.0
    """How many seconds a call waits for more objects after the first, unless it is full."""

    def batch_key(self, obj: T, /) -> str | None:
        """Names the thing that the object shares. `None` means that it is not ours."""
        raise NotImplementedError

    async def reconcile_batch(
        self, batch: Batch[T], ctx: Context, /
    ) -> Mapping[Key, Outcome] | None:
        """Gives a result or an exception for each object that needs one. The rest succeeded."""
        raise NotImplementedError

    async def released(self, keys: Sequence[str], /) -> None:
        """Another replica takes these batches over, and their last calls here have ended."""

    def enqueue(
        self,
        key: Key | str,
        *,
        lane: Lane = Lane.CHANGE,
        after: float = 0.0,
        cluster: str | None = None,
    ) -> None:
        """Makes one object due, or all the members of a batch key. Any thread may call it.

        In a fleet, `cluster` says where. Without it, every cluster is meant.
        """
        key = encodable(key) if isinstance(key, str) else check_key(key)
        self._rk_request(key, lane, after, cluster)
