"""For --cluster: the members' control planes, their Secrets, and a kubeconfig for them all."""

import json
from collections.abc import Sequence
from pathlib import Path

import attrs

from reconcilekit.cli.dev.cluster import LocalCluster, Plan
from reconcilekit.cli.dev.options import ClusterOption
from reconcilekit.model.selector import Selector
from reconcilekit.testing import ControlPlane
from reconcilekit.testing.control_plane import servers_of
from reconcilekit.testing.member_secret import labels_of_secret, member_secret
from reconcilekit.testing.servers import CONTEXT, base64_of

SECRETS_FOR_A_PROVIDER = "fleet"
"""The namespace of the Secrets that stand in for a provider of the user's."""


@attrs.frozen(kw_only=True)
class FleetPlan:
    """What one version of the operator's code needs of its fleet."""

    namespace: str | None
    """That of the Secrets. There is none while the user's provider names the members."""
    selector: Selector
    replaces_provider: bool
    member: Plan


class MemberPlanes:
    """The members that `dev` has started, of which there may be none."""

    def __init__(
        self, home: LocalCluster, options: Sequence[ClusterOption], clusters: Sequence[LocalCluster]
    ) -> None:
        self.by_name = {one.name: cluster for one, cluster in zip(options, clusters, strict=True)}
        self.kubeconfig = home.plane.kubeconfig
        """For the user. With members it is a file apart, so `use-context` cannot mislead `dev`."""
        self._home = home
        self._options = options
        self._secrets_namespace: str | None = None
        self._default_namespace: str | None = None

    def join(self, plan: FleetPlan) -> None:
        """Writes the Secrets once, so that a reload undoes no edit or deletion by kubectl."""
        if plan.namespace and plan.namespace != self._secrets_namespace:
            self._home.create_namespaces([plan.namespace])
            self._home.apply_manifests(
                [
                    member_secret(
                        plan.namespace, name, labels, self.by_name[name].operators_kubeconfig
                    )
                    for name, labels in self._options
                ]
            )
            self._secrets_namespace = plan.namespace
        namespace = next(iter(plan.member.namespaces), "default")
        if self.by_name and namespace != self._default_namespace:
            self.kubeconfig, self._default_namespace = self._write_kubeconfig(namespace), namespace

    def left_out_by(self, selector: Selector) -> list[str]:
        return [
            name for name, labels in self._options if not selector.matches(labels_of_secret(labels))
        ]

    def _write_kubeconfig(self, namespace: str) -> Path:
        planes = {name: one.plane for name, one in ({CONTEXT: self._home} | self.by_name).items()}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": _server(one)} for name, one in planes.items()],
            "users": [{"name": name, "user": {"token": one.token}} for name, one in planes.items()],
            "contexts": [
                {"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}
                for name in planes
            ],
            "current-context": CONTEXT,
        }
        return servers_of(self._home.plane).sandbox.write("kubeconfig", json.dumps(config))


def _server(plane: ControlPlane) -> dict[str, str]:
    authority = base64_of(servers_of(plane).authority.certificate)
    return {"server": plane.url, "certificate-authority-data": authority}
