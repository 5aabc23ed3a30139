"""A loopback proxy in front of the test API server, which misbehaves on command.

    async with FaultProxy(control_plane) as proxy:
        ...  # connect with proxy.kubeconfig
        rule = proxy.answer(429, retry_after=1, method="PATCH", path="/widgets/", times=2)
        await eventually(lambda: rule.hits == 2)
        proxy.heal()

Commands choose their requests with `method=`, `path=` (a part of it), `watch=` (True or False)
and `where=` (a function of the Request). Those that return a Rule also take `times=`.
"""

import asyncio
import base64
import contextlib
import json
import socket
import ssl
import tempfile
from pathlib import Path

import aiohttp
import attrs
from aiohttp import web
from yarl import URL

from reconcilekit.testing.certificates import Authority

_REASONS = {
    401: "Unauthorized",
    403: "Forbidden",
    404: "NotFound",
    409: "Conflict",
    410: "Expired",
    429: "TooManyRequests",
    504: "Timeout",
}
_NOT_FORWARDED = ("host", "content-length", "accept-encoding", "connection")


@attrs.frozen
class Request:
    method: str
    path: str
    query: dict
    headers: object = attrs.field(repr=False)
    body: bytes = attrs.field(repr=False)

    @property
    def is_watch(self):
        return self.query.get("watch") in ("true", "1")

    def matches(self, *, method=None, path="", watch=None, where=None):
        return (
            method in (None, self.method)
            and path in self.path
            and watch in (None, self.is_watch)
            and (where is None or where(self))
        )


class Rule:
    """A fault that lasts until `release()`. `hits` counts the requests that it has caught."""

    def __init__(self, action, *, times=None, respond=None, **match):
        self.action = action
        self.times = times
        self.respond = respond
        self.match = match
        self.hits = 0
        self.released = asyncio.Event()

    def release(self):
        """Catches no more requests, and lets go of what it holds."""
        self.released.set()

    def catches(self, request):
        spent = self.released.is_set() or self.hits == self.times
        if spent or not request.matches(**self.match):
            return False
        self.hits += 1
        return True


@attrs.define(eq=False)
class _Watch:
    request: Request
    transport: asyncio.Transport
    response: web.StreamResponse
    upstream: aiohttp.ClientResponse
    silenced: bool = False
    last_bytes: bytes | None = None

    def end(self, last_bytes=b""):
        self.last_bytes = last_bytes
        self.upstream.close()


