"""A heap that members can leave from the middle."""

import heapq
from typing import Any, Generic, TypeVar


class Member:
    """Is in at most one heap at a time."""

    __slots__ = ("slot",)

    slot: list[Any] | None


M = TypeVar("M", bound=Member)


class Heap(Generic[M]):
    """Lowest rank first, then first come. A member that leaves is blanked, and swept up later."""

    __slots__ = ("_pushes", "_slots", "size")

    def __init__(self) -> None:
        self._slots: list[list[Any]] = []
        self._pushes = 0
        self.size = 0

    def push(self, rank: float, member: M) -> None:
        self._pushes += 1
        self.size += 1
        member.slot = slot = [rank, self._pushes, member]
        heapq.heappush(self._slots, slot)

    def top(self) -> M:
        """The first member of a heap that is not empty."""
        slots = self._slots
        while slots[0][2] is None:
            heapq.heappop(slots)
        member: M = slots[0][2]
        return member

    def rerank(self, rank: float, member: M) -> None:
        slots = self._slots
        if member.slot is slots[0]:
            self._pushes += 1
            member.slot = slot = [rank, self._pushes, member]
            heapq.heapreplace(slots, slot)
        else:
            self.remove(member)
            self.push(rank, member)

    def remove(self, member: M) -> None:
        slot, slots = member.slot, self._slots
        assert slot is not None
        member.slot = None
        self.size -= 1
        if slot is slots[0]:
            heapq.heappop(slots)
        else:
            slot[2] = None
        if len(slots) > 2 * self.size + 8:
            slots[:] = [slot for slot in slots if slot[2] is not None]
            heapq.heapify(slots)

    def members(self) -> list[M]:
        """Every member, in no order."""
        return [slot[2] for slot in self._slots if slot[2] is not None]
