"""Finds out why an object is, or is not, being worked on."""

import time
from typing import Any

from reconcilekit.api.errors import ApiError, NotFound
from reconcilekit.cache.store import Entry
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.resource import definition_of
from reconcilekit.runtime.cluster import HOME
from reconcilekit.runtime.controller.controller import Controller
from reconcilekit.runtime.debug.reports import Explanation, PassReport
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.passes.deps import Request
from reconcilekit.scheduling.stats import KeyStatus

Facts = dict[str, Any]

_READ_SECONDS = 3.0


async def explain(runtime: ManagerRuntime, kind: str, key: Key) -> list[Explanation]:
    """One for each controller of the kind, which is named as kubectl would, or by controller."""
    controllers = [one for one in runtime.controllers if kind.lower() in _names_of(one)]
    if not controllers:
        kinds = sorted({one.home.deps.primary.kind for one in runtime.controllers})
        raise SetupError(
            f"This operator does not reconcile {kind!r}. "
            + (f"Ask about {' or '.join(kinds)}." if kinds else "It is still starting.")
        )
    return [await _explain(runtime, controller, key) for controller in controllers]


def _names_of(controller: Controller) -> set[str]:
    resource = controller.home.deps.primary.resource
    definition = definition_of(controller.home.deps.codec.cls)
    names = {
        resource.kind.lower(),
        resource.plural,
        *(definition.short_names if definition else ()),
    }
    return {controller.name.lower(), *names, *(f"{name}.{resource.group}" for name in names)}


async def _explain(runtime: ManagerRuntime, controller: Controller, key: Key) -> Explanation:
    primary = controller.home.deps.primary
    key = key if primary.resource.namespaced else Key("", key.name)
    facts = await _facts_of(runtime, controller, key)
    reflector = primary.reflector(key.namespace)
    if reflector and reflector.error and not facts.get("detail"):
        facts["detail"] = (
            f"This may be out of date, because the watch is failing. {reflector.error}"
        )
    if fights := controller.home.fights.describe(key):
        facts["detail"] = f"{facts.get('detail', '')} {fights}".strip()
    now = time.monotonic()
    passes = [
        PassReport(
            ended_ago=now - past.ended,
            took=past.seconds,
            waited=past.waited,
            cause=str(past.cause),
            lane=str(past.lane),
            result=past.result,
        )
        for past in runtime.histories[controller.name].of(Request(HOME, key))
    ]
    return Explanation(
        controller=controller.name,
        kind=primary.kind,
        key=str(key),
        last_error=controller.errors().get(Request(HOME, key)),
        passes=passes,
        **facts,
    )


async def _facts_of(runtime: ManagerRuntime, controller: Controller, key: Key) -> Facts:
    primary = controller.home.deps.primary
    if facts := _as_running(controller, key) or _as_queued(controller.home.runner.status_of(key)):
        return facts
    if runtime.has_started and not primary.watches_namespace(key.namespace):
        return _state("out of scope", f"Namespace {key.namespace} is not watched.")
    if not controller.home.is_open(key.namespace):
        return _state("not started", _what_it_waits_for(controller))
    if entry := primary.store.get(key):
        return _as_idle(runtime, controller, entry)
    try:
        path = primary.resource.path(key.namespace, key.name)
        connection = controller.home.deps.cluster.client.connection
        body = await connection.request("GET", path, timeout=_READ_SECONDS)
    except NotFound:
        return _state("not found")
    except ApiError as error:
        return _state("unknown", f"It is not cached here, and cannot be read. {error}")
    if not primary.is_in_scope(decode_metadata(body)):
        return _state("out of scope", f"It does not match: {controller.home.deps.scope}.")
    if primary.selects(entry := primary.parse(body)):
        return _state("not seen yet", "It exists, but the watch has not told of it.")
    return _as_idle(runtime, controller, entry)


def _as_running(controller: Controller, key: Key) -> Facts | None:
    for run in controller.running():
        if job := run.jobs.get(Request(HOME, key)):
            return {
                "state": "running",
                "cause": str(job.cause),
                "lane": str(job.lane),
                "group": run.group,
                "failures": job.failures,
                "seconds": time.monotonic() - run.began,
            }
    return None


def _as_queued(status: KeyStatus | None) -> Facts | None:
    if status is None:
        return None
    same = ("state", "group", "failures", "ahead_in_group", "ahead_in_other_groups", "rival_groups")
    return {name: getattr(status, name) for name in same} | {
        "detail": status.limit or "",
        "cause": str(status.cause),
        "lane": str(status.lane),
        "seconds": None if status.state in ("halted", "running") else abs(status.due_in),
    }


def _as_idle(runtime: ManagerRuntime, controller: Controller, entry: Entry) -> Facts:
    slot, handover = controller.home.runner.slot_of(entry), runtime.handover
    if Request(HOME, entry.key) in controller.errors():
        return _state("halted")
    if slot is None:
        return _state("out of scope", "Its batch_key is None.")
    if handover is None or slot in handover.served:
        return _state("settled")
    holder = handover.holder_of(slot)
    if holder is None:
        return _state("between replicas", "No replica holds its slot.")
    if handover.holds(slot):
        return _state(
            "between replicas",
            "This replica holds it, but is loading it, draining it or waiting out a new Lease.",
        )
    return _state("on another replica") | {"replica": holder}


def _what_it_waits_for(controller: Controller) -> str:
    for informer in controller.home.deps.cluster.informers:
        for reflector in informer.reflectors.values():
            if reflector.error and not reflector.has_synced:
                return str(reflector.error)
    return "Its caches are filling, or its lifespan is opening."


def _state(state: str, detail: str = "") -> Facts:
    return {"state": state, "detail": detail}
