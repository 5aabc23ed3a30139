"""Runs an operator on a local control plane."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

import attrs
import click

from reconcilekit.cli.loading import load, locate, manager_of, resource_classes_of
from reconcilekit.cli.samples import read_samples
from reconcilekit.cli.staging import apply_samples, describe, install_sample_crds
from reconcilekit.model.crd import crds_for
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.runtime.manager import Manager, run_with_flags, spec_of
from reconcilekit.runtime.settings import Settings, from_environment
from reconcilekit.telemetry.logs import printable
from reconcilekit.testing import ControlPlane, KubectlError
from reconcilekit.testing.control_plane import CONTEXT
from reconcilekit.testing.servers import free_port


def run_dev(
    target: str, sample_paths: Iterable[Path], flags: Settings, *, exit_when_settled: bool
) -> None:
    locate(target)
    samples = read_samples(sample_paths)
    flags = flags.over(from_environment(os.environ))

    click.echo("Starting a local control plane...", err=True)
    with ControlPlane() as plane:
        # Before the import, because the file may open clients of its own as it loads.
        _point_process_at(plane)
        module = load(target)
        _point_process_at(plane)
        manager = manager_of(module, target)
        # Nobody else is on this plane, and a new Lease would first have to be waited out.
        flags = attrs.evolve(
            flags, kubeconfig=plane.kubeconfig, context=CONTEXT, leader_election="", shard_group=""
        )
        flags = attrs.evolve(flags, http=flags.http or f"127.0.0.1:{free_port()}")
        namespaces = flags.over(spec_of(manager).settings).named_namespaces

        # First, so that a class of the same kind does not stand in for one of these.
        install_sample_crds(plane, samples)
        try:
            plane._crds.install_classes(resource_classes_of(module), generate=crds_for)
        except KubectlError as error:
            raise SetupError(f"The API server refused a CRD of {target}: {error}") from None
        apply_samples(plane, samples, namespaces=namespaces)
        exports = _exports(plane, str(flags.http))
        click.echo(f"For kubectl, `why` and `top`, in another terminal:\n  {exports}", err=True)

        if not exit_when_settled:
            run_with_flags(manager, flags)
        failures = _run_until_settled(manager, flags)
        click.echo(printable(describe(plane, samples)), nl=False)
    if failures:
        lines = [f"  {name} {key}: {error}" for (name, key), error in failures.items()]
        raise click.ClickException(printable("\n".join(["Still failing:", *sorted(lines)])))


def _point_process_at(plane: ControlPlane) -> None:
    """Makes the local plane the default of every client in this process and its children."""
    os.environ["KUBECONFIG"] = os.environ["RECONCILEKIT_KUBECONFIG"] = str(plane.kubeconfig)
    os.environ["RECONCILEKIT_CONTEXT"] = CONTEXT
    # In a pod, these lead to the cluster around it.
    os.environ.pop("KUBERNETES_SERVICE_HOST", None)
    os.environ.pop("KUBERNETES_SERVICE_PORT", None)


def _exports(plane: ControlPlane, http: str) -> str:
    kubeconfig = shlex.quote(str(plane.kubeconfig))
    programs = shlex.quote(str(plane._binaries.kubectl.parent))
    address = shlex.quote(http)
    return f'export KUBECONFIG={kubeconfig} PATH={programs}:"$PATH" RECONCILEKIT_HTTP={address}'


def _run_until_settled(manager: Manager, flags: Settings) -> dict[tuple[str, Key], str]:
    """Returns the failures."""
    failures = None

    async def stop_when_settled() -> None:
        nonlocal failures
        with contextlib.suppress(RuntimeError):  # it stopped first, and tells why itself
            await manager.wait_settled()
            failures = manager.failures()
            manager.stop()

    try:
        run_with_flags(manager, flags, alongside=stop_when_settled)
    except SystemExit as end:
        if end.code:
            raise
    if failures is None:
        sys.exit("Stopped before the work had settled.")
    return failures
