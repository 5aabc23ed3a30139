"""Tells when somebody keeps overwriting a field that we keep writing, and how long to hold off.

A round is our write of a field, and then somebody else's.
"""

import math
from collections.abc import Hashable, Mapping, Set

import attrs

Path = tuple[str | int, ...]

# A controller puts the same value back each time. A person tries new ones, and gets more rounds.
ROUNDS_FOR_A_FIGHT = 20
ROUNDS_WITH_NEW_VALUES = 200
# A side that takes longer to answer the other's write sets a pace that needs no damping.
QUICK_SECONDS = 2.0
FIRST_DELAY = 0.5
LONGEST_DELAY = 30.0
# With no round for so long, it is over. That outlasts both sides holding off for the longest.
PEACE_SECONDS = 90.0


@attrs.define
class Fight:
    """The rounds over one object. It is given the fields that each event changed, and the time."""

    fields: Mapping[Path, Hashable] = attrs.Factory(dict)
    """Those that were written and overwritten in every round, with the rival's last values."""
    written: Set[Path] = frozenset()
    """What we have changed since the last round."""
    last_round: float = -math.inf
    _rounds: int = 0
    _repeats: int = 0
    _last_write: float = -math.inf
    _we_were_quick: bool = True
    _is_quick: bool = False
    _delay: float = 0.0

    def is_on(self, now: float) -> bool:
        is_long = self._repeats >= ROUNDS_FOR_A_FIGHT or self._rounds >= ROUNDS_WITH_NEW_VALUES
        return is_long and now < self.last_round + PEACE_SECONDS

    def we_changed(self, fields: Set[Path], now: float) -> None:
        if not self.written:
            answer_by = self.last_round + self.delay(now) + QUICK_SECONDS
            self._we_were_quick = now < answer_by
        self.written, self._last_write = self.written | fields, now

    def was_edited(self, now: float) -> None:
        """An edit asked for our next write. Two controllers may take turns to carry out each."""
        if not self.is_on(now):
            self._rounds = self._repeats = 0

    def they_changed(self, values: Mapping[Path, Hashable], now: float) -> None:
        overwritten = {path: values[path] for path in values.keys() & self.written}
        if not overwritten:
            return
        again = {path: overwritten[path] for path in overwritten.keys() & self.fields.keys()}
        if again and now < self.last_round + PEACE_SECONDS:
            self._rounds += 1
            self._repeats += not again.items().isdisjoint(self.fields.items())
            self.fields = again
        else:
            self.fields, self._rounds, self._repeats, self._delay = overwritten, 1, 1, 0.0
        self.last_round, self.written = now, frozenset()
        self._is_quick = self._we_were_quick and now < self._last_write + QUICK_SECONDS
        if self._is_quick and self.is_on(now):
            self._delay = min(max(2 * self._delay, FIRST_DELAY), LONGEST_DELAY)

    def delay(self, now: float) -> float:
        """How long an event of the fight waits for its pass. It doubles with each round."""
        return self._delay if self._is_quick and self.is_on(now) else 0.0
