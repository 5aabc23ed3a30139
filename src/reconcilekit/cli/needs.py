"""Works out, without a cluster, what an operator must be allowed to do."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from reconcilekit.model.builtin import is_model
from reconcilekit.model.codec import Codec
from reconcilekit.model.fields import wire_name
from reconcilekit.model.resource import definition_of
from reconcilekit.runtime.reconciler.declaration import Declaration
from reconcilekit.runtime.reconciler.permissions import Grant, Target, target_of
from reconcilekit.runtime.settings import Settings

EVERYWHERE = ""

_READ = ("get", "list", "watch")
_EVENTS = Target("events.k8s.io", "events", True)
_LEASES = Target("coordination.k8s.io", "leases", True)
_NAMESPACES = Target("", "namespaces", False)


class Need(NamedTuple):
    namespace: str
    group: str
    resource: str
    names: tuple[str, ...]
    verb: str


def needs_of(declarations: Sequence[Declaration], settings: Settings, *, home: str) -> set[Need]:
    """Leaves out those that a wider one covers. `home` is the namespace of the operator's pods."""
    # A selector alone can come to match any namespace.
    watched = settings.named_namespaces or [EVERYWHERE]
    needs = {need for one in declarations for need in _of_controller(one, watched)}
    needs.update(_of_coordination(settings, [settings.lease_namespace or home]))
    if settings.namespace_selector:
        needs.update(_on(_NAMESPACES, ("list", "watch"), watched))
    return {need for need in needs if not _wider(need) & needs}


def guessed_targets(declarations: Sequence[Declaration]) -> list[Target]:
    """The untyped kinds whose plural and scope only a cluster knows."""
    targets = [target_of(codec) for one in declarations for codec in one.named_codecs()]
    return sorted({target for target in targets if target.namespaced is None})


def _of_controller(declaration: Declaration, watched: Sequence[str]) -> Iterator[Need]:
    own = target_of(declaration.codec)
    yield from _on(own, (*_READ, "patch"), watched)
    if _has_status(declaration.codec):
        yield from _on(own, ("patch",), watched, subresource="status")
    for watch in declaration.watches:
        yield from _on(target_of(watch.codec), _READ, watched)
        if watch.to is None:
            yield from _on(target_of(watch.codec), ("create", "patch"), watched)
            yield from _on(own, ("update",), watched, subresource="finalizers")
    # Events about cluster-scoped objects are kept in `default`.
    yield from _on(
        _EVENTS, ("create", "patch"), ["default"] if own.namespaced is False else watched
    )
    for permission in declaration.permissions:
        yield from _of_permission(permission, watched)


def _of_permission(permission: Grant, watched: Sequence[str]) -> Iterator[Need]:
    if permission.cluster_wide or permission.namespace:
        watched = [permission.namespace or EVERYWHERE]
    return _on(
        permission.target,
        permission.verbs,
        watched,
        subresource=permission.subresource,
        names=permission.names,
    )


def _of_coordination(settings: Settings, place: Sequence[str]) -> Iterator[Need]:
    if settings.shard_group:
        yield from _on(_LEASES, (*_READ, "create", "update", "patch", "delete"), place)
    elif settings.leader_election:
        verbs = (*_READ, "update", "patch")
        yield from _on(_LEASES, verbs, place, names=[settings.leader_election])
        # RBAC cannot see the name of an object that is being posted.
        yield from _on(_LEASES, ("create",), place)


def _on(
    target: Target,
    verbs: Iterable[str],
    namespaces: Sequence[str],
    *,
    subresource: str | None = None,
    names: Iterable[str] = (),
) -> Iterator[Need]:
    resource = f"{target.plural}/{subresource}" if subresource else target.plural
    for verb in verbs:
        for namespace in [EVERYWHERE] if target.namespaced is False else namespaces:
            yield Need(namespace, target.group, resource, tuple(sorted(names)), verb)


def _wider(need: Need) -> set[Need]:
    everywhere = need._replace(namespace=EVERYWHERE)
    return {everywhere, need._replace(names=()), everywhere._replace(names=())} - {need}


def _has_status(codec: Codec[Any]) -> bool:
    if definition_of(codec.cls):
        return "status" in map(wire_name, attrs.fields(codec.cls))
    return not is_model(codec.cls) or "status" in codec.cls.openapi_types
