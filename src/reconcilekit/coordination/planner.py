"""Decides who should hold each slot of a shard group, and frees the slots of dead members."""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

import attrs
import msgspec

from reconcilekit.coordination.assigners import Assigner, Balanced, Layout
from reconcilekit.coordination.formats import NOBODY, Heartbeat, Table, lease_name
from reconcilekit.coordination.leases import Edit, Failure, Lease, LeaseCache, ListAll, Steps
from reconcilekit.coordination.participant import Timings
from reconcilekit.coordination.sharding import Sharding

# In lease durations: a stay this long is not a flap, and no probation lasts longer.
_LONG_STAY = 40
_DEPARTURES_REMEMBERED = 64


@attrs.frozen
class Member:
    """A replica in a shard group, as its Lease describes it."""

    incarnation: str
    lease: Lease
    heartbeat: Heartbeat | None
    """`None` if it cannot be read. Such a member gets no slots, and is still waited for."""

    @property
    def is_fenced(self) -> bool:
        """Whether the planner has cleared its Lease's holder, so that it can never renew."""
        return not self.lease.holder

    @property
    def is_staying(self) -> bool:
        return bool(self.lease.holder and self.heartbeat and not self.heartbeat.leaving)

    def goes_by(self, table: Lease) -> bool:
        """Whether it is sure not to act on any earlier table."""
        return self.is_fenced or bool(self.heartbeat and self.heartbeat.table == table.uid)


def _member_of(group: str, lease: Lease) -> Member | None:
    incarnation = lease.name.removeprefix(lease_name(group, ""))
    return None if incarnation == lease.name else Member(incarnation, lease, lease.heartbeat)


def find_member(cache: LeaseCache, group: str, incarnation: str) -> Member | None:
    lease = cache.leases.get(lease_name(group, incarnation))
    return _member_of(group, lease) if lease else None


def members_in(cache: LeaseCache, group: str) -> list[Member]:
    """The members of a shard group, oldest first."""
    leases = sorted(cache.leases.values(), key=lambda lease: (lease.created, lease.name))
    return [member for lease in leases if (member := _member_of(group, lease))]


