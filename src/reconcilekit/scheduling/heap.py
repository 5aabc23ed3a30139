"""A heap that members can leave from the middle."""

import heapq
from typing import Any, Generic, TypeVar

# A rank, a number that keeps equal ranks in order, and the member.
Slot = tuple[float, int, Any]


class Member:
    """Is in at most one heap at a time."""

    __slots__ = ("slot",)

    slot: Slot | None


M = TypeVar("M", bound=Member)


class Heap(Generic[M]):
    """Lowest rank first, then first come. A slot that its member has left is swept up later."""

    __slots__ = ("_pushes", "_slots", "size")

    def __init__(self) -> None:
        self._slots: list[Slot] = []
        self._pushes = 0
        self.size = 0

    def push(self, rank: float, member: M) -> None:
        self._pushes += 1
        self.size += 1
        member.slot = slot = (rank, self._pushes, member)
        heapq.heappush(self._slots, slot)

    def top(self) -> M:
        """The first member of a heap that is not empty."""
        slots = self._slots
        while (slot := slots[0]) is not slot[2].slot:
            heapq.heappop(slots)
        member: M = slot[2]
        return member

    def pop(self) -> M:
        """Takes the first member out of a heap that is not empty."""
        slots = self._slots
        while (slot := heapq.heappop(slots)) is not slot[2].slot:
            pass
        member: M = slot[2]
        member.slot = None
        self.size -= 1
        if len(slots) > 2 * self.size:
            self._sweep()
        return member

    def rerank(self, rank: float, member: M) -> None:
        slots = self._slots
        if member.slot is slots[0]:
            self._pushes += 1
            member.slot = slot = (rank, self._pushes, member)
            heapq.heapreplace(slots, slot)
        else:
            self.remove(member)
            self.push(rank, member)

    def remove(self, member: M) -> None:
        assert member.slot is not None
        member.slot = None
        self.size -= 1
        if not self.size:
            self._slots.clear()
        elif len(self._slots) > 2 * self.size:
            self._sweep()

    def members(self) -> list[M]:
        """Every member, in no order."""
        return [slot[2] for slot in self._slots if slot is slot[2].slot]

    def _sweep(self) -> None:
        self._slots = [slot for slot in self._slots if slot is slot[2].slot]
        heapq.heapify(self._slots)
