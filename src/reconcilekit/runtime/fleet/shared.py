"""What all the members of one running fleet share."""

import collections
from collections.abc import Callable

import attrs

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

    def slot_of(self, cluster: str) -> int | None:
        """The one slot that all objects of a member are in. `None` if they are spread."""
        if self.sharding is None:
            return 0
        return slot_of(cluster, self.sharding.slots) if self.sharding.by is by_cluster else None
