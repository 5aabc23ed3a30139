"""One incarnation of a candidate for a standard Lease, which client-go's candidates respect."""

import math
import random
from collections.abc import Callable, Hashable, Mapping

from reconcilekit.coordination.assignment import Assignment, Marks, Timings
from reconcilekit.coordination.formats import Parting, can_store, decode_parting, encode
from reconcilekit.coordination.leases import Create, Edit, Lease, Miss, Steps, Swap, Wait
from reconcilekit.coordination.tenure import Tenure
from reconcilekit.coordination.view import View

_THE_SLOT = frozenset({0})
# The field is an int32. After that it goes on from 1, because 0 marks a new Lease.
_MOST_TRANSITIONS = 2**31 - 1


class Candidate:
    def __init__(
        self,
        name: str,
        *,
        identity: str,
        incarnation: str,
        timings: Timings,
        clock: Callable[[], float],
        rng: random.Random,
    ) -> None:
        self.view = View(clock, self._follow_lease)
        self.has_ended = False
        self._name = name
        self._incarnation = incarnation
        self._holder = f"{identity}_{incarnation}"
        self._timings = timings
        self._clock = clock
        self._rng = rng
        self._tenure = Tenure(timings, self.view, clock)
        self._in_touch_until = -math.inf
        self._is_leading = self._is_leaving = False
        # The leader of a Lease that was deleted may not know it yet, so a new Lease is held for a
        # whole duration before it is acted on.
        self._acts_at = math.inf
        self._led_uid: str | None = None
        self._inherited: Parting | None = None
        self._parting_marks: Marks | None = None

    def tasks(self) -> list[Steps[None]]:
        return [self._run()]

    def assignment(self) -> Assignment:
        if self.has_ended:
            return Assignment(keep=_THE_SLOT)
        lease = self.view.leases.get(self._name)
        held = _THE_SLOT if self._is_leading else frozenset()
        return Assignment(
            incarnation=self._incarnation,
            valid_until=self._tenure.until,
            in_touch_until=max(self._in_touch_until, self._tenure.until),
            serve=frozenset() if self._is_leaving else held,
            drain=held if self._is_leaving else frozenset(),
            keep=_THE_SLOT,
            takeover=self._incarnation if self._is_leading and not self._inherited else None,
            marks=self._inherited.marks if self._inherited else {},
            holders=(lease.holder,) if lease else (),
        )

    def loaded(self, epoch: Hashable) -> None:
        """A standby stores everything."""

    def measured(self, loads: Mapping[int, float]) -> None:
        """There is nothing to balance."""

    def drained(self, slots: frozenset[int], marks: Marks | None) -> None:
        if slots and self._is_leaving:
            self._is_leading, self._parting_marks = False, marks

    def leave(self, *, patience: float) -> None:
        self._is_leaving = True

    def _own_lease(self) -> Lease | None:
        lease = self.view.leases.get(self._name)
        return lease if lease and lease.holder == self._holder else None

    def _follow_lease(self) -> None:
        own = self._own_lease()
        if own and self._led_uid is None:
            # Only a Lease that we made has seen no transition.
            is_new = own.transitions == 0
            self._led_uid = own.uid
            self._acts_at = self._clock() + (self._timings.duration if is_new else 0)
        if self.view.is_void or self._led_uid != (own.uid if own else None):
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
        now, lease = self._clock(), self.view.leases.get(self._name)
        check_at = self._in_touch_until - self._timings.valid_for + self._timings.renew_every
        free_at = self.view.expires_at(lease) if lease and lease.holder else now
        if now >= check_at:
            if (yield from self.view.read(self._name)) is Miss.LOST:
                yield from self._back_off()
                return
            if now >= self._in_touch_until > -math.inf:
                self.view.restart_expiries()
            self._in_touch_until = now + self._timings.valid_for
        elif now < free_at:
            yield Wait(min(free_at, check_at))
        else:
            yield from self._acquire(lease)

    def _acquire(self, lease: Lease | None) -> Steps[None]:
        parting = decode_parting(lease.note) if lease and not lease.holder else None
        # Marks count only if nobody has led since they were left.
        is_latest = lease and parting and parting.transitions == lease.transitions
        self._inherited = parting if is_latest else None
        edit = Edit(
            holder=self._holder,
            duration=self._timings.duration,
            transitions=lease.transitions % _MOST_TRANSITIONS + 1 if lease else 0,
            note="",
            acquire=True,
            renew=True,
        )
        yield from self._renew(Swap(lease, edit) if lease else Create(self._name, edit))

    def _lead(self, own: Lease) -> Steps[None]:
        now = self._clock()
        if now >= self._acts_at and not self._is_leaving:
            self._is_leading = True
        if now >= self._tenure.renew_at:
            yield from self._renew(Swap(own, Edit(renew=True)))
        else:
            yield Wait(min(self._tenure.renew_at, math.inf if self._is_leading else self._acts_at))

    def _renew(self, request: Create | Swap) -> Steps[None]:
        sent_at = self._clock()
        if (yield from self.view.write(request)):
            self._tenure.renewed(sent_at=sent_at)
        else:
            yield from self._back_off()

    def _step_down(self, own: Lease | None) -> Steps[None]:
        # A new Lease that has not been waited out is left to expire, which waits it out.
        if own is None or self._clock() < self._acts_at:
            self.has_ended = True
            return
        marks = self._parting_marks
        note = ""
        if marks is not None and can_store(marks):
            note = encode(Parting(transitions=own.transitions, marks=dict(marks)))
        edit = Edit(holder="", duration=1, note=note, renew=True)
        if not (yield from self.view.write(Swap(own, edit))):
            yield from self._back_off()

    def _back_off(self) -> Steps[None]:
        return self.view.pause(self._timings.retry_after * self._rng.uniform(0.5, 1))
