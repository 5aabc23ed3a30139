"""Runs an operator on a local control plane, with sample objects."""

import contextlib
import functools
import itertools
import json
import os
import shlex
import sys
import textwrap
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import anyio.to_thread
import attrs
import click
import yaml

from reconcilekit.cli.loading import load, locate, manager_of, resource_classes_of
from reconcilekit.cli.manifests import generate_crds
from reconcilekit.cli.samples import Sample, read_samples
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.runtime.manager import Manager, run_with_flags, runtime_of, spec_of
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.settings import Settings, from_environment
from reconcilekit.telemetry.logs import printable
from reconcilekit.testing import ControlPlane, KubectlError
from reconcilekit.testing.control_plane import servers_of
from reconcilekit.testing.servers import CONTEXT, free_port

_CRD = "CustomResourceDefinition"
_PREREQUISITES = (_CRD, "Namespace")


def run_dev(
    target: str,
    sample_paths: Iterable[Path],
    flags: Settings,
    *,
    crd_paths: Iterable[Path] = (),
    exit_when_settled: bool,
) -> None:
    locate(target)
    samples = read_samples(sample_paths)
    flags = flags.over(from_environment(os.environ))
    plane = ControlPlane(crds=crd_paths)

    click.echo("Starting a local control plane...", err=True)
    with plane:
        # Before the import, because the file may open clients of its own as it loads.
        _point_process_at(plane)
        module = load(target)
        _point_process_at(plane)
        manager = manager_of(module, target)
        # Nobody else is on this plane, and a new Lease would first have to be waited out.
        flags = attrs.evolve(flags, leader_election="", shard_group="", metrics_address="")
        http = flags.http or f"127.0.0.1:{free_port()}"
        flags = attrs.evolve(flags, kubeconfig=plane.kubeconfig, context=CONTEXT, http=http)
        namespaces = flags.over(spec_of(manager).settings).named_namespaces

        crds = servers_of(plane).crds
        # First, so that a class of the same kind does not stand in for one of these.
        _file_by_file((one for one in samples if one.kind == _CRD), crds.install_manifests)
        try:
            crds.install_classes(resource_classes_of(module), generate=generate_crds)
        except KubectlError as error:
            raise SetupError(f"The API server refused a CRD of {target}: {error}") from None
        apply = functools.partial(apply_samples, plane, samples, namespaces=namespaces)
        if spec_of(manager).has_webhooks:
            from reconcilekit.testing.loopback import wire  # It needs the `local` extra.

            flags = wire(plane, runtime_of(manager)).over(flags)
            runtime_of(manager).add_server(functools.partial(_once_reviewed, apply))
        else:
            apply()
        exports = _exports(plane, http)
        click.echo(f"For kubectl, `why` and `top`, in another terminal:\n  {exports}", err=True)

        if not exit_when_settled:
            run_with_flags(manager, flags)
        describe = functools.partial(_describe_samples, plane, samples)
        failures, description = _run_until_settled(manager, flags, describe)
        click.echo(printable(description), nl=False)
    if failures:
        lines = [f"  {name} {key}: {error}" for (name, key), error in failures.items()]
        raise click.ClickException(printable("\n".join(["Still failing:", *sorted(lines)])))


@contextlib.asynccontextmanager
async def _once_reviewed(
    apply: Callable[[], None], runtime: ManagerRuntime, _: Settings
) -> AsyncIterator[None]:
    """Applies the samples when the webhooks answer, and before the caches are filled."""
    if runtime.stopped_at is None:
        await anyio.to_thread.run_sync(apply)
    yield


def _point_process_at(plane: ControlPlane) -> None:
    """Makes the local plane the default of every client in this process and its children."""
    os.environ["KUBECONFIG"] = os.environ["RECONCILEKIT_KUBECONFIG"] = str(plane.kubeconfig)
    os.environ["RECONCILEKIT_CONTEXT"] = CONTEXT
    # In a pod, these lead to the cluster around it.
    os.environ.pop("KUBERNETES_SERVICE_HOST", None)
    os.environ.pop("KUBERNETES_SERVICE_PORT", None)


