"""Remembers which objects depend on what in the fleet, so that a change there wakes them."""

from collections.abc import Set

from reconcilekit.model.selector import Selector
from reconcilekit.runtime.passes.deps import Request

Target = str | Selector
"""The name of a member that a pass used, or a selector that it listed the members by."""


class Dependents:
    """Those of one controller. A subject is an object, or a batch."""

    def __init__(self) -> None:
        self.by_target: dict[Target, set[Request]] = {}
        self._targets: dict[Request, set[Target]] = {}
        self._slots: dict[Request, int] = {}

    def add(self, subject: Request, slot: int, target: Target) -> None:
        self._slots[subject] = slot
        self._targets.setdefault(subject, set()).add(target)
        self.by_target.setdefault(target, set()).add(subject)

    def of(self, target: Target, slots: set[int] | None) -> list[Request]:
        subjects = self.by_target.get(target, ())
        return [one for one in subjects if slots is None or self._slots[one] in slots]

    def keep_only(self, subject: Request, kept: Set[Target]) -> None:
        targets = self._targets.get(subject)
        if targets is None:
            return
        for target in targets - kept:
            self.by_target[target].remove(subject)
            if not self.by_target[target]:
                del self.by_target[target]
        targets.intersection_update(kept)
        if not targets:
            del self._targets[subject], self._slots[subject]

    def drop(self, subject: Request) -> None:
        self.keep_only(subject, frozenset())

    def drop_slots(self, slots: set[int]) -> None:
        for subject in [one for one, slot in self._slots.items() if slot in slots]:
            self.drop(subject)
