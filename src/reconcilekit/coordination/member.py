"""This replica's part in a shard group: its heartbeat, and its claims and releases of slots."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import attrs
import msgspec

from reconcilekit.coordination import formats
from reconcilekit.coordination.formats import HASH_NAME, NOBODY, Heartbeat, Table
from reconcilekit.coordination.leases import Edit, Failure, Lease, Steps, Wait
from reconcilekit.coordination.participant import Assignment, Participant, Timings, Watermarks
from reconcilekit.coordination.planner import Planner, find_member, members_in
from reconcilekit.coordination.sharding import Sharding, key_name
from reconcilekit.model.errors import SetupError


class ShardMember(Participant):
    """Renews this replica's own Lease, and claims and releases slots in the shard table."""

    def __init__(
        self,
        sharding: Sharding,
        *,
        identity: str,
        scope: str,
        log_throttled: Callable[[str], None],
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self._sharding = sharding
        self._log_throttled = log_throttled
        self._name = formats.lease_name(sharding.group, self._incarnation)
        self._table_name = formats.table_name(sharding.group)
        self._claims = SlotClaims(self._incarnation)
        self._planner = Planner(
            sharding, self._incarnation, self._timings, self.cache, self._clock, log_throttled
        )
        self._heartbeat = Heartbeat(identity=identity, scope=scope)
        self._loads: dict[int, float] = {}
        self._joined_at = self._clock()
        self._give_up_at = math.inf
        self._table: tuple[Lease, Table] | None = None
        self._refusal: SetupError | None = None
        self._overdue: str | None = None

    def tasks(self) -> list[Steps[None]]:
        # Apart, so that a renewal never waits for a write to the table.
        return [self._renew_lease(), self._maintain_table()]

    def assignment(self) -> Assignment:
        if self.has_ended:
            return Assignment()
        claims = self._claims
        lease, table = self._table or (None, None)
        return Assignment(
            incarnation=self._incarnation,
            valid_until=self._deadline.until,
            in_touch_until=self._deadline.until,
            serve=claims.serving,
            drain=claims.draining,
            keep=claims.serving | claims.draining | claims.wanted | self._slots_at_risk(),
            epoch=(lease.uid, table.epoch) if lease and table else None,
            takeover=(lease.uid, table.takeovers) if lease and table else None,
            watermarks=table.watermarks if table else {},
            holders=table.holders if table else (),
            identities=table.members if table else {},
        )

    def loaded(self, epoch: Hashable) -> None:
        claims = self._claims
        if self._table and epoch == self.assignment().epoch and claims.wanted - claims.serving:
            self._announce(loaded=self._table[1].epoch)

    def drained(self, slots: frozenset[int], watermarks: Watermarks | None) -> None:
        self._claims.drained(slots, watermarks)
        self._on_leases_changed()

    def measured(self, loads: Mapping[int, float]) -> None:
        # With all their digits, the loads of many slots would not fit in a Lease.
        self._loads = {slot: round(load, 5) for slot, load in loads.items()}

    def leave(self, *, patience: float) -> None:
        self._give_up_at = min(self._give_up_at, self._clock() + patience)
        self._announce(leaving=True)
        self._on_leases_changed()

    def _announce(self, **news: object) -> None:
        self._heartbeat = msgspec.structs.replace(self._heartbeat, **news)

    def _renew_lease(self) -> Steps[None]:
        # A replica that disagrees with the table must find out before it is given any slots.
        while (yield from self.cache.read(self._table_name)) is Failure.LOST:
            yield from self._back_off()
        self._raise_if_table_refused()
        told: Heartbeat | None = None
        write = self.cache.create(self._name, self._renewal(first=True))
        while True:
            telling, sent_at = self._heartbeat, self._clock()
            if (yield from write):
                told = telling
                self._deadline.renewed(sent_at=sent_at)
                self._overdue = self._find_overdue(sent_at)
            else:
                yield from self._back_off()
            while self._heartbeat == told and self._clock() < self._deadline.renew_at:
                yield Wait(self._deadline.renew_at)
            own = self.cache.leases.get(self._name)
            if not (own and own.holder):
                break
            write = self.cache.swap(own, self._renewal(first=False))
        self.has_ended = True

    def _find_overdue(self, sent_at: float) -> str | None:
        """A holder that missed renewals while ours got through, and so has probably died.

        Its objects are cached ahead of a takeover. Only one is chosen, so that a stalled watch
        cannot make each replica load every object.
        """
        holders = set(self._table[1].holders) if self._table else set()
        holders -= {NOBODY, self._incarnation}
        # One that was overdue comes first, and stays so once it is fenced.
        for one in sorted(holders, key=lambda one: (one != self._overdue, one)):
            member = find_member(self.cache, self._sharding.group, one)
            if member is None:
                continue
            left = self.cache.expires_at(member.lease) - sent_at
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
        heartbeat = msgspec.structs.replace(self._heartbeat, up=up, loads=self._loads)
        annotation = formats.encode(heartbeat)
        if not first:
            return Edit(annotation=annotation, renew=True)
        holder, duration = self._heartbeat.identity, self._timings.duration
        return Edit(
            holder=holder, duration=duration, annotation=annotation, acquire=True, renew=True
        )

    def _maintain_table(self) -> Steps[None]:
        reread_at = self._clock() + self._timings.duration
        while not self.has_ended:
            self._on_leases_changed()
            self._raise_if_table_refused()
            known = dict(self.cache.leases)
            if not self._deadline.is_valid:
                yield Wait(self._clock() + self._timings.retry_after)
            elif self._clock() >= reread_at:
                # The watch may have gone silent.
                reread_at = self._clock() + self._timings.duration
                yield from self.cache.read(self._table_name)
                self._log_mismatched_members()
            elif (yield from self._next_duty()):
                if self.cache.leases == known:
                    yield from self._back_off()
            else:
                give_up_at = self._give_up_at if self._claims.serving else math.inf
                yield Wait(min(reread_at, self._planner.next_duty_at, give_up_at))

    def _next_duty(self) -> Steps[bool]:
        if self._heartbeat.leaving and self._claims.is_empty():
            if own := self.cache.leases.get(self._name):
                yield from self.cache.delete(own)
            self.has_ended = self._name not in self.cache.leases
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
            edit = Edit(annotation=formats.encode_table(table))
            yield from self.cache.create(self._table_name, edit)
            return True
        lease, table = self._table
        may_claim = self._heartbeat.table == lease.uid and not self._heartbeat.leaving
        edited = self._claims.edit(table, may_claim=may_claim, duration=self._timings.duration)
        if edited is table:
            return (yield from self._planner.step(lease, table))
        if not (yield from self.cache.swap_table(lease, edited)):
            yield from self.cache.pause(self._rng.uniform(0, self._timings.retry_after / 5))
        return True

    def _on_leases_changed(self) -> None:
        own = self.cache.leases.get(self._name)
        if self._deadline.until > -math.inf and not (own and own.holder):
            self.has_ended = True  # Fenced, or its Lease was deleted.
        self.has_ended |= self.cache.needs_reset
        self._read_table()
        claims = self._claims
        if self._table is None or self._table[0].uid != self._heartbeat.table:
            claims.disown()
            if self._table is None or not claims.is_empty():
                return
            self._announce(table=self._table[0].uid, loaded=-1)
        if not claims.follow(self._table[1]):
            self.has_ended = True  # The planner took us for dead, and freed our slots.
        claims.drain_where(self._is_time_to_hand_over)

    def _read_table(self) -> None:
        lease = self.cache.leases.get(self._table_name)
        if self._table and self._table[0] is lease:
            return
        self._table = None
        try:
            if lease:
                self._table = lease, self._agreed_table(lease)
        except SetupError as error:
            self._refusal = error

    def _agreed_table(self, lease: Lease) -> Table:
        """The table in a Lease. Raises SetupError if this replica shards in another way."""
        table = formats.decode_table(lease.annotation, lease.name)
        slots, key = self._sharding.slots, key_name(self._sharding.by)
        if (len(table.wanted), table.key, table.hash) != (slots, key, HASH_NAME):
            raise SetupError(
                f"Shard group {self._sharding.group} has {len(table.wanted)} slots by {table.key} "
                f"({table.hash}), but this replica has {slots} by {key} ({HASH_NAME}). Make them "
                "agree; a function counts by its __name__. To change it, stop all replicas and "
                f"delete Lease {self._table_name}."
            )
        return table

    def _raise_if_table_refused(self) -> None:
        if self._refusal:
            raise self._refusal

    def _is_time_to_hand_over(self, successor: str) -> bool:
        """Slots are served until their next holder has their objects in its cache."""
        assert self._table is not None
        group = self._sharding.group
        if self._heartbeat.leaving:
            staying = {one.incarnation for one in members_in(self.cache, group) if one.is_staying}
            if self._clock() >= self._give_up_at or staying <= {self._incarnation}:
                return True
        member = find_member(self.cache, group, successor)
        theirs = member.heartbeat if member and member.is_staying else None
        if successor == self._incarnation or theirs is None:
            return False
        lease, table = self._table
        return theirs.table == lease.uid and theirs.loaded >= table.epoch

    def _log_mismatched_members(self) -> None:
        ours = self._heartbeat
        for member in members_in(self.cache, self._sharding.group):
            theirs = member.heartbeat
            is_live = member.is_staying and self._clock() < self.cache.expires_at(member.lease)
            if not (theirs and is_live) or member.incarnation == self._incarnation:
                continue
            if theirs.identity == ours.identity:
                self._log_throttled(
                    f"Two replicas have the identity {ours.identity}. Both work, but pins and "
                    "ordinals go to the older one. Give each its own with --identity."
                )
            if theirs.scope != ours.scope:
                self._log_throttled(
                    f"Replica {theirs.identity} has other controllers, namespaces or selectors, so "
                    "some objects may go unserved. Unless this is a rollout, give each scope its "
                    "own --shard-group."
                )


@attrs.define
class SlotClaims:
    """The slots of one incarnation, on their way through claim, drain and release.

    A slot that has begun to drain is always released, even if it is wanted here again.
    """

    _incarnation: str
    wanted: frozenset[int] = frozenset()
    serving: frozenset[int] = frozenset()
    draining: frozenset[int] = frozenset()
    _releasing: frozenset[int] = frozenset()
    _watermarks: Watermarks | None = attrs.Factory(dict)
    _table: Table | None = None
    _successors: dict[str, set[int]] = attrs.Factory(dict)

    def is_empty(self) -> bool:
        return not (self.serving or self.draining or self._releasing)

    def follow(self, table: Table) -> bool:
        """Takes in a newer table. False if it no longer names us for a slot that we hold."""
        if table is self._table:
            return True
        self._table = table
        named = self._ours(table.holders)
        self.wanted = self._ours(table.wanted)
        self._releasing &= named
        if not self._releasing:
            self._watermarks = {}
        is_consistent = self.serving | self.draining <= named
        # Only our own claim puts our name there, whether or not we saw its reply.
        self.serving = named - self.draining - self._releasing
        self._successors = {}
        for slot in self.serving:
            self._successors.setdefault(table.wanted[slot], set()).add(slot)
        return is_consistent

    def drain_where(self, is_time: Callable[[str], bool]) -> None:
        for successor in [one for one in self._successors if is_time(one)]:
            slots = self._successors.pop(successor)
            self.serving -= slots
            self.draining |= slots

    def disown(self) -> None:
        """Drains every slot because the table has gone. There is nowhere to release them."""
        self.draining |= self.serving
        self.serving = self.wanted = self._releasing = frozenset()
        self._table, self._successors = None, {}

    def drained(self, slots: frozenset[int], watermarks: Watermarks | None) -> None:
        self._releasing |= slots & self.draining
        self.draining -= slots
        known = self._watermarks
        self._watermarks = None if known is None or watermarks is None else _max(known, watermarks)

    def edit(self, table: Table, *, may_claim: bool, duration: int) -> Table:
        """The table with our releases and claims, or the same object if there are none."""
        free = {slot for slot in self.wanted if table.holders[slot] == NOBODY}
        claims = free if may_claim and table.is_open else set()
        if not (claims or self._releasing):
            return table
        holders = list(table.holders)
        for slot in self._releasing:
            holders[slot] = NOBODY
        for slot in claims:
            holders[slot] = self._incarnation
        watermarks = _max(table.watermarks, self._watermarks or {})
        has_watermarks = self._watermarks is not None and formats.can_store(watermarks)
        return msgspec.structs.replace(
            table,
            holders=tuple(holders),
            takeovers=table.takeovers + (not has_watermarks),
            watermarks=watermarks if has_watermarks else {},
            longest_duration=max(table.longest_duration, duration),
        )

    def _ours(self, column: tuple[str, ...]) -> frozenset[int]:
        return frozenset(slot for slot, name in enumerate(column) if name == self._incarnation)


def _max(one: Watermarks, other: Watermarks) -> dict[str, int]:
    return {watch: max(one.get(watch, 0), other.get(watch, 0)) for watch in {*one, *other}}