def _exports(plane: ControlPlane, http: str) -> str:
    kubeconfig = shlex.quote(str(plane.kubeconfig))
    programs = shlex.quote(str(servers_of(plane).binaries.kubectl.parent))
    address = shlex.quote(http)
    return f'export KUBECONFIG={kubeconfig} PATH={programs}:"$PATH" RECONCILEKIT_HTTP={address}'


def _run_until_settled(
    manager: Manager, flags: Settings, describe: Callable[[], str]
) -> tuple[dict[tuple[str, Key], str], str]:
    """Returns the error of each object that is still failing, and the description."""
    outcome = None

    async def stop_when_settled() -> None:
        nonlocal outcome
        with contextlib.suppress(RuntimeError):  # it stopped first, and tells why itself
            await manager.wait_settled()
            # Before it stops, since reading an object may need a conversion.
            outcome = manager.failures(), await anyio.to_thread.run_sync(describe)
            manager.stop()

    try:
        run_with_flags(manager, flags, alongside=stop_when_settled)
    except SystemExit as end:
        if end.code:
            raise
    if outcome is None:
        sys.exit("Stopped before the work had settled.")
    return outcome


def apply_samples(
    plane: ControlPlane, samples: Sequence[Sample], *, namespaces: Sequence[str]
) -> None:
    """Applies all but the CRDs. Those that name no namespace go to the first of `namespaces`."""
    if namespaces:
        plane.kubectl("config", "set-context", "--current", f"--namespace={namespaces[0]}")
    needed = {*namespaces, *(sample.namespace for sample in samples if sample.namespace)}
    _create_namespaces(plane, needed - {each.name for each in samples if each.kind == "Namespace"})
    objects = [sample for sample in samples if sample.kind != _CRD]
    objects.sort(key=lambda sample: sample.kind != "Namespace")
    _file_by_file(objects, functools.partial(_apply, plane))


def _describe_samples(plane: ControlPlane, samples: Sequence[Sample]) -> str:
    """kubectl's table of the samples, then the status of each that has one."""
    shown = [sample.manifest for sample in samples if sample.kind not in _PREREQUISITES]
    if not shown:
        return ""
    get = ("get", "--filename=-", "--ignore-not-found")
    text = plane.kubectl(*get, input=_as_stream(shown))
    found = json.loads(plane.kubectl(*get, "--output=json", input=_as_stream(shown)) or "{}")
    for obj in found.get("items", [found]):
        if status := obj.get("status"):
            key = "/".join(filter(None, map(obj["metadata"].get, ("namespace", "name"))))
            details = textwrap.indent(yaml.safe_dump(status, allow_unicode=True), "  ")
            text += f"\nStatus of {obj['kind']} {key}:\n{details}"
    return text


def _file_by_file(samples: Iterable[Sample], apply: Callable[[list[Any]], None]) -> None:
    """Applies each file's objects together, so that a refusal can name the file."""
    for source, group in itertools.groupby(samples, key=lambda sample: sample.source):
        try:
            apply([sample.manifest for sample in group])
        except KubectlError as error:
            refusal = str(error).replace('"STDIN"', f'"{source}"')
            raise SetupError(
                f"The API server refused {source}. Correct the file or the class.\n{refusal}"
            ) from None


def _create_namespaces(plane: ControlPlane, names: Iterable[str]) -> None:
    for name in names:
        manifest = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
        try:
            _apply(plane, [manifest])
        except KubectlError as error:
            raise SetupError(f"Cannot create the namespace {name!r}. Rename it.\n{error}") from None


def _apply(plane: ControlPlane, manifests: list[dict[str, Any]]) -> None:
    plane.kubectl("apply", "--filename=-", input=_as_stream(manifests))


def _as_stream(manifests: list[dict[str, Any]]) -> str:
    # Not a List: kubectl validates those itself, against schemas that lag behind a new CRD.
    return "\n".join(map(json.dumps, manifests))
