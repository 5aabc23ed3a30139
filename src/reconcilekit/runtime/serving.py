"""Serves HTTP routes on a port, within limits that leave the operator its open files."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import AsyncIterator, Iterable
from typing import Literal

import anyio
import attrs
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.settings import address_of
from reconcilekit.telemetry.logs import get_logger

MOST_CONNECTIONS = 128
# From connecting, or from the start or the end of a request. Bytes that trickle in do not count.
IDLE_SECONDS = 30.0
# In one turn of the loop. A probe takes a few turns, and must not be the oldest by then.
_ACCEPTS_AT_ONCE = 16
_BACKLOG = 1024
_FLAGS = {"webhooks": "--webhook-address", "metrics": "--metrics-address"}


def _is_safe_to_log(record: logging.LogRecord) -> bool:
    """The error for a malformed request quotes it, and so perhaps a bearer token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


_SERVER_LOG = logging.getLogger("aiohttp.server.reconcilekit")
_SERVER_LOG.addFilter(_is_safe_to_log)


@attrs.frozen
class Tls:
    """How to serve HTTPS. The defaults suit the API server, which connects for each review."""

    context: ssl.SSLContext
    serves: Literal["webhooks", "metrics"] = "webhooks"
    most_connections: int = 512
    """Those that are still in their handshake count."""
    handshake_seconds: float = 10.0
    idle_seconds: float = 120.0
    """Go drops a connection after 90 s. If we were first, a review could cross with the close."""
    answer_seconds: float = 30.0
    """The longest that the API server waits, and so the longest that a shutdown does."""


class _Connection(asyncio.Protocol):
    """Stands before aiohttp's protocol, to count a connection and end it when it is idle."""

    _transport: asyncio.Transport
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, inner: asyncio.Protocol, connections: dict[object, "_Connection"]) -> None:
        self._inner = inner
        self._connections = connections
        self._request: web.Request | None = None

    @property
    def is_busy(self) -> bool:
        """Whether the client waits for us, and not we for the client."""
        return self._request is not None and self._request.content.is_eof()

    @property
    def _idle_seconds(self) -> float:
        return IDLE_SECONDS

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        # To refuse the newcomer would let idle clients keep the probes out.
        if len(self._connections) >= MOST_CONNECTIONS:
            min(self._connections.values(), key=lambda each: each.is_busy).abort()
        self._connections[transport] = self
        self.serve(None)
        self._inner.connection_made(transport)

    def serve(self, request: web.Request | None) -> None:
        self._request = request
        if self._forget():
            self._connections[self._transport] = self  # The longest idle come first.
            self._timer = asyncio.get_running_loop().call_later(self._idle_seconds, self.abort)

    def abort(self) -> None:
        self._forget()
        self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        self._inner.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def _forget(self) -> bool:
        if self._timer:
            self._timer.cancel()
        return self._connections.pop(self._transport, None) is not None


class _TlsConnection(_Connection):
    """Does its own handshake, since asyncio would tell of a connection only after that."""

    def __init__(
        self, inner: asyncio.Protocol, connections: dict[object, _Connection], tls: Tls
    ) -> None:
        super().__init__(inner, connections)
        self._tls = tls
        self._handshake: asyncio.Task[None] | None = None
        self._early: list[bytes] | None = []
        """What came with the end of the handshake. `None` once aiohttp has the connection."""

    @property
    def is_busy(self) -> bool:
        is_sending = self._early is None and self._transport.get_write_buffer_size() > 0
        return super().is_busy or is_sending

    @property
    def _idle_seconds(self) -> float:
        return self._tls.idle_seconds if self._early is None else self._tls.handshake_seconds

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        if len(self._connections) >= self._tls.most_connections:
            idle = next((each for each in self._connections.values() if not each.is_busy), self)
            idle.abort()
            if idle is self:
                return
        transport.pause_reading()
        self._connections[transport] = self
        self.serve(None)
        self._handshake = asyncio.create_task(self._shake_hands())

    async def _shake_hands(self) -> None:
        secure = None
        with contextlib.suppress(OSError):
            secure = await asyncio.get_running_loop().start_tls(
                self._transport, self, self._tls.context, server_side=True
            )
        self._handshake = None
        if secure is None or not self._forget():
            self.abort()
            return
        early, self._early, self._transport = self._early, None, secure
        self._connections[secure] = self
        self.serve(None)
        self._inner.connection_made(secure)
        if early:
            self._inner.data_received(b"".join(early))

    def abort(self) -> None:
        if self._handshake:
            self._handshake.cancel()
        super().abort()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._early is None:
            super().connection_lost(exc)
        else:
            self._forget()

    def data_received(self, data: bytes) -> None:
        if self._early is None:
            self._inner.data_received(data)
        else:
            self._early.append(data)


@contextlib.asynccontextmanager
async def serving_http(
    address: str, routes: Iterable[web.RouteDef], *, tls: Tls | None = None
) -> AsyncIterator[int]:
    """Gives the port."""
    connections: dict[object, _Connection] = {}

    @web.middleware
    async def note_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        if (connection := connections.get(request.transport)) is None:
            raise web.HTTPRequestTimeout
        connection.serve(request)
        try:
            return await handler(request)
        finally:
            connection.serve(None)

    application = web.Application(middlewares=[note_request])
    application.add_routes(routes)
    runner = web.AppRunner(
        application,
        access_log=None,
        logger=_SERVER_LOG,
        shutdown_timeout=tls.answer_seconds if tls else 1,
        handler_cancellation=True,
    )
    await runner.setup()
    try:
        listener = await _listen(address, runner, connections, tls)
        with contextlib.closing(listener):
            port = listener.sockets[0].getsockname()[1]
            get_logger().info(f"serving {tls.serves}" if tls else "listening", port=port)
            yield port
    finally:
        # No request gets further from here on, so only those that have arrived are waited for.
        for idle in [each for each in connections.values() if tls and not each.is_busy]:
            idle.abort()
        with anyio.CancelScope(shield=True):
            await runner.cleanup()


async def _listen(
    address: str, runner: web.AppRunner, connections: dict[object, _Connection], tls: Tls | None
) -> asyncio.Server:
    server, (host, port) = runner.server, address_of(address)
    assert server is not None

    def accept() -> _Connection:
        if tls:
            return _TlsConnection(server(), connections, tls)
        return _Connection(server(), connections)

    try:
        listener = await asyncio.get_running_loop().create_server(
            accept, host, port, backlog=_ACCEPTS_AT_ONCE
        )
    except OSError as error:
        flag = _FLAGS[tls.serves] if tls else "--http"
        raise SetupError(
            f"Cannot listen on {address}: {error.strerror}. Choose another with {flag}."
        ) from None
    # asyncio has one number for both. Those that wait in the kernel take none of our files.
    for each in listener.sockets:
        with each.dup() as same:
            same.listen(_BACKLOG)
    return listener
