"""One run of the operator: imports it, has the environment made ready for it, and serves."""

import contextlib
import functools
import os
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from types import ModuleType
from typing import Any

import anyio.to_thread
import attrs
import click

from reconcilekit.cli.dev import access
from reconcilekit.cli.dev.cluster import Plan
from reconcilekit.cli.dev.environment import Environment
from reconcilekit.cli.dev.fleet import SECRETS_FOR_A_PROVIDER, FleetPlan
from reconcilekit.cli.dev.logs import LogRenderer
from reconcilekit.cli.dev.options import Options
from reconcilekit.cli.dev.passes import PassPrinter
from reconcilekit.cli.dev.screen import Screen
from reconcilekit.cli.loading import load, manager_of, resource_classes_of
from reconcilekit.cli.manifests import generate_crds
from reconcilekit.cli.rbac import needs_in_member
from reconcilekit.cli.versions import warn_of_unconverted_versions
from reconcilekit.model.crd import crds_for
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.builder import ManagerSpec
from reconcilekit.runtime.fleet.kinds import classes_in_member
from reconcilekit.runtime.manager import Manager, run_with_flags, runtime_of, spec_of
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.settings import Settings
from reconcilekit.runtime.webhooks.configurations import configured_resources, converted_crds
from reconcilekit.telemetry.logs import STDERR, printable, render_with
from reconcilekit.testing.crds import Kind
from reconcilekit.testing.servers import CONTEXT

Companion = Callable[[Manager], Coroutine[Any, Any, None]]


def run_operator(
    options: Options, environment: Environment, screen: Screen, alongside: Companion | None = None
) -> None:
    """Returns once it was stopped. It raises what kept it from starting or from going on."""
    render_with(logs := LogRenderer(screen))
    addresses = environment.begin()
    # Before the import, because the file may open clients of its own as it loads.
    _point_process_at(addresses.kubeconfig)
    module = load(options.target)
    _point_process_at(addresses.kubeconfig)
    manager = manager_of(module, options.target)
    spec, runtime = spec_of(manager), runtime_of(manager)
    flags = attrs.evolve(
        options.flags,
        kubeconfig=addresses.kubeconfig,
        context=CONTEXT,
        http=addresses.http,
        # Nobody else is on this plane, and a new Lease would first have to be waited out.
        leader_election="",
        shard_group="",
        metrics_address="",
    )
    if spec.has_webhooks:
        from reconcilekit.testing.loopback import wire_lastingly  # It needs the `local` extra.

        flags = wire_lastingly(addresses.admin_kubeconfig, runtime).over(flags)
    settings = flags.over(spec.settings)
    logs.namespaces = settings.named_namespaces
    logs.runs_in_fleet = any(one.in_fleet for one in spec.declarations)
    only_failures = settings.log_level in ("warning", "error")
    spec.observers.append(lambda name: PassPrinter(screen, runtime, name, only_failures))

    fleet = _prepare_fleet(options, spec, settings, environment)
    environment.install(_plan_of(module, spec, settings, environment, rbac=options.rbac), fleet)
    if spec.has_webhooks:
        runtime.add_server(functools.partial(_once_reviewed, environment.apply_samples))
    else:
        environment.apply_samples()

    def run(companion: Companion | None) -> None:
        task = functools.partial(companion, manager) if companion else None
        try:
            run_with_flags(manager, flags, alongside=task)
        except SystemExit as end:
            if isinstance(end.code, str):
                raise SetupError(logs.with_way_out(end.code.removeprefix("Error: "))) from None
            if end.code:
                raise

    if options.exit_when_settled:
        _run_until_settled(run, environment.describe_samples)
    else:
        run(alongside)


def _plan_of(
    module: ModuleType,
    spec: ManagerSpec,
    settings: Settings,
    environment: Environment,
    *,
    rbac: bool,
) -> Plan:
    kinds = {cls: Kind.of(cls) for cls in resource_classes_of(module)}
    own = environment.own_kinds(list(kinds.values()))
    classes = [cls for cls, kind in kinds.items() if kind in own]
    crds = generate_crds(classes)
    warn_of_unconverted_versions(classes, spec.conversions)
    return Plan(
        kinds=list(kinds.values()),
        crds=crds,
        namespaces=settings.named_namespaces,
        needs=access.needs_under(spec, settings) if rbac else set(),
        configurations={resource.kind for resource in configured_resources(spec)},
        converted=set(converted_crds(spec)),
    )


def _prepare_fleet(
    options: Options, spec: ManagerSpec, settings: Settings, environment: Environment
) -> FleetPlan | None:
    """With --cluster, Secrets take the place of a provider, whose members may be real ones."""
    if spec.fleet is None:
        if options.clusters:
            raise SetupError(
                f"{options.target} has no fleet. Leave --cluster out, or give its Manager "
                'fleet=rk.Fleet(namespace="fleet").'
            )
        return None
    if replaces_provider := bool(options.clusters) and spec.fleet.provider is not None:
        spec.fleet = attrs.evolve(spec.fleet, provider=None, namespace=SECRETS_FOR_A_PROVIDER)
    kinds = {cls: Kind.of(cls) for cls in classes_in_member(spec.declarations)}
    own = environment.own_kinds(list(kinds.values()))
    return FleetPlan(
        namespace=spec.fleet.namespace,
        selector=Selector.parse(spec.fleet.selector),
        replaces_provider=replaces_provider,
        member=Plan(
            kinds=list(kinds.values()),
            crds=crds_for([cls for cls, kind in kinds.items() if kind in own]),
            namespaces=settings.named_namespaces,
            needs=needs_in_member(spec, settings, only=()) if options.rbac else set(),
        ),
    )


@contextlib.asynccontextmanager
async def _once_reviewed(
    apply: Callable[[], None], runtime: ManagerRuntime, _: Settings
) -> AsyncIterator[None]:
    """Applies the samples when the webhooks answer, and before the caches are filled."""
    if runtime.stopped_at is None:
        await anyio.to_thread.run_sync(apply)
    yield


def _point_process_at(kubeconfig: Path) -> None:
    """Makes the local plane the default of every client in this process and its children."""
    os.environ["KUBECONFIG"] = os.environ["RECONCILEKIT_KUBECONFIG"] = str(kubeconfig)
    os.environ["RECONCILEKIT_CONTEXT"] = CONTEXT
    # In a pod, these lead to the cluster around it.
    os.environ.pop("KUBERNETES_SERVICE_HOST", None)
    os.environ.pop("KUBERNETES_SERVICE_PORT", None)


def _run_until_settled(run: Callable[[Companion], None], describe: Callable[[], str]) -> None:
    """Prints the description, and fails if any object is still failing."""
    outcome: tuple[dict[tuple[str, Key], str], str] | None = None

    async def stop_when_settled(manager: Manager) -> None:
        nonlocal outcome
        with contextlib.suppress(RuntimeError):  # it stopped first, and tells why itself
            await manager.wait_settled()
            # Before it stops, since reading an object may need a conversion.
            outcome = manager.failures(), await anyio.to_thread.run_sync(describe)
            manager.stop()

    run(stop_when_settled)
    if outcome is None:
        sys.exit("Stopped before the work had settled.")
    failures, description = outcome
    STDERR.flush(1)  # On a terminal, the last passes belong above the table.
    click.echo(printable(description), nl=False)
    if failures:
        lines = [f"  {name} {key}: {error}" for (name, key), error in failures.items()]
        raise click.ClickException(printable("\n".join(["Still failing:", *sorted(lines)])))
