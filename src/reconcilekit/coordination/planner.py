"""The duties of the oldest live replica: fencing the dead, opening a table, and planning.

Every step is a compare-and-swap, so it is harmless if two replicas both take the role.
"""

import math
from collections.abc import Callable

import msgspec

from reconcilekit.coordination.assigners import Assigner
from reconcilekit.coordination.assignment import Timings
from reconcilekit.coordination.formats import NOBODY, Table, encode_table
from reconcilekit.coordination.leases import Delete, Edit, Lease, ListAll, Miss, Steps, Swap
from reconcilekit.coordination.members import Member, lease_name, member_of, members_in
from reconcilekit.coordination.plans import eligible, replan
from reconcilekit.coordination.view import View


class Planner:
    def __init__(
        self,
        *,
        group: str,
        incarnation: str,
        assigner: Assigner,
        timings: Timings,
        view: View,
        clock: Callable[[], float],
        complain: Callable[[str], None],
    ) -> None:
        self.next_duty_at = math.inf
        self._group = group
        self._incarnation = incarnation
        self._assigner = assigner
        self._timings = timings
        self._view = view
        self._clock = clock
        self._complain = complain
        self._loads: dict[int, float] = {}
        self._review_at = -math.inf
        # When each holder whose Lease is missing, and each new table, will have been waited out.
        self._gone_at: dict[str, float] = {}
        self._opens_at: dict[str, float] = {}

    def step(self, lease: Lease, table: Table) -> Steps[bool]:
        """Does the next duty that is due, if this replica has the role. Says whether it tried."""
        self.next_duty_at = math.inf
        members = members_in(self._view, self._group)
        expired = [
            member
            for member in members
            if not member.is_fenced
            and member.incarnation != self._incarnation
            and self._has_come(self._view.expires_at(member.lease))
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
            if not (yield from self._view.write(Swap(lease, Edit(note=encode_table(planned))))):
                self._review_at = -math.inf
            return True
        for member in members:
            if member.is_fenced:
                yield from self._view.write(Delete(member.lease))
                return True
        return False

    def _has_come(self, moment: float) -> bool:
        if self._clock() >= moment:
            return True
        self.next_duty_at = min(self.next_duty_at, moment)
        return False

    def _fence(self, member: Member) -> Steps[None]:
        """This fails if it has renewed after all, and once it works, no renewal can."""
        yield from self._view.write(Swap(member.lease, Edit(holder="")))

    def _open(self, lease: Lease, table: Table, members: list[Member]) -> Steps[bool]:
        """Somebody may still be acting on a table that was deleted.

        All who have a Lease must go by the new one. Then a whole duration must pass, for any whose
        Lease was deleted too.
        """

        def has_acknowledged(member: Member) -> bool:
            return member.is_fenced or bool(
                member.heartbeat and member.heartbeat.table == lease.uid
            )

        if lease.uid in self._opens_at:
            if not self._has_come(self._opens_at[lease.uid]):
                return False
            # Those who held slots by an earlier table had nowhere to leave their marks.
            opened = msgspec.structs.replace(table, is_open=True, takeovers=table.takeovers + 1)
            yield from self._view.write(Swap(lease, Edit(note=encode_table(opened))))
            return True
        if not all(map(has_acknowledged, members)):
            return False
        leases: list[Lease] | Miss = yield ListAll()
        if isinstance(leases, list):
            for listed in leases:
                self._view.observe(listed)
            members = [member for one in leases if (member := member_of(self._group, one))]
            if all(map(has_acknowledged, members)):
                longest = max([table.longest_duration, *(one.lease.duration for one in members)])
                self._opens_at = {lease.uid: self._clock() + longest}
        return True

    def _look_for_missing(self, table: Table, members: list[Member]) -> Steps[bool]:
        """A holder may not know yet that its Lease was deleted, so it is waited out."""
        missing = set(table.holders) - {NOBODY, *(member.incarnation for member in members)}
        self._gone_at = {one: at for one, at in self._gone_at.items() if one in missing}
        for incarnation in sorted(missing - self._gone_at.keys()):
            if (yield from self._view.read(lease_name(self._group, incarnation))) is Miss.ABSENT:
                self._gone_at[incarnation] = self._clock() + table.longest_duration
            return True
        return False

    def _plan(self, table: Table, members: list[Member]) -> Table:
        dead = {member.incarnation for member in members if member.is_fenced}
        dead |= {one for one, at in self._gone_at.items() if self._has_come(at)}
        if not dead.isdisjoint(table.holders):
            holders = tuple(NOBODY if one in dead else one for one in table.holders)
            table = msgspec.structs.replace(
                table, holders=holders, takeovers=table.takeovers + 1, marks={}
            )
        # A slot that has just moved keeps the load that its last holder measured.
        for member in members:
            for slot, load in member.heartbeat.loads.items() if member.heartbeat else ():
                if 0 <= slot < len(table.holders) and table.holders[slot] == member.incarnation:
                    self._loads[slot] = load

        is_review_due = table.wanted == table.holders and self._has_come(self._review_at)
        if is_review_due or eligible(table, members) != table.members:
            self._review_at = self._clock() + self._timings.duration
            return replan(table, members, self._loads, self._assigner, self._complain)
        return table
