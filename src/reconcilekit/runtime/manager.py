"""The front door: says what to run and where, and runs it once."""

import contextlib
import functools
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NoReturn

import anyio
from prometheus_client import CollectorRegistry

from reconcilekit.api.client import Client
from reconcilekit.api.kubeconfig import Kubeconfig
from reconcilekit.coordination.sharding import Sharding
from reconcilekit.model.checks import checked_namespaces, instance_of, not_negative, optional
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector, SelectorLike
from reconcilekit.runtime.builder import ManagerSpec
from reconcilekit.runtime.controller.controller import ControllerSpec
from reconcilekit.runtime.debug.gauges import Gauges
from reconcilekit.runtime.fleet.base import Fleet
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.process.main import Companion, run_process
from reconcilekit.runtime.reconciler.base import BaseReconciler
from reconcilekit.runtime.reconciler.declaration import declaration_of
from reconcilekit.runtime.reconciler.permissions import Permission
from reconcilekit.runtime.settings import DebugAccess, Mode, Settings
from reconcilekit.runtime.tracing.switch import tracing
from reconcilekit.runtime.webhooks.base import Webhook
from reconcilekit.scheduling.fairness import Fairness, by_cluster
from reconcilekit.scheduling.policy import (
    Backoff,
    Debounce,
    LanePolicy,
)

_SETTLED_CHECK_SECONDS = 0.02


