"""The one error that this controller reports to its users."""

import reconcilekit as rk


class Problem(rk.TransientError):
    """Something that the object's author can act on.

    The message goes into the status, an Event and the log, so it must hold no secret. It should
    also be the same at each retry, or else each retry writes the status.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(shorten(message, 2000))
        self.reason = reason


class Waiting(Exception):
    """Ends a pass that cannot go on yet. The next one comes soon, and no worker is held."""

    def __init__(self, what: str, problem: Problem | None = None) -> None:
        super().__init__(what)
        self.what = what
        self.problem = problem
        """Why waiting alone will hardly do."""


def shorten(message: str, size: int) -> str:
    """To so many bytes, from the middle: an error starts with its place, and ends in its cause."""
    data, half = message.encode(errors="replace"), size // 2 - 4
    if len(data) > size:
        data = data[:half] + b" [...] " + data[-half:]
    return data.decode(errors="ignore")


def over_limit(what: str, limit: int) -> Problem:
    return Problem(
        "LimitExceeded",
        f"{what} is over the limit of {limit:,}. Reduce it, or ask the administrator for more.",
    )
