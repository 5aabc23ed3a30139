"""The front door: says what to run and where, and runs it once."""

import contextlib
from collections.abc import Iterable
from typing import Any, NoReturn

import anyio
import attrs
from prometheus_client import CollectorRegistry

from reconcilekit.api.client import Client
from reconcilekit.api.kubeconfig import Kubeconfig
from reconcilekit.coordination.sharding import Sharding
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.namespaces import checked_namespaces
from reconcilekit.model.selector import Selector, SelectorLike
from reconcilekit.runtime.authoring.declaration import declaration_of
from reconcilekit.runtime.authoring.reconciler import BaseReconciler
from reconcilekit.runtime.controllers.options import Options
from reconcilekit.runtime.observing.gauges import Gauges
from reconcilekit.runtime.operating.assembly import Registration
from reconcilekit.runtime.operating.operation import Operation
from reconcilekit.runtime.operating.settings import DebugAccess, Mode, Settings
from reconcilekit.runtime.process import run_process
from reconcilekit.scheduling.checks import instance_of, not_negative, optional
from reconcilekit.scheduling.delays import Backoff, Debounce
from reconcilekit.scheduling.fairness import Fairness
from reconcilekit.scheduling.lanes import LanePolicy
from reconcilekit.telemetry.logs import STDERR

_SETTLED_CHECK_SECONDS = 0.02


class Manager:
    """Runs reconcilers against one cluster.

    `namespaces` and `namespace_selector` limit all namespaced types, `selector` the types that are
    reconciled, and `mode` which controllers run. With `leader_election`, the name of a Lease, one
    replica works at a time; with `sharding`, all do. `http` is a `HOST:PORT` for probes, metrics
    and the debug routes, and `debug_access` says whom those last answer.
    `shutdown_grace` is how many seconds running passes get to finish before they are cancelled.
    """

    def __init__(
        self,
        *,
        mode: Mode = "normal",
        namespaces: Iterable[str] | None = None,
        namespace_selector: SelectorLike = None,
        selector: SelectorLike = None,
        leader_election: str | None = None,
        sharding: Sharding | None = None,
        identity: str | None = None,
        lease_namespace: str | None = None,
        lease_duration: int = 15,
        http: str | None = None,
        debug_access: DebugAccess = "loopback",
        kubeconfig: Kubeconfig | None = None,
        context: str | None = None,
        shutdown_grace: float = 20.0,
    ) -> None:
        not_negative("Manager(shutdown_grace=)", shutdown_grace)
        optional(instance_of(Sharding))("Manager(sharding=)", sharding)
        self._settings = Settings(
            mode=mode,
            namespaces=checked_namespaces(namespaces),
            namespace_selector=namespace_selector,
            selector=selector,
            leader_election=leader_election,
            shard_group=sharding.group if sharding else None,
            identity=identity,
            lease_namespace=lease_namespace,
            lease_duration=lease_duration,
            http=http,
            debug_access=debug_access,
            kubeconfig=kubeconfig,
            context=context,
        )
        self._sharding = sharding
        self._added: list[Registration] = []
        self._operation = Operation(shutdown_grace)
        self._served = False
        self.registry.register(Gauges(self._operation))

    def add(
        self,
        reconciler: BaseReconciler[Any],
        /,
        *,
        workers: int = 16,
        timeout: float | None = 300.0,
        resync: float | None = 36_000.0,
        selector: SelectorLike = None,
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
        if any(declaration.name == other.declaration.name for other in self._added):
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
        self._added.append(Registration(reconciler, declaration, options))

    def run(self) -> NoReturn:
        """Is the whole process: reads `RECONCILEKIT_*`, sets up logs and signals, and exits."""
        run_process(self, Settings())

    async def serve(self) -> None:
        """Runs inside another program, until `stop()` or cancellation. A Manager runs once."""
        await self._serve(self._settings)

    def stop(self) -> None:
        """Makes `serve` start no more passes, wait for those that are running, and return."""
        self._operation.stop()

    @property
    def registry(self) -> CollectorRegistry:
        """What `/metrics` serves. Give it to your own metrics as `registry=`."""
        return self._operation.metrics.registry

    @property
    def client(self) -> Client:
        """A client on the Manager's connection and caches, for use outside passes."""
        if self._operation.client is None:
            raise SetupError(
                "This Manager is not running. Use its client in `lifespan`, or after `wait_ready`."
            )
        return self._operation.client

    async def wait_ready(self) -> None:
        """Waits until the caches are filled, and it has joined its election or shard group."""
        operation = self._operation
        await operation.changed.until(lambda: operation.has_started or operation.has_ended)
        if operation.has_ended:
            raise RuntimeError("The Manager has stopped.")

    async def wait_settled(self) -> None:
        """Waits until all that was written before the call is dealt with. It lists everything anew.

        An object that only polls, or keeps failing, counts as settled: see `failures`. So does one
        that this replica does not own.
        """
        caught_up = False
        while True:
            await self.wait_ready()
            if not self._operation.is_idle():
                await anyio.sleep(_SETTLED_CHECK_SECONDS)
            elif caught_up:
                return
            else:
                await self._operation.relist()
                caught_up = True

    def failures(self) -> dict[tuple[str, Key], str]:
        """The error of each object whose last pass failed, by controller name and key."""
        return {
            (controller.name, key): error
            for controller in self._operation.controllers
            for key, error in controller.work.failures().items()
        }

    def _types(self) -> list[type[Any]]:
        codecs = [codec for added in self._added for codec in added.declaration.named_codecs()]
        return list(dict.fromkeys(codec.cls for codec in codecs))

    def _sharding_for(self, settings: Settings) -> Sharding | None:
        if not (group := settings.shard_group):
            return None
        return (
            attrs.evolve(self._sharding, group=group) if self._sharding else Sharding(group=group)
        )

    async def _serve(self, settings: Settings) -> None:
        if self._served:
            raise SetupError("A Manager runs only once. Make a new one.")
        if not self._added:
            raise SetupError("This Manager has nothing to run. Call manager.add(YourReconciler()).")
        self._served = True
        with STDERR.guarding(), self._operation.lifetime():
            async with self._serving_http(settings):
                await self._operation.run(self._added, settings, self._sharding_for(settings))

    def _serving_http(self, settings: Settings) -> contextlib.AbstractAsyncContextManager[None]:
        if not settings.http:
            return contextlib.nullcontext()
        # Here, so that only a process that listens pays for importing a web server.
        from reconcilekit.runtime.observing.routes import serving_http

        open_debug = settings.debug_access == "any"
        return serving_http(settings.http, self._operation, open_debug=open_debug)
