"""Finds out why an object is, or is not, being worked on."""

import time

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, NotFound
from reconcilekit.cache.store import Entry
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.errors import DecodeError, SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.resource import definition_of, plural_of
from reconcilekit.runtime.cluster import HOME
from reconcilekit.runtime.controller.controller import Controller
from reconcilekit.runtime.controller.source import Source
from reconcilekit.runtime.debug.facts import Facts, in_state, where_else
from reconcilekit.runtime.debug.reports import ClusterState, Explanation, PassReport
from reconcilekit.runtime.debug.snapshot import members_of, split_group
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.passes.deps import Request
from reconcilekit.scheduling.stats import KeyStatus

_READ_SECONDS = 3.0


async def explain(
    runtime: ManagerRuntime, kind: str, key: Key, cluster: str = HOME
) -> list[Explanation]:
    """One for each controller of the kind, which is named as kubectl would, or by controller.

    Without a `cluster`, a controller of the fleet looks for the object in the members' caches.
    """
    controllers = [one for one in runtime.controllers if kind.lower() in _names_of(one)]
    if not controllers:
        kinds = sorted({one.spec.declaration.codec.kind for one in runtime.controllers})
        raise SetupError(
            f"This operator does not reconcile {kind!r}. "
            + (f"Ask about {' or '.join(kinds)}." if kinds else "It is still starting.")
        )
    if cluster and not (controllers := [c for c in controllers if c.spec.declaration.in_fleet]):
        raise SetupError(f"This operator reconciles {kind!r} only at home. Leave out --cluster.")
    return [
        await _explain(runtime, one, Request(cluster, _key_for(one, key)))
        if cluster or not one.spec.declaration.in_fleet
        else await _search(runtime, one, _key_for(one, key))
        for one in controllers
    ]


def _resource_of(controller: Controller) -> ApiResource:
    """As a server has it. Until a member has been connected to, as its class suggests."""
    if source := next(iter(controller.sources.values()), None):
        return source.deps.primary.resource
    codec = controller.spec.declaration.codec
    known = definition_of(codec.cls)
    plural, namespaced = (
        (known.plural, known.namespaced) if known else (plural_of(codec.kind), True)
    )
    return ApiResource(codec.api_version, codec.kind, plural, namespaced, has_status=False)


def _names_of(controller: Controller) -> set[str]:
    resource = _resource_of(controller)
    definition = definition_of(controller.spec.declaration.codec.cls)
    names = {
        resource.kind.lower(),
        resource.plural,
        *(definition.short_names if definition else ()),
    }
    return {controller.name.lower(), *names, *(f"{name}.{resource.group}" for name in names)}


def _key_for(controller: Controller, key: Key) -> Key:
    return key if _resource_of(controller).namespaced else Key("", key.name)


async def _search(runtime: ManagerRuntime, controller: Controller, key: Key) -> Explanation:
    """Asks no member, since there may be hundreds."""
    members, sources = members_of(runtime), controller.sources
    having = sorted(name for name, source in sources.items() if source.deps.primary.store.get(key))
    unseen = members.count_unseen()
    if len(having) == 1 and not unseen:
        return await _explain(runtime, controller, Request(having[0], key))
    errors = controller.errors()
    found = [ClusterState(name=name, state=members.state_of(name)) for name in having]
    for one in found:
        if error := errors.get(Request(one.name, key)):
            one.detail = f"Its last pass failed: {error}"
    if having:
        state = "in several clusters" if len(having) > 1 else "in at least one cluster"
    else:
        state = "unknown" if unseen else "not found"
    caveat = f"Clusters that this replica cannot see into: {unseen}. " if unseen else ""
    missing = "" if having else "No cluster's cache has it. "
    return Explanation(
        controller=controller.name,
        kind=controller.spec.declaration.codec.kind,
        key=str(key),
        state=state,
        detail=f"{missing}{caveat}Name one with --cluster.",
        clusters=found,
    )


