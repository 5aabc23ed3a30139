"""Runs operators for one test: on the local control plane, and in that test's namespace."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import anyio
import anyio.to_thread
import attrs
from prometheus_client import CollectorRegistry, Metric

from reconcilekit.api.client import Client, rest_client_of
from reconcilekit.api.errors import ClusterUnavailable
from reconcilekit.api.files import Paths, read_crds
from reconcilekit.api.kubeconfig import Kubeconfig
from reconcilekit.concurrency import background_tasks
from reconcilekit.model.checks import checked_namespaces
from reconcilekit.model.codec import Codec, codec_for
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.resource import definition_of
from reconcilekit.model.untyped import Untyped
from reconcilekit.runtime.controller.controller import ControllerSpec
from reconcilekit.runtime.fleet.base import Fleet
from reconcilekit.runtime.fleet.kinds import classes_in_member
from reconcilekit.runtime.manager import Manager, new_runtime, running_as, runtime_of, spec_of
from reconcilekit.runtime.passes.failures import CONNECTING
from reconcilekit.runtime.passes.lifecycle import ActivePass, Observer
from reconcilekit.runtime.reconciler.base import BaseReconciler
from reconcilekit.runtime.settings import Settings
from reconcilekit.scheduling.policy import Outcome, Result
from reconcilekit.testing.control_plane import ControlPlane, servers_of
from reconcilekit.testing.fleet import LocalFleet, Members, connect_to
from reconcilekit.testing.operator import TIMEOUT, Operator
from reconcilekit.testing.plane_pool import PlanePool
from reconcilekit.testing.reports import is_same_kind, object_report

Runnable = Manager | BaseReconciler[Any]

# A pass that never ends must not hold up each test for the production grace.
_LONGEST_GRACE_SECONDS = 2.0
_NO_PASS_IN_A_FLEET = (
    "rk_reconcile cannot run a pass that needs a member of the fleet. An operator connects to a "
    "member only once it needs it, so one pass is not enough. Use rk_run and operator.settle()."
)


class Harness:
    """What the pytest fixtures do, for one test."""

    def __init__(self, plane: ControlPlane, namespace: str) -> None:
        self._plane = plane
        self._namespace = namespace
        self._members = Members()
        self._has_fleet = False

    def connect(self) -> contextlib.AbstractAsyncContextManager[Client]:
        return connect_to(self._plane, self._namespace)

    @contextlib.asynccontextmanager
    async def fleet(self, pool: PlanePool) -> AsyncIterator[LocalFleet]:
        self._has_fleet = True
        async with self.connect() as home, contextlib.AsyncExitStack() as stack:
            yield LocalFleet(home, self._members, pool, stack)

    @contextlib.asynccontextmanager
    async def run(
        self,
        operator: Runnable,
        /,
        *,
        namespaces: Iterable[str] | None = None,
        all_namespaces: bool = False,
        kubeconfig: Kubeconfig | None = None,
        crds: Paths = (),
        timeout: float = TIMEOUT,
    ) -> AsyncIterator[Operator]:
        """Installs the files of `crds` and its own classes' CRDs, and runs it for the block."""
        manager = self._manager_of(operator)
        if crds:
            await self._plane.install(crds=crds)
        await self._install_crds_of(manager)
        if spec_of(manager).fleet:
            files = await anyio.to_thread.run_sync(read_crds, crds)
            await self._members.require(files, classes_in_member(spec_of(manager).declarations))
        if all_namespaces and namespaces is not None:
            raise SetupError("Give rk_run either namespaces= or all_namespaces=True.")
        watched = () if all_namespaces else checked_namespaces(namespaces) or (self._namespace,)
        overrides = self._overrides(watched, kubeconfig)
        with _fresh_runtime(self._plane, manager, overrides, fleet=self._fleet_of(manager)):
            async with self.connect() as client, _serving(manager, timeout=timeout):
                yield Operator(manager, client, self._members)

    async def reconcile(
        self, operator: Runnable, obj: object, /, *, timeout: float = TIMEOUT
    ) -> Result | None:
        """Runs one pass on the stored object. Returns its result, or raises what it raised."""
        __tracebackhide__ = True
        manager = self._manager_of(operator)
        async with self.connect() as client:
            codec, _, key = await rest_client_of(client).locate(obj, None, None)
            controller = attrs.evolve(_controller_for(manager, codec), only=key)
            await self._install_crds_of(manager)
            # Nothing converts yet, so the object may not fit its class.
            is_converted = bool(spec_of(manager).conversions)
            cls = Untyped.of(codec.api_version, codec.kind) if is_converted else codec.cls
            stored = await client.get(cls, key.name, namespace=key.namespace)
        overrides = self._overrides((key.namespace or self._namespace,), None)
        single = _SinglePass(manager)
        with _fresh_runtime(
            self._plane,
            manager,
            overrides,
            controllers=[controller],
            observers=[lambda _: single],
            tasks=[],
            fleet=self._fleet_of(manager),
        ):
            async with _serving(manager, timeout=timeout):
                with anyio.move_on_after(timeout) as wait:
                    outcome = await single.outcome(key)
                if wait.cancelled_caught:
                    report = await object_report(manager, codec_for(cls), key, stored)
                    raise AssertionError(f"The pass had not ended after {timeout:g} s.\n{report}")
        if isinstance(outcome, ClusterUnavailable) and outcome.reason == CONNECTING:
            raise SetupError(_NO_PASS_IN_A_FLEET) from outcome
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _manager_of(self, operator: Runnable) -> Manager:
        if isinstance(operator, Manager):
            return operator
        manager = Manager(fleet=Fleet(namespace=self._namespace) if self._has_fleet else None)
        manager.add(operator)
        return manager

    def _fleet_of(self, manager: Manager) -> Fleet | None:
        """Its Secrets are in the test's namespace, so no test sees the members of another."""
        fleet = spec_of(manager).fleet
        if fleet is None or fleet.provider is not None:
            return fleet
        return attrs.evolve(fleet, namespace=self._namespace)

    async def _install_crds_of(self, manager: Manager) -> None:
        # Not `install`, which insists on external kinds: the watch on one may be optional.
        classes = list(filter(definition_of, spec_of(manager).types()))
        await anyio.to_thread.run_sync(servers_of(self._plane).crds.install_classes, classes)

    def _overrides(self, namespaces: tuple[str, ...], kubeconfig: Kubeconfig | None) -> Settings:
        """Turns off Leases, which are slow to take, and HTTP, whose port may be in use."""
        return Settings(
            mode="normal",
            namespaces=namespaces,
            namespace_selector="",
            kubeconfig=kubeconfig or self._plane.kubeconfig,
            context="",
            leader_election="",
            shard_group="",
            http="",
            metrics_address="",
        )


