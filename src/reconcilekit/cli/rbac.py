"""Works out, without a cluster, what an operator must be allowed to do, as roles and bindings."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from reconcilekit.cli.workload import Installation, Manifest
from reconcilekit.model.builtin import is_model
from reconcilekit.model.codec import Codec
from reconcilekit.model.fields import wire_name
from reconcilekit.model.resource import definition_of
from reconcilekit.runtime.builder import ManagerSpec
from reconcilekit.runtime.reconciler.declaration import Declaration
from reconcilekit.runtime.reconciler.permissions import VERBS, Grant, Target, target_of
from reconcilekit.runtime.settings import Settings
from reconcilekit.runtime.tasks import TaskSpec
from reconcilekit.runtime.webhooks.declaration import WebhookDeclaration
from reconcilekit.runtime.webhooks.endpoint import Service
from reconcilekit.runtime.webhooks.injection import injectables_of

EVERYWHERE = ""

_READ = ("get", "list", "watch")
_EVENTS = Target("events.k8s.io", "events", True)
_LEASES = Target("coordination.k8s.io", "leases", True)
_NAMESPACES = Target("", "namespaces", False)
_SECRETS = Target("", "secrets", True)
_REVIEWS = (
    Target("authentication.k8s.io", "tokenreviews", False),
    Target("authorization.k8s.io", "subjectaccessreviews", False),
)
_GROUP = "rbac.authorization.k8s.io"
RBAC_VERSION = f"{_GROUP}/v1"


class Need(NamedTuple):
    """One verb on one resource that the operator must be granted."""

    namespace: str
    group: str
    resource: str
    names: tuple[str, ...]
    verb: str


def needs_of(
    declarations: Sequence[Declaration], spec: ManagerSpec, settings: Settings, *, home: str
) -> set[Need]:
    """All it needs, less what a wider need covers. `home` is the namespace of its pods."""
    # A selector alone can come to match any namespace.
    watched = settings.named_namespaces or [EVERYWHERE]
    needs = set(_of_controllers(declarations, watched, in_member=False))
    if spec.fleet and spec.fleet.namespace:
        needs.update(_on(_SECRETS, ("list", "watch"), [spec.fleet.namespace]))
    needs.update(_of_webhooks(spec, watched))
    if spec.has_webhooks and settings.webhook_service and not settings.webhook_cert_dir:
        needs.update(_of_certificates(spec, Service.parse(settings.webhook_service)))
    needs.update(_of_coordination(settings, [settings.lease_namespace or home]))
    needs.update(need for one in spec.tasks for need in _of_grants(one.permissions, watched))
    if settings.metrics_address:
        needs.update(need for one in _REVIEWS for need in _on(one, ("create",), watched))
    if settings.namespace_selector:
        needs.update(_on(_NAMESPACES, ("list", "watch"), watched))
    return {need for need in needs if not _wider(need) & needs}


def needs_in_member(spec: ManagerSpec, settings: Settings, *, only: Sequence[str]) -> set[Need]:
    """What it needs in each member of its fleet. Children may go anywhere, or `only` there."""
    watched = settings.named_namespaces or [EVERYWHERE]
    needs = set(_of_controllers(spec.declarations, watched, in_member=True))
    for watch in (watch for one in spec.declarations for watch in one.fleet_children):
        verbs = *_READ, "create", "patch", "delete"
        needs.update(_on(target_of(watch.codec), verbs, only or [EVERYWHERE]))
    if settings.namespace_selector and any(one.in_fleet for one in spec.declarations):
        needs.update(_on(_NAMESPACES, ("list", "watch"), watched))
    return {need for need in needs if not _wider(need) & needs}


def guessed_targets(
    declarations: Sequence[Declaration | WebhookDeclaration | TaskSpec],
) -> list[Target]:
    """The untyped kinds whose plural and scope only a cluster knows."""
    targets = [target_of(codec) for one in declarations for codec in one.named_codecs()]
    return sorted({target for target in targets if target.namespaced is None})


def _of_controllers(
    declarations: Sequence[Declaration], watched: Sequence[str], *, in_member: bool
) -> Iterator[Need]:
    for one in declarations:
        if one.in_fleet == in_member:
            yield from _of_controller(one, watched)
        for grant in one.permissions:
            if (one.in_fleet if grant.in_fleet is None else grant.in_fleet) == in_member:
                yield from _of_grants([grant], watched)


def _of_controller(declaration: Declaration, watched: Sequence[str]) -> Iterator[Need]:
    own = target_of(declaration.codec)
    yield from _on(own, (*_READ, "patch"), watched)
    if _has_status(declaration.codec):
        yield from _on(own, ("patch",), watched, subresource="status")
    for watch in declaration.watches:
        yield from _on(target_of(watch.codec), _READ, watched)
        if declaration.may_delete(watch):
            yield from _on(target_of(watch.codec), ("delete",), watched)
        if watch.to is None:
            yield from _on(target_of(watch.codec), ("create", "patch"), watched)
            yield from _on(own, ("update",), watched, subresource="finalizers")
    # Events about cluster-scoped objects are kept in `default`.
    of_events = ["default"] if own.namespaced is False else watched
    yield from _on(_EVENTS, ("create", "patch"), of_events)


def _of_webhooks(spec: ManagerSpec, watched: Sequence[str]) -> Iterator[Need]:
    for one in spec.webhooks:
        for codec in one.cached:
            yield from _on(target_of(codec), _READ, watched)
        yield from _of_grants(one.permissions, watched)


def _of_certificates(spec: ManagerSpec, service: Service) -> Iterator[Need]:
    verbs = ("get", "watch", "patch")
    yield from _on(_SECRETS, (*verbs, "create"), [service.namespace], names=[service.secret])
    for one in injectables_of(spec, service):
        target = Target(one.resource.api_version.partition("/")[0], one.resource.plural, False)
        yield from _on(target, verbs, [EVERYWHERE], names=[one.name])


def _of_grants(grants: Iterable[Grant], watched: Sequence[str]) -> Iterator[Need]:
    for grant in grants:
        is_placed = grant.cluster_wide or grant.namespace
        place = [grant.namespace or EVERYWHERE] if is_placed else watched
        yield from _on(grant.target, grant.verbs, place, grant.subresource, grant.names)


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


def rbac_for(installation: Installation, needs: set[Need]) -> Iterator[Manifest]:
    # Installations of one name in two namespaces must not overwrite each other's roles.
    name = f"{installation.namespace}:{installation.name}"
    yield installation.manifest("v1", "ServiceAccount")
    for namespace in sorted({need.namespace for need in needs}):
        kind = "Role" if namespace else "ClusterRole"
        role = installation.manifest(RBAC_VERSION, kind, name=name, namespace=namespace)
        yield role | {"rules": _rules(need for need in needs if need.namespace == namespace)}
        yield binding_of(installation, role, account=installation.name)


def binding_of(installation: Installation, role: Manifest, *, account: str) -> Manifest:
    kind, name = role["kind"], role["metadata"]["name"]
    namespace = role["metadata"].get("namespace", EVERYWHERE)
    binding = installation.manifest(RBAC_VERSION, f"{kind}Binding", name=name, namespace=namespace)
    subject = {"kind": "ServiceAccount", "name": account, "namespace": installation.namespace}
    reference = {"apiGroup": _GROUP, "kind": kind, "name": name}
    return binding | {"roleRef": reference, "subjects": [subject]}


def _rules(needs: Iterable[Need]) -> list[dict[str, Any]]:
    """Resources of one group that have the same verbs and names share a rule."""
    verbs_of = collections.defaultdict(list)
    for need in sorted(needs):
        verbs_of[need.group, need.resource, need.names].append(need.verb)
    resources_of = collections.defaultdict(list)
    for (group, resource, names), verbs in verbs_of.items():
        resources_of[group, names, tuple(sorted(verbs, key=VERBS.index))].append(resource)
    return [
        {
            "apiGroups": [group],
            "resources": resources,
            **({"resourceNames": list(names)} if names else {}),
            "verbs": list(verbs),
        }
        for (group, names, verbs), resources in resources_of.items()
    ]
