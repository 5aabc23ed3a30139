"""One open watch on its way through the proxy, and the ways to break it."""

import asyncio
from collections.abc import Awaitable, Callable

import aiohttp
import anyio
from aiohttp import web

from reconcilekit.testing.proxy.faults import Request

_HALF_AN_EVENT = b'{"type":"ADDED","object":{"metadata":{"na'


class Watch:
    def __init__(
        self, request: Request, transport: asyncio.Transport, upstream: aiohttp.ClientResponse
    ) -> None:
        self.request = request
        self._transport = transport
        self._upstream = upstream
        self._copying = anyio.CancelScope()
        self._last_bytes: bytes | None = b""

    @property
    def is_open(self) -> bool:
        return not self._copying.cancel_called

    def end(self, last_bytes: bytes) -> None:
        self._last_bytes = last_bytes
        self._copying.cancel()

    def silence(self) -> None:
        self._last_bytes = None
        self._copying.cancel()

    def cut(self, *, mid_line: bool) -> None:
        self.silence()
        if mid_line:
            self._transport.write(b"%x\r\n%s\r\n" % (len(_HALF_AN_EVENT), _HALF_AN_EVENT))
            self._transport.close()
        else:
            self._transport.abort()

    async def copy_to(
        self, response: web.StreamResponse, wait_if_held: Callable[[], Awaitable[None]]
    ) -> None:
        with self._copying:
            unfinished = bytearray()
            async for chunk in self._upstream.content.iter_any():
                # Whole lines only, so that what a fault adds starts a line of its own.
                head, newline, tail = chunk.rpartition(b"\n")
                if newline:
                    await wait_if_held()
                    if self.is_open:
                        await response.write(bytes(unfinished) + head + newline)
                    unfinished.clear()
                unfinished += tail
            await wait_if_held()
        self._upstream.close()
        if self._last_bytes is None:
            # Cancelled when the client hangs up.
            await anyio.sleep_forever()
        else:
            await response.write_eof(self._last_bytes)
