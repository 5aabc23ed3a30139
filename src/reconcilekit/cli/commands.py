"""The commands. Each imports its own module when it runs, so `run` pays for no other."""

import sys
from pathlib import Path
from typing import Any

import click

from reconcilekit.cli.debug import clusters, shards, top, why
from reconcilekit.cli.flags import (
    coordination_flags,
    manager_flags,
    metrics_flag,
    metrics_flags,
    shipping_flags,
    webhook_flags,
)
from reconcilekit.cli.loading import load, load_for_printing, manager_of, resource_classes_of
from reconcilekit.model.errors import SetupError
from reconcilekit.model.yamltext import dump_documents
from reconcilekit.runtime.manager import run_with_flags
from reconcilekit.runtime.settings import Settings
from reconcilekit.telemetry.logs import printable


class _Commands(click.Group):
    """The group of commands, which shows a `SetupError` as a message with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SetupError as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(
    cls=_Commands,
    commands=[why, top, shards, clusters],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="reconcilekit")
def main() -> None:
    """Run Kubernetes operators written with reconcilekit."""


_target = click.argument("target", metavar="FILE_OR_MODULE")


@main.command()
@_target
@manager_flags
@coordination_flags
@webhook_flags
@metrics_flags
@click.option("--identity", metavar="NAME", help="This replica's name. Default: the hostname.")
@click.option(
    "--kubeconfig",
    metavar="FILE",
    help="Default: KUBECONFIG, else ~/.kube/config, else the pod's service account.",
)
@click.option("--context", metavar="NAME", help="Default: the kubeconfig's current context.")
def run(target: str, **flags: Any) -> None:
    """Run the operator's `manager` against a cluster.

    Each flag is also a variable, such as RECONCILEKIT_LOG_LEVEL. A flag beats its variable, which
    beats the code.
    """
    run_with_flags(manager_of(load(target), target), Settings(**flags))


@main.command()
@_target
def crds(target: str) -> None:
    """Print the CRDs of the operator's resource classes as YAML."""
    from reconcilekit.cli.manifests import crds_of, warn_of_lost_conversions

    module = load_for_printing(target)
    if not resource_classes_of(module):
        raise SetupError(f"{target} has no resource class. Declare one with @rk.resource(...).")
    if not (found := crds_of(module)):
        raise SetupError(
            f"{target} has no CRD of its own: each of its resource classes is external. "
            "Install their CRDs from the projects that define them."
        )
    warn_of_lost_conversions(module)
    sys.stdout.buffer.write(dump_documents(found))


@main.command()
@_target
@click.option(
    "--apply",
    "sample_paths",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="YAML",
    help="A file or folder of objects to start with. Repeatable.",
)
@click.option(
    "--crds",
    "crd_paths",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="YAML",
    help="A file or folder with another project's CRDs. Repeatable.",
)
@click.option(
    "--cluster",
    "clusters",
    multiple=True,
    metavar="NAME[:KEY=VALUE,...]",
    help="Start a member of the operator's fleet, with these labels. Repeatable.",
)
@click.option(
    "--apply-in-fleet",
    "fleet_sample_paths",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="YAML",
    help="As --apply, but for every --cluster. Repeatable.",
)
@click.option(
    "--exit-when-settled",
    is_flag=True,
    help="Once all work is done, show the objects and exit: with 1 if any is failing.",
)
@click.option(
    "--reload",
    is_flag=True,
    help="Restart the operator when its files change, and keep the objects.",
)
@click.option(
    "--rbac", is_flag=True, help="Give the operator only the permissions that `manifests` would."
)
@manager_flags
def dev(
    target: str,
    sample_paths: tuple[Path, ...],
    crd_paths: tuple[Path, ...],
    clusters: tuple[str, ...],
    fleet_sample_paths: tuple[Path, ...],
    exit_when_settled: bool,
    reload: bool,
    rbac: bool,
    **flags: Any,
) -> None:
    """Run the operator on a throwaway local control plane.

    Your own cluster and kubeconfig are never used.
    """
    from reconcilekit.cli.dev import Options, parse_clusters, run_dev

    run_dev(
        Options(
            target=target,
            flags=Settings(**flags),
            sample_paths=sample_paths,
            crd_paths=crd_paths,
            clusters=parse_clusters(clusters),
            fleet_sample_paths=fleet_sample_paths,
            exit_when_settled=exit_when_settled,
            reload=reload,
            rbac=rbac,
        )
    )


