"""How long a replica may act on the strength of its last renewal."""

import math
from collections.abc import Callable

from reconcilekit.coordination.assignment import Timings
from reconcilekit.coordination.view import View


class Tenure:
    def __init__(self, timings: Timings, view: View, clock: Callable[[], float]) -> None:
        self.until = -math.inf
        self.renew_at = -math.inf
        self._timings = timings
        self._view = view
        self._clock = clock

    @property
    def is_valid(self) -> bool:
        return self._clock() < self.until

    def renewed(self, *, sent_at: float) -> None:
        """Also after a lapse: that the swap worked proves that nobody has fenced us."""
        if self.until > -math.inf and not self.is_valid:
            self._view.restart_expiries()
        # From the send, so that a slow reply cannot extend the term.
        self.until = sent_at + self._timings.valid_for
        self.renew_at = sent_at + self._timings.renew_every
