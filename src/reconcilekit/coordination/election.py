"""Leader election on a standard Lease, which client-go's candidates respect."""

import math
from typing import Any

from reconcilekit.coordination.formats import StepDownRecord, can_store, decode, encode
from reconcilekit.coordination.leases import Edit, Failure, Lease, Steps, Wait
from reconcilekit.coordination.participant import Assignment, Participant, Watermarks

# An election is treated as a shard group with one slot.
_THE_SLOT = frozenset({0})
# The field is an int32. After that it goes on from 1, because 0 marks a new Lease.
_MOST_TRANSITIONS = 2**31 - 1


class LeaderElector(Participant):
    """Stands by until the Lease is free or has expired, then acquires and renews it."""

    def __init__(self, name: str, *, identity: str, **common: Any) -> None:
        super().__init__(**common)
        self._name = name
        self._holder = f"{identity}_{self._incarnation}"
        self._in_touch_until = -math.inf
        self._is_leading = self._is_leaving = False
        # The leader of a Lease that was deleted may not know it yet, so a new Lease is held for a
        # whole duration before it is acted on.
        self._acts_at = math.inf
        self._led_uid: str | None = None
        self._inherited: StepDownRecord | None = None
        self._final_watermarks: Watermarks | None = None

    def tasks(self) -> list[Steps[None]]:
        return [self._run()]

    def assignment(self) -> Assignment:
        if self.has_ended:
            return Assignment(keep=_THE_SLOT)
        lease = self.cache.leases.get(self._name)
        held = _THE_SLOT if self._is_leading else frozenset()
        return Assignment(
            incarnation=self._incarnation,
            valid_until=self._deadline.until,
            in_touch_until=max(self._in_touch_until, self._deadline.until),
            serve=frozenset() if self._is_leaving else held,
            drain=held if self._is_leaving else frozenset(),
            keep=_THE_SLOT,
            takeover=self._incarnation if self._is_leading and not self._inherited else None,
            watermarks=self._inherited.watermarks if self._inherited else {},
            holders=(lease.holder,) if lease else (),
        )

    def drained(self, slots: frozenset[int], watermarks: Watermarks | None) -> None:
        if slots and self._is_leaving:
            self._is_leading, self._final_watermarks = False, watermarks

    def leave(self, *, patience: float) -> None:
        self._is_leaving = True

    def _own_lease(self) -> Lease | None:
        lease = self.cache.leases.get(self._name)
        return lease if lease and lease.holder == self._holder else None

    def _on_leases_changed(self) -> None:
        own = self._own_lease()
        if own and self._led_uid is None:
            # Only a Lease that we made has seen no transition.
            is_new = own.transitions == 0
            self._led_uid = own.uid
            self._acts_at = self._clock() + (self._timings.duration if is_new else 0)
        if self.cache.needs_reset or self._led_uid != (own.uid if own else None):
            self.has_ended = True

    def _run(self) -> Steps[None]:
        while not self.has_ended:
            own = self._own_lease()
            if self._is_leaving and not self._is_leading:
                yield from self._step_down(own)
            elif own:
                yield from self._lead(own)
            else:
                yield from self._stand_by()

    def _stand_by(self) -> Steps[None]:
        now, lease = self._clock(), self.cache.leases.get(self._name)
        check_at = self._in_touch_until - self._timings.valid_for + self._timings.renew_every
        free_at = self.cache.expires_at(lease) if lease and lease.holder else now
        if now >= check_at:
            if (yield from self.cache.read(self._name)) is Failure.LOST:
                yield from self._back_off()
                return
            if now >= self._in_touch_until > -math.inf:
                self.cache.restart_expiries()
            self._in_touch_until = now + self._timings.valid_for
        elif now < free_at:
            yield Wait(min(free_at, check_at))
        else:
            yield from self._acquire(lease)

    def _acquire(self, lease: Lease | None) -> Steps[None]:
        record = decode(lease.annotation, StepDownRecord) if lease and not lease.holder else None
        # Watermarks count only if nobody has led since they were left.
        is_latest = lease and record and record.transitions == lease.transitions
        self._inherited = record if is_latest else None
        edit = Edit(
            holder=self._holder,
            duration=self._timings.duration,
            transitions=lease.transitions % _MOST_TRANSITIONS + 1 if lease else 0,
            annotation="",
            acquire=True,
            renew=True,
        )
        write = self.cache.swap(lease, edit) if lease else self.cache.create(self._name, edit)
        yield from self._renew(write)

    def _lead(self, own: Lease) -> Steps[None]:
        now = self._clock()
        if now >= self._acts_at and not self._is_leaving:
            self._is_leading = True
        if now >= self._deadline.renew_at:
            yield from self._renew(self.cache.swap(own, Edit(renew=True)))
        else:
            acts_at = math.inf if self._is_leading else self._acts_at
            yield Wait(min(self._deadline.renew_at, acts_at))

    def _renew(self, write: Steps[Lease | None]) -> Steps[None]:
        sent_at = self._clock()
        if (yield from write):
            self._deadline.renewed(sent_at=sent_at)
        else:
            yield from self._back_off()

    def _step_down(self, own: Lease | None) -> Steps[None]:
        # A new Lease that has not been waited out is left to expire, which waits it out.
        if own is None or self._clock() < self._acts_at:
            self.has_ended = True
            return
        watermarks = self._final_watermarks
        annotation = ""
        if watermarks is not None and can_store(watermarks):
            record = StepDownRecord(transitions=own.transitions, watermarks=dict(watermarks))
            annotation = encode(record)
        edit = Edit(holder="", duration=1, annotation=annotation, renew=True)
        if not (yield from self.cache.swap(own, edit)):
            yield from self._back_off()
