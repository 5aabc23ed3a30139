"""Serves HTTP routes on a port, within limits that leave the operator its open files."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable

import anyio
from aiohttp import web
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
            self._timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.abort)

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


@contextlib.asynccontextmanager
async def serving_http(address: str, routes: Iterable[web.RouteDef]) -> AsyncIterator[None]:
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
        application, access_log=None, shutdown_timeout=1, handler_cancellation=True
    )
    await runner.setup()
    try:
        listener = await _listen(address, runner, connections)
        with contextlib.closing(listener):
            get_logger().info("listening", port=listener.sockets[0].getsockname()[1])
            yield
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()


async def _listen(
    address: str, runner: web.AppRunner, connections: dict[object, _Connection]
) -> asyncio.Server:
    server, (host, port) = runner.server, address_of(address)
    assert server is not None
    try:
        listener = await asyncio.get_running_loop().create_server(
            lambda: _Connection(server(), connections), host, port, backlog=_ACCEPTS_AT_ONCE
        )
    except OSError as error:
        raise SetupError(
            f"Cannot listen on {address}: {error.strerror}. Choose another with --http."
        ) from None
    # asyncio has one number for both. Those that wait in the kernel take none of our files.
    for each in listener.sockets:
        with each.dup() as same:
            same.listen(_BACKLOG)
    return listener
