"""The fault proxy, as its users see it."""

import math
import ssl
from pathlib import Path
from typing import Self

import aiohttp
import anyio
from aiohttp import web

from reconcilekit.model.errors import SetupError
from reconcilekit.testing.control_plane import ControlPlane, servers_of
from reconcilekit.testing.proxy.faults import Answer, Fault, Request, matching
from reconcilekit.testing.proxy.listener import Listener
from reconcilekit.testing.proxy.relay import Relay


class FaultProxy:
    """Stands between an operator and a ControlPlane for an `async with` block, and misbehaves.

    A fault catches all requests, or those with that `method`, with `path` as a part of their path,
    and that are or are not a `watch`. With `times`, it catches only so many.

    It listens on loopback and runs on the block's event loop, so a blocking call through it hangs.
    """

    url: str
    kubeconfig: Path
    """An administrator's kubeconfig that leads through the proxy."""

    def __init__(self, plane: ControlPlane, /) -> None:
        self._plane = plane
        self._running: Relay | None = None

    async def __aenter__(self) -> Self:
        if self._running is not None:
            raise SetupError("This FaultProxy is already running. Make another for a second one.")
        servers = servers_of(self._plane)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(servers.write_server_certificate())
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, ssl=ssl.create_default_context(cafile=servers.ca_file)
            ),
            timeout=aiohttp.ClientTimeout(),
            skip_auto_headers=("Accept-Encoding",),
        )
        self._running = Relay(self._session, servers.url, self._note)
        server = web.Server(self._running.handle, handler_cancellation=True, access_log=None)
        self._listener = Listener(server, tls)
        self._listener.listen()
        self.url = self._listener.url
        self.kubeconfig = servers.write_kubeconfig({"token": servers.token}, server=self.url)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._running = None
        with anyio.CancelScope(shield=True):
            await self._listener.close()
            await self._session.close()

    def answer(
        self,
        status: int,
        /,
        *,
        retry_after: int | None = None,
        html: bool = False,
        method: str | None = None,
        path: str = "",
        watch: bool | None = None,
        times: int | None = None,
    ) -> Fault:
        """Answers in the server's place: with a Status, or with `html` as a gateway would."""
        if not (isinstance(status, int) and 200 <= status <= 599):
            raise SetupError(f"answer() takes an HTTP status from 200 to 599, not {status!r}.")
        if retry_after is not None and not (isinstance(retry_after, int) and retry_after >= 0):
            raise SetupError(f"retry_after= takes whole seconds from 0, not {retry_after!r}.")
        answer = Answer(status=status, retry_after=retry_after, html=html)
        return self._relay.answers.add(Fault(matching(method, path, watch), times), answer)

    def delay(
        self,
        seconds: float,
        /,
        *,
        method: str | None = None,
        path: str = "",
        watch: bool | None = None,
        times: int | None = None,
    ) -> Fault:
        """Holds each new request for so long before the server sees it."""
        if not (isinstance(seconds, int | float) and seconds >= 0):
            raise SetupError(f"delay() takes a number of seconds from 0, not {seconds!r}.")
        return self._relay.delays.add(Fault(matching(method, path, watch), times), seconds)

    def stall(
        self,
        *,
        method: str | None = None,
        path: str = "",
        watch: bool | None = None,
        times: int | None = None,
    ) -> Fault:
        """Holds new requests until the fault is released. Open watches go on."""
        return self._relay.stalls.add(Fault(matching(method, path, watch), times), math.inf)

    def lose_reply(
        self,
        *,
        method: str | None = None,
        path: str = "",
        watch: bool | None = None,
        times: int | None = None,
    ) -> Fault:
        """Lets the server carry out requests, and then drops their connections."""
        return self._relay.lost_replies.add(Fault(matching(method, path, watch), times), None)

    def hold_watches(self, *, path: str = "") -> Fault:
        """Keeps back the events of open and future watches, so that caches fall behind."""
        return self._relay.held_watches.add(Fault(matching(path=path)), math.inf)

    def cut_watches(self, *, mid_line: bool = False, path: str = "") -> int:
        """Drops the open watches, with `mid_line` inside an event. Returns how many."""
        watches = self._relay.open_watches(matching(path=path))
        for watch in watches:
            watch.cut(mid_line=mid_line)
        return len(watches)

    def expire_watches(self, *, path: str = "") -> int:
        """Ends the open watches with a 410 event, as after a compaction. Returns how many."""
        watches = self._relay.open_watches(matching(path=path))
        for watch in watches:
            watch.end(Answer(status=410).as_watch_event())
        return len(watches)

    def silence_watches(self, *, path: str = "") -> int:
        """The open watches stay open and never deliver again, even if healed. Returns how many."""
        watches = self._relay.open_watches(matching(path=path))
        for watch in watches:
            watch.silence()
        return len(watches)

    def refuse(self) -> None:
        """Drops every connection and refuses new ones, until `heal()`."""
        self._require_running()
        self._listener.refuse()

    def heal(self) -> None:
        """Releases every fault, and accepts connections again."""
        self._relay.release_all()
        self._listener.listen()

    @property
    def _relay(self) -> Relay:
        return self._require_running()

    def _require_running(self) -> Relay:
        if self._running is None:
            raise SetupError("This FaultProxy is not running. Use it in its `async with` block.")
        return self._running

    def _note(self, request: Request) -> None:
        """Sees each request before any fault does."""


def accept_only(proxy: FaultProxy, token: str | None) -> None:
    """Makes `token` an administrator's. The server rejects the one that was given before."""
    real = f"Bearer {proxy._plane.token}"  # noqa: SLF001
    proxy._relay.stand_ins = {f"Bearer {token}": real} if token else {}  # noqa: SLF001
