"""aiohttp's connection pool, with sockets that cost little memory and close at once."""

import functools
import threading
from asyncio.sslproto import SSLProtocol
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection

_shared = threading.local()


class _AbortingHandler(ResponseHandler):
    def close(self) -> None:
        # A TLS goodbye waits for the server, which may be gone, and would outlive the event loop.
        self.abort()


class Connector(aiohttp.TCPConnector):
    """Gives all connections of a thread one read buffer, where asyncio keeps 256 KB for each.

    asyncio empties it in the same step that fills it. Its only setting is for the whole process.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        handler: type[ResponseHandler] = _AbortingHandler
        self._factory = functools.partial(handler, loop=self._loop)

    async def connect(self, *args: Any, **options: Any) -> Connection:
        connection = await super().connect(*args, **options)
        tls = getattr(connection.transport, "_ssl_protocol", None)
        # Plain HTTP has no such buffer, and another event loop has TLS of its own.
        if isinstance(tls, SSLProtocol):
            if not hasattr(_shared, "view"):
                _shared.view = memoryview(bytearray(tls.max_size))
            vars(tls).update(_ssl_buffer=_shared.view.obj, _ssl_buffer_view=_shared.view)
        return connection
