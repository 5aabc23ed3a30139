"""What a request can fail with."""


class ApiError(Exception):
    """The API server refused a request, or could not be asked.

    `status` is the HTTP status, and `reason` and `causes` are the server's codes for what went
    wrong, and `fields` the paths of the fields that it blames. `retry_after` is how many seconds it
    asked us to wait, if it did.
    """

    status: int = 0

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        reason: str | None = None,
        retry_after: float | None = None,
        causes: tuple[str, ...] = (),
        fields: tuple[str, ...] = (),
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = type(self).status if status is None else status
        self.reason = type(self).__name__ if reason is None else reason
        self.retry_after = retry_after
        self.causes = causes
        self.fields = fields


class Unreachable(ApiError):
    """No answer came. A write that fails this way may still have landed."""


class ClusterUnavailable(Unreachable):
    """A member of the fleet cannot be used now. The object is woken when that changes.

    `reason` is `Connecting`, `Down`, `Refused` (its Secret is broken or unsafe) or `NotInFleet`.
    """


class LeaseLost(ApiError):
    """The write was not sent, because another replica may own the object by now."""


class Throttled(ApiError):
    """The server asked us to wait. The connection logs these, in summaries."""


class Overloaded(Throttled):
    """Priority and fairness, or a gateway, refused a request whatever it was about."""


class Unauthorized(ApiError):
    """The server does not accept the credentials."""

    status = 401


class Forbidden(ApiError):
    """A permission is missing, or a policy refuses the request."""

    status = 403


class NotFound(ApiError):
    """There is no such object."""

    status = 404


class KindNotServed(NotFound):
    """The cluster has no such kind."""


class Conflict(ApiError):
    """The object changed since it was read, or another field manager owns the field."""

    status = 409


class AlreadyExists(Conflict):
    """The name is taken."""


class Gone(ApiError):
    """The server no longer has the history that a watch or a list's next page needs."""

    status = 410


class Invalid(ApiError):
    """The object or patch does not pass validation."""

    status = 422
