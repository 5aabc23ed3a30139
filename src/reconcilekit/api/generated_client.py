"""Lends our credentials to kubernetes-asyncio's clients, for the calls that we do not have.

Its `Configuration` cannot rotate a certificate or impersonate groups, and its websocket client
ignores the proxy. So the clients get no settings, but a session that adds them to each request.
"""

import contextvars
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp
import anyio
from aiohttp.client import _WSRequestContextManager
from kubernetes_asyncio.client import ApiClient, Configuration
from kubernetes_asyncio.stream import WsApiClient
from yarl import URL

from reconcilekit.api.connection import TRANSPORT_ERRORS, Connection, Guard
from reconcilekit.api.connector import Connector
from reconcilekit.api.credentials import Identity
from reconcilekit.model.errors import SetupError

T = TypeVar("T")

# Another client that is made from our `configuration` must fail, not act as somebody else.
_SCHEME_PREFIX = "reconcilekit+"
# A watch is read by lines, and one object can be that long.
_READ_BUFFER_BYTES = 2**21

# kubernetes-asyncio logs each reply at debug level, and one may hold a token or a Secret.
_is_ours = contextvars.ContextVar("is_ours", default=False)
logging.getLogger("kubernetes_asyncio.client.rest").addFilter(lambda _: not _is_ours.get())


class _UnloggedClient(ApiClient):
    """An `ApiClient` whose replies stay out of the log."""

    async def request(self, *args: Any, **options: Any) -> Any:
        token = _is_ours.set(True)
        try:
            return await super().request(*args, **options)
        finally:
            _is_ours.reset(token)


@asynccontextmanager
async def open_api_client(
    connection: Connection, guard: Guard | None, *, websocket: bool
) -> AsyncIterator[ApiClient]:
    configuration = Configuration(host=_SCHEME_PREFIX + connection.server)
    client: Any = (WsApiClient if websocket else _UnloggedClient)(configuration)
    try:
        await client.rest_client.pool_manager.close()
        client.rest_client.pool_manager = _Session(connection, guard)
        yield client
    finally:
        with anyio.CancelScope(shield=True):
            await client.close()


class _Session:
    """The part of an `aiohttp.ClientSession` that kubernetes-asyncio calls."""

    def __init__(self, connection: Connection, guard: Guard | None) -> None:
        self._connection = connection
        self._guard = guard
        # Getting a connection can take seconds. This hook comes after that, and before any byte.
        hooks = aiohttp.TraceConfig()
        hooks.on_request_headers_sent.append(self._guard_write)
        self._session = aiohttp.ClientSession(
            connector=Connector(),
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=(self._trace, self._send_once),
            read_bufsize=_READ_BUFFER_BYTES,
            trace_configs=[hooks],
        )

    async def close(self) -> None:
        await self._session.close()

    async def request(self, *, url: str, **options: Any) -> aiohttp.ClientResponse:
        async def send(identity: Identity) -> aiohttp.ClientResponse:
            ours = self._options(url, options, identity)
            return await self._session.request(**ours, allow_redirects=False)

        identity = await self._connection.identity()
        response = await send(identity)
        if response.status == HTTPStatus.UNAUTHORIZED:
            await response.read()
            return await self._again(send, identity) or response
        return response

    def ws_connect(self, url: str, **options: Any) -> _WSRequestContextManager:
        async def send(identity: Identity) -> Any:
            return await self._session.ws_connect(**self._options(url, options, identity))

        async def connect() -> Any:
            identity = await self._connection.identity()
            try:
                return await send(identity)
            except aiohttp.WSServerHandshakeError as error:
                is_rejected = error.status == HTTPStatus.UNAUTHORIZED
                if is_rejected and (socket := await self._again(send, identity)) is not None:
                    return socket
                raise

        return _WSRequestContextManager(connect())

    async def _again(
        self, send: Callable[[Identity], Awaitable[T]], rejected: Identity
    ) -> T | None:
        """Sends once more if there are new credentials."""
        renewed = await self._connection.identity(rejected=rejected)
        return None if renewed == rejected else await send(renewed)

    def _options(self, url: str, given: Mapping[str, Any], identity: Identity) -> dict[str, Any]:
        ours, headers = self._connection.headers_for(identity), given.get("headers") or {}
        if any(_impersonates(name) for name, _ in ours) and any(map(_impersonates, headers)):
            raise SetupError(
                "This client already acts as another user. Remove your Impersonate- headers, "
                "and use client.impersonate(user=...).api_client()."
            )
        taken = {name.lower() for name, _ in ours}
        theirs = [(name, value) for name, value in headers.items() if name.lower() not in taken]
        return {
            **given,
            **self._connection.route_for(identity),
            "url": url.removeprefix(_SCHEME_PREFIX),
            "headers": [*theirs, *ours],
        }

    async def _guard_write(
        self, _: object, __: object, request: aiohttp.TraceRequestHeadersSentParams
    ) -> None:
        # An exec begins with a GET.
        if self._guard and (request.method != "GET" or "Upgrade" in request.headers):
            self._guard()

    async def _trace(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if Connection.tracer is None:
            return await handler(request)
        server = self._connection.server
        path = request.url.raw_path.removeprefix(URL(server).raw_path.rstrip("/"))
        with Connection.tracer(server, request.method, path) as span:
            request.headers.update(span.sending() if span else {})
            response = await handler(request)
            if span:
                span.answered(response.status)
            return response

    async def _send_once(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        server, url = URL(self._connection.server), request.url
        if (url.scheme, url.host, url.port) != (server.scheme, server.host, server.port):
            raise SetupError(
                f"This client's credentials are for {server}, so nothing was sent to "
                f"{url.origin()}. Connect to that server with a kubeconfig of its own."
            )
        try:
            return await handler(request)
        except TRANSPORT_ERRORS as error:
            raise self._connection.broken(error) from None
        finally:
            # A response, and an error that is made from it, show the request's headers.
            request.headers.popall("Authorization", None)


def _impersonates(header: str) -> bool:
    return header.lower().startswith("impersonate-")
