"""How a pass can end."""

from typing import TypeAlias

import attrs

from reconcilekit.scheduling.checks import checked, not_negative, positive


@attrs.frozen(kw_only=True)
class Requeue:
    """Not finished. The next pass, `after` seconds from now, keeps this one's lane and place."""

    after: float = checked(not_negative, 0.0)


@attrs.frozen(kw_only=True)
class Poll:
    """Settled. Look again in the background lane, `after` seconds from now plus up to a tenth."""

    after: float = checked(positive)


class TerminalError(Exception):
    """Retrying cannot help: wait until the object, or something it owns or watches, changes."""


class TransientError(Exception):
    """An expected failure whose message says it all: retried, and logged without a traceback."""


Result: TypeAlias = Requeue | Poll
"""What a pass may return, besides `None` for settled."""
Outcome: TypeAlias = Result | Exception | None
"""How one object's pass ended: what it returned, or the exception that it raised."""