class Manager:
    """Runs reconcilers against one cluster, and against the members of its `fleet`.

    `namespaces` and `namespace_selector` limit all namespaced types, `selector` the types that are
    reconciled, and `mode` which controllers run. With `leader_election`, the name of a Lease, one
    replica works at a time; with `sharding`, all do. `http` is a `HOST:PORT` for probes, metrics
    and the debug routes, and `debug_access` says whom those last answer.
    `shutdown_grace` is how many seconds running passes get to finish before they are cancelled.
    Webhooks are served at `webhook_address`, by default `:9443`, with the `tls.crt` and `tls.key`
    in `webhook_cert_dir`, or else with certificates made for `webhook_service`, a `NAMESPACE/NAME`.
    `metrics_address` moves `/metrics` to an HTTPS port, for callers whom the cluster's RBAC allows,
    with the certificate in `metrics_cert_dir` or else a self-signed one.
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
        webhook_address: str | None = None,
        webhook_cert_dir: str | os.PathLike[str] | None = None,
        webhook_service: str | None = None,
        fleet: Fleet | None = None,
        metrics_address: str | None = None,
        metrics_cert_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        not_negative("Manager(shutdown_grace=)", shutdown_grace)
        optional(instance_of(Sharding))("Manager(sharding=)", sharding)
        optional(instance_of(Fleet))("Manager(fleet=)", fleet)
        settings = Settings(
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
            webhook_address=webhook_address,
            webhook_cert_dir=os.fspath(webhook_cert_dir) if webhook_cert_dir else None,
            webhook_service=webhook_service,
            metrics_address=metrics_address,
            metrics_cert_dir=os.fspath(metrics_cert_dir) if metrics_cert_dir else None,
        )
        spec = ManagerSpec(
            settings=settings, sharding=sharding, shutdown_grace=shutdown_grace, fleet=fleet
        )
        self._runtime = new_runtime(spec)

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
        in_fleet: bool = False,
    ) -> None:
        """Adds a controller. Times are seconds, and `None` turns one off.

        `workers` caps its passes at once, `timeout` cancels one, and every object gets one in each
        `resync` period. `selector` limits the reconciled type, not what it owns or watches.
        With `in_fleet`, it runs on the objects of every member of the fleet, and not at home.
        Unless `fairness` says otherwise, each member then gets an equal share of the workers.
        """
        if self._runtime.has_begun:
            raise SetupError("This Manager has started. Add every reconciler before running it.")
        declaration = declaration_of(reconciler, in_fleet=in_fleet)
        if (in_fleet or declaration.fleet_children) and not self._runtime.spec.fleet:
            raise SetupError(
                f"{type(reconciler).__name__} has in_fleet=True, but this Manager has no fleet. "
                'Give it one: rk.Manager(fleet=rk.Fleet(namespace="fleet")).'
            )
        if any(declaration.name == other.name for other in self._runtime.spec.declarations):
            raise SetupError(
                f"Two reconcilers are named {declaration.name!r}. "
                f'Give {type(reconciler).__name__} one of its own: name = "...".'
            )
        spec = ControllerSpec(
            reconciler=reconciler,
            declaration=declaration,
            workers=workers,
            timeout=timeout,
            resync=resync,
            selector=Selector.parse(selector),
            fairness=Fairness(by=by_cluster) if in_fleet and fairness is None else fairness,
            lanes=lanes,
            backoff=backoff,
            debounce=debounce,
        )
        self._runtime.spec.controllers.append(spec)

    def add_webhook(self, webhook: Webhook[Any], /) -> None:
        """Adds an admission webhook. Every replica serves it, a standby too."""
        from reconcilekit.runtime.webhooks.convertible import with_conversion_checks
        from reconcilekit.runtime.webhooks.declaration import webhook_declaration_of

        if self._runtime.has_begun:
            raise SetupError("This Manager has started. Add every webhook before running it.")
        spec, declaration = self._runtime.spec, webhook_declaration_of(webhook)
        if any(declaration.name == other.name for other in spec.webhooks):
            raise SetupError(
                f"Two webhooks are named {declaration.name!r}. "
                f'Give {type(webhook).__name__} one of its own: name = "...".'
            )
        spec.webhooks = with_conversion_checks([*spec.webhooks, declaration], spec.conversions)

    def add_conversion(
        self,
        spoke: type[Any],
        hub: type[Any],
        /,
        *,
        up: Callable[[dict[str, Any]], None],
        down: Callable[[dict[str, Any]], None],
    ) -> None:
        """Serves `spoke` as another version of `hub`.

        `up` edits the wire form of a `spoke` in place into that of a `hub`, and `down` edits it
        back. What they leave alone carries over.
        """
        from reconcilekit.model.conversion import Conversion, check_conversion
        from reconcilekit.runtime.webhooks.convertible import with_conversion_checks

        if self._runtime.has_begun:
            raise SetupError("This Manager has started. Add every conversion before running it.")
        spec, conversion = self._runtime.spec, Conversion(spoke, hub, up, down)
        check_conversion(conversion, spec.conversions)
        spec.conversions.append(conversion)
        spec.webhooks = with_conversion_checks(spec.webhooks, spec.conversions)

    def add_task(
        self,
        task: Callable[[Client], Awaitable[object]],
        /,
        *,
        name: str | None = None,
        need_leader_election: bool = True,
        permissions: Sequence[Permission] = (),
    ) -> None:
        """Runs `await task(client)` on the leader, or on every replica if it needs no election.

        It is cancelled when this replica stops or ceases to lead, and started again if it fails.
        A `TerminalError` ends the Manager. `permissions` are what `manifests` grants for it.
        """
        from reconcilekit.runtime.tasks import task_spec_of

        if self._runtime.has_begun:
            raise SetupError("This Manager has started. Add every task before running it.")
        tasks = self._runtime.spec.tasks
        tasks.append(
            task_spec_of(
                task,
                tasks,
                name=name,
                need_leader_election=need_leader_election,
                permissions=permissions,
            )
        )

    def add_health_check(
        self, name: str, check: Callable[[], object], /, *, timeout: float = 3.0
    ) -> None:
        """Fails `/healthz` while `check()` raises, returns False or outlasts `timeout` seconds.

        A function that is not async is called in a thread.
        """
        _add_check(self._runtime, "health", name, check, timeout)

    def add_ready_check(
        self, name: str, check: Callable[[], object], /, *, timeout: float = 3.0
    ) -> None:
        """As `add_health_check`, for `/readyz`."""
        _add_check(self._runtime, "ready", name, check, timeout)

    def run(self) -> NoReturn:
        """Is the whole process: reads `RECONCILEKIT_*`, sets up logs and signals, and exits."""
        run_with_flags(self, Settings())

    async def serve(self) -> None:
        """Runs inside another program, until `stop()` or cancellation. A Manager runs once."""
        await _serve(self._runtime, self._runtime.spec.settings)

    def stop(self) -> None:
        """Makes `serve` start no more passes, wait for those that are running, and return."""
        self._runtime.stop()

    @property
    def registry(self) -> CollectorRegistry:
        """What `/metrics` serves. Give it to your own metrics as `registry=`."""
        return self._runtime.metrics.registry

    @property
    def client(self) -> Client:
        """A client on the Manager's connection and caches, for use outside passes."""
        if self._runtime.client is None:
            raise SetupError(
                "This Manager is not running. Use its client in `lifespan`, or after `wait_ready`."
            )
        return self._runtime.client

    async def wait_ready(self) -> None:
        """Waits until the caches are filled, and it has joined its election or shard group."""
        runtime = self._runtime
        await runtime.changed.until(lambda: runtime.has_started or runtime.has_ended)
        if runtime.has_ended:
            raise RuntimeError("The Manager has stopped.")

    async def wait_settled(self) -> None:
        """Waits until all that was written before the call is dealt with. It lists everything anew.

        An object that only polls, or keeps failing, counts as settled: see `failures`. So does one
        that this replica does not own.
        """
        caught_up = False
        while True:
            await self.wait_ready()
            if not self._runtime.is_idle():
                await anyio.sleep(_SETTLED_CHECK_SECONDS)
            elif caught_up:
                return
            else:
                await self._runtime.relist()
                caught_up = True

    def failures(self) -> dict[tuple[str, Key], str]:
        """The error of each object whose last pass failed, by controller name and key.

        For an object in a member of the fleet, the name is `controller@member`. A task that is
        failing is there too, under `"task"` and a key with its name.
        """
        tasks = {("task", Key("", name)): one for name, one in self._runtime.task_errors.items()}
        return tasks | {
            ("@".join(filter(None, (controller.name, request.cluster))), request.key): error
            for controller in self._runtime.controllers
            for request, error in controller.errors().items()
        }


