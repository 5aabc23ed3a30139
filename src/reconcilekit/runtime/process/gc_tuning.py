"""Keeps Python's garbage collector from walking a large cache again and again."""

import gc
import time
from collections.abc import Callable

import attrs

SLOW_SECONDS = 0.02
THAW_SECONDS = 3600.0
_FULL = 2


@attrs.define
class GcFreezer:
    """A `gc` callback. What survives a slow full collection is left out of the later ones.

    A frozen object is still freed with its last reference, but not as part of a cycle. So in a
    process that goes on freezing, one collection an hour looks at everything.
    """

    clock: Callable[[], float] = time.monotonic
    cpu_clock: Callable[[], float] = time.thread_time
    _began: float = attrs.field(default=0.0, init=False)
    _frozen_since: float | None = attrs.field(default=None, init=False)

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] != _FULL:
            return
        if phase == "start":
            self._began = self.cpu_clock()
        elif self.cpu_clock() - self._began >= SLOW_SECONDS:
            self._freeze_or_thaw(self.clock())

    def _freeze_or_thaw(self, now: float) -> None:
        if self._frozen_since is None:
            self._frozen_since = now
        if now - self._frozen_since < THAW_SECONDS:
            gc.freeze()
        else:
            gc.unfreeze()
            self._frozen_since = None


def shorten_collections() -> None:
    """Changes the whole process, so it is not for a Manager that is embedded in another program."""
    gc.freeze()  # Modules and classes, mostly.
    gc.callbacks.append(GcFreezer())
