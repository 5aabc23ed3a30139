"""What a pass that has to wait leaves for the next one. It is only in memory."""

import time

import attrs

import reconcilekit as rk

from .deploy.rollout import Rollout


@attrs.define
class Wait:
    rollout: Rollout | None = None
    _inputs: object = None
    _began: float = 0.0
    _what: str = ""
    _since: float = 0.0

    def drop_if_outdated(self, inputs: object, *, period: float) -> None:
        """A wait must hold up neither a change nor the next sync."""
        if inputs != self._inputs:
            self._what = ""
        is_spent = self.rollout and self.rollout.must_apply_again
        if inputs != self._inputs or time.monotonic() - self._began >= period or is_spent:
            self.rollout, self._inputs, self._began = None, inputs, time.monotonic()

    def seconds_on(self, what: str) -> float:
        """How long it has been about this one thing."""
        if what != self._what:
            self._what, self._since = what, time.monotonic()
        return time.monotonic() - self._since

    def look_again(self, what: str, *, at_most: float = 30) -> rk.Requeue:
        """Soon at first, and less often the longer it takes. No worker is held meanwhile."""
        return rk.Requeue(after=min(max(self.seconds_on(what) / 4, 0.25), at_most, 30))
