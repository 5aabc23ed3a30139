"""Decides as whom, and where, an App acts."""

import contextlib
from collections.abc import AsyncIterator

import attrs

import reconcilekit as rk

from ..fetch.local import SOURCE_MISSING, Secret, read_keys
from ..problems import Problem
from ..resources import App, KubeconfigReference
from ..settings import Settings
from .remotes import Remotes
from .target import Target


class Targets:
    def __init__(self, settings: Settings, *, controller: str) -> None:
        """`controller` is this process's user name, which no App may act as."""
        self._controller = controller
        self._cluster_seconds = settings.cluster_seconds
        self._remotes = Remotes(settings)
        self._last_kubeconfigs: dict[rk.Key, bytes] = {}

    @contextlib.asynccontextmanager
    async def open(self, app: App, ctx: rk.Context) -> AsyncIterator[Target]:
        cluster, tenant = app.spec.cluster, app.metadata.namespace
        if cluster is None:
            yield _target(app, ctx.client.impersonate(user=self._account_of(app)), tenant)
            return
        kubeconfig = await self._kubeconfig(app, cluster.kubeconfig_secret_ref, ctx)
        async with self._remotes.borrow(tenant, kubeconfig) as remote:
            # The pool's copy, which the Apps of one kubeconfig share.
            self._last_kubeconfigs[rk.Key.of(app)] = remote.kubeconfig
            target = _target(app, remote.client, cluster.namespace or remote.namespace)
            yield attrs.evolve(target, request_seconds=self._cluster_seconds)

    def forget(self, key: rk.Key) -> None:
        self._last_kubeconfigs.pop(key, None)

    async def aclose(self) -> None:
        await self._remotes.aclose()

    def _account_of(self, app: App) -> str:
        user = f"system:serviceaccount:{app.metadata.namespace}:{app.spec.service_account_name}"
        if user == self._controller:
            raise Problem(
                "AccountRefused", "That is the controller's own service account. Name another one."
            )
        return user

    async def _kubeconfig(self, app: App, secret: KubeconfigReference, ctx: rk.Context) -> bytes:
        try:
            return (await read_keys(ctx, Secret, secret.name, only=secret.key))[secret.key]
        except Problem as problem:
            # Deleting a namespace, or a folder of manifests, may take the Secret before the App.
            last = self._last_kubeconfigs.get(rk.Key.of(app))
            if last and problem.reason == SOURCE_MISSING and app.metadata.deletion_timestamp:
                return last
            raise


async def own_user_name(client: rk.Client) -> str:
    review = rk.Untyped.of("authentication.k8s.io/v1", "SelfSubjectReview")()
    return str((await client.create(review))["status"]["userInfo"]["username"])


def _target(app: App, client: rk.Client, namespace: str) -> Target:
    return Target(
        client=client,
        owner=f"App {rk.Key.of(app)}",
        namespace=app.spec.default_namespace or namespace,
        is_confidential=app.spec.is_confidential,
    )
