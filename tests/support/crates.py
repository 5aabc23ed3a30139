"""A resource with a field of each sort of value, in its spec and its status alike."""

import json
from typing import Any, Literal

import attrs
from kubernetes_asyncio.client import V1ResourceRequirements, V1TCPSocketAction

import reconcilekit as rk

API_VERSION = "values.example.com/v1"


@attrs.define
class Slot:
    name: str = ""
    full: bool = False


@attrs.define
class Cargo:
    ready: bool = False
    count: int = 0
    text: str = ""
    note: str | None = None
    ratio: float | None = None
    limit: int | None = 3
    mode: Literal["a", "b"] | None = "a"
    share: Literal[0.5, 1.0] = 0.5
    blob: bytes | None = None
    anything: Any = None
    values: dict[str, Any] = attrs.Factory(dict)
    names: dict[str, str] = attrs.Factory(dict)
    maybe: dict[str, int | None] = attrs.Factory(dict)
    gaps: list[int | None] = attrs.Factory(list)
    slot: Slot = attrs.Factory(Slot)
    slots: list[Slot] = attrs.Factory(list)
    resources: V1ResourceRequirements | None = None
    probe: V1TCPSocketAction | None = None


@rk.resource(group="values.example.com", version="v1")
class Crate(rk.Resource):
    spec: Cargo = attrs.Factory(Cargo)
    status: Cargo = attrs.Factory(Cargo)


def crate(namespace, name="one", **spec):
    return Crate(metadata=rk.ObjectMeta(name=name, namespace=namespace), spec=Cargo(**spec))


def plain(namespace, name="one", *, kind="Crate", **spec):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec}


async def stored(client, namespace, name="one", *, kind="Crate"):
    return await client.get(rk.Untyped.of(API_VERSION, kind), name, namespace=namespace)


def exactly(value):
    """Text that is equal for equal JSON. In Python, True == 1."""
    return json.dumps(value, sort_keys=True)


def without(keywords, schema):
    """A CRD less these keywords, as one that is older or written by hand."""
    if isinstance(schema, list):
        return [without(keywords, item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {key: without(keywords, item) for key, item in schema.items() if key not in keywords}
