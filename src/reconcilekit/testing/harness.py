"""Runs operators for one test: on the local control plane, and in that test's namespace."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import anyio
import anyio.to_thread
import attrs
from prometheus_client import CollectorRegistry, Metric

from reconcilekit.api.client import Client, rest_client_of
from reconcilekit.api.kubeconfig import Kubeconfig
from reconcilekit.concurrency import background_tasks
from reconcilekit.model.checks import checked_namespaces
from reconcilekit.model.codec import Codec
from reconcilekit.model.errors import SetupError
from reconcilekit.model.resource import definition_of
from reconcilekit.runtime.controller.controller import ControllerSpec
from reconcilekit.runtime.manager import Manager, new_runtime, running_as, runtime_of, spec_of
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.reconciler.base import BaseReconciler
from reconcilekit.runtime.settings import Settings
from reconcilekit.scheduling.policy import Result
from reconcilekit.testing.control_plane import ControlPlane
from reconcilekit.testing.evidence import object_report
from reconcilekit.testing.operator import TIMEOUT, Operator
from reconcilekit.testing.single_pass import SinglePass

Runnable = Manager | BaseReconciler[Any]


class Harness:
    """What the pytest fixtures do, for one test."""

    def __init__(self, plane: ControlPlane, namespace: str) -> None:
        self._plane = plane
        self._namespace = namespace

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Client]:
        async with Client.connect(kubeconfig=self._plane.kubeconfig) as client:
            rest_client_of(client).namespace = self._namespace
            yield client

    @contextlib.asynccontextmanager
    async def run(
        self,
        operator: Runnable,
        /,
        *,
        namespaces: Iterable[str] | None = None,
        all_namespaces: bool = False,
        kubeconfig: Kubeconfig | None = None,
        timeout: float = TIMEOUT,
    ) -> AsyncIterator[Operator]:
        """Installs the CRDs of its own classes, and runs it for the length of the block."""
        manager = _manager_of(operator)
        await self._install_crds_of(manager)
        if all_namespaces and namespaces is not None:
            raise SetupError("Give rk_run either namespaces= or all_namespaces=True.")
        watched = () if all_namespaces else checked_namespaces(namespaces) or (self._namespace,)
        with _renewed(manager, self._overrides(watched, kubeconfig)):
            async with self.connect() as client, _serving(manager, timeout=timeout):
                yield Operator(manager, client)

    async def reconcile(
        self, operator: Runnable, obj: object, /, *, timeout: float = TIMEOUT
    ) -> Result | None:
        """Runs one pass on the stored object. Returns its result, or raises what it raised."""
        __tracebackhide__ = True
        manager = _manager_of(operator)
        async with self.connect() as client:
            codec, _, key = await rest_client_of(client).locate(obj, None, None)
            await self._install_crds_of(manager)
            stored = await client.get(codec.cls, key.name, namespace=key.namespace)
        overrides = self._overrides((key.namespace or self._namespace,), None)
        controller, single = (
            attrs.evolve(_controller_for(manager, codec), only=key),
            SinglePass(manager),
        )
        with _renewed(manager, overrides, controllers=[controller], observers=[lambda _: single]):
            async with _serving(manager, timeout=timeout):
                with anyio.move_on_after(timeout) as wait:
                    outcome = await single.outcome(key)
                if wait.cancelled_caught:
                    report = await object_report(manager, codec, key, stored)
                    raise AssertionError(f"The pass had not ended after {timeout:g} s.\n{report}")
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _install_crds_of(self, manager: Manager) -> None:
        # Not `install`, which insists on external kinds: the watch on one may be optional.
        classes = list(filter(definition_of, spec_of(manager).types()))
        await anyio.to_thread.run_sync(self._plane._crds.install_classes, classes)

    def _overrides(self, namespaces: tuple[str, ...], kubeconfig: Kubeconfig | None) -> Settings:
        """A new Lease would have to be waited out, and a port may be another test's."""
        return Settings(
            mode="normal",
            namespaces=namespaces,
            namespace_selector="",
            kubeconfig=kubeconfig or self._plane.kubeconfig,
            context="",
            leader_election="",
            shard_group="",
            http="",
        )


def _manager_of(operator: Runnable) -> Manager:
    if isinstance(operator, Manager):
        return operator
    manager = Manager()
    manager.add(operator)
    return manager


def _controller_for(manager: Manager, codec: Codec[Any]) -> ControllerSpec:
    found = [
        one
        for one in spec_of(manager).controllers
        if (one.declaration.codec.api_version, one.declaration.codec.kind)
        == (codec.api_version, codec.kind)
    ]
    if len(found) != 1:
        raise SetupError(
            f"{len(found)} of these reconcilers are for {codec.kind} ({codec.api_version}). "
            "Pass the one reconciler that is to run."
        )
    return found[0]


# A pass that never ends must not hold up each test for the production grace.
_LONGEST_GRACE_SECONDS = 2.0


@contextlib.contextmanager
def _renewed(manager: Manager, overrides: Settings, **changes: Any) -> Iterator[ManagerRuntime]:
    """A Manager runs only once, but many tests want a module's, and its code may use its client."""
    own = runtime_of(manager)
    if own.has_begun and not own.has_ended:
        raise SetupError("This Manager is already running. Make another for a second replica.")
    grace = min(own.spec.shutdown_grace, _LONGEST_GRACE_SECONDS)
    settings = overrides.over(own.spec.settings)
    runtime = new_runtime(
        attrs.evolve(own.spec, settings=settings, shutdown_grace=grace, **changes)
    )
    registry = runtime.metrics.registry
    registry.register(_UsersMetrics(own.metrics.registry, registry))
    with running_as(manager, runtime):
        yield runtime


@contextlib.asynccontextmanager
async def _serving(manager: Manager, *, timeout: float) -> AsyncIterator[None]:
    """Stops it as SIGTERM would, so that `lifespan` can clean up."""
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
