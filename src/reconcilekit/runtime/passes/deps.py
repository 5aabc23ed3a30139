"""What a pass is for, and what it needs of its controller and cluster."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import anyio
import attrs

from reconcilekit.cache.client import CachedClient
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.cache.typed import Cache
from reconcilekit.model.codec import Codec
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.cluster import Cluster
from reconcilekit.scheduling.loop_share import LongSteps
from reconcilekit.scheduling.policy import Requeue
from reconcilekit.telemetry.logs import Logger

T = TypeVar("T")

_MOST_WARNINGS_REMEMBERED = 1000


class Request(NamedTuple):
    """Names one object in one cluster. A batch is named as `Key("", batch_key)`."""

    cluster: str
    key: Key

    def __str__(self) -> str:
        return f"{self.key} in {self.cluster}" if self.cluster else str(self.key)


@attrs.define
class OwnedType:
    """A type in a reconciler's `owns`."""

    is_pruned: bool
    is_anywhere: bool = False
    informers: list[SharedInformer] = attrs.Factory(list)


class PassInFleet(Protocol):
    """What one pass can do with the members of the fleet. `copy` is its `WorkingCopy`."""

    def clusters(self, selector: Selector) -> dict[str, dict[str, str]]: ...

    def client(self, cluster: str) -> CachedClient: ...

    async def prepare(self, copy: Any, *, is_orphaning: bool) -> Requeue | None:
        """Comes before the reconciler is called, and may put the pass off."""

    async def apply(self, copy: Any, cluster: str, child: T, *, recreate: bool) -> T: ...

    async def prune(
        self, copy: Any, home: Any, keep: Sequence[object], applied: set[tuple[str, str, Key]]
    ) -> None:
        """At home, where `home` is the object's `Ownership`, and then in the members."""

    async def end_children(self, copy: Any, *, is_orphaning: bool) -> None:
        """Raises unless the object's finalizer may go."""


@attrs.frozen(kw_only=True, eq=False)
class ControllerDeps:
    """What all the passes of one controller in one cluster share."""

    name: str
    codec: Codec[Any]
    takes_over: frozenset[str]
    owned: dict[tuple[str, str], OwnedType]
    """By apiVersion and kind."""
    may_prune: bool
    """Whether the reconciler has `prunes`, for this cluster or for the fleet."""
    cluster: Cluster
    primary: SharedInformer
    """The informer of the reconciled kind."""
    scope: str
    """Describes the objects that the controller can see."""
    cache: Cache
    log: Logger
    threads: anyio.CapacityLimiter
    holds_lease: Callable[[], bool]
    fleet: "Callable[[Any], PassInFleet] | None" = None
    """If the Manager has a fleet, it gives what an `ActivePass` can do there."""
    rewritten: dict[str, bytes] = attrs.field(factory=dict, init=False)
    """By UID, for each child whose cached state cannot show what was sent: a digest of both."""
    long_steps: LongSteps = attrs.field(factory=LongSteps, init=False)
    _warned: set[str] = attrs.field(factory=set, init=False)

    def warn_once(self, event: str, **fields: str) -> None:
        """For what would be the same in every pass on every object."""
        if (text := f"{event} {fields}") not in self._warned:
            if len(self._warned) >= _MOST_WARNINGS_REMEMBERED:
                self._warned.clear()
            self._warned.add(text)
            self.log.warning(event, **fields)
