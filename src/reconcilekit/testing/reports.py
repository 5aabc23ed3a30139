"""What a test is shown when a wait times out."""

import textwrap
from typing import Any

import yaml

from reconcilekit.api.client import Client
from reconcilekit.model.codec import Codec
from reconcilekit.model.key import Key
from reconcilekit.runtime.debug.inspection import explain
from reconcilekit.runtime.debug.reports import describe
from reconcilekit.runtime.manager import Manager, runtime_of
from reconcilekit.telemetry.logs import printable

_MOST_OBJECTS = 3
_MOST_FAILURES = 10


def is_same_kind(one: Codec[Any], other: Codec[Any]) -> bool:
    return (one.api_version, one.kind) == (other.api_version, other.kind)


async def object_report(manager: Manager, codec: Codec[Any], key: Key, obj: object) -> str:
    """The object, and its place in the queue of each controller that reconciles it."""
    text = "It does not exist.\n" if obj is None else _as_yaml(codec.encode(obj))
    for controller in runtime_of(manager).controllers:
        declaration = controller.spec.declaration
        if is_same_kind(declaration.codec, codec) and not declaration.in_fleet:
            explanations = await explain(runtime_of(manager), controller.name, key)
            text += "".join(describe(e) for e in explanations if e.controller == controller.name)
    return printable(text)


async def queue_report(manager: Manager, client: Client) -> str:
    """The first few objects that keep the operator from settling."""
    busy = [
        (controller.home.deps.codec, entry.key)
        for controller in runtime_of(manager).controllers
        if not controller.spec.declaration.in_fleet
        for entry in controller.home.deps.primary.store.entries()
        if (place := controller.home.runner.status_of(entry.key))
        and place.state not in ("polling", "halted")
    ]
    text = f"Objects with work left: {len(busy)}\n"
    for codec, key in busy[:_MOST_OBJECTS]:
        obj = await client.get_or_none(codec.cls, key.name, namespace=key.namespace)
        text += await object_report(manager, codec, key, obj)
    return text + failures_of(manager)


def failures_of(manager: Manager) -> str:
    lines = sorted(f"  {name} {key}: {error}" for (name, key), error in manager.failures().items())
    heading = f"Objects that are failing: {len(lines)}"
    return printable("\n".join([heading, *lines[:_MOST_FAILURES]]))


def _as_yaml(document: dict[str, Any]) -> str:
    metadata = document["metadata"]
    metadata.pop("managedFields", None)
    if document["kind"] == "Secret":
        # kubectl keeps a copy of the data in an annotation.
        for holder, part in ((document, "data"), (metadata, "annotations")):
            holder[part] = dict.fromkeys(holder.get(part) or (), "(hidden)")
    return textwrap.indent(yaml.safe_dump(document, allow_unicode=True, sort_keys=False), "  ")