async def _explain(
    runtime: ManagerRuntime, controller: Controller, request: Request
) -> Explanation:
    cluster, key = request
    if cluster:
        facts = await _facts_in_member(runtime, controller, request)
    else:
        facts = await _facts_of(runtime, controller, controller.home, key)
    if facts.get("group"):
        facts["group"] = split_group(controller, facts["group"])[1]
    if source := controller.sources.get(cluster):
        reflector = source.deps.primary.reflector(key.namespace)
        if reflector and reflector.error and not facts.get("detail"):
            facts["detail"] = (
                f"This may be out of date, because the watch is failing. {reflector.error}"
            )
        if fights := source.fights.describe(key):
            facts["detail"] = f"{facts.get('detail', '')} {fights}".strip()
        if runtime.fleet:
            facts["clusters"] = members_of(runtime).unavailable_to(controller, source, key)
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
        for past in runtime.histories[controller.name].of(request)
    ]
    return Explanation(
        controller=controller.name,
        kind=controller.spec.declaration.codec.kind,
        key=str(key),
        cluster=cluster,
        last_error=controller.errors().get(request),
        passes=passes,
        **facts,
    )


async def _facts_in_member(
    runtime: ManagerRuntime, controller: Controller, request: Request
) -> Facts:
    members, (name, key) = members_of(runtime), request
    if facts := _as_running(controller, request) or members.as_parked(controller, request):
        return facts
    source, obstacle = controller.sources.get(name), members.obstacle_in(name)
    if obstacle is None:
        if source is None:
            reason = "Its kind is cluster-scoped, and this cluster allows only some namespaces."
            return in_state("out of scope", reason)
        return await _facts_of(runtime, controller, source, key)
    if obstacle["state"] == "cluster down" and source and source.deps.primary.store.get(key):
        stale = f"This may be out of date, because its cluster is down. {obstacle['detail']}"
        facts = await _facts_of(runtime, controller, source, key)
        if facts["state"] != "not started":
            return facts | {"detail": f"{facts.get('detail', '')} {stale}".strip()}
    return obstacle


async def _facts_of(
    runtime: ManagerRuntime, controller: Controller, source: Source, key: Key
) -> Facts:
    primary, cluster = source.deps.primary, source.deps.cluster
    request = Request(cluster.name, key)
    if facts := _as_running(controller, request) or _as_queued(source.runner.status_of(key)):
        return facts
    if runtime.has_started and cluster.has_synced and not primary.watches_namespace(key.namespace):
        return in_state("out of scope", f"Namespace {key.namespace} is not watched.")
    if not source.is_open(key.namespace):
        return in_state("not started", _what_it_waits_for(source))
    if entry := primary.store.get(key):
        return _as_idle(runtime, controller, source, entry)
    try:
        path = primary.resource.path(key.namespace, key.name)
        # A member's connection may be closed before a second try.
        body = await cluster.client.connection.request(
            "GET", path, timeout=_READ_SECONDS, retry=cluster.name == HOME
        )
        metadata = decode_metadata(body)
    except NotFound:
        return in_state("not found")
    except (ApiError, DecodeError) as error:
        return in_state("unknown", f"It is not cached here, and cannot be read. {error}")
    if not primary.is_in_scope(metadata):
        return in_state("out of scope", f"It does not match: {source.deps.scope}.")
    if primary.selects(entry := primary.parse(body)):
        return in_state("not seen yet", "It exists, but the watch has not told of it.")
    return _as_idle(runtime, controller, source, entry)


def _as_running(controller: Controller, request: Request) -> Facts | None:
    for run in controller.running():
        if job := run.jobs.get(request):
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


def _as_idle(
    runtime: ManagerRuntime, controller: Controller, source: Source, entry: Entry
) -> Facts:
    slot, handover = source.runner.slot_of(entry), runtime.handover
    if Request(source.deps.cluster.name, entry.key) in controller.errors():
        return in_state("halted")
    if slot is None:
        return in_state("out of scope", "Its batch_key is None.")
    if handover is None or slot in handover.served:
        return in_state("settled")
    return where_else(handover, slot)


def _what_it_waits_for(source: Source) -> str:
    for informer in source.deps.cluster.informers:
        for reflector in informer.reflectors.values():
            if reflector.error and not reflector.has_synced:
                return str(reflector.error)
    return "Its caches are filling, or its lifespan is opening."
