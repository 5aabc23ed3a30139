"""HTTP to one API server: deadlines, credentials, and which requests may be sent again."""

import asyncio
import collections
import copy
import functools
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from typing import Any, ClassVar, Protocol, Self, TypeVar
from urllib.parse import urlencode

import aiohttp
import anyio
import attrs
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from reconcilekit.api.config import ClientConfig, proxy_for
from reconcilekit.api.connector import Connector
from reconcilekit.api.credentials import Identity, credentials_for
from reconcilekit.api.errors import ApiError, Overloaded, Throttled, Unauthorized, Unreachable
from reconcilekit.api.flow_control import FlowControl, is_in_a_pass, is_worth_a_retry
from reconcilekit.api.responses import LEASES_PATH, WarningLogger, error_for
from reconcilekit.api.watch_cost import Starts
from reconcilekit.concurrency import scope_class
from reconcilekit.model.errors import SetupError
from reconcilekit.model.nesting import within_depth

T = TypeVar("T")
Guard = Callable[[], None]

JSON = "application/json"
ANY_TEXT = "*/*"
"""As `accept`, for a reply that is not JSON."""

_MAX_RETRIES = 10
# Shorter than the idle timeouts of the API server and of common load balancers.
_IDLE_SECONDS = 30.0
# Each warning is a header, and the server sends up to 4,096 characters of them.
_MOST_HEADERS = 1024
_LONGEST_HEADER = 32 * 1024
TRANSPORT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
# All the writes of a controller have the same query.
_query = functools.lru_cache(maxsize=32)(urlencode)


class _Dropped(Unreachable):
    """The connection broke after the request may have been sent."""


class ReplyTooLong(Exception):
    """A reply passed the `most_bytes` of its request, and the rest was not read."""


class RequestSpan(Protocol):
    """Follows one request through its attempts."""

    def sending(self) -> Mapping[str, str]:
        """The headers that carry its trace to the server."""

    def answered(self, status: int) -> None: ...


RequestTracer = Callable[[str, str, str], AbstractContextManager[RequestSpan | None]]
"""Is given a request's server, method and path, and surrounds it."""


class _GuardedBody(aiohttp.Payload):
    """A request body that calls its guard at the moment that it is written to the socket.

    An earlier check could be out of date, since getting a connection can take seconds. Only
    `write` gives out the bytes, so no version of aiohttp can send them unchecked.
    """

    def __init__(self, body: bytes, guard: Guard) -> None:
        super().__init__(body, content_type=JSON)
        self.refusal: Exception | None = None
        self._body, self._guard = body, guard

    @property
    def size(self) -> int:
        return len(self._body)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        raise TypeError("A guarded body can only be written.")

    async def write(self, writer: AbstractStreamWriter) -> None:
        try:
            self._guard()
        except Exception as error:
            self.refusal = error  # aiohttp reports it as a broken connection.
            raise
        await writer.write(self._body)


@attrs.define(repr=False, eq=False)
class _Call:
    """The parts of one request, which may be sent more than once."""

    method: str
    path: str
    params: Mapping[str, str] | None
    accept: str | None
    body: bytes | None = None
    content_type: str | None = None
    guard: Guard | None = None
    warnings: list[str] | None = None
    most_bytes: int | None = None
    is_watch: bool = False
    span: RequestSpan | None = None


