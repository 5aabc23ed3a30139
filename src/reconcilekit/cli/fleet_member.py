"""What each member of a fleet needs: the operator's account, its RBAC, and the CRDs used there."""

from reconcilekit.cli.loading import load_for_printing, manager_of
from reconcilekit.cli.manifests import generate_crds, name_from, own_namespace
from reconcilekit.cli.rbac import needs_in_member, rbac_for
from reconcilekit.cli.workload import Installation, Manifest
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.fleet.kinds import classes_in_member
from reconcilekit.runtime.manager import spec_of
from reconcilekit.runtime.settings import Settings


def member_manifests_of(
    target: str, flags: Settings, *, name: str | None, install_namespace: str | None, crds: bool
) -> list[Manifest]:
    """The namespaces of `flags` limit all of it, as a member's `namespaces` in Argo CD do."""
    spec = spec_of(manager_of(load_for_printing(target), target))
    if spec.fleet is None:
        raise SetupError(f"{target} has no fleet. Leave --fleet-member out, or give it rk.Fleet.")
    name = name_from(target) if name is None else name
    namespace = f"{name}-system" if install_namespace is None else install_namespace
    installation = Installation(name=name, namespace=namespace, image="unused")
    needs = needs_in_member(spec, flags.over(spec.settings), only=flags.named_namespaces)
    return [
        *(generate_crds(classes_in_member(spec.declarations)) if crds else ()),
        *([own_namespace(installation)] if install_namespace is None else ()),
        *rbac_for(installation, needs),
    ]
