"""Decides as whom, and where, an App acts."""

import contextlib
from collections.abc import AsyncIterator

import reconcilekit as rk

from ..fetch.local import Secret, read_keys
from ..problems import Problem
from ..resources import App
from .remotes import Remotes
from .target import Target


async def own_user_name(client: rk.Client) -> str:
    review = rk.Untyped.of("authentication.k8s.io/v1", "SelfSubjectReview")()
    return str((await client.create(review))["status"]["userInfo"]["username"])


@contextlib.asynccontextmanager
async def target_of(
    app: App, ctx: rk.Context, remotes: Remotes, *, controller: str
) -> AsyncIterator[Target]:
    spec, tenant = app.spec, app.metadata.namespace

    def target(client: rk.Client, namespace: str) -> Target:
        return Target(
            client=client,
            owner=f"App {rk.Key.of(app)}",
            namespace=spec.default_namespace or namespace,
            is_confidential=spec.is_confidential,
        )

    if spec.cluster:
        secret = spec.cluster.kubeconfig_secret_ref
        keys = await read_keys(ctx, Secret, secret.name, only=secret.key)
        async with remotes.borrow(tenant, keys[secret.key]) as remote:
            yield target(remote.client, spec.cluster.namespace or remote.namespace)
        return

    user = f"system:serviceaccount:{tenant}:{spec.service_account_name}"
    if user == controller:
        raise Problem(
            "AccountRefused", "That is the controller's own service account. Name another one."
        )
    yield target(ctx.client.impersonate(user=user), tenant)
