"""The assigners, which decide who should hold each slot, and the loads that they go by."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import attrs

from reconcilekit.coordination.formats import slot_of
from reconcilekit.model.checks import checked, positive
from reconcilekit.model.errors import SetupError


@attrs.frozen(kw_only=True)
class Layout:
    """What an assigner decides from."""

    members: Sequence[str]
    """The identities of the live replicas, oldest first. Never empty."""
    slots: Sequence[int]
    """The slots to assign."""
    slot_count: int
    current: Mapping[int, str]
    """The present plan, less the slots of replicas that have gone."""
    loads: Mapping[int, float] = attrs.Factory(dict)
    """The average number of workers busy on each slot. Empty until all have been measured."""

    def slot_of(self, key: str) -> int:
        """The slot of a shard key, such as a namespace."""
        return slot_of(key, self.slot_count)


class Assigner(Protocol):
    """Decides which replica holds each slot. Any object with this method is one."""

    def assign(self, layout: Layout, /) -> Mapping[int, str]:
        """Names a member for every slot.

        It runs on any replica, in the thread that renews the Lease, when members change and once
        in each lease duration. So it must be quick, and a pure function of `layout`.
        """


@attrs.frozen
class Balanced:
    """Even shares, with the fewest moves."""

    def assign(self, layout: Layout, /) -> Mapping[int, str]:
        """Keeps each slot where it is, unless its member has more than an even share."""
        held = _slots_by_member(layout, layout.current)
        share, spare = divmod(len(layout.slots), len(held))
        # The odd slots stay with those that have the most.
        ranked = sorted(held, key=lambda member: -len(held[member]))
        quota = {member: share + (rank < spare) for rank, member in enumerate(ranked)}
        plan = {slot: member for member in held for slot in held[member][: quota[member]]}
        vacancies = [member for member in held for _ in range(quota[member] - len(held[member]))]
        unplaced = [slot for slot in layout.slots if slot not in plan]
        return plan | dict(zip(unplaced, vacancies, strict=True))


# Each member counts as this busy with no work at all, spread over the slots. So a load too small to
# matter moves nothing, and idle slots are shared out evenly.
_RESTING_LOAD = 0.1


@attrs.frozen(kw_only=True)
class LoadAware:
    """Even worker time. It acts when the busiest member is `tolerance` above the mean.

    It then evens the load out much further than that, so that noise does not set it off again.
    """

    tolerance: float = checked(positive, 0.1)

    def assign(self, layout: Layout, /) -> Mapping[int, str]:
        """Moves slots from the busiest members to the idlest, if they are out of balance."""
        plan = {slot: layout.current[slot] for slot in layout.slots if slot in layout.current}
        holders = set(layout.current.values())
        has_newcomer = len(holders) < min(len(layout.members), len(layout.slots))
        if has_newcomer or len(plan) < len(layout.slots):
            plan = dict(Balanced().assign(layout))
        if not (layout.loads and plan):
            return plan
        resting = _RESTING_LOAD * len(layout.members) / len(plan)
        loads = {slot: layout.loads.get(slot, 0.0) + resting for slot in plan}
        held = _slots_by_member(layout, plan)
        # Slots that are not ours to assign, such as pinned ones, still keep their holders busy.
        fixed = dict.fromkeys(held, 0.0)
        for slot, member in layout.current.items():
            if slot not in plan:
                fixed[member] += layout.loads.get(slot, 0.0)
        totals = {one: fixed[one] + sum(loads[slot] for slot in held[one]) for one in held}
        # No plan does better than the mean, or than the heaviest load that cannot be split.
        best = max(sum(totals.values()) / len(totals), *loads.values(), *fixed.values())
        before = max(totals.values())
        if before <= best * (1 + self.tolerance):
            return plan
        moves = _even_out(held, totals, loads, goal=best * (1 + self.tolerance / 5))
        is_worthwhile = before - max(totals.values()) > best * self.tolerance / 2
        return plan | moves if is_worthwhile else plan


def _even_out(
    held: dict[str, list[int]], totals: dict[str, float], loads: dict[int, float], *, goal: float
) -> dict[int, str]:
    moves: dict[int, str] = {}
    while True:
        busiest, idlest = max(totals, key=totals.__getitem__), min(totals, key=totals.__getitem__)
        gap = totals[busiest] - totals[idlest]
        movable = [slot for slot in held[busiest] if loads[slot] < gap and slot not in moves]
        if totals[busiest] <= goal or not movable:
            return moves
        slot = min(movable, key=lambda slot: abs(loads[slot] - gap / 2))
        held[busiest].remove(slot)
        totals[busiest] -= loads[slot]
        totals[idlest] += loads[slot]
        moves[slot] = idlest


@attrs.frozen
class Ordinal:
    """For StatefulSets: `name-i` holds the slots that leave `i` when divided by the replica count.

    The count is the highest live number plus one. While a replica is away, the others share its
    slots. Scaling moves most slots.
    """

    def assign(self, layout: Layout, /) -> Mapping[int, str]:
        """Gives each slot to the member with its number, or else shares it among the rest."""
        numbered = {
            int(match[1]): member
            for member in reversed(layout.members)
            if (match := re.search(r"-(\d+)$", member))
        }
        if not numbered:
            raise ValueError(
                f"Ordinal needs identities that end in a number, as a StatefulSet's do, "
                f"not {layout.members[0]!r}."
            )
        count, live = max(numbered) + 1, [numbered[number] for number in sorted(numbered)]
        return {
            slot: numbered.get(slot % count) or live[slot // count % len(live)]
            for slot in layout.slots
        }


class Pinned:
    """Keeps shard keys on named replicas while those are live. `base` assigns all the rest.

    It is the key's slot that is pinned, with any other keys that hash to it.
    """

    def __init__(self, pins: Mapping[str, str], *, base: Assigner | None = None) -> None:
        if not isinstance(pins, Mapping) or not all(
            isinstance(text, str) for pair in pins.items() for text in pair
        ):
            raise SetupError("Pinned takes a mapping from shard key to the identity of a replica.")
        self._pins = dict(pins)
        self._base = base or Balanced()
        check_assigner("Pinned(base=)", self._base)

    def assign(self, layout: Layout, /) -> Mapping[int, str]:
        """Places the pinned slots, and leaves the rest to `base`."""
        pinned = {
            layout.slot_of(key): member
            for key, member in self._pins.items()
            if member in layout.members
        }
        rest = attrs.evolve(
            layout,
            slots=[slot for slot in layout.slots if slot not in pinned],
            current={**layout.current, **pinned},
        )
        return {**self._base.assign(rest), **pinned}

    def _check_slots(self, slot_count: int) -> None:
        keys_by_slot: dict[int, str] = {}
        for key, member in self._pins.items():
            other = keys_by_slot.setdefault(slot_of(key, slot_count), key)
            if self._pins[other] != member:
                raise SetupError(
                    f"Pinned: {other!r} and {key!r} share a slot, so they cannot be on different "
                    "replicas. Pin them to the same one, or change Sharding(slots=)."
                )


def check_assigner(name: str, assigner: object) -> None:
    if isinstance(assigner, type) or not callable(getattr(assigner, "assign", None)):
        raise SetupError(
            f"{name} must be an object with an assign(layout) method, such as rk.Balanced(), "
            f"not {assigner!r}."
        )


def _slots_by_member(layout: Layout, plan: Mapping[int, str]) -> dict[str, list[int]]:
    held: dict[str, list[int]] = {member: [] for member in layout.members}
    for slot in layout.slots:
        if slot in plan and plan[slot] in held:
            held[plan[slot]].append(slot)
    return held


class LoadAverage:
    """An exponential moving average, over about `window` seconds, of each slot's busy workers.

    A slot is left out until it has been measured for a quarter of the window.
    """

    def __init__(self, window: float) -> None:
        self._window = window
        # Worker seconds and elapsed seconds, both decayed.
        self._seen: dict[int, tuple[float, float]] = {}

    def add(self, served: Collection[int], used: Mapping[int, float], elapsed: float) -> None:
        decay = math.exp(-elapsed / self._window)
        self._seen = {
            slot: (busy * decay + used.get(slot, 0.0), watched * decay + elapsed)
            for slot in served
            for busy, watched in [self._seen.get(slot, (0.0, 0.0))]
        }

    def loads(self) -> dict[int, float]:
        """The average number of workers busy on each slot."""
        return {
            slot: round(busy / watched, 4)
            for slot, (busy, watched) in self._seen.items()
            if watched >= self._window / 4
        }
