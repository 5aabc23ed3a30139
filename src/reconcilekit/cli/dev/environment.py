"""All that outlasts a reload: the control plane, and the files that were applied to it."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from reconcilekit.api.files import read_crds
from reconcilekit.cli.dev.cluster import LocalCluster, Plan, describe_samples
from reconcilekit.cli.dev.options import Options
from reconcilekit.cli.dev.screen import Screen
from reconcilekit.cli.samples import read_samples
from reconcilekit.testing import ControlPlane
from reconcilekit.testing.control_plane import servers_of
from reconcilekit.testing.crds import Kind
from reconcilekit.testing.servers import free_port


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

    def __init__(self, options: Options, screen: Screen) -> None:
        self._options = options
        self._screen = screen
        self._http = options.flags.http or f"127.0.0.1:{free_port()}"
        self._clusters: list[LocalCluster] = []
        self._has_greeted = False
        self._example = ""
        self._read_files()  # So that a mistake in one is told before anything starts.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._screen.say("Starting a local control plane...")
        with ControlPlane() as plane:
            self._home = LocalCluster(plane, rbac=self._options.rbac)
            self._clusters = [self._home]
            yield

    def begin(self) -> Addresses:
        """Installs the CRDs in files. They go first, so that no class stands in for one."""
        self._read_files()
        for cluster in self._clusters:
            cluster.install_files(self._crd_files, self._samples)
        return Addresses(
            kubeconfig=self._home.operators_kubeconfig,
            admin_kubeconfig=self._home.plane.kubeconfig,
            http=self._http,
        )

    def own_kinds(self, kinds: Sequence[Kind]) -> set[Kind]:
        """Those whose CRDs are to be generated from their classes."""
        return self._home.crds.own_kinds(kinds)

    def install(self, plan: Plan) -> None:
        target = self._options.target
        altered = {name for one in self._clusters for name in one.install(plan, target)}
        for name in sorted(altered) if self._has_greeted else ():
            self._screen.note(f"Installed the CRD {name}")
        self._example = next((crd["spec"]["names"]["plural"] for crd in plan.crds), "namespaces")

    def apply_samples(self) -> None:
        self._home.apply(self._samples)
        if not self._has_greeted:
            self._has_greeted = True
            self._greet()

    def describe_samples(self) -> str:
        return describe_samples(self._home.plane, self._samples)

    def _read_files(self) -> None:
        self._samples = read_samples(self._options.sample_paths)
        self._crd_files = read_crds(self._options.crd_paths)

    def _greet(self) -> None:
        plane, options, say = self._home.plane, self._options, self._screen.say
        kubeconfig, address = shlex.quote(str(plane.kubeconfig)), shlex.quote(self._http)
        programs = shlex.quote(str(servers_of(plane).binaries.kubectl.parent))
        say("\nFor kubectl, `why` and `top`, paste this into another terminal:")
        self._screen.command(
            f'export KUBECONFIG={kubeconfig} PATH={programs}:"$PATH" RECONCILEKIT_HTTP={address}'
        )
        if not options.exit_when_settled:
            say("Then look at the objects or change them, and watch their passes here:")
            self._screen.command(f"kubectl get {self._example} --all-namespaces")
            if options.reload:
                say("Saving a file restarts the operator, and keeps the objects.")
            say("Ctrl-C stops it, and throws the control plane away.")
        if options.rbac:
            say("The operator has only the permissions that `manifests` would give it.")
        say("")