@main.command("import")
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    metavar="NAME",
    help="A kind to read from the cluster, such as Pod or deployments.apps. Repeatable.",
)
@click.option("--kubeconfig", envvar="RECONCILEKIT_KUBECONFIG", metavar="FILE", help="For --kind.")
@click.option("--context", envvar="RECONCILEKIT_CONTEXT", metavar="NAME", help="For --kind.")
def import_(
    files: tuple[str, ...], kinds: tuple[str, ...], kubeconfig: str | None, context: str | None
) -> None:
    """Print a module of classes for other projects' kinds.

    Each FILE is YAML or JSON with CRDs, a folder of such files, or - for standard input.
    """
    from reconcilekit.cli.importer.command import module_for

    if not files and not kinds:
        raise click.UsageError("Name a file of CRDs, - for standard input, or a --kind.")
    sys.stdout.buffer.write(module_for(files, kinds, kubeconfig, context).encode())


def _needing_no_image(ctx: click.Context, _: click.Parameter, is_set: bool) -> bool:
    if is_set:
        ctx.default_map = {"image": ""}
    return is_set


@main.command()
@_target
@click.option("--image", required=True, help="An image whose entry point runs the operator.")
@click.option(
    "--fleet-member",
    is_flag=True,
    is_eager=True,
    callback=_needing_no_image,
    help="Print the account, RBAC and CRDs for a member of the fleet instead. It needs no image.",
)
@click.option("--name", help="Names the workload and its account. Default: from the file's name.")
@click.option(
    "--install-namespace",
    metavar="NAME",
    help="An existing namespace for its pods. Default: a new one, NAME-system.",
)
@click.option(
    "--replicas", type=click.IntRange(min=1), help="Default: 2 with election or sharding, else 1."
)
@click.option("--no-crds", is_flag=True, help="Leave the CRDs out.")
@click.option(
    "--webhook-certificate",
    metavar="NAME",
    help="A cert-manager Certificate, and its Secret, for the webhooks. Default: make our own.",
)
@manager_flags
@coordination_flags
@metrics_flag
@shipping_flags
def manifests(target: str, no_crds: bool, webhook_certificate: str | None, **flags: Any) -> None:
    """Print the CRDs, RBAC and Deployment that run the operator, as YAML or a Helm chart.

    The flags that `run` has too decide the RBAC, and are passed on to the pods.
    """
    from reconcilekit.cli.shipping import ship

    ship(target, crds=not no_crds, certificate=webhook_certificate, **flags)


@main.command()
@_target
@click.option("--dry-run", is_flag=True, help="Have every write checked, and store nothing.")
@click.option("--kubeconfig", metavar="FILE", envvar="RECONCILEKIT_KUBECONFIG", help="As in `run`.")
@click.option("--context", metavar="NAME", envvar="RECONCILEKIT_CONTEXT", help="As in `run`.")
def migrate(target: str, **flags: Any) -> None:
    """Rewrite stored objects in the storage version, so that older versions can be dropped.

    The operator must be running, to convert them. It is safe to interrupt this and run it again.
    """
    import asyncio

    from reconcilekit.cli.migrate import migrate

    asyncio.run(migrate(load(target), lambda line: click.echo(printable(line)), **flags))


@main.command()
@click.argument("name")
@click.option("--group", default="example.com", show_default=True, help="The kind's API group.")
@click.option(
    "--library",
    metavar="PATH_OR_URL",
    help="Where the project gets reconcilekit. Default: where this copy came from.",
)
def new(name: str, group: str, library: str | None) -> None:
    """Start a project in the folder NAME, with an operator, a test and a Dockerfile."""
    from reconcilekit.cli.project import create_project

    click.echo(create_project(name, group=group, library=library))
