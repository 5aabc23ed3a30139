"""A resource, and a reconciler that notes its passes, for the tests of the runtime."""

import contextlib
from typing import NamedTuple

import attrs

import reconcilekit as rk
from reconcilekit.concurrency import background_tasks

FINALIZER = "runtime.example.com/cleanup"
QUICK_RETRIES = rk.Backoff(first=0.01, cap=0.05)
NO_RETRIES = rk.Backoff(first=3600, cap=3600)


@attrs.define
class GadgetSpec:
    size: int = 1
    source: str | None = None


@attrs.define
class GadgetStatus:
    observed_generation: int = 0
    note: str | None = None
    conditions: list[rk.Condition] = attrs.Factory(list)


@rk.resource(group="runtime.example.com", version="v1")
class Gadget(rk.Resource):
    spec: GadgetSpec
    status: GadgetStatus = attrs.Factory(GadgetStatus)


@rk.resource(group="runtime.example.com", version="v1", namespaced=False)
class Fleet(rk.Resource):
    spec: GadgetSpec
    status: GadgetStatus = attrs.Factory(GadgetStatus)


def gadget(namespace, name="one", *, labels=None, **spec):
    metadata = rk.ObjectMeta(name=name, namespace=namespace, labels=labels or {})
    return Gadget(metadata=metadata, spec=GadgetSpec(**spec))


def config_map(namespace, name="one", *, labels=None, **data):
    metadata = {"name": name, "namespace": namespace, "labels": labels or {}}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


class Pass(NamedTuple):
    name: str
    cause: rk.Cause
    lane: rk.Lane


class Noting(rk.Reconciler[Gadget]):
    """Notes each pass, and leaves the rest to `act`."""

    def __init__(self, act=None, **declared):
        self.passes = []
        self.act = act
        vars(self).update(declared)

    async def reconcile(self, obj, ctx):
        self.passes.append(Pass(obj.metadata.name, ctx.cause, ctx.lane))
        return await self.act(obj, ctx) if self.act else None

    @property
    def causes(self):
        return [one.cause for one in self.passes]

    @property
    def names(self):
        return [one.name for one in self.passes]


@contextlib.asynccontextmanager
async def running(manager):
    async with background_tasks() as tasks:
        tasks.start_soon(manager.serve)
        await manager.wait_ready()
        yield manager
