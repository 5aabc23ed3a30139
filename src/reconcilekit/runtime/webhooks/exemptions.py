"""The requests that the API server lets through without a review, as CEL match conditions."""

from collections.abc import Iterator, Sequence

from reconcilekit.runtime.reconciler.permissions import Target
from reconcilekit.runtime.webhooks.endpoint import Service

# What a client may leave out, or the server changes, in an update that asks for nothing else.
_BOOKKEEPING = (
    "['finalizers', 'managedFields', 'resourceVersion', 'generation', 'uid', 'creationTimestamp']"
)
_REMOVES_FINALIZERS = (
    "has(oldObject.metadata.finalizers) && (!has(object.metadata.finalizers) || "
    "object.metadata.finalizers.all(f, f in oldObject.metadata.finalizers) && "
    "oldObject.metadata.finalizers.exists(f, !(f in object.metadata.finalizers)))"
)
# Each of these carries the installation's label, or inherits it from the one that makes it.
_LABELLED = {
    *("pods", "secrets", "serviceaccounts", "services", "endpoints"),
    *("apps/deployments", "apps/replicasets", "apps/statefulsets", "apps/controllerrevisions"),
    "discovery.k8s.io/endpointslices",
}
_RBAC = "rbac.authorization.k8s.io"
_LABEL = "app.kubernetes.io/name"


def match_conditions(
    target: Target, operations: Sequence[str], own: Service | None
) -> Iterator[dict[str, str]]:
    if "UPDATE" in operations:
        exempt = " && ".join(
            (
                "request.operation == 'UPDATE'",
                _REMOVES_FINALIZERS,
                _same("object", "oldObject", but="['metadata']"),
                _same("object.metadata", "oldObject.metadata", but=_BOOKKEEPING),
            )
        )
        yield {"name": "not-only-removing-finalizers", "expression": f"!({exempt})"}
    if own and (needed := _needed_to_start(target, own)):
        yield {"name": "not-the-operator-itself", "expression": f"!({needed})"}


def _same(new: str, old: str, *, but: str) -> str:
    return (
        f"{new}.all(k, k in {but} || k in {old} && {new}[k] == {old}[k]) && "
        f"{old}.all(k, k in {but} || k in {new})"
    )


def _needed_to_start(target: Target, own: Service) -> str | None:
    """Never a label alone, which any tenant could copy, nor a namespace that others may share."""
    at_home = f"request.namespace == '{own.namespace}'"
    if str(target) in _LABELLED:
        return f"{at_home} && " + _both(
            f"has(o.metadata.labels) && '{_LABEL}' in o.metadata.labels && "
            f"o.metadata.labels['{_LABEL}'] == '{own.name}'"
        )
    if str(target) == "configmaps":  # Every pod mounts this one with its token.
        return f"{at_home} && {_named('kube-root-ca.crt')}"
    if str(target) == "coordination.k8s.io/leases":  # Those of the scheduler and of the nodes.
        return "request.namespace in ['kube-system', 'kube-node-lease']"
    if str(target) == "namespaces":
        return _named(own.namespace)
    if target.group == _RBAC:
        role = _named(f"{own.namespace}:{own.name}")
        return f"{at_home} && {role}" if target.namespaced else role
    if str(target) == "apiextensions.k8s.io/customresourcedefinitions":  # To inject the bundle.
        return f"request.userInfo.username == 'system:serviceaccount:{own.namespace}:{own.name}'"
    return None


def _named(name: str) -> str:
    return _both(f"has(o.metadata.name) && o.metadata.name == '{name}'")


def _both(test: str) -> str:
    return f"[object, oldObject].all(o, o == null || {test})"
