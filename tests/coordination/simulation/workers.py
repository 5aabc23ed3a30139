"""A replica's workers, and the safety that they are promised.

They keep their own account of the slots that they work on, so a protocol that forgets a slot
without draining it is caught.
"""

import math

from reconcilekit.coordination.participant import Assignment

# In lease durations: how long cancelled passes take to end.
CANCELLING = 0.05


class TwoOwners(AssertionError):
    pass


class StaleCache(AssertionError):
    pass


class Workers:
    def __init__(self, life):
        self.life, self.process, self.world = life, life.process, life.world
        self.assignment = Assignment()
        self.busy = set()
        """Slots that may have a pass running, until `busy_until`."""
        self.busy_until = self.valid_until = -math.inf
        self._drained_at = {}
        self._draining = set()
        self._cached = frozenset()
        self._listed_at = self.world.now

    @property
    def serving(self):
        is_able = self.process.paused_until <= self.world.now < self.valid_until
        return self.assignment.serve if is_able else frozenset()

    def follow(self, assignment):
        before = self.assignment
        if assignment == before or self.life.participant.has_ended:
            return
        self.assignment = assignment
        if assignment.takeover != before.takeover:
            self._listed_at = self.world.now
        self.valid_until = self.process.when(assignment.valid_until)
        if self.world.now < self.valid_until:
            self.busy_until = self.valid_until + CANCELLING * self.process.timings.duration
            self._start(assignment.serve - self.busy)
        if slots := assignment.drain - self._draining:
            self._draining |= slots
            self.life.after(self.world.drain_time(), self._drained, slots)
        if assignment.epoch != before.epoch:
            seconds = 0 if assignment.keep <= self._cached else self.world.load_time()
            self.life.after(seconds, self._loaded, assignment)
        self.world.note_service()

    def stop(self, *, is_killed):
        cancelling = 0 if is_killed else CANCELLING * self.process.timings.duration
        self.busy_until = min(self.busy_until, self.world.now + cancelling)
        self.assignment = Assignment()
        self.world.note_service()

    def last_write(self, slot):
        return (
            self.busy_until if slot in self.busy else min(self._drained_at[slot], self.busy_until)
        )

    def _start(self, slots):
        world = self.world
        self.busy |= slots
        world.working = [one for one in world.working if one is not self]
        for other in world.working:
            if world.now < other.busy_until and (both := self.busy & other.busy):
                raise TwoOwners(
                    f"{self.process.identity} and {other.process.identity} both work on slot "
                    f"{min(both)} at {world.now:.3f} s"
                )
        world.working = [self, *(one for one in world.working if world.now < one.busy_until)]
        # The world's time stands in for resource versions.
        fresh_as_of = max(self._listed_at, self.assignment.watermarks.get("objects", 0) / 1e6)
        for slot in slots:
            last = world.last_workers.get(slot)
            if last and last.process is not self.process:
                world.moves += 1
                if fresh_as_of < last.last_write(slot):
                    raise StaleCache(
                        f"{self.process.identity} starts on slot {slot} at {world.now:.3f} s, "
                        f"and may not have seen the writes of {last.process.identity}"
                    )
            world.last_workers[slot] = self

    def _drained(self, slots):
        now = self.world.now
        self._draining -= slots
        self._drained_at |= dict.fromkeys(slots & self.busy, now)
        self.busy -= slots
        has_watermarks = self.world.rng.random() >= self.world.unmarked_drains
        watermarks = (
            {"objects": math.ceil(now * 1e6) + 1, **self.world.idle_marks}
            if has_watermarks
            else None
        )
        self.life.tell(lambda participant: participant.drained(slots, watermarks))

    def _loaded(self, assignment):
        self._cached = assignment.keep
        self.life.tell(lambda participant: participant.loaded(assignment.epoch))
