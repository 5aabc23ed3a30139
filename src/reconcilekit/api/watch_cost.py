"""Keeps many watches cheap: they start a few at a time, and share one TLS buffer."""

import asyncio
import contextlib
import threading
from asyncio.sslproto import SSLProtocol
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from aiohttp.connector import Connection

STARTS_AT_ONCE = 16
# A start that takes longer gives up its turn, so that an API that hangs cannot stop the others.
TURN_SECONDS = 0.25
# Well below the silence after which a reflector counts as stuck.
_LONGEST_WAIT = 240.0
_shared = threading.local()


class Starts:
    """Lets lists and watches start in turn. Each may need a new connection, and its handshake."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(STARTS_AT_ONCE)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[bool]:
        """Gives False if the turn never came."""
        has_turn = False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT):
                has_turn = await self._turns.acquire()

        def give_up() -> None:
            nonlocal has_turn
            if has_turn:
                has_turn = False
                self._turns.release()

        timer = asyncio.get_running_loop().call_later(TURN_SECONDS, give_up)
        try:
            yield has_turn
        finally:
            timer.cancel()
            give_up()


class SharedBufferConnector(aiohttp.TCPConnector):
    """Gives all connections of a thread one read buffer, where asyncio keeps 256 KB for each.

    asyncio empties it in the same step that fills it. Its only setting is for the whole process.
    """

    async def connect(self, *args: Any, **options: Any) -> Connection:
        connection = await super().connect(*args, **options)
        tls = getattr(connection.transport, "_ssl_protocol", None)
        # Plain HTTP has no such buffer, and another event loop has TLS of its own.
        if isinstance(tls, SSLProtocol):
            if not hasattr(_shared, "view"):
                _shared.view = memoryview(bytearray(tls.max_size))
            vars(tls).update(_ssl_buffer=_shared.view.obj, _ssl_buffer_view=_shared.view)
        return connection
