"""Runs controllers on one connection and one set of caches."""

import os
import shlex
import socket
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import anyio

from reconcilekit.api.client import Client
from reconcilekit.api.errors import KindNotServed
from reconcilekit.api.kubeconfig import Kubeconfig
from reconcilekit.cache.client import CachedClient
from reconcilekit.cache.mirror import ALL_NAMESPACES
from reconcilekit.cache.mirrors import Mirrors
from reconcilekit.model.codec import Codec
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.namespaces import checked_namespaces
from reconcilekit.model.resource import definition_of
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.assembly import build_controller
from reconcilekit.runtime.controller import Controller
from reconcilekit.runtime.declaration import Declaration, declaration_of
from reconcilekit.runtime.events import Recorder
from reconcilekit.runtime.options import Options
from reconcilekit.runtime.process import run_process
from reconcilekit.runtime.reconciler import BaseReconciler
from reconcilekit.runtime.settings import Settings
from reconcilekit.scheduling.checks import not_negative
from reconcilekit.scheduling.delays import Backoff, Debounce
from reconcilekit.scheduling.fairness import Fairness
from reconcilekit.scheduling.lanes import LanePolicy
from reconcilekit.scheduling.signal import Signal
from reconcilekit.scheduling.tasks import background_tasks
from reconcilekit.telemetry.logs import get_logger

_FLUSH_EVENTS_SECONDS = 2.0
_SETTLED_CHECK_SECONDS = 0.02


