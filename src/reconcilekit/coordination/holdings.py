"""The slots of one incarnation, on their way through claim, drain and release."""

from collections.abc import Callable

import msgspec

from reconcilekit.coordination.assignment import Marks
from reconcilekit.coordination.formats import NOBODY, Table, can_store


class Holdings:
    """A slot that has begun to drain is always released, even if it is wanted here again."""

    def __init__(self, incarnation: str) -> None:
        self.wanted: frozenset[int] = frozenset()
        self.serving: frozenset[int] = frozenset()
        self.draining: frozenset[int] = frozenset()
        self._releasing: frozenset[int] = frozenset()
        self._marks: Marks | None = {}
        self._incarnation = incarnation
        self._table: Table | None = None
        self._successors: dict[str, set[int]] = {}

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
            self._marks = {}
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
        """Their table has gone, so they are drained, and there is nowhere to release them."""
        self.draining |= self.serving
        self.serving = self.wanted = self._releasing = frozenset()
        self._table, self._successors = None, {}

    def drained(self, slots: frozenset[int], marks: Marks | None) -> None:
        self._releasing |= slots & self.draining
        self.draining -= slots
        is_marked = marks is not None and self._marks is not None
        self._marks = _highest(self._marks or {}, marks or {}) if is_marked else None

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
        marks = _highest(table.marks, self._marks or {})
        is_marked = self._marks is not None and can_store(marks)
        return msgspec.structs.replace(
            table,
            holders=tuple(holders),
            takeovers=table.takeovers + (not is_marked),
            marks=marks if is_marked else {},
            longest_duration=max(table.longest_duration, duration),
        )

    def _ours(self, column: tuple[str, ...]) -> frozenset[int]:
        return frozenset(slot for slot, name in enumerate(column) if name == self._incarnation)


def _highest(one: Marks, other: Marks) -> dict[str, int]:
    return {watch: max(one.get(watch, 0), other.get(watch, 0)) for watch in {*one, *other}}
