"""The slots in which passes may start now, and the passes that are running in each."""

import math
import time
from collections.abc import Callable

import anyio
import msgspec

from reconcilekit.api.errors import LeaseLost
from reconcilekit.cache.entry import Entry
from reconcilekit.runtime.passes.partition import Partition
from reconcilekit.scheduling.signal import Signal


class Hold(msgspec.Struct, eq=False):
    """One pass's hold on its slot. The slot is not handed over until the pass has ended."""

    territory: "Territory"
    slot: int
    subject: object
    scope: anyio.CancelScope
    is_measured: bool
    began: float
    is_revoked: bool = False

    def guard(self) -> None:
        """Asks the clock too: after a freeze, a write can get here before the timer's turn."""
        if self.is_revoked or not self.territory.is_valid():
            raise LeaseLost("This replica has lost its Lease, so the write was not sent.")


class Territory:
    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self.served: set[int] = set()
        self.holds: set[Hold] = set()
        self.changed = Signal()
        self.is_valid: Callable[[], bool] = lambda: True
        """Whether the Lease, if there is one, is sure to be ours at this moment."""
        self.on_lapse: Callable[[], None] = lambda: None
        """Stops serving all slots, so that what is dropped now is enqueued when they are back."""
        self._worker_seconds: dict[int, float] = {}
        self._read_at = -math.inf

    def serves(self, entry: Entry) -> bool:
        return self.partition.slot_of(entry) in self.served

    def serves_batch(self, batch: str) -> bool:
        return self.partition.slot_of_batch(batch) in self.served

    def may_start(self, slot: int) -> bool:
        if slot not in self.served:
            return False
        if not self.is_valid():
            self.on_lapse()
        return slot in self.served

    def hold(
        self, slot: int, subject: object, scope: anyio.CancelScope, *, is_measured: bool
    ) -> Hold:
        """Follow it with `release`, however the pass ends."""
        is_measured = is_measured and self.partition.is_sharded
        self.holds.add(hold := Hold(self, slot, subject, scope, is_measured, time.monotonic()))
        return hold

    def release(self, hold: Hold) -> None:
        self.holds.remove(hold)
        if hold.is_measured:
            self._charge(hold, time.monotonic())
        if hold.slot not in self.served:
            self.changed.fire()

    def revoke(self) -> None:
        """Cancels all passes, and refuses their writes from now on."""
        for hold in self.holds:
            hold.is_revoked = True
            hold.scope.cancel()

    async def drain(self) -> None:
        self.served.clear()
        await self.changed.until(lambda: not self.holds)

    async def vacate(self) -> None:
        """Cancels all passes, and waits while they save their statuses."""
        for hold in self.holds:
            hold.scope.cancel()
        await self.drain()

    def take_worker_seconds(self) -> dict[int, float]:
        """What each slot has used since the last call, passes still running included."""
        now = time.monotonic()
        for hold in self.holds:
            if hold.is_measured:
                self._charge(hold, now)
        used, self._worker_seconds, self._read_at = self._worker_seconds, {}, now
        return used

    def _charge(self, hold: Hold, now: float) -> None:
        seconds = now - max(hold.began, self._read_at)
        self._worker_seconds[hold.slot] = self._worker_seconds.get(hold.slot, 0.0) + seconds
