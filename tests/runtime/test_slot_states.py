"""The rules of a slot's life, under any order of assignments and of the handover's steps."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from reconcilekit.coordination.participant import Assignment
from reconcilekit.runtime.sharding.states import Data, Phase, SlotStates

SLOTS = 3
ROLES = st.lists(st.sampled_from(["", "keep", "serve", "drain"]), min_size=SLOTS, max_size=SLOTS)


class SlotsAgainstHistory(RuleBasedStateMachine):
    """Judges by when each thing happened, which the states themselves do not record."""

    def __init__(self):
        super().__init__()
        self.slots, self.now, self.takeovers = SlotStates(SLOTS), 0, 0
        self.kept_since, self.served_since = {}, {}
        self.taken_over_at = self.loaded_from = -1
        self.loading_from = None

    def tick(self):
        self.now += 1
        return self.now

    @rule(roles=ROLES, takeover=st.booleans())
    def assign(self, roles, takeover):
        now = self.tick()
        keep, serve, drain = (
            frozenset(slot for slot, role in enumerate(roles) if role in wanted)
            for wanted in (("keep", "serve", "drain"), ("serve",), ("drain",))
        )
        if takeover:
            self.takeovers, self.taken_over_at = self.takeovers + 1, now
        self.kept_since = {slot: self.kept_since.get(slot, now) for slot in keep}
        self.served_since = {slot: self.served_since.get(slot, now) for slot in serve}
        self.slots.assign(
            Assignment(keep=keep, serve=serve, drain=drain, takeover=self.takeovers or None)
        )
        self.slots.set_phase(self.slots.having(Phase.SERVING) - serve, Phase.CLOSING)

    @precondition(lambda self: self.loading_from is None and self.slots.needs_load())
    @rule()
    def begin_load(self):
        self.loading_from = self.tick()
        self.slots.begin_load()

    @precondition(lambda self: self.loading_from)
    @rule()
    def end_load(self):
        self.loaded_from, self.loading_from = self.loading_from, None
        self.slots.end_load()

    @precondition(lambda self: self.loading_from is None and not self.slots.needs_load())
    @rule()
    def unload(self):
        self.slots.unload()
        assert self.slots.having(Data.ABSENT) == set(range(SLOTS)) - self.kept_since.keys()

    @rule()
    def open(self):
        self.slots.set_phase(self.slots.openable(), Phase.SERVING)

    @rule()
    def release(self):
        slots = self.slots.to_release()
        self.slots.set_phase(slots, Phase.IDLE)
        self.slots.set_phase(slots & self.slots.assignment.drain, Phase.DRAINED)

    @invariant()
    def a_slot_opens_only_on_a_cache_that_has_it(self):
        for slot in self.slots.openable():
            assert self.kept_since[slot] < self.loaded_from
            assert min(self.taken_over_at, self.served_since[slot]) < self.loaded_from

    def teardown(self):
        """Left alone, it comes to serve just what it was assigned."""
        for _ in range(3):
            if self.loading_from:
                self.end_load()
            self.release()
            self.open()
            if self.slots.needs_load():
                self.begin_load()
        assert self.slots.having(Phase.SERVING) == self.slots.assignment.serve
        assert self.slots.having(Phase.DRAINED) == self.slots.assignment.drain


TestSlotsAgainstHistory = SlotsAgainstHistory.TestCase