def _add_check(
    runtime: ManagerRuntime,
    probe: Literal["health", "ready"],
    name: str,
    check: Callable[[], object],
    timeout: float,
) -> None:
    from reconcilekit.runtime.checks import check_spec_of

    if runtime.has_begun:
        raise SetupError("This Manager has started. Add every check before running it.")
    runtime.spec.checks.append(check_spec_of(probe, name, check, timeout, runtime.spec.checks))


def new_runtime(spec: ManagerSpec) -> ManagerRuntime:
    runtime = ManagerRuntime(spec, [tracing, _http_server, _metrics_server, _webhook_server])
    runtime.metrics.registry.register(Gauges(runtime))
    return runtime


def runtime_of(manager: Manager) -> ManagerRuntime:
    return manager._runtime  # noqa: SLF001


def spec_of(manager: Manager) -> ManagerSpec:
    return runtime_of(manager).spec


@contextlib.contextmanager
def running_as(manager: Manager, runtime: ManagerRuntime) -> Iterator[None]:
    """Gives a Manager another runtime for a while, so that one Manager can serve many tests."""
    own, manager._runtime = runtime_of(manager), runtime  # noqa: SLF001
    try:
        yield
    finally:
        manager._runtime = own  # noqa: SLF001


def run_with_flags(
    manager: Manager, flags: Settings, *, alongside: Companion | None = None
) -> NoReturn:
    """As `manager.run()`, with flags that beat the variables, and a task to run beside it."""
    runtime = runtime_of(manager)
    serve = functools.partial(_serve, runtime)
    run_process(serve, manager.stop, flags, runtime.spec.settings, alongside)


async def _serve(runtime: ManagerRuntime, settings: Settings) -> None:
    if runtime.has_begun:
        raise SetupError("A Manager runs only once. Make a new one.")
    if not (runtime.spec.controllers or runtime.spec.has_webhooks or runtime.spec.tasks):
        raise SetupError("This Manager has nothing to run. Call manager.add(YourReconciler()).")
    await runtime.run(settings)


def _http_server(
    runtime: ManagerRuntime, settings: Settings
) -> contextlib.AbstractAsyncContextManager[object]:
    if not settings.http:
        return contextlib.nullcontext()
    # Here, so that only a process that listens pays for importing a web server.
    from reconcilekit.runtime.debug.routes import serving_routes

    return serving_routes(runtime, settings)


def _metrics_server(
    runtime: ManagerRuntime, settings: Settings
) -> contextlib.AbstractAsyncContextManager[object]:
    if not settings.metrics_address:
        # An empty address turns it off on purpose.
        if settings.metrics_cert_dir and settings.metrics_address is None:
            raise SetupError(
                "The metrics have a certificate, but no port for TLS. Add --metrics-address :8443."
            )
        return contextlib.nullcontext()
    from reconcilekit.runtime.secure_metrics.server import serving_metrics

    return serving_metrics(runtime.metrics.registry, settings)


def _webhook_server(
    runtime: ManagerRuntime, settings: Settings
) -> contextlib.AbstractAsyncContextManager[object]:
    if not runtime.spec.has_webhooks:
        return contextlib.nullcontext()
    from reconcilekit.runtime.webhooks.server import serving_webhooks

    return serving_webhooks(runtime, settings)
