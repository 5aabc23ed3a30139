"""For --rbac: the operator's account, what it is granted, and advice when that is too little."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from reconcilekit.cli.rbac import Need, needs_of, rbac_for
from reconcilekit.cli.workload import Installation, Manifest
from reconcilekit.runtime.builder import ManagerSpec, choose_by_mode
from reconcilekit.runtime.reconciler.permissions import target_of
from reconcilekit.runtime.settings import Settings


def user_of(account: Installation) -> str:
    return f"system:serviceaccount:{account.namespace}:{account.name}"


AT_HOME = Installation(name="dev-operator", namespace="default", image="unused")
# Under another name, so that a refusal tells where it came from.
IN_MEMBER = Installation(name="dev-operator-in-fleet", namespace="default", image="unused")
USER = user_of(AT_HOME)
GROUPS = ("system:serviceaccounts", f"system:serviceaccounts:{AT_HOME.namespace}")

_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
# The API server's words, and then the client's advice, which is for a role written by hand.
_REFUSAL = re.compile(
    rf'User "({USER}|(?P<in_member>{user_of(IN_MEMBER)}))" '
    r'cannot (?P<verb>\w+) resource "(?P<plural>[^"/]*)/?(?P<subresource>[^"]*)" '
    r'in API group "(?P<group>[^"]*)"( in the namespace "(?P<namespace>[^"]*)")?'
    r"( at the cluster scope)?\.?( Bind this user to [^{]*\{[^}]*\}\.)?"
)


def needs_under(spec: ManagerSpec, settings: Settings) -> set[Need]:
    """What `manifests` would grant, less the Leases and certificates that `dev` does without."""
    namespaced = {
        one.name for one in spec.declarations if target_of(one.codec).namespaced is not False
    }
    chosen = choose_by_mode(spec.declarations, settings, namespaced=namespaced)
    return needs_of(chosen, spec, settings, home=AT_HOME.namespace)


def manifests_for(account: Installation, needs: set[Need]) -> list[Manifest]:
    return list(rbac_for(account, needs))


def roles_in(account: Installation, namespaces: set[str], needs: set[Need]) -> list[Manifest]:
    """The roles and bindings that grant those of `needs` that are in these namespaces."""
    manifests = manifests_for(account, {need for need in needs if need.namespace in namespaces})
    return [one for one in manifests if one["kind"] != "ServiceAccount"]


def is_granted(request: Callable[[str, str, object], Any], user: str, need: Need) -> bool:
    resource, _, subresource = need.resource.partition("/")
    attributes = {
        "namespace": need.namespace,
        "verb": need.verb,
        "group": need.group,
        "resource": resource,
        "subresource": subresource,
        "name": next(iter(need.names), ""),
    }
    reply = request("POST", _REVIEWS, {"spec": {"user": user, "resourceAttributes": attributes}})
    return reply["kind"] == "SubjectAccessReview" and bool(reply["status"]["allowed"])


def with_way_out(text: str, namespaces: Sequence[str], *, runs_in_fleet: bool = False) -> str:
    """Rewords each refusal of the operator's account, to name the `Permission` that it lacks.

    `namespaces` are those that the operator is limited to. With `runs_in_fleet`, it has a
    reconciler whose permissions hold in the members unless they say otherwise.
    """

    def reword(refusal: re.Match[str]) -> str:
        resource = f"{refusal['group']}/{refusal['plural']}".lstrip("/")
        arguments = [f'"{resource}"', f'verbs=["{refusal["verb"]}"]']
        if subresource := refusal["subresource"]:
            arguments.append(f'subresource="{subresource}"')
        if namespaces and (place := refusal["namespace"]) not in namespaces:
            arguments.append(f'namespace="{place}"' if place else "cluster_wide=True")
        if refusal["in_member"] or runs_in_fleet:
            arguments.append(f"in_fleet={bool(refusal['in_member'])}")
        return (
            "the generated RBAC does not allow it.\n"
            "Add this to the `permissions` of the reconciler, webhook or task:\n"
            f"  rk.Permission({', '.join(arguments)})\n"
        )

    return _REFUSAL.sub(reword, text)
