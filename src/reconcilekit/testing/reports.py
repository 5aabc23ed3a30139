"""What a test is shown when a wait times out."""

import textwrap
from typing import Any

import msgspec
import yaml

from reconcilekit.api.client import Client
from reconcilekit.model.codec import Codec
from reconcilekit.model.key import Key
from reconcilekit.runtime.controller.source import Source
from reconcilekit.runtime.debug.inspection import explain
from reconcilekit.runtime.debug.reports import describe
from reconcilekit.runtime.debug.snapshot import members_of
from reconcilekit.runtime.manager import Manager, runtime_of
from reconcilekit.runtime.passes.deps import Request
from reconcilekit.telemetry.logs import one_line, printable

_MOST_OBJECTS = 3
_MOST_FAILURES = 10


def is_same_kind(one: Codec[Any], other: Codec[Any]) -> bool:
    return (one.api_version, one.kind) == (other.api_version, other.kind)


async def object_report(
    manager: Manager, codec: Codec[Any], key: Key, obj: object, cluster: str = ""
) -> str:
    """The object, and its place in the queue of each controller that reconciles it."""
    text = "It does not exist.\n" if obj is None else _as_yaml(codec.encode(obj))
    return printable(text + await _places_of(manager, codec, Request(cluster, key)))


async def queue_report(manager: Manager, client: Client) -> str:
    """The first few objects that keep the operator from settling."""
    runtime = runtime_of(manager)
    busy = [
        (source.deps.codec, Request(cluster, entry.key), entry)
        for controller in runtime.controllers
        for cluster, source in controller.sources.items()
        for entry in source.deps.primary.store.entries()
        if _has_work(source, entry.key)
    ]
    text = f"Objects with work left: {len(busy)}\n"
    for codec, request, entry in busy[:_MOST_OBJECTS]:
        if request.cluster:  # From the cache, because the member may not answer.
            cached = _as_yaml({"kind": codec.kind} | msgspec.json.decode(entry.body))
            text += printable(cached + await _places_of(manager, codec, request))
        else:
            obj = await client.get_or_none(codec.cls, entry.key.name, namespace=entry.key.namespace)
            text += await object_report(manager, codec, entry.key, obj)
    return text + failures_of(manager)


def failures_of(manager: Manager) -> str:
    """The objects that are failing, and the members of a fleet that cannot be used."""
    lines = sorted(f"  {name} {key}: {error}" for (name, key), error in manager.failures().items())
    heading = f"Objects that are failing: {len(lines)}"
    return printable("\n".join([heading, *lines[:_MOST_FAILURES], *_unavailable_of(manager)]))


def _unavailable_of(manager: Manager) -> list[str]:
    runtime = runtime_of(manager)
    lines = [
        one_line(
            f"  {one.name}: {one.state}"
            + (f", objects parked: {one.parked}" if one.parked else "")
            + (f". {one.last_error}" if one.last_error else "")
        )
        for one in (members_of(runtime).report().clusters if runtime.fleet else ())
        if one.state in ("connecting", "down", "refused")
    ]
    return [f"Clusters that are not ready: {len(lines)}", *lines[:_MOST_FAILURES]] if lines else []


def _has_work(source: Source, key: Key) -> bool:
    place = source.runner.status_of(key)
    return place is not None and place.state not in ("polling", "halted")


async def _places_of(manager: Manager, codec: Codec[Any], request: Request) -> str:
    """If it names no cluster, the controllers of the fleet look for the object in theirs."""
    runtime, text = runtime_of(manager), ""
    for controller in runtime.controllers:
        declaration = controller.spec.declaration
        if is_same_kind(declaration.codec, codec) and (declaration.in_fleet or not request.cluster):
            explanations = await explain(runtime, controller.name, request.key, request.cluster)
            text += "".join(describe(e) for e in explanations if e.controller == controller.name)
    return text


def _as_yaml(document: dict[str, Any]) -> str:
    metadata = document["metadata"]
    metadata.pop("managedFields", None)
    if document["kind"] == "Secret":
        # kubectl keeps a copy of the data in an annotation.
        for holder, part in ((document, "data"), (metadata, "annotations")):
            holder[part] = dict.fromkeys(holder.get(part) or (), "(hidden)")
    return textwrap.indent(yaml.safe_dump(document, allow_unicode=True, sort_keys=False), "  ")
