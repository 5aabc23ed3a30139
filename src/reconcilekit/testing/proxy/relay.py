"""Passes requests to the API server, and applies the faults that catch them on the way."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import aiohttp
import anyio
import attrs
from aiohttp import web
from yarl import URL

from reconcilekit.testing.proxy.faults import Answer, Fault, Filter, Request

_HALF_AN_EVENT = b'{"type":"ADDED","object":{"metadata":{"na'
T = TypeVar("T")

_NOT_FORWARDED = ("host", "content-length", "transfer-encoding", "accept-encoding", "connection")
_PASSED_BACK = ("content-type", "retry-after", "warning")


@attrs.define(eq=False)
class OpenWatch:
    """One watch on its way through the proxy, and the ways to break it."""

    request: Request
    _transport: asyncio.Transport
    _upstream: aiohttp.ClientResponse
    _copying: anyio.CancelScope = attrs.Factory(anyio.CancelScope)
    _last_bytes: bytes | None = b""
    """What to end the stream with. With `None` it is never ended."""

    @property
    def is_open(self) -> bool:
        return not self._copying.cancel_called

    def end(self, last_bytes: bytes | None) -> None:
        self._last_bytes = last_bytes
        self._copying.cancel()

    def silence(self) -> None:
        self.end(None)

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


class Stage(dict[Fault, T]):
    """The faults at one point of a request's way, each with its setting. The oldest wins."""

    def add(self, fault: Fault, setting: T) -> Fault:
        self[fault] = setting
        return fault

    def catching(self, request: Request) -> Iterator[Fault]:
        """Counts a hit on each fault as it is yielded."""
        return (fault for fault in self if fault._catches(request))  # noqa: SLF001

    def catch(self, request: Request) -> Fault | None:
        return next(self.catching(request), None)


class Holds(Stage[float]):
    """Each fault holds what it catches for its seconds, or until it is released. They add up."""

    async def wait(self, request: Request) -> None:
        for fault in list(self.catching(request)):
            with anyio.move_on_after(self[fault]):
                await fault._released.wait()  # noqa: SLF001


class Relay:
    """Forwards each request, through one `Stage` of faults after another."""

    def __init__(
        self, session: aiohttp.ClientSession, server: str, note: Callable[[Request], None]
    ) -> None:
        self._session = session
        self._server = URL(server)
        self._note = note
        self._watches: set[OpenWatch] = set()
        self.stand_ins: dict[str, str] = {}
        """Values of the Authorization header, and what the server is sent in their place."""
        self.stalls = Holds()
        self.delays = Holds()
        self.answers = Stage[Answer]()
        self.held_replies = Holds()
        self.lost_replies = Stage[None]()
        self.held_watches = Holds()

    def open_watches(self, wanted: Filter) -> list[OpenWatch]:
        return [watch for watch in self._watches if watch.is_open and wanted(watch.request)]

    def release_all(self) -> None:
        holds = (self.stalls, self.delays, self.held_replies, self.held_watches)
        for stage in (*holds, self.answers, self.lost_replies):
            for fault in stage:
                fault.release()
            stage.clear()

    async def handle(self, incoming: web.BaseRequest) -> web.StreamResponse:
        body = await incoming.content.read()
        request = Request(incoming.method, incoming.path, dict(incoming.query), body)
        self._note(request)
        await self.stalls.wait(request)
        await self.delays.wait(request)
        if fault := self.answers.catch(request):
            return self.answers[fault].as_response()
        # A failure upstream, like a lost reply, reaches the client as a dropped connection.
        with contextlib.suppress(aiohttp.ClientError, ConnectionError):
            if (response := await self._forward(incoming, request)) is not None:
                return response
        if incoming.transport:
            incoming.transport.abort()
        return web.Response()

    async def _forward(
        self, incoming: web.BaseRequest, request: Request
    ) -> web.StreamResponse | None:
        # Built from parts, so that no request can choose the host.
        url = URL.build(
            scheme=self._server.scheme,
            authority=self._server.raw_authority,
            path=incoming.rel_url.raw_path,
            query_string=incoming.rel_url.raw_query_string,
            encoded=True,
        )
        sent = [
            (name, self.stand_ins.get(value, value) if name.lower() == "authorization" else value)
            for name, value in incoming.headers.items()
            if name.lower() not in _NOT_FORWARDED
        ]
        async with self._session.request(
            request.method, url, headers=sent, data=request.body or None, allow_redirects=False
        ) as upstream:
            streaming = request.is_watch and upstream.status == 200
            body = None if streaming else await upstream.read()
            await self.held_replies.wait(request)
            if self.lost_replies.catch(request) or incoming.transport is None:
                return None
            kept = [pair for pair in upstream.headers.items() if pair[0].lower() in _PASSED_BACK]
            if not streaming:
                return web.Response(status=upstream.status, body=body, headers=kept)
            response = web.StreamResponse(headers=kept)
            watch = OpenWatch(request, incoming.transport, upstream)
            self._watches.add(watch)
            try:
                await response.prepare(incoming)
                await watch.copy_to(response, lambda: self.held_watches.wait(request))
            finally:
                self._watches.discard(watch)
            return response
