"""What all the members of one running fleet share."""

import collections
from collections.abc import Callable

import attrs

from reconcilekit.api.throttle import Priority
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.coordination.formats import slot_of
from reconcilekit.coordination.sharding import Sharding
from reconcilekit.runtime.cluster import Cluster
from reconcilekit.runtime.controller.controller import Controller
from reconcilekit.runtime.fleet.base import Fleet
from reconcilekit.runtime.fleet.sync_turns import SyncTurns
from reconcilekit.runtime.settings import Settings
from reconcilekit.scheduling.fairness import by_cluster


@attrs.define(kw_only=True, eq=False)
class FleetDeps:
    """The fleet's options, the Manager's parts, and the slots that this replica serves."""

    fleet: Fleet
    home: Cluster
    settings: Settings
    sharding: Sharding | None
    wake_users: Callable[[str, set[int] | None], None]
    """Wakes the objects that use a member, of these slots or of all."""
    controllers: list[Controller] = attrs.Factory(list)
    served: set[int] = attrs.Factory(set)
    is_stopping: bool = False
    turns: SyncTurns = attrs.Factory(SyncTurns)
    replies: collections.Counter[tuple[str, str]] = attrs.Factory(collections.Counter)
    """Those of all members together, so that no series comes or goes with one."""
    delayed_seconds: dict[Priority, float] = attrs.Factory(lambda: dict.fromkeys(Priority, 0.0))
    past_lists: collections.Counter[tuple[str, str]] = attrs.Factory(collections.Counter)
    past_watch_errors: collections.Counter[tuple[str, str]] = attrs.Factory(collections.Counter)

    def retire(self, informers: list[SharedInformer]) -> None:
        """Keeps their counts, by apiVersion and kind, so that no counter goes down."""
        for one in informers:
            self.past_lists[one.api_version, one.kind] += one.lists
            self.past_watch_errors[one.api_version, one.kind] += one.list_watch.errors

    def slot_of(self, cluster: str) -> int | None:
        """The one slot that all objects of a member are in. `None` if they are spread."""
        if self.sharding is None:
            return 0
        return slot_of(cluster, self.sharding.slots) if self.sharding.by is by_cluster else None
