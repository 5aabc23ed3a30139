"""What a user subclasses when many objects share one slow thing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

from reconcilekit.model.failures import encodable
from reconcilekit.model.key import Key
from reconcilekit.runtime.authoring.reconciler import BaseReconciler, check_key
from reconcilekit.runtime.passes.context import Context
from reconcilekit.scheduling.lanes import Lane
from reconcilekit.scheduling.results import Outcome

T = TypeVar("T")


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

    def enqueue(self, key: Key | str, *, lane: Lane = Lane.CHANGE, after: float = 0.0) -> None:
        """Makes one object due, or all the members of a batch key. Any thread may call it."""
        self._rk_request(encodable(key) if isinstance(key, str) else check_key(key), lane, after)
