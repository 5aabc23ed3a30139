"""A bounded pool of clients for other clusters."""

import contextlib
import hashlib
import time
from collections.abc import AsyncIterator

import anyio
import attrs

import reconcilekit as rk

from ..problems import Problem
from ..render.yamltext import YamlReader
from ..settings import MIB, Settings
from .kubeconfig import restrict
from .target import UNREACHABLE

# After a cluster has failed to answer, its Apps fail at once for this many times as long.
_REST_FACTOR = 4


@attrs.define
class Remote:
    kubeconfig: bytes = attrs.field(repr=False)
    client: rk.Client
    namespace: str
    closer: contextlib.AsyncExitStack
    borrowers: int = 0
    failure: str = ""
    failed_at: float = 0.0
    resting_until: float = 0.0


class Remotes:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._open: dict[tuple[str, bytes], Remote] = {}  # The least recently used comes first.

    @contextlib.asynccontextmanager
    async def borrow(self, tenant: str, kubeconfig: bytes) -> AsyncIterator[Remote]:
        key = tenant, hashlib.sha256(kubeconfig).digest()
        remote = self._open.pop(key) if key in self._open else await self._connect(kubeconfig)
        self._open[key] = remote
        # Until it has answered again, it may hold only one worker.
        if remote.failure and (remote.borrowers or time.monotonic() < remote.resting_until):
            raise Problem(UNREACHABLE, remote.failure)
        remote.borrowers += 1
        began = time.monotonic()
        try:
            yield remote
        except Problem as problem:
            if problem.reason == UNREACHABLE:
                lost = min(time.monotonic() - began, self._settings.cluster_seconds)
                remote.failure, remote.failed_at = str(problem), time.monotonic()
                remote.resting_until = remote.failed_at + _REST_FACTOR * lost
            raise
        finally:
            if remote.failed_at < began:
                remote.failure = ""
            remote.borrowers -= 1
            await self._shrink(to=self._settings.remote_clients)

    async def aclose(self) -> None:
        await self._shrink(to=0)

    async def _connect(self, kubeconfig: bytes) -> Remote:
        """Sends nothing, and so never yields to another pass."""
        settings, closer = self._settings, contextlib.AsyncExitStack()
        reader = YamlReader(attrs.evolve(settings, yaml_nodes=5000))
        access = restrict(kubeconfig, reader, settings.cluster_hosts)
        connecting = rk.Client.connect(
            kubeconfig=access.kubeconfig, timeout=settings.cluster_seconds, max_reply_bytes=8 * MIB
        )
        try:
            client = await closer.enter_async_context(connecting)
        except rk.SetupError as error:
            raise Problem("KubeconfigRefused", str(error)) from None
        return Remote(kubeconfig, client, access.namespace, closer)

    async def _shrink(self, *, to: int) -> None:
        idle = [key for key, remote in self._open.items() if not remote.borrowers]
        evicted = [self._open.pop(key) for key in idle[: max(len(self._open) - to, 0)]]
        with anyio.CancelScope(shield=True):
            for remote in evicted:
                await remote.closer.aclose()
