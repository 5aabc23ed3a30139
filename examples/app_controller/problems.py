"""The one error that this controller reports to its users."""

import reconcilekit as rk


class Problem(rk.TransientError):
    """Something that the object's author can act on.

    The message goes into the status, an Event and the log, so it must hold no secret. It should
    also be the same at each retry, or else each retry writes the status.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message[:2000])
        self.reason = reason


def over_limit(what: str, limit: int) -> Problem:
    return Problem(
        "LimitExceeded",
        f"{what} is over the limit of {limit:,}. Reduce it, or ask the administrator for more.",
    )