class Connection:
    """Sends requests to one cluster as one user. Every failure is an `ApiError`."""

    tracer: ClassVar[RequestTracer | None] = None
    """One for the whole process, as OpenTelemetry's provider is."""

    def __init__(self, config: ClientConfig, timeout: float, max_reply_bytes: int | None) -> None:
        """Makes the connection pool, which stays empty until the first request."""
        if not timeout > 0:
            raise SetupError(f"timeout must be a positive number of seconds, not {timeout}.")
        if max_reply_bytes is not None and not max_reply_bytes > 0:
            raise SetupError(f"max_reply_bytes must be positive or None, not {max_reply_bytes}.")
        cluster = config.cluster
        self.server = cluster.server.rstrip("/")
        self.replies: collections.Counter[tuple[str, str]] = collections.Counter()
        """How many responses have come, by HTTP status and method."""
        self.flow_control = FlowControl(URL(self.server).host_port_subcomponent or "")
        self._starts = Starts()
        self._timeout = timeout
        self._max_reply_bytes = max_reply_bytes
        self.impersonated_user = ""
        self._warning_logger = WarningLogger()
        url = URL(self.server)
        self._scheme, self._authority = url.scheme, url.raw_authority
        self._prefix = url.raw_path.rstrip("/")
        self._credentials = credentials_for(config)
        self._proxy = proxy_for(cluster, os.environ)
        self._server_name = cluster.tls_server_name if url.scheme == "https" else ""
        self._encoding = "identity" if cluster.disable_compression else "gzip"
        self._session = aiohttp.ClientSession(
            # With a limit, watches and slow writes would make other requests wait.
            connector=Connector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            max_headers=_MOST_HEADERS,
            max_field_size=_LONGEST_HEADER,
            timeout=aiohttp.ClientTimeout(),
        )

    async def aclose(self) -> None:
        self.flow_control.close()
        with anyio.CancelScope(shield=True):
            await self._session.close()

    def acting_as(self, user: str) -> Self:
        """The same pool and credentials, impersonating `user`."""
        # The server takes a blank name for no impersonation at all.
        if not (isinstance(user, str) and user.strip() and user.isprintable()):
            raise SetupError(
                f"Cannot impersonate {user!r}. Give a user name such as "
                "'system:serviceaccount:NAMESPACE:NAME'."
            )
        view = copy.copy(self)
        view.impersonated_user = user
        return view

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, str] | None = None,
        body: bytes | None = None,
        content_type: str | None = None,
        accept: str | None = None,
        timeout: float | None = None,
        retry: bool = True,
        guard: Guard | None = None,
        warnings: list[str] | None = None,
        most_bytes: int | None = None,
    ) -> bytes:
        """The reply's body. `path` is already escaped, and `timeout` covers all attempts.

        `guard` is called just before each attempt is sent, and may raise to stop it.
        The server's warnings are logged, and added to `warnings`.
        """
        call = _Call(method, path, params, accept, body, content_type, guard, warnings, most_bytes)
        seconds = self._timeout if timeout is None else timeout
        if Connection.tracer is None:
            return await self._reply(call, seconds, retry)
        with Connection.tracer(self.server, method, path) as call.span:
            return await self._reply(call, seconds, retry)

    def _reply(self, call: _Call, seconds: float, retry: bool) -> Awaitable[bytes]:
        params = call.params
        # A list that no pass waits for is a reflector's, and thousands of those can start at once.
        if params and "limit" in params and "continue" not in params and not is_in_a_pass():
            return self._in_turn(call, lambda: self._request(call, seconds, retry=retry))
        return self._request(call, seconds, retry=retry)

    async def _request(self, call: _Call, seconds: float, *, retry: bool) -> bytes:
        async def attempt() -> bytes:
            body = await self._body(await self._start(call), call.most_bytes)
            return body if call.accept is ANY_TEXT else within_depth(body)

        began, user = asyncio.get_running_loop().time(), self.impersonated_user
        retries, deadline = 0, began + seconds
        with scope_class()(deadline=deadline):
            while True:
                try:
                    return await self._when_allowed(call, attempt, deadline)
                except ApiError as error:
                    wait = _wait_before_retry(error, call.method, retries) if retry else None
                    due = math.inf if wait is None else anyio.current_time() + wait
                    if due >= deadline or not is_worth_a_retry(error, user, call.path, due - began):
                        # Overload was reported as it came.
                        if isinstance(error, Throttled) and not isinstance(error, Overloaded):
                            self.flow_control.report(error, user)
                        raise
                retries += 1
                await anyio.sleep_until(due)
        raise self._too_slow(seconds)

    def _when_allowed(
        self, call: _Call, attempt: Callable[[], Awaitable[T]], deadline: float
    ) -> Awaitable[T]:
        if call.path.startswith(LEASES_PATH):
            return attempt()
        request = "WATCH" if call.is_watch else call.method, call.path, call.body
        return self.flow_control.send(attempt, self.impersonated_user, request, deadline)

    async def _in_turn(self, call: _Call, start: Callable[[], Awaitable[T]]) -> T:
        """The wait for a turn is no part of the request's time."""
        if call.path.startswith(LEASES_PATH):
            return await start()
        async with self._starts.turn() as has_turn:
            if has_turn:
                return await start()
        raise self._unreachable("too many lists and watches are waiting to start")

    @asynccontextmanager
    async def stream(
        self, path: str, *, params: Mapping[str, str], accept: str | None, timeout: float
    ) -> AsyncIterator[Callable[[], Awaitable[bytes]]]:
        """Starts a watch, without retries. Gives a function that reads on, or `b""` at the end."""
        call = _Call("GET", path, params, accept, is_watch=True)
        response, began = await self._in_turn(call, lambda: self._start_watch(call, timeout))

        async def read() -> bytes:
            try:
                return await response.content.readany()
            except TRANSPORT_ERRORS as error:
                raise self.broken(error) from None

        def give_up() -> None:
            if not response.content.is_eof():
                silence = f"a watch went silent and did not end within {timeout:g} s"
                response.content.set_exception(self._unreachable(silence))

        # A scope around the stream would cancel the consumer too, and one for each read is slow.
        timer = asyncio.get_running_loop().call_at(began + timeout, give_up)
        try:
            yield read
        finally:
            timer.cancel()
            response.release()

    async def _start_watch(
        self, call: _Call, timeout: float
    ) -> tuple[aiohttp.ClientResponse, float]:
        """The response, and when it was asked for."""

        async def attempt() -> tuple[aiohttp.ClientResponse, float]:
            began = anyio.current_time()
            return await self._start(call), began

        seconds = min(timeout, self._timeout)
        with anyio.move_on_after(seconds) as scope:
            return await self._when_allowed(call, attempt, scope.deadline)
        raise self._too_slow(seconds)

    async def _start(self, call: _Call) -> aiohttp.ClientResponse:
        """A successful response whose body is still unread."""
        identity = await self.identity()
        try:
            return await self._send(call, identity)
        except Unauthorized:
            renewed = await self.identity(rejected=identity)
            if renewed == identity:
                raise
        # A 401 comes before any handler runs, so even a write is safe to send again.
        return await self._send(call, renewed)

    async def identity(self, *, rejected: Identity | None = None) -> Identity:
        try:
            return await self._credentials.current(rejected=rejected)
        except SetupError as error:
            raise Unreachable(f"No credentials for {self.server}. {error}") from None

    async def _send(self, call: _Call, identity: Identity) -> aiohttp.ClientResponse:
        guarded = _GuardedBody(call.body or b"{}", call.guard) if call.guard else None

        async def send_once(
            request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
        ) -> aiohttp.ClientResponse:
            try:
                return await handler(request)
            except TRANSPORT_ERRORS as error:
                if guarded and guarded.refusal:
                    raise guarded.refusal from None
                # If aiohttp saw this error, it would send a PUT or DELETE a second time.
                raise self.broken(error) from None

        headers = [
            *self.headers_for(identity),
            ("Accept", call.accept or JSON),
            ("Accept-Encoding", self._encoding),
            ("User-Agent", "reconcilekit"),
        ]
        if call.body is not None:
            headers.append(("Content-Type", call.content_type or JSON))
        if call.span:
            headers += call.span.sending().items()
        code = "<error>"
        try:
            response = await self._session.request(
                call.method,
                self._url_of(call),
                headers=headers,
                data=guarded or call.body,
                allow_redirects=False,
                middlewares=(send_once,),
                **self.route_for(identity),
            )
            code = str(response.status)
        except TRANSPORT_ERRORS as error:
            raise self.broken(error) from None
        finally:
            self.replies[code, call.method] += 1
        if call.span:
            call.span.answered(response.status)
        if "Warning" in response.headers:
            request = f"{call.method} {call.path}"
            texts = self._warning_logger.handle(response.headers.getall("Warning"), request)
            if call.warnings is not None:
                call.warnings += texts
        if 200 <= response.status < 300:
            return response
        raise error_for(
            within_depth(await self._body(response)),
            method="WATCH" if call.is_watch else call.method,
            path=call.path,
            status=response.status,
            retry_after=response.headers.get("Retry-After", ""),
        )

    def _url_of(self, call: _Call) -> URL:
        return URL.build(
            scheme=self._scheme,
            authority=self._authority,
            path=self._prefix + call.path,
            query_string=_query(tuple(call.params.items())) if call.params else "",
            encoded=True,
        )

    def route_for(self, identity: Identity) -> dict[str, Any]:
        """aiohttp's options for reaching the server."""
        name = self._server_name or None
        return {"ssl": identity.tls, "server_hostname": name, "proxy": self._proxy}

    def headers_for(self, identity: Identity) -> Sequence[tuple[str, str]]:
        if not self.impersonated_user:
            return identity.headers
        # The kubeconfig's own `as-groups` would add their rights to the user's.
        own = [header for header in identity.headers if not header[0].startswith("Impersonate-")]
        return [*own, ("Impersonate-User", self.impersonated_user)]

    async def _body(self, response: aiohttp.ClientResponse, most: int | None = None) -> bytes:
        try:
            if (limit := self._max_reply_bytes) is None and most is None:
                return await response.read()
            pieces, length = [], 0
            async with response:
                async for piece in response.content.iter_any():
                    pieces.append(piece)
                    length += len(piece)
                    if limit and length > limit:
                        raise self._unreachable(
                            f"a reply was larger than {limit} bytes",
                            way_out="Ask for less, or raise max_reply_bytes.",
                        )
                    if most and length > most:
                        raise ReplyTooLong
            return b"".join(pieces)
        except TRANSPORT_ERRORS as error:
            raise self.broken(error) from None

    def _too_slow(self, seconds: float) -> Unreachable:
        return self._unreachable(f"no answer within {seconds:g} s")

    def broken(self, error: Exception) -> Unreachable:
        # aiohttp's errors hold the request's headers, so they are neither quoted nor chained.
        if isinstance(error, aiohttp.ClientSSLError):
            cause = error.__cause__
            detail = getattr(cause, "verify_message", None) or getattr(cause, "reason", "refused")
            return self._unreachable(
                f"TLS failed: {str(detail).rstrip('.')}",
                way_out="Check the kubeconfig's server, certificate-authority and tls-server-name.",
            )
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return self._unreachable(
                f"the proxy answered {error.status}",
                way_out="Check proxy-url in the kubeconfig, or HTTPS_PROXY and NO_PROXY.",
            )
        if isinstance(error, aiohttp.ClientConnectorError):
            number = error.errno or 0
            text = os.strerror(number) if number > 0 else error.strerror
            return self._unreachable(text or "no connection could be made")
        if isinstance(error, aiohttp.ClientResponseError):
            return self._unreachable("the reply was not valid HTTP")
        return _Dropped(self._unreachable("the connection was cut").message, reason="Unreachable")

    def _unreachable(
        self,
        cause: str,
        *,
        way_out: str = "Check that the cluster is up, and that the kubeconfig names the right one.",
    ) -> Unreachable:
        via = f" through the proxy {self._proxy.origin()}" if self._proxy else ""
        return Unreachable(f"Cannot reach the API server at {self.server}{via}: {cause}. {way_out}")


def _wait_before_retry(error: ApiError, method: str, retries: int) -> float | None:
    """None when the request must not be sent again."""
    if retries >= _MAX_RETRIES:
        return None
    if error.status == 429 or error.status >= 500:
        return error.retry_after
    if isinstance(error, _Dropped) and method == "GET":
        # The first time it is most likely just a pooled connection that had died.
        return 1.0 if retries else 0.0
    return None