class FaultProxy:
    """Ends TLS itself and passes the bearer token on. `requests` logs all that reached it."""

    def __init__(self, control_plane):
        self.requests = []
        self._plane = control_plane
        self._rules = []
        self._watches = set()
        self._handshakes = set()

    def seen(self, **match):
        """The logged requests that match."""
        return [request for request in self.requests if request.matches(**match)]

    def open_watches(self, **match):
        """The requests of the watches that the server has accepted and not yet ended."""
        return [watch.request for watch in self._open(match)]

    def answer(self, status, *, reason=None, retry_after=None, cause=None, html=False, **match):
        """Answers with a Status, or a gateway's page, and does not ask the server."""

        def respond():
            headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
            if html:
                page = f"<html><body>\n<h1>{status}</h1>\n</body></html>\n"
                return web.Response(
                    status=status, text=page, content_type="text/html", headers=headers
                )
            return web.json_response(_status(status, reason, cause), status=status, headers=headers)

        return self._add(Rule("answer", respond=respond, **match))

    def stall(self, **match):
        """Holds new requests before the server sees them. See also `hold_watches`."""
        return self._add(Rule("stall", **match))

    def hold_reply(self, **match):
        """Lets requests land, and holds their replies. A hit means that one has landed."""
        return self._add(Rule("hold_reply", **match))

    def lose_reply(self, **match):
        """Lets requests land, and then drops their connections."""
        return self._add(Rule("lose_reply", **match))

    def hold_watches(self, **match):
        """Holds the bytes of open and future watches. A hit is a piece that had to wait."""
        return self._add(Rule("hold_watches", **match))

    def silence_watches(self, **match):
        """Open watches stay open and never deliver again, like a connection that a NAT forgot."""
        for watch in self._open(match):
            watch.silenced = True

    def cut_watches(self, *, mid_line=False, **match):
        """Drops open watches, with whatever is held for them. `mid_line` sends half an event."""
        for watch in self._open(match):
            watch.silenced = True
            if mid_line:
                half = b'{"type":"ADDED","object":{"metadata":{"na'
                watch.transport.write(b"%x\r\n%s\r\n" % (len(half), half))
                watch.transport.close()
            else:
                watch.transport.abort()

    def end_watches(self, *, status=None, cause=None, last_bytes=b"", **match):
        """Ends open watches cleanly: after `last_bytes`, and an ERROR event if given `status`."""
        if status:
            event = {"type": "ERROR", "object": _status(status, None, cause)}
            last_bytes += json.dumps(event).encode() + b"\n"
        for watch in self._open(match):
            watch.end(last_bytes)

    def refuse(self):
        """Drops every connection and refuses new ones, until `heal()`."""
        self._stop_listening()
        # Bound but not listening: connections are refused, and nobody else is given the port.
        self._socket = _bound_socket(self._port)
        self._drop_connections()

    def heal(self):
        """Releases every rule, and accepts connections again."""
        for rule in self._rules:
            rule.release()
        self._rules.clear()
        self._socket.listen(512)
        asyncio.get_running_loop().add_reader(self._socket, self._accept)

    def config(self, **user):
        """A parsed kubeconfig that points here. `user` adds to or replaces the admin's token."""
        cluster = {"server": self.url, "certificate-authority-data": self._authority_data}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "proxy", "cluster": cluster}],
            "users": [{"name": "proxy", "user": {"token": self._plane.token, **user}}],
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "proxy"}}],
            "current-context": "proxy",
        }

    async def __aenter__(self):
        self._folder = tempfile.TemporaryDirectory()
        authority = Authority()
        self._authority_data = base64.b64encode(authority.certificate.encode()).decode()
        pair = Path(self._folder.name, "server.pem")
        pair.write_text("".join(authority.issue_server()))
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(pair)

        upstream_tls = ssl.create_default_context(cafile=self._plane.ca_file)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=upstream_tls),
            timeout=aiohttp.ClientTimeout(),
            skip_auto_headers=("Accept-Encoding",),
        )
        self._server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._socket = _bound_socket(0)
        self._port = self._socket.getsockname()[1]
        self.url = f"https://127.0.0.1:{self._port}"
        self.kubeconfig = Path(self._folder.name, "kubeconfig")
        self.kubeconfig.write_text(json.dumps(self.config()))
        self.heal()
        return self

    async def __aexit__(self, *_):
        self._stop_listening()
        self._drop_connections()
        await asyncio.gather(*self._handshakes, return_exceptions=True)
        await self._server.shutdown(1)
        await self._session.close()
        self._folder.cleanup()

    def _add(self, rule):
        self._rules.append(rule)
        return rule

    def _catch(self, action, request):
        rules = (rule for rule in self._rules if rule.action == action)
        return next((rule for rule in rules if rule.catches(request)), None)

    async def _wait_if_held(self, action, request):
        if rule := self._catch(action, request):
            await rule.released.wait()

    def _open(self, match):
        live = (watch for watch in self._watches if not watch.silenced and watch.last_bytes is None)
        return [watch for watch in live if watch.request.matches(**match)]

    def _accept(self):
        with contextlib.suppress(BlockingIOError):
            handshake = asyncio.create_task(self._shake_hands(self._socket.accept()[0]))
            self._handshakes.add(handshake)
            handshake.add_done_callback(self._handshakes.discard)

    async def _shake_hands(self, connection):
        with contextlib.suppress(OSError):
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(self._server, connection, ssl=self._tls)

    def _stop_listening(self):
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()

    def _drop_connections(self):
        for handshake in self._handshakes:
            handshake.cancel()
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()

    async def _handle(self, incoming):
        body = await incoming.content.read()
        request = Request(
            incoming.method, incoming.path, dict(incoming.query), incoming.headers, body
        )
        self.requests.append(request)
        await self._wait_if_held("stall", request)
        if rule := self._catch("answer", request):
            return rule.respond()
        # A failure upstream, like a lost reply, reaches the client as a dropped connection.
        with contextlib.suppress(aiohttp.ClientError, ConnectionError):
            if (response := await self._forward(incoming, request)) is not None:
                return response
        if incoming.transport:
            incoming.transport.abort()
        return web.Response()

    async def _forward(self, incoming, request):
        url = URL(self._plane.url + incoming.raw_path, encoded=True)
        headers = [
            pair for pair in request.headers.items() if pair[0].lower() not in _NOT_FORWARDED
        ]
        async with self._session.request(
            request.method, url, headers=headers, data=request.body or None
        ) as upstream:
            streaming = request.is_watch and upstream.status == 200
            body = None if streaming else await upstream.read()
            await self._wait_if_held("hold_reply", request)
            if self._catch("lose_reply", request):
                return None
            names = [name for name in ("Content-Type", "Retry-After") if name in upstream.headers]
            kept = {name: upstream.headers[name] for name in names}
            if not streaming:
                return web.Response(status=upstream.status, body=body, headers=kept)
            response = web.StreamResponse(headers=kept)
            watch = _Watch(request, incoming.transport, response, upstream)
            self._watches.add(watch)
            try:
                await response.prepare(incoming)
                await self._relay(watch)
            finally:
                self._watches.discard(watch)
            return response

    async def _relay(self, watch):
        unfinished = b""
        try:
            async for chunk in watch.upstream.content.iter_any():
                # Whole lines only, so that what a command adds starts a line of its own.
                lines, newline, unfinished = (unfinished + chunk).rpartition(b"\n")
                await self._hold(watch)
                if watch.last_bytes is None and not watch.silenced:
                    await watch.response.write(lines + newline)
            await self._hold(watch)
        except aiohttp.ClientError:
            if watch.last_bytes is None and not watch.silenced:
                raise
        if watch.silenced:
            # Cancelled when the client hangs up.
            await asyncio.Event().wait()
        await watch.response.write_eof(watch.last_bytes or b"")

    async def _hold(self, watch):
        if rule := self._catch("hold_watches", watch.request):
            while not rule.released.is_set() and watch.last_bytes is None:
                await asyncio.sleep(0.005)


def _bound_socket(port):
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.setblocking(False)
    bound.bind(("127.0.0.1", port))
    return bound


def _status(code, reason, cause):
    return {
        "kind": "Status",
        "apiVersion": "v1",
        "status": "Failure",
        "code": code,
        "reason": reason or _REASONS.get(code, "InternalError"),
        "message": f"the proxy answered {code}",
        "details": {"name": "proxied", "causes": [{"reason": cause}] if cause else []},
    }
