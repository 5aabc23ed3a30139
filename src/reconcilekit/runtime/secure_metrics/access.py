"""Asks the API server whose a bearer token is, and whether that user may get `/metrics`."""

import collections
import hashlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import anyio
import msgspec

from reconcilekit.api.connection import Connection
from reconcilekit.api.errors import ApiError, Forbidden
from reconcilekit.telemetry.logs import get_logger

ALLOWED_SECONDS = 60.0
REFUSED_SECONDS = 10.0
MOST_REMEMBERED = 1024
_NEW_TOKENS_PER_SECOND = 10
_REVIEWS_AT_ONCE = 4
_REVIEW_SECONDS = 5.0


class Verdict(NamedTuple):
    """An HTTP status, and what to tell a caller who is refused."""

    status: int
    text: str = ""


ALLOWED = Verdict(200)
UNKNOWN = Verdict(401, "Send a bearer token that the cluster accepts, such as a ServiceAccount's.")
_TOO_MANY = Verdict(429, "Too many new tokens wait to be checked. Try again in a second.")
_UNCHECKED = Verdict(503, "The token could not be checked. The operator's log says why.")


class Remembered:
    """Verdicts that expire. When it is full, the oldest goes."""

    def __init__(self, seconds: float, clock: Callable[[], float]) -> None:
        self._seconds, self._clock = seconds, clock
        self._verdicts: dict[bytes, tuple[Verdict, float]] = {}

    def __contains__(self, digest: bytes) -> bool:
        """Also if its verdict has expired."""
        return digest in self._verdicts

    def forget(self, digest: bytes) -> None:
        self._verdicts.pop(digest, None)

    def get(self, digest: bytes) -> Verdict | None:
        verdict, until = self._verdicts.get(digest, (None, 0.0))
        return verdict if self._clock() < until else None

    def put(self, digest: bytes, verdict: Verdict) -> None:
        self.forget(digest)
        self._verdicts[digest] = verdict, self._clock() + self._seconds
        if len(self._verdicts) > MOST_REMEMBERED:
            del self._verdicts[next(iter(self._verdicts))]


class Access:
    """controller-runtime's WithAuthenticationAndAuthorization. It keeps no token, only digests."""

    def __init__(self, connection: Connection, clock: Callable[[], float] = time.monotonic) -> None:
        self._connection, self._clock = connection, clock
        # Apart, so that many bad tokens cannot push a good one out.
        self._allowed = Remembered(ALLOWED_SECONDS, clock)
        self._refused = Remembered(REFUSED_SECONDS, clock)
        self._turns = anyio.Semaphore(_REVIEWS_AT_ONCE)
        self._admitted_at = collections.deque[float](maxlen=_NEW_TOKENS_PER_SECOND)
        self._problem: type[ApiError] | None = None

    async def verdict_on(self, authorization: str) -> Verdict:
        """`authorization` is the header of that name."""
        scheme, _, token = authorization.partition(" ")
        if not (scheme.lower() == "bearer" and (token := token.strip()) and token.isascii()):
            return UNKNOWN
        digest = hashlib.sha256(token.encode()).digest()
        if verdict := self._remembered(digest):
            return verdict
        # A scraper that was allowed last time must not compete with made-up tokens.
        if digest not in self._allowed and not self._admit_new_token():
            return _TOO_MANY
        async with self._turns:
            return self._remembered(digest) or await self._review_and_remember(token, digest)

    def _admit_new_token(self) -> bool:
        """Anybody can send tokens, and each costs the API server a review."""
        now, times = self._clock(), self._admitted_at
        if len(times) == times.maxlen and now - times[0] < 1:
            return False
        times.append(now)
        return True

    def _remembered(self, digest: bytes) -> Verdict | None:
        return self._allowed.get(digest) or self._refused.get(digest)

    async def _review_and_remember(self, token: str, digest: bytes) -> Verdict:
        try:
            verdict = await self._review(token)
        except ApiError as error:
            self._log_once(error, token)
            return _UNCHECKED
        self._problem = None
        self._allowed.forget(digest)
        (self._allowed if verdict is ALLOWED else self._refused).put(digest, verdict)
        return verdict

    async def _review(self, token: str) -> Verdict:
        found = await self._ask("authentication.k8s.io/v1/tokenreviews", {"token": token})
        if not found.get("authenticated"):
            return UNKNOWN
        user = dict(found["user"])
        name = user.pop("username", "")
        question = user | {
            "user": name,
            "nonResourceAttributes": {"path": "/metrics", "verb": "get"},
        }
        answer = await self._ask("authorization.k8s.io/v1/subjectaccessreviews", question)
        if answer.get("allowed"):
            return ALLOWED
        return Verdict(
            403, f"{name} may not get /metrics. Bind it to the operator's metrics-reader role."
        )

    async def _ask(self, path: str, spec: dict[str, Any]) -> Any:
        body = msgspec.json.encode({"spec": spec})
        reply = await self._connection.request(
            "POST", f"/apis/{path}", body=body, timeout=_REVIEW_SECONDS
        )
        return msgspec.json.decode(reply).get("status", {})

    def _log_once(self, error: ApiError, token: str) -> None:
        if type(error) is not self._problem:
            self._problem = type(error)
            problem = str(error).replace(token, "(hidden)")
            hint = "Apply what `reconcilekit manifests --metrics-address` prints, for its RBAC."
            more = {"hint": hint} if isinstance(error, Forbidden) else {}
            get_logger().error("cannot check who asks for /metrics", error=problem, **more)
