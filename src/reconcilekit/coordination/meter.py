"""Smooths the worker time of each slot into the load that a heartbeat reports."""

import math
from collections.abc import Collection, Mapping


class LoadAverage:
    """Averages over about `window` seconds, and is silent on a slot until it has seen enough."""

    def __init__(self, window: float) -> None:
        self._window = window
        # Worker seconds and elapsed seconds, both decayed.
        self._seen: dict[int, tuple[float, float]] = {}

    def add(self, served: Collection[int], used: Mapping[int, float], elapsed: float) -> None:
        decay = math.exp(-elapsed / self._window)
        self._seen = {
            slot: (busy * decay + used.get(slot, 0.0), watched * decay + elapsed)
            for slot in served
            for busy, watched in [self._seen.get(slot, (0.0, 0.0))]
        }

    def loads(self) -> dict[int, float]:
        """The average number of workers busy on each slot."""
        return {
            slot: round(busy / watched, 4)
            for slot, (busy, watched) in self._seen.items()
            if watched >= self._window / 4
        }
