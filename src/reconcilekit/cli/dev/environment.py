"""All that outlasts a reload: the control planes, and the files that were applied to them."""

import contextlib
import shlex
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import attrs

from reconcilekit.api.files import read_crds
from reconcilekit.cli.dev.cluster import LocalCluster, Plan, describe_samples, namespaces_of
from reconcilekit.cli.dev.fleet import FleetPlan, MemberPlanes
from reconcilekit.cli.dev.options import Options
from reconcilekit.cli.dev.screen import Screen
from reconcilekit.cli.samples import read_samples
from reconcilekit.testing import ControlPlane
from reconcilekit.testing.control_plane import running_together, servers_of
from reconcilekit.testing.crds import Kind
from reconcilekit.testing.servers import free_port

T = TypeVar("T")


@attrs.frozen(kw_only=True)
class Addresses:
    """Where an operator finds the home cluster, and where it serves HTTP."""

    kubeconfig: Path
    admin_kubeconfig: Path
    http: str


class Environment:
    """Each run of the operator calls `begin`, `own_kinds`, `install` and `apply_samples`.

    With --reload those calls come from another process, so they take and return plain data.
    """

    _home: LocalCluster
    _members: MemberPlanes

    def __init__(self, options: Options, screen: Screen) -> None:
        self._options = options
        self._screen = screen
        self._http = options.flags.http or f"127.0.0.1:{free_port()}"
        self._fleet: FleetPlan | None = None
        self._has_greeted = False
        self._example = ""
        self._read_files()  # So that a mistake in one is told before anything starts.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        clusters, rbac = self._options.clusters, self._options.rbac
        others = ", and one for each --cluster" if clusters else ""
        self._screen.say(f"Starting a local control plane{others}...")
        home, planes = ControlPlane(), [ControlPlane() for _ in clusters]
        with running_together([home, *planes]):
            self._home = LocalCluster(home, rbac=rbac)
            members = [LocalCluster(plane, rbac=rbac, is_member=True) for plane in planes]
            self._members = MemberPlanes(self._home, clusters, members)
            yield

    def begin(self) -> Addresses:
        """Installs the CRDs in files. They go first, so that no class stands in for one."""
        self._read_files()
        samples = [*self._samples, *self._fleet_samples]
        self._in_each(lambda cluster: cluster.install_files(self._crd_files, samples))
        return Addresses(
            kubeconfig=self._home.operators_kubeconfig,
            admin_kubeconfig=self._home.plane.kubeconfig,
            http=self._http,
        )

    def own_kinds(self, kinds: Sequence[Kind]) -> set[Kind]:
        """Those whose CRDs are to be generated from their classes."""
        return self._home.crds.own_kinds(kinds)

    def install(self, plan: Plan, fleet: FleetPlan | None) -> None:
        def install_in(cluster: LocalCluster) -> set[str]:
            is_member = cluster is not self._home
            return cluster.install(
                fleet.member if fleet and is_member else plan, self._options.target
            )

        altered = {name for names in self._in_each(install_in) for name in names}
        for name in sorted(altered) if self._has_greeted else ():
            self._screen.note(f"Installed the CRD {name}")
        if fleet:
            self._members.join(fleet)
        self._fleet = fleet
        for warning in self._fleet_warnings() if self._has_greeted else ():
            self._screen.note(warning, "yellow")
        self._example = next((crd["spec"]["names"]["plural"] for crd in plan.crds), "namespaces")

    def apply_samples(self) -> None:
        def apply_in(cluster: LocalCluster) -> None:
            if cluster is self._home:
                cluster.apply(self._samples)
            else:  # Children often go into their owner's namespace.
                cluster.apply(self._fleet_samples)
                cluster.create_namespaces(
                    namespaces_of(self._samples) - namespaces_of(self._fleet_samples)
                )

        self._in_each(apply_in)
        if not self._has_greeted:
            self._has_greeted = True
            self._greet()

    def describe_samples(self) -> str:
        parts = [describe_samples(self._home.plane, self._samples)]
        for name, member in self._members.by_name.items():
            if text := describe_samples(member.plane, self._fleet_samples):
                parts.append(f"In cluster {name}:\n{text}")
        return "\n".join(filter(None, parts))

    def _in_each(self, act: Callable[[LocalCluster], T]) -> list[T]:
        """At home and in the members, side by side."""
        members = self._members.by_name.values()
        with ThreadPoolExecutor() as threads:
            in_members = threads.map(act, members)
            return [act(self._home), *in_members]

    def _read_files(self) -> None:
        self._samples = read_samples(self._options.sample_paths)
        self._fleet_samples = read_samples(self._options.fleet_sample_paths)
        self._crd_files = read_crds(self._options.crd_paths)

    def _greet(self) -> None:
        plane, options, say = self._home.plane, self._options, self._screen.say
        kubeconfig, address = shlex.quote(str(self._members.kubeconfig)), shlex.quote(self._http)
        programs = shlex.quote(str(servers_of(plane).binaries.kubectl.parent))
        say("\nFor kubectl, `why` and `top`, paste this into another terminal:")
        self._screen.command(
            f'export KUBECONFIG={kubeconfig} PATH={programs}:"$PATH" RECONCILEKIT_HTTP={address}'
        )
        if not options.exit_when_settled:
            say("Then look at the objects or change them, and watch their passes here:")
            self._screen.command(f"kubectl get {self._example} --all-namespaces")
            self._tell_of_members()
            if options.reload:
                say("Saving a file restarts the operator, and keeps the objects.")
            planes = "planes" if options.clusters else "plane"
            say(f"Ctrl-C stops it, and throws the control {planes} away.")
        if options.rbac:
            say("The operator has only the permissions that `manifests` would give it.")
        for warning in self._fleet_warnings():
            say(warning)
        say("")

    def _tell_of_members(self) -> None:
        if self._fleet and (names := list(self._members.by_name)):
            self._screen.say("Each member is a context, and a Secret that you can label or delete:")
            self._screen.command(f"kubectl --context {names[0]} get namespaces")
            self._screen.command(
                f"kubectl -n {self._fleet.namespace} label secret {names[0]} tier=edge"
            )

    def _fleet_warnings(self) -> Iterator[str]:
        if (fleet := self._fleet) is None:
            return
        if fleet.replaces_provider:
            yield "The fleet's provider is not called: --cluster names the members."
        elif fleet.namespace is None:
            yield "The fleet's provider names the members. For local ones, add --cluster NAME."
        elif not self._members.by_name:
            yield "The operator has a fleet. To start members for it, add --cluster NAME."
        for name in self._members.left_out_by(fleet.selector):
            yield (
                f"The fleet's selector, {fleet.selector}, leaves {name} out. "
                f"Give it labels: --cluster {name}:KEY=VALUE"
            )