class Manager:
    """Runs reconcilers against one cluster.

    `namespaces` limits all namespaced types, and `selector` the types that are reconciled.
    `shutdown_grace` is how many seconds running passes get to finish before they are cancelled.
    """

    def __init__(
        self,
        *,
        namespaces: Iterable[str] | None = None,
        selector: str | Mapping[str, str] | None = None,
        kubeconfig: Kubeconfig | None = None,
        context: str | None = None,
        shutdown_grace: float = 20.0,
    ) -> None:
        not_negative("Manager(shutdown_grace=)", shutdown_grace)
        self._settings = Settings(
            namespaces=checked_namespaces(namespaces),
            selector=selector,
            kubeconfig=kubeconfig,
            context=context,
        )
        self._grace = shutdown_grace
        self._added: list[tuple[BaseReconciler[Any], Declaration, Options]] = []
        self._controllers: list[Controller] = []
        self._client: CachedClient | None = None
        self._recorder: Recorder | None = None
        self._changed = Signal()
        self._served = self._ready = self._stopping = self._ended = False

    def add(
        self,
        reconciler: BaseReconciler[Any],
        *,
        workers: int = 16,
        timeout: float | None = 300.0,
        resync: float | None = 36_000.0,
        selector: str | Mapping[str, str] | None = None,
        fairness: Fairness | None = None,
        lanes: LanePolicy | None = None,
        backoff: Backoff | None = None,
        debounce: Debounce | None = None,
    ) -> None:
        """Adds a controller. Times are seconds, and `None` turns one off.

        `workers` caps its passes at once, `timeout` cancels one, and every object gets one in each
        `resync` period. `selector` limits the reconciled type, not what it owns or watches.
        """
        if self._served:
            raise SetupError("This Manager has started. Add every reconciler before running it.")
        declaration = declaration_of(reconciler)
        if any(declaration.name == other.name for _, other, _ in self._added):
            raise SetupError(
                f"Two reconcilers are named {declaration.name!r}. "
                f'Give {type(reconciler).__name__} one of its own: name = "...".'
            )
        options = Options(
            workers=workers,
            timeout=timeout,
            resync=resync,
            selector=Selector.parse(selector),
            fairness=fairness,
            lanes=lanes,
            backoff=backoff,
            debounce=debounce,
        )
        self._added.append((reconciler, declaration, options))

    def run(self) -> NoReturn:
        """Is the whole process: reads `RECONCILEKIT_*`, sets up logs and signals, and exits."""
        run_process(self, Settings())

    async def serve(self) -> None:
        """Runs inside another program, until `stop()` or cancellation. A Manager runs once."""
        await self._serve(self._settings)

    def stop(self) -> None:
        """Makes `serve` start no more passes, wait for those that are running, and return."""
        self._stopping = True
        self._changed.fire()

    @property
    def client(self) -> Client:
        """A client on the Manager's connection and caches, for use outside passes."""
        if self._client is None:
            raise SetupError(
                "This Manager is not running. Use its client in `lifespan`, or after `wait_ready`."
            )
        return self._client

    async def wait_ready(self) -> None:
        """Waits until the caches are filled and passes are being dispatched."""
        await self._changed.until(lambda: self._ready or self._ended)
        if self._ended:
            raise RuntimeError("The Manager has stopped.")

    async def wait_settled(self) -> None:
        """Waits until all that was written before the call is dealt with. It lists everything anew.

        An object that only polls, or keeps failing, counts as settled: see `failures`.
        """
        caught_up = False
        while True:
            await self.wait_ready()
            assert self._client is not None
            if not self._is_idle(self._client._mirrors):
                await anyio.sleep(_SETTLED_CHECK_SECONDS)
            elif caught_up:
                return
            else:
                await self._client._mirrors.relist()
                caught_up = True

    def failures(self) -> dict[tuple[str, Key], str]:
        """The error of each object whose last pass failed, by controller name and key."""
        return {
            (controller.name, key): error
            for controller in self._controllers
            for key, error in controller.work.failures().items()
        }

    def _types(self) -> list[type[Any]]:
        return list(dict.fromkeys(codec.cls for codec in self._codecs()))

    def _codecs(self) -> list[Codec[Any]]:
        return [codec for _, declaration, _ in self._added for codec in declaration.codecs()]

    def _is_idle(self, mirrors: Mirrors) -> bool:
        return (
            all(mirror.echoes.is_idle() for mirror in mirrors)
            and all(controller.work.is_settled() for controller in self._controllers)
            and bool(self._recorder and self._recorder.is_idle())
        )

    async def _serve(self, settings: Settings) -> None:
        if self._served:
            raise SetupError("A Manager runs only once. Make a new one.")
        if not self._added:
            raise SetupError("This Manager has nothing to run. Call manager.add(YourReconciler()).")
        self._served = True
        try:
            async with (
                Client.connect(
                    kubeconfig=settings.kubeconfig or None, context=settings.context or None
                ) as client,
                background_tasks() as tasks,
            ):
                tasks.start_soon(self._obey_stop, tasks.cancel_scope)
                await self._check_served(client)
                await self._operate(client, settings)
        finally:
            self._client, self._ended = None, True
            self._changed.fire()

    async def _check_served(self, client: Client) -> None:
        for codec in self._codecs():
            try:
                await client._discovery.resolve(codec.api_version, codec.kind)
            except KindNotServed:
                if definition_of(codec.cls) is None:
                    raise
                raise KindNotServed(
                    f"The cluster at {client._connection.server} does not serve {codec.kind} "
                    f"({codec.api_version}). Install its CRD with: "
                    f"reconcilekit crds {_source_of(codec.cls)} | kubectl apply -f -"
                ) from None

    async def _operate(self, client: Client, settings: Settings) -> None:
        mirrors = Mirrors(client)
        self._client = CachedClient(client, mirrors, field_manager=client._field_manager)
        self._recorder = recorder = Recorder(client, socket.gethostname())
        selector = Selector.parse(settings.selector)
        self._controllers = [
            await build_controller(
                *added, selector=selector, client=client, mirrors=mirrors, recorder=recorder
            )
            for added in self._added
        ]
        namespaces = [name for name in settings.namespaces or () if name]
        async with background_tasks() as tasks:
            tasks.start_soon(recorder.run)
            mirrors.follow(namespaces or [ALL_NAMESPACES], tasks)
            await mirrors.wait_started()
            async with background_tasks(wait=True) as running:
                for controller in self._controllers:
                    running.start_soon(controller.run)
                await mirrors.progress.until(
                    lambda: all(controller.is_started for controller in self._controllers)
                )
                self._ready = True
                self._changed.fire()
                get_logger().info(
                    "running",
                    controllers=[controller.name for controller in self._controllers],
                    server=client._connection.server,
                    namespaces=namespaces or "all",
                )
            with anyio.move_on_after(_FLUSH_EVENTS_SECONDS):
                await recorder.flush()

    async def _obey_stop(self, everything: anyio.CancelScope) -> None:
        await self._changed.until(lambda: self._stopping)
        for controller in self._controllers:
            controller.stop(self._grace)
        if not any(controller.is_started for controller in self._controllers):
            everything.cancel()
        elif not self._ready:
            # Some are draining, while another is stuck in its lifespan.
            everything.deadline = anyio.current_time() + self._grace


def _source_of(cls: type) -> str:
    path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return shlex.quote(os.path.relpath(path)) if path else "FILE"
