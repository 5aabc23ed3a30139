"""Runs operators for one test: on the local control plane, and in that test's namespace."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any

import anyio
import anyio.to_thread

from reconcilekit.api.client import Client
from reconcilekit.api.kubeconfig import Kubeconfig
from reconcilekit.model.errors import SetupError
from reconcilekit.model.namespaces import checked_namespaces
from reconcilekit.model.resource import definition_of
from reconcilekit.runtime.authoring.reconciler import BaseReconciler
from reconcilekit.runtime.manager import Manager
from reconcilekit.runtime.operating.settings import Settings
from reconcilekit.scheduling.results import Result
from reconcilekit.testing.control_plane import ControlPlane
from reconcilekit.testing.evidence import object_report
from reconcilekit.testing.loan import renewed, serving
from reconcilekit.testing.operator import TIMEOUT, Operator
from reconcilekit.testing.single_pass import SinglePass

Runnable = Manager | BaseReconciler[Any]


class Bench:
    def __init__(self, plane: ControlPlane, namespace: str) -> None:
        self._plane = plane
        self._namespace = namespace

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Client]:
        async with Client.connect(kubeconfig=self._plane.kubeconfig) as client:
            client._namespace = self._namespace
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
        with renewed(manager, self._overrides(watched, kubeconfig)):
            async with self.connect() as client, serving(manager, timeout=timeout):
                yield Operator(manager, client)

    async def reconcile(
        self, operator: Runnable, obj: object, /, *, timeout: float = TIMEOUT
    ) -> Result | None:
        """Runs one pass on the stored object. Returns its result, or raises what it raised."""
        __tracebackhide__ = True
        manager = _manager_of(operator)
        async with self.connect() as client:
            codec, _, key = await client._locate(obj, None, None)
            await self._install_crds_of(manager)
            stored = await client.get(codec.cls, key.name, namespace=key.namespace)
        with renewed(manager, self._overrides((key.namespace or self._namespace,), None)):
            _keep_controller_of(manager, codec.api_version, codec.kind)
            single = SinglePass(manager, key)
            async with serving(manager, timeout=timeout):
                with anyio.move_on_after(timeout) as wait:
                    outcome = await single.outcome()
                if wait.cancelled_caught:
                    report = await object_report(manager, codec, key, stored)
                    raise AssertionError(f"The pass had not ended after {timeout:g} s.\n{report}")
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _install_crds_of(self, manager: Manager) -> None:
        # Not `install`, which insists on external kinds: the watch on one may be optional.
        classes = list(filter(definition_of, manager._types()))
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


def _keep_controller_of(manager: Manager, api_version: str, kind: str) -> None:
    manager._added = [
        one
        for one in manager._added
        if (one.declaration.codec.api_version, one.declaration.codec.kind) == (api_version, kind)
    ]
    if len(manager._added) != 1:
        raise SetupError(
            f"{len(manager._added)} of these reconcilers are for {kind} ({api_version}). "
            "Pass the one reconciler that is to run."
        )
