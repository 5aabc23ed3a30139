"""A resource, and webhooks made of plain functions, for the tests of admission."""

import types

import attrs

import reconcilekit as rk

GROUP = "admission.example.com"


@attrs.define
class Retention:
    days: int = 7
    tier: str | None = None


@attrs.define
class VaultSpec:
    size: int
    region: str | None = None
    retention: Retention | None = None


@rk.resource(group=GROUP, version="v1")
class Vault(rk.Resource):
    spec: VaultSpec


def vault(name="one", *, labels=None, **spec):
    """As a dict, so that it can hold what the class refuses."""
    metadata = {"name": name, "labels": labels or {}}
    spec = {"size": 1} | spec
    return {"apiVersion": f"{GROUP}/v1", "kind": "Vault", "metadata": metadata, "spec": spec}


def webhook(cls=Vault, **members):
    """`mutate` and `validate` are functions of the object and the request."""
    body = {name: staticmethod(one) if callable(one) else one for name, one in members.items()}
    return types.new_class("Made", (rk.Webhook[cls],), exec_body=lambda own: own.update(body))()


def manager_with(*webhooks, **options):
    manager = rk.Manager(**options)
    for one in webhooks:
        manager.add_webhook(one)
    return manager


async def allow(obj, request):
    pass
