"""Works out the next table from the members and their loads."""

import collections
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

import attrs
import msgspec

from reconcilekit.coordination.assigners import Assigner, Balanced, Layout
from reconcilekit.coordination.formats import Table
from reconcilekit.coordination.members import Member

# In lease durations: a stay this long is not a flap, and no probation lasts longer.
_LONG_STAY = 40
_DEPARTURES_REMEMBERED = 64


def eligible(table: Table, members: Sequence[Member]) -> dict[str, str]:
    """The identity of each incarnation that should get slots, oldest first.

    An identity that has left twice after short stays must first stay up, for twice as long each
    time, unless nobody else can serve.
    """
    staying = [(one, one.heartbeat) for one in members if one.is_staying and one.heartbeat]
    proven = [
        (member, heartbeat)
        for member, heartbeat in staying
        if member.incarnation in table.members
        or heartbeat.up >= _probation(table, heartbeat.identity) * member.lease.duration
    ]
    return {member.incarnation: heartbeat.identity for member, heartbeat in proven or staying}


def _probation(table: Table, identity: str) -> int:
    departures = table.departures.get(identity, 0)
    return min(1 << (departures - 1), _LONG_STAY) if departures > 1 else 0


def replan(
    table: Table,
    members: Sequence[Member],
    loads: Mapping[int, float],
    assigner: Assigner,
    complain: Callable[[str], None],
) -> Table:
    chosen = eligible(table, members)
    names = _distinct(chosen)
    current = {slot: names[one] for slot, one in enumerate(table.wanted) if one in names}
    # Read-only, because it is used again if the assigner fails.
    layout = Layout(
        members=tuple(names.values()),
        slots=range(len(table.wanted)),
        slot_count=len(table.wanted),
        current=MappingProxyType(current),
        loads=MappingProxyType(loads if len(loads) == len(table.wanted) else {}),
    )
    plan = _checked_plan(assigner, layout, complain)
    incarnations = {name: incarnation for incarnation, name in names.items()}
    wanted = tuple(incarnations[plan[slot]] for slot in layout.slots)
    return msgspec.structs.replace(
        table,
        wanted=wanted,
        epoch=table.epoch + (wanted != table.wanted),
        members=chosen,
        departures=_departures(table, chosen, members),
    )


def _distinct(identities: Mapping[str, str]) -> dict[str, str]:
    """A restarted replica can meet its own unexpired Lease, so twins are not refused."""
    seen: collections.Counter[str] = collections.Counter()
    names = {}
    for incarnation, identity in identities.items():
        seen[identity] += 1
        names[incarnation] = identity if seen[identity] == 1 else f"{identity}~{seen[identity]}"
    return names


def _checked_plan(
    assigner: Assigner, layout: Layout, complain: Callable[[str], None]
) -> Mapping[int, str]:
    title = type(assigner).__name__
    members = set(layout.members)
    try:
        given = assigner.assign(layout)
        plan = {slot: given[slot] for slot in layout.slots if given.get(slot) in members}
    except Exception as error:
        complain(
            f"{title}.assign failed, so slots are shared evenly. {type(error).__name__}: {error}"
        )
        return Balanced().assign(layout)
    if missing := [slot for slot in layout.slots if slot not in plan]:
        complain(
            f"{title}.assign gave no live member for {len(missing)} slots, such as {missing[0]}, "
            "so those are shared evenly. Name one of layout.members for each of layout.slots."
        )
        plan |= Balanced().assign(attrs.evolve(layout, slots=missing))
    return plan


def _departures(
    table: Table, chosen: Mapping[str, str], members: Sequence[Member]
) -> dict[str, int]:
    departures = dict(table.departures)
    stayed_long = {
        member.incarnation
        for member in members
        if member.heartbeat and member.heartbeat.up >= _LONG_STAY * member.lease.duration
    }
    for incarnation, identity in table.members.items():
        if incarnation not in chosen:
            earlier = departures.pop(identity, 0)
            departures[identity] = 1 if incarnation in stayed_long else earlier + 1
    return dict(list(departures.items())[-_DEPARTURES_REMEMBERED:])