def _controller_for(manager: Manager, codec: Codec[Any]) -> ControllerSpec:
    controllers = spec_of(manager).controllers
    found = [one for one in controllers if is_same_kind(one.declaration.codec, codec)]
    found = [one for one in found if not one.declaration.in_fleet] or found[:1]
    if len(found) != 1:
        raise SetupError(
            f"{len(found)} of these reconcilers are for {codec.kind} ({codec.api_version}). "
            "Pass the one reconciler that is to run."
        )
    if found[0].declaration.in_fleet or found[0].declaration.fleet_children:
        raise SetupError(_NO_PASS_IN_A_FLEET)
    return found[0]


@contextlib.contextmanager
def _fresh_runtime(
    plane: ControlPlane, manager: Manager, overrides: Settings, **changes: Any
) -> Iterator[None]:
    """Gives the Manager a new runtime for the block, so that many tests can run the same one.

    A copy of the Manager would not do: the operator's code may use the original's client.
    """
    own = runtime_of(manager)
    if own.has_begun and not own.has_ended:
        raise SetupError("This Manager is already running. Make another for a second replica.")
    grace = min(own.spec.shutdown_grace, _LONGEST_GRACE_SECONDS)
    settings = overrides.over(own.spec.settings)
    runtime = new_runtime(
        attrs.evolve(own.spec, settings=settings, shutdown_grace=grace, **changes)
    )
    if own.spec.has_webhooks:
        from reconcilekit.testing.loopback import wire

        runtime.spec.settings = wire(plane, runtime).over(settings)
    registry = runtime.metrics.registry
    registry.register(_UsersMetrics(own.metrics.registry, registry))
    with running_as(manager, runtime):
        yield


@contextlib.asynccontextmanager
async def _serving(manager: Manager, *, timeout: float) -> AsyncIterator[None]:
    """Runs it for the block, and then stops it as SIGTERM would, so `lifespan` can clean up."""
    ended = anyio.Event()

    async def serve() -> None:
        await manager.serve()
        ended.set()

    async with background_tasks() as tasks:
        tasks.start_soon(serve)
        try:
            with anyio.move_on_after(timeout) as start:
                await manager.wait_ready()
        except RuntimeError:
            await ended.wait()  # `serve` is about to raise the reason.
            raise
        if start.cancelled_caught:
            checks = runtime_of(manager).readiness().items()
            problems = "; ".join(f"{name}: {problem}" for name, problem in checks if problem)
            raise AssertionError(f"The operator was not ready after {timeout:g} s ({problems}).")
        try:
            yield
        finally:
            manager.stop()
            await ended.wait()


class _UsersMetrics:
    """Shows, in the registry of one run, what the user has added to the Manager's first one."""

    def __init__(self, first: CollectorRegistry, blank: CollectorRegistry) -> None:
        self._first = first
        self._built_in = {metric.name for metric in blank.collect()}

    def collect(self) -> list[Metric]:
        return [metric for metric in self._first.collect() if metric.name not in self._built_in]


class _SinglePass(Observer):
    """Notes the outcome of a Manager's first pass, and lets no other follow."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._first: ActivePass | None = None
        self._is_over = anyio.Event()

    def pass_started(self, active: ActivePass) -> None:
        self._first = active
        runtime_of(self._manager).close_queues()  # Or the pass's own writes would start another.

    def pass_ended(self, active: ActivePass) -> None:
        self._is_over.set()

    async def outcome(self, key: Key) -> Outcome:
        async with background_tasks() as tasks:
            tasks.start_soon(self._give_up_when_settled)
            await self._is_over.wait()
        if self._first is None:
            reason = next(iter(self._manager.failures().values()), None)
            reason = reason or "It is outside the selector, or its batch_key is None."
            raise AssertionError(f"{key} got no pass. {reason}")
        return self._first.outcomes.get(next(iter(self._first.jobs)))

    async def _give_up_when_settled(self) -> None:
        await self._manager.wait_settled()
        if self._first is None:
            self._is_over.set()
