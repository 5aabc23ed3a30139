"""The state of each slot on this replica. It does no I/O: a `Handover` tells it what happened."""

import enum
from collections.abc import Hashable, Iterable

import attrs

from reconcilekit.coordination.participant import Assignment


class Data(enum.Enum):
    """How far a slot's objects have got into the cache."""

    ABSENT = enum.auto()
    LOADING = enum.auto()
    LOADED = enum.auto()
    REFRESHING = enum.auto()
    """It is ours to serve after a takeover, and the cache is catching up with the present."""
    FRESH = enum.auto()
    UNLOADING = enum.auto()
    """No longer wanted, and stored until the cache is next pruned."""


class Phase(enum.Enum):
    """How far a slot has got towards having passes, or away from it."""

    IDLE = enum.auto()
    OPENING = enum.auto()
    """It waits until the cache has the writes of its last holder."""
    SERVING = enum.auto()
    CLOSING = enum.auto()
    """No pass starts. Its last ones have to end, and `released` has to be called."""
    DRAINED = enum.auto()
    """The group has been told that it can be handed over."""


@attrs.define
class SlotState:
    """One slot. Its data can come and go while a pass that cannot be cancelled holds it closing."""

    data: Data = Data.ABSENT
    phase: Phase = Phase.IDLE
    has_caught_up: bool = False
    """It was served, so our cache has seen all that its earlier holders wrote."""


class SlotStates:
    """A state machine for all slots. A gained one is loaded and opened, and a lost one closed."""

    def __init__(self, slots: int) -> None:
        self.assignment = Assignment()
        self.states = [SlotState() for _ in range(slots)]
        # The takeover that the cache last caught up after, and the one of the load under way.
        self._refreshed_after: Hashable = None
        self._refreshing_after: Hashable = None

    def having(self, *wanted: Data | Phase) -> set[int]:
        return {
            slot
            for slot, one in enumerate(self.states)
            if one.data in wanted or one.phase in wanted
        }

    def assign(self, assignment: Assignment) -> None:
        """A slot counts as lost as soon as any assignment omits it, even if a later one has it."""
        is_reborn = assignment.incarnation != self.assignment.incarnation
        self.assignment = assignment
        for slot, state in enumerate(self.states):
            is_served, is_drained = slot in assignment.serve, slot in assignment.drain
            if slot not in assignment.keep and state.data is not Data.ABSENT:
                state.data = Data.UNLOADING
            elif is_reborn or not is_served:
                no_longer_fresh = {Data.REFRESHING: Data.LOADING, Data.FRESH: Data.LOADED}
                state.data = no_longer_fresh.get(state.data, state.data)
            if state.phase is Phase.OPENING and not is_served:
                state.phase = Phase.IDLE
            if state.phase is Phase.DRAINED and not is_drained:
                state.phase = Phase.IDLE
            state.has_caught_up &= is_served or is_drained

    def set_phase(self, slots: Iterable[int], phase: Phase) -> None:
        for slot in slots:
            self.states[slot].phase = phase
            self.states[slot].has_caught_up |= phase is Phase.SERVING

    @property
    def is_stale(self) -> bool:
        """Whether a holder has gone without saying what it wrote, since the last refresh."""
        return self.assignment.takeover not in (None, self._refreshed_after)

    def unloaded(self) -> frozenset[int]:
        return self.assignment.keep - self.having(Data.LOADED, Data.FRESH)

    def needs_load(self) -> bool:
        waiting = self.assignment.keep - self.having(Phase.SERVING)
        return bool(self.unloaded() or (self.is_stale and waiting))

    def begin_load(self) -> None:
        assignment, is_stale = self.assignment, self.is_stale
        self._refreshing_after = assignment.takeover if is_stale else self._refreshed_after
        for slot in assignment.keep:
            state = self.states[slot]
            if is_stale and slot in assignment.serve and state.data is not Data.FRESH:
                state.data = Data.REFRESHING
            elif state.data in (Data.ABSENT, Data.UNLOADING):
                state.data = Data.LOADING

    def end_load(self) -> None:
        self._refreshed_after = self._refreshing_after
        self._move({Data.LOADING: Data.LOADED, Data.REFRESHING: Data.FRESH})

    def unload(self) -> None:
        self._move({Data.UNLOADING: Data.ABSENT})

    def openable(self) -> set[int]:
        # While a takeover awaits its refresh, only the slots that are fresh already may open.
        ready = self.having(Data.FRESH) if self.is_stale else self.having(Data.FRESH, Data.LOADED)
        return ready & self.assignment.serve & self.having(Phase.IDLE, Phase.OPENING)

    def to_release(self) -> set[int]:
        """Those that are closed or to be handed over. Passes may still run in them."""
        return self.having(Phase.CLOSING) | (self.assignment.drain - self.having(Phase.DRAINED))

    def _move(self, steps: dict[Data, Data]) -> None:
        for state in self.states:
            state.data = steps.get(state.data, state.data)
