"""One incarnation of a replica in a shard group: its heartbeat, and its claims and releases."""

import math
import random
from collections.abc import Callable, Hashable, Mapping

import msgspec

from reconcilekit.coordination.assignment import Assignment, Marks, Timings
from reconcilekit.coordination.formats import (
    NOBODY,
    Heartbeat,
    Table,
    decode_table,
    encode,
    encode_table,
)
from reconcilekit.coordination.holdings import Holdings
from reconcilekit.coordination.leases import Create, Delete, Edit, Lease, Miss, Steps, Swap, Wait
from reconcilekit.coordination.members import find_member, lease_name, members_in, table_name
from reconcilekit.coordination.planner import Planner
from reconcilekit.coordination.sharding import Sharding, key_name
from reconcilekit.coordination.slots import HASH_NAME
from reconcilekit.coordination.tenure import Tenure
from reconcilekit.coordination.view import View
from reconcilekit.model.errors import SetupError


class Replica:
    def __init__(
        self,
        sharding: Sharding,
        *,
        identity: str,
        incarnation: str,
        scope: str,
        timings: Timings,
        clock: Callable[[], float],
        rng: random.Random,
        complain: Callable[[str], None],
    ) -> None:
        self.view = View(clock, self._follow_table)
        self.has_ended = False
        self._sharding = sharding
        self._incarnation = incarnation
        self._timings = timings
        self._clock = clock
        self._rng = rng
        self._complain = complain
        self._name = lease_name(sharding.group, incarnation)
        self._table_name = table_name(sharding.group)
        self._tenure = Tenure(timings, self.view, clock)
        self._holdings = Holdings(incarnation)
        self._planner = Planner(
            group=sharding.group,
            incarnation=incarnation,
            assigner=sharding.assigner,
            timings=timings,
            view=self.view,
            clock=clock,
            complain=complain,
        )
        self._heartbeat = Heartbeat(identity=identity, scope=scope)
        self._loads: dict[int, float] = {}
        self._joined_at = clock()
        self._give_up_at = math.inf
        self._table: tuple[Lease, Table] | None = None
        self._refusal: SetupError | None = None
        self._overdue: str | None = None

    def tasks(self) -> list[Steps[None]]:
        # Apart, so that a renewal never waits for a write to the table.
        return [self._keep_lease(), self._tend_table()]

    def assignment(self) -> Assignment:
        if self.has_ended:
            return Assignment()
        holdings = self._holdings
        lease, table = self._table or (None, None)
        return Assignment(
            incarnation=self._incarnation,
            valid_until=self._tenure.until,
            in_touch_until=self._tenure.until,
            serve=holdings.serving,
            drain=holdings.draining,
            keep=holdings.serving | holdings.draining | holdings.wanted | self._slots_at_risk(),
            epoch=(lease.uid, table.epoch) if lease and table else None,
            takeover=(lease.uid, table.takeovers) if lease and table else None,
            marks=table.marks if table else {},
            holders=table.holders if table else (),
            identities=table.members if table else {},
        )

    def loaded(self, epoch: Hashable) -> None:
        holdings = self._holdings
        if self._table and epoch == self.assignment().epoch and holdings.wanted - holdings.serving:
            self._announce(loaded=self._table[1].epoch)

    def drained(self, slots: frozenset[int], marks: Marks | None) -> None:
        self._holdings.drained(slots, marks)
        self._follow_table()

    def measured(self, loads: Mapping[int, float]) -> None:
        # With all their digits, the loads of many slots would not fit in a Lease.
        self._loads = {slot: round(load, 5) for slot, load in loads.items()}

    def leave(self, *, patience: float) -> None:
        self._give_up_at = min(self._give_up_at, self._clock() + patience)
        self._announce(leaving=True)
        self._follow_table()

    def _announce(self, **news: object) -> None:
        self._heartbeat = msgspec.structs.replace(self._heartbeat, **news)

    def _keep_lease(self) -> Steps[None]:
        # A replica that disagrees with the table must find out before it is given any slots.
        while (yield from self.view.read(self._table_name)) is Miss.LOST:
            yield from self._back_off()
        self._check_table()
        told: Heartbeat | None = None
        request: Create | Swap | None = Create(self._name, self._renewal(first=True))
        while request:
            telling, sent_at = self._heartbeat, self._clock()
            if (yield from self.view.write(request)):
                told = telling
                self._tenure.renewed(sent_at=sent_at)
                self._overdue = self._find_overdue(sent_at)
            else:
                yield from self._back_off()
            while self._heartbeat == told and self._clock() < self._tenure.renew_at:
                yield Wait(self._tenure.renew_at)
            own = self.view.leases.get(self._name)
            request = Swap(own, self._renewal(first=False)) if own and own.holder else None
        self.has_ended = True

    def _find_overdue(self, sent_at: float) -> str | None:
        """A holder that was silent while our renewal got through, so the server is not at fault.

        Only one, so that a silent watch cannot make each replica load every object.
        """
        holders = set(self._table[1].holders) if self._table else set()
        holders -= {NOBODY, self._incarnation}
        # One that was overdue comes first, and stays so once it is fenced.
        for one in sorted(holders, key=lambda one: (one != self._overdue, one)):
            member = find_member(self.view, self._sharding.group, one)
            if member is None:
                continue
            left = self.view.expires_at(member.lease) - sent_at
            if member.is_fenced or left <= Timings(member.lease.duration).left_when_overdue:
                return one
        return None

    def _slots_at_risk(self) -> frozenset[int]:
        if not (self._overdue and self._table) or self._heartbeat.leaving:
            return frozenset()
        holders = self._table[1].holders
        return frozenset(slot for slot, one in enumerate(holders) if one == self._overdue)

    def _renewal(self, *, first: bool) -> Edit:
        up = int(self._clock() - self._joined_at)
        note = encode(msgspec.structs.replace(self._heartbeat, up=up, loads=self._loads))
        if not first:
            return Edit(note=note, renew=True)
        holder, duration = self._heartbeat.identity, self._timings.duration
        return Edit(holder=holder, duration=duration, note=note, acquire=True, renew=True)

    def _tend_table(self) -> Steps[None]:
        reread_at = self._clock() + self._timings.duration
        while not self.has_ended:
            self._follow_table()
            self._check_table()
            known = dict(self.view.leases)
            if not self._tenure.is_valid:
                yield Wait(self._clock() + self._timings.retry_after)
            elif self._clock() >= reread_at:
                # The watch may have gone silent.
                reread_at = self._clock() + self._timings.duration
                yield from self.view.read(self._table_name)
                self._check_company()
            elif (yield from self._next_duty()):
                if self.view.leases == known:
                    yield from self._back_off()
            else:
                give_up_at = self._give_up_at if self._holdings.serving else math.inf
                yield Wait(min(reread_at, self._planner.next_duty_at, give_up_at))

    def _next_duty(self) -> Steps[bool]:
        if self._heartbeat.leaving and self._holdings.is_empty():
            if own := self.view.leases.get(self._name):
                yield from self.view.write(Delete(own))
            self.has_ended = self._name not in self.view.leases
            return True
        if self._table is None:
            nobody = (NOBODY,) * self._sharding.slots
            table = Table(
                hash=HASH_NAME,
                key=key_name(self._sharding.by),
                wanted=nobody,
                holders=nobody,
                longest_duration=self._timings.duration,
            )
            yield from self.view.write(Create(self._table_name, Edit(note=encode_table(table))))
            return True
        lease, table = self._table
        may_claim = self._heartbeat.table == lease.uid and not self._heartbeat.leaving
        edited = self._holdings.edit(table, may_claim=may_claim, duration=self._timings.duration)
        if edited is table:
            return (yield from self._planner.step(lease, table))
        if not (yield from self.view.write(Swap(lease, Edit(note=encode_table(edited))))):
            yield from self.view.pause(self._rng.uniform(0, self._timings.retry_after / 5))
        return True

    def _follow_table(self) -> None:
        own = self.view.leases.get(self._name)
        if self._tenure.until > -math.inf and not (own and own.holder):
            self.has_ended = True  # Fenced, or its Lease was deleted.
        self.has_ended |= self.view.is_void
        self._read_table()
        holdings = self._holdings
        if self._table is None or self._table[0].uid != self._heartbeat.table:
            holdings.disown()
            if self._table is None or not holdings.is_empty():
                return
            self._announce(table=self._table[0].uid, loaded=-1)
        if not holdings.follow(self._table[1]):
            self.has_ended = True  # Taken for dead.
        holdings.drain_where(self._is_time_to_hand_over)

    def _read_table(self) -> None:
        lease = self.view.leases.get(self._table_name)
        if self._table and self._table[0] is lease:
            return
        self._table = None
        try:
            if lease:
                self._table = lease, self._agreed(decode_table(lease.note, lease.name))
        except SetupError as error:
            self._refusal = error

    def _agreed(self, table: Table) -> Table:
        theirs = len(table.wanted), table.key, table.hash
        ours = self._sharding.slots, key_name(self._sharding.by), HASH_NAME
        if theirs != ours:
            raise SetupError(
                "Shard group {} has {} slots by {} ({}), but this replica has {} by {} ({}). Make "
                "them agree; a function counts by its __name__. To change it, stop all replicas "
                "and delete Lease {}.".format(
                    self._sharding.group, *theirs, *ours, self._table_name
                )
            )
        return table

    def _check_table(self) -> None:
        if self._refusal:
            raise self._refusal

    def _is_time_to_hand_over(self, successor: str) -> bool:
        """Slots are served until their next holder has their objects in its cache."""
        assert self._table is not None
        group = self._sharding.group
        if self._heartbeat.leaving and (
            self._clock() >= self._give_up_at
            or not any(
                member.is_staying and member.incarnation != self._incarnation
                for member in members_in(self.view, group)
            )
        ):
            return True
        member = find_member(self.view, group, successor)
        if successor == self._incarnation or not (
            member and member.is_staying and member.heartbeat
        ):
            return False
        lease, table = self._table
        return member.heartbeat.table == lease.uid and member.heartbeat.loaded >= table.epoch

    def _check_company(self) -> None:
        ours = self._heartbeat
        for member in members_in(self.view, self._sharding.group):
            theirs = member.heartbeat
            is_live = member.is_staying and self._clock() < self.view.expires_at(member.lease)
            if not (theirs and is_live) or member.incarnation == self._incarnation:
                continue
            if theirs.identity == ours.identity:
                self._complain(
                    f"Two replicas have the identity {ours.identity}. Both work, but pins and "
                    "ordinals go to the older one. Give each its own with --identity."
                )
            if theirs.scope != ours.scope:
                self._complain(
                    f"Replica {theirs.identity} has other controllers, namespaces or selectors, so "
                    "some objects may go unserved. Unless this is a rollout, give each scope its "
                    "own --shard-group."
                )

    def _back_off(self) -> Steps[None]:
        return self.view.pause(self._timings.retry_after * self._rng.uniform(0.5, 1))
