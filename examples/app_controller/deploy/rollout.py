"""Follows what was applied until it is ready."""

import time
from typing import Self

import attrs

from ..resources import Item, Status
from .plan import Step
from .prune import prune
from .readiness import is_ready
from .target import Target


@attrs.define
class Rollout:
    """Lets the passes that only wait skip the fetch and the render. Losing it costs one of each."""

    inputs: object
    wanted: set[tuple[str, ...]]
    unready: list[Item]
    began: float = attrs.Factory(time.monotonic)

    @classmethod
    def of(cls, steps: list[Step], inputs: object) -> Self:
        unready = [
            step.item for step in steps if not (step.live and is_ready(step.item, step.live))
        ]
        return cls(inputs, {step.item.identity for step in steps}, unready)

    @property
    def age(self) -> float:
        return time.monotonic() - self.began

    async def advance(self, status: Status, target: Target) -> str | None:
        """Prunes, and returns what there is still to wait for."""
        leaving = await prune(status, target, keep=self.wanted)
        while self.unready:
            item = self.unready[0]
            if not ((live := await target.read(item)) and is_ready(item, live)):
                return f"{item} to be ready"
            del self.unready[0]
        return f"{leaving} to be deleted" if leaving else None