@attrs.define
class Planner:
    """The duties of the oldest live member: fencing the dead, opening a table, and planning.

    Every step is a compare-and-swap, so it is harmless if two members both take the role.
    """

    _sharding: Sharding
    _incarnation: str
    _timings: Timings
    _cache: LeaseCache
    _clock: Callable[[], float]
    _log_throttled: Callable[[str], None]
    next_duty_at: float = math.inf
    _loads: dict[int, float] = attrs.Factory(dict)
    _review_at: float = -math.inf
    # When each holder whose Lease is missing, and each new table, will have been waited out.
    _gone_at: dict[str, float] = attrs.Factory(dict)
    _opens_at: dict[str, float] = attrs.Factory(dict)

    def step(self, lease: Lease, table: Table) -> Steps[bool]:
        """Does the next duty that is due, if this replica has the role. Says whether it tried."""
        self.next_duty_at = math.inf
        members = members_in(self._cache, self._sharding.group)
        expired = [
            member
            for member in members
            if not member.is_fenced
            and member.incarnation != self._incarnation
            and self._has_come(self._cache.expires_at(member.lease))
        ]
        live = (one for one in members if one.is_staying and one not in expired)
        if next((member.incarnation for member in live), None) != self._incarnation:
            return False
        if expired:
            yield from self._fence(expired[0])
            return True
        if not table.is_open:
            return (yield from self._open(lease, table, members))
        if (yield from self._look_for_missing(table, members)):
            return True
        if (planned := self._plan(table, members)) != table:
            if not (yield from self._cache.swap_table(lease, planned)):
                self._review_at = -math.inf
            return True
        for member in members:
            if member.is_fenced:
                yield from self._cache.delete(member.lease)
                return True
        return False

    def _has_come(self, moment: float) -> bool:
        """Whether it is time. If not, the next duty is set for no later than then."""
        if self._clock() >= moment:
            return True
        self.next_duty_at = min(self.next_duty_at, moment)
        return False

    def _fence(self, member: Member) -> Steps[None]:
        """Clears an expired Lease's holder. That fails if it has renewed, and bars any renewal."""
        yield from self._cache.swap(member.lease, Edit(holder=""))

    def _open(self, lease: Lease, table: Table, members: list[Member]) -> Steps[bool]:
        """Allows claims on a new table, once nobody can be acting on one that was deleted.

        All who have a Lease must go by the new one. Then a whole duration must pass, for any whose
        Lease was deleted too.
        """
        if lease.uid in self._opens_at:
            if not self._has_come(self._opens_at[lease.uid]):
                return False
            # Those who held slots by an earlier table had nowhere to leave their watermarks.
            opened = msgspec.structs.replace(table, is_open=True, takeovers=table.takeovers + 1)
            yield from self._cache.swap_table(lease, opened)
            return True
        if not all(member.goes_by(lease) for member in members):
            return False
        leases: list[Lease] | Failure = yield ListAll()
        if isinstance(leases, list):
            for listed in leases:
                self._cache.observe(listed)
            members = [
                member for one in leases if (member := _member_of(self._sharding.group, one))
            ]
            if all(member.goes_by(lease) for member in members):
                longest = max([table.longest_duration, *(one.lease.duration for one in members)])
                self._opens_at = {lease.uid: self._clock() + longest}
        return True

    def _look_for_missing(self, table: Table, members: list[Member]) -> Steps[bool]:
        """A holder may not know yet that its Lease was deleted, so it is waited out."""
        missing = set(table.holders) - {NOBODY, *(member.incarnation for member in members)}
        self._gone_at = {one: at for one, at in self._gone_at.items() if one in missing}
        for incarnation in sorted(missing - self._gone_at.keys()):
            name = lease_name(self._sharding.group, incarnation)
            if (yield from self._cache.read(name)) is Failure.ABSENT:
                self._gone_at[incarnation] = self._clock() + table.longest_duration
            return True
        return False

    def _plan(self, table: Table, members: list[Member]) -> Table:
        dead = {member.incarnation for member in members if member.is_fenced}
        dead |= {one for one, at in self._gone_at.items() if self._has_come(at)}
        if not dead.isdisjoint(table.holders):
            holders = tuple(NOBODY if one in dead else one for one in table.holders)
            table = msgspec.structs.replace(
                table, holders=holders, takeovers=table.takeovers + 1, watermarks={}
            )
        # A slot that has just moved keeps the load that its last holder measured.
        for member in members:
            for slot, load in member.heartbeat.loads.items() if member.heartbeat else ():
                if 0 <= slot < len(table.holders) and table.holders[slot] == member.incarnation:
                    self._loads[slot] = load

        is_review_due = table.wanted == table.holders and self._has_come(self._review_at)
        if is_review_due or eligible(table, members) != table.members:
            self._review_at = self._clock() + self._timings.duration
            return replan(table, members, self._loads, self._sharding.assigner, self._log_throttled)
        return table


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
    log_throttled: Callable[[str], None],
) -> Table:
    """The table with `wanted` worked out afresh from the members and their loads."""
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
    plan = _checked_plan(assigner, layout, log_throttled)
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
    """Numbers equal identities: a restarted replica can meet its own unexpired Lease."""
    seen: collections.Counter[str] = collections.Counter()
    names = {}
    for incarnation, identity in identities.items():
        seen[identity] += 1
        names[incarnation] = identity if seen[identity] == 1 else f"{identity}~{seen[identity]}"
    return names


def _checked_plan(
    assigner: Assigner, layout: Layout, log_throttled: Callable[[str], None]
) -> Mapping[int, str]:
    title = type(assigner).__name__
    members = set(layout.members)
    try:
        given = assigner.assign(layout)
        plan = {slot: given[slot] for slot in layout.slots if given.get(slot) in members}
    except Exception as error:
        log_throttled(
            f"{title}.assign failed, so slots are shared evenly. {type(error).__name__}: {error}"
        )
        return Balanced().assign(layout)
    if missing := [slot for slot in layout.slots if slot not in plan]:
        log_throttled(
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
