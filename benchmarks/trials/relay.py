"""A loopback port that leads to the API server, until it is told to refuse or to be silent."""

import asyncio
import contextlib
import socket
from typing import Self

from yarl import URL

_CHUNK = 64 * 1024


class Relay:
    """It copies bytes and ends no TLS, so that it costs the driver little."""

    def __init__(self, server: str) -> None:
        self._server = URL(server)
        self._socket = _bound_socket(0)
        self._port = self._socket.getsockname()[1]
        self.url = str(self._server.with_port(self._port))
        self._listener: asyncio.Server | None = None
        self._connections: set[asyncio.Task[None]] = set()
        self._requests_pass, self._replies_pass = asyncio.Event(), asyncio.Event()

    async def __aenter__(self) -> Self:
        await self.heal()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.refuse()
        self._socket.close()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def hold_requests(self) -> None:
        """Open watches still deliver, so the operator is given work that it cannot finish."""
        self._requests_pass.clear()

    def go_silent(self) -> None:
        """New connections are accepted, and nothing is sent on any."""
        self._requests_pass.clear()
        self._replies_pass.clear()

    def refuse(self) -> None:
        if self._listener:
            self._listener.close()
            # Bound but not listening: connections are refused, and nobody else is given the port.
            self._listener, self._socket = None, _bound_socket(self._port)
        for connection in self._connections:
            connection.cancel()

    async def heal(self) -> None:
        self._requests_pass.set()
        self._replies_pass.set()
        if not self._listener:
            self._listener = await asyncio.start_server(self._accept, sock=self._socket)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.create_task(self._relay(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.transport.abort())

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await self._requests_pass.wait()
        replies, requests = await asyncio.open_connection(self._server.host, self._server.port)
        try:
            await asyncio.gather(
                _copy(reader, requests, self._requests_pass),
                _copy(replies, writer, self._replies_pass),
            )
        finally:
            requests.transport.abort()


async def _copy(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, passes: asyncio.Event
) -> None:
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(_CHUNK):
            await passes.wait()
            writer.write(data)
            await writer.drain()


def _bound_socket(port: int) -> socket.socket:
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.bind(("127.0.0.1", port))
    return bound
