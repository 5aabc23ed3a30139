"""Makes any assigner share out the members evenly, which hashing alone does not."""

from collections.abc import Mapping

import attrs

from reconcilekit.coordination.assigners import Assigner, Layout


@attrs.define
class OccupiedFirst:
    """Asks the user's assigner about the slots that have a member, and then about the others."""

    base: Assigner
    occupied: frozenset[int] = frozenset()
    """Replaced whole, because another thread reads it."""

    def assign(self, layout: Layout, /) -> Mapping[int, str]:
        occupied = self.occupied
        plan: dict[int, str] = {}
        used = attrs.evolve(layout, slots=[one for one in layout.slots if one in occupied])
        # Moving an empty slot evens out no load.
        empty = attrs.evolve(
            layout, slots=[one for one in layout.slots if one not in occupied], loads={}
        )
        for part in (used, empty):
            given = self.base.assign(part) if part.slots else {}
            plan |= {slot: given[slot] for slot in part.slots if slot in given}
        return plan
