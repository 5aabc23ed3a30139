"""A TLS port on loopback, which can refuse connections for a while and stay ours."""

import asyncio
import contextlib
import socket
import ssl

from aiohttp import web


class Listener:
    """Accepts TLS connections on a loopback port, and keeps the port while it refuses them."""

    def __init__(self, server: web.Server, tls: ssl.SSLContext) -> None:
        self._server = server
        self._tls = tls
        self._handshakes: set[asyncio.Task[None]] = set()
        self._socket = _bound_socket(0)
        self._port: int = self._socket.getsockname()[1]
        self.url = f"https://127.0.0.1:{self._port}"

    def listen(self) -> None:
        self._socket.listen(512)
        asyncio.get_running_loop().add_reader(self._socket, self._accept)

    def refuse(self) -> None:
        self._hang_up()
        # Bound but not listening: connections are refused, and nobody else is given the port.
        self._socket = _bound_socket(self._port)

    async def close(self) -> None:
        self._hang_up()
        await asyncio.gather(*self._handshakes, return_exceptions=True)
        await self._server.shutdown(1)

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError):
            connection, _ = self._socket.accept()
            handshake = asyncio.create_task(self._shake_hands(connection))
            self._handshakes.add(handshake)
            handshake.add_done_callback(self._handshakes.discard)

    async def _shake_hands(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(self._server, connection, ssl=self._tls)

    def _hang_up(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()
        for handshake in self._handshakes:
            handshake.cancel()
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()


def _bound_socket(port: int) -> socket.socket:
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.setblocking(False)
    bound.bind(("127.0.0.1", port))
    return bound
