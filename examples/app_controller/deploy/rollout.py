"""Follows what was applied until it is ready."""

import time
from typing import NamedTuple, Self

import attrs

import reconcilekit as rk

from ..problems import Problem
from ..resources import Identity, Item, Status
from .plan import Step
from .prune import prune
from .target import Target


class Wait(NamedTuple):
    what: str
    problem: Problem | None = None
    """Why waiting alone will hardly do."""


@attrs.define
class Rollout:
    """Lets the passes that only wait skip the fetch and the render. Losing it costs one of each."""

    inputs: object
    wanted: set[Identity]
    unready: list[Item]
    departing: set[Identity]
    """Wanted, but already being deleted. Each has to be applied again once it has gone."""
    must_apply_again: bool = False
    began: float = attrs.Factory(time.monotonic)

    @classmethod
    def of(cls, steps: list[Step], inputs: object) -> Self:
        applied = [(step.item, step.live) for step in steps if step.live]
        return cls(
            inputs,
            wanted={step.item.identity for step in steps},
            unready=[item for item, live in applied if not rk.readiness(live)],
            departing={
                item.identity for item, live in applied if live["metadata"].get("deletionTimestamp")
            },
        )

    @property
    def age(self) -> float:
        return time.monotonic() - self.began

    def is_current(self, inputs: object, *, period: float) -> bool:
        return inputs == self.inputs and self.age < period and not self.must_apply_again

    async def advance(self, status: Status, target: Target) -> Wait | None:
        """Prunes, and returns what there is still to wait for."""
        leaving = await prune(status, target, keep=self.wanted)
        for item in list(self.unready):
            live = await target.read(item)
            if live is None:
                self.must_apply_again |= item.identity in self.departing
            elif found := rk.readiness(live):
                self.unready.remove(item)
            elif found.state == "failed":
                return Wait(f"{item} to be ready", _failure_of(item))
        if self.unready:
            return Wait(f"{self.unready[0]} to be ready")
        return Wait(f"{leaving} to be deleted") if leaving else None


def _failure_of(item: Item) -> Problem:
    # The object's own message is not repeated: it could quote a Secret.
    return Problem(
        "RolloutFailed",
        f"{item} has failed. See why with `kubectl describe`, and correct it. "
        "A Job or Pod runs again at the next sync once it is deleted.",
    )
