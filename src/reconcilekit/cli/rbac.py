"""Writes what an operator needs as roles and bindings."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from reconcilekit.cli.needs import Need
from reconcilekit.cli.release import Manifest, Release
from reconcilekit.runtime.reconciler.permissions import VERBS

_GROUP = "rbac.authorization.k8s.io"


def rbac_for(release: Release, needs: set[Need]) -> Iterator[Manifest]:
    # Releases of one name in two namespaces must not overwrite each other's roles.
    name = f"{release.namespace}:{release.name}"
    account = {"kind": "ServiceAccount", "name": release.name, "namespace": release.namespace}
    yield release.manifest("v1", "ServiceAccount")
    for namespace in sorted({need.namespace for need in needs}):
        kind = "Role" if namespace else "ClusterRole"
        role, binding = (
            release.manifest(f"{_GROUP}/v1", each, name=name, namespace=namespace)
            for each in (kind, f"{kind}Binding")
        )
        yield role | {"rules": _rules(need for need in needs if need.namespace == namespace)}
        reference = {"apiGroup": _GROUP, "kind": kind, "name": name}
        yield binding | {"roleRef": reference, "subjects": [account]}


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
