"""Follows what was applied until it is ready."""

from typing import Self

import attrs

import reconcilekit as rk

from ..problems import Problem, Waiting
from ..render.manifests import Hook
from ..render.pipeline import Rendered
from ..resources import Identity, Item
from ..revisions import Run, State
from .jobs import expires, has_finished, state_of
from .plan import Step
from .target import Target


@attrs.define(kw_only=True)
class Rollout:
    """Lets the passes that only wait skip the render and the plan. Losing it costs one of each."""

    wanted: set[Identity]
    unready: list[Item]
    departing: set[Identity]
    """Wanted, but already being deleted. Each has to be applied again once it has gone."""
    expiring: set[Identity]
    is_chart: bool
    hooks: list[Hook] = attrs.field(repr=False)
    has_read_secrets: bool
    must_apply_again: bool = False

    @classmethod
    def of(cls, steps: list[Step], rendered: Rendered) -> Self:
        applied = [(step.item, step.live) for step in steps if step.live]
        return cls(
            wanted={step.item.identity for step in steps},
            unready=[item for item, live in applied if not rk.readiness(live)],
            departing={
                item.identity for item, live in applied if live["metadata"].get("deletionTimestamp")
            },
            expiring={step.item.identity for step in steps if expires(step.manifest)},
            is_chart=rendered.is_chart,
            hooks=rendered.hooks,
            has_read_secrets=rendered.has_read_secrets,
        )

    async def wait_until_ready(self, jobs: dict[str, Run], target: Target) -> None:
        """Raises Waiting unless all is ready. Notes in `jobs` how each Job has ended."""
        for item in list(self.unready):
            live, run = await target.read(item), jobs.get(str(item))
            if run and live:
                run.state = state_of(item, live)
            if run and has_finished(run, may_expire=not live and item.identity in self.expiring):
                run.state = State.SUCCEEDED
                self.unready.remove(item)
            elif live is None:
                self.must_apply_again |= item.identity in self.departing
                if run and run.state == State.FAILED:
                    raise _failure_of(item)
            elif found := rk.readiness(live):
                self.unready.remove(item)
            elif found.state == "failed":
                raise _failure_of(item)
        if self.unready:
            raise Waiting(f"{self.unready[0]} to be ready")


def _failure_of(item: Item) -> Waiting:
    # The object's own message is not repeated: it could quote a Secret.
    message = (
        f"{item} has failed. See why with `kubectl describe`, and correct it. "
        "A Job or Pod runs again at the next sync once it is deleted."
    )
    return Waiting(f"{item} to be ready", Problem("RolloutFailed", message))
