"""Gathers all that a cluster needs to run an operator: CRDs, RBAC and the workload."""

import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs
import click

from reconcilekit.cli.loading import (
    conversions_of,
    load_for_printing,
    locate,
    manager_of,
    reconciled_kinds_of,
    resource_classes_of,
)
from reconcilekit.cli.monitoring import MonitoringManifests, labels_in, metrics_settings
from reconcilekit.cli.rbac import guessed_targets, needs_of, rbac_for
from reconcilekit.cli.versions import warn_of_unconverted_versions
from reconcilekit.cli.webhooks import WebhookManifests
from reconcilekit.cli.workload import (
    Installation,
    Manifest,
    can_have_replicas,
    disruption_budget_for,
    workload_for,
)
from reconcilekit.model.crd import crds_for, is_too_large_for_client_side_apply
from reconcilekit.model.errors import SetupError
from reconcilekit.model.resource import Definition, require_definition
from reconcilekit.runtime.builder import ManagerSpec, choose_by_mode
from reconcilekit.runtime.manager import Manager, spec_of
from reconcilekit.runtime.reconciler.declaration import Declaration
from reconcilekit.runtime.reconciler.permissions import target_of
from reconcilekit.runtime.settings import Settings
from reconcilekit.runtime.tasks import TaskSpec
from reconcilekit.runtime.webhooks.configurations import converted_crds
from reconcilekit.runtime.webhooks.declaration import WebhookDeclaration

_HTTP = ":8080"


@attrs.frozen(kw_only=True)
class Options:
    """The flags that only `manifests` has."""

    image: str
    name: str | None = None
    install_namespace: str | None = None
    own_namespace: bool = False
    replicas: int | None = None
    crds: bool = True
    certificate: str | None = None
    metrics_certificate: str | None = None
    service_monitor: bool = False
    alerts: bool = False
    monitoring_labels: tuple[str, ...] = ()
    disruption_budget: bool = False


@attrs.frozen(kw_only=True)
class Parts:
    """All that an installation can have. Plain manifests and a chart are both made from this."""

    installation: Installation
    manifests: dict[str, list[Manifest]]
    """By the name of their part, in the order to apply them."""
    left_out: set[str]
    """The parts that the flags did not ask for. A chart's values can turn them on."""
    is_coordinated: bool
    monitoring_labels: dict[str, str]


def manifests_of(target: str, flags: Settings, **options: Any) -> list[Manifest]:
    """What `manifests` prints. The keywords are those of `Options`."""
    parts = parts_of(target, flags, Options(**options))
    chosen = (found for part, found in parts.manifests.items() if part not in parts.left_out)
    return [manifest for found in chosen for manifest in found]


def parts_of(target: str, flags: Settings, options: Options, *, everything: bool = False) -> Parts:
    """It reads no variable, since this shell's are not the pod's.

    The CRDs and the alerts take time, and are made only if the flags or `everything` ask for them.
    """
    name = name_from(target) if options.name is None else options.name
    is_namespace_ours = options.install_namespace is None
    installation = Installation(
        name=name,
        namespace=f"{name}-system" if is_namespace_ours else str(options.install_namespace),
        image=options.image,
        certificate=options.certificate,
        metrics_certificate=options.metrics_certificate,
    )
    labels = labels_in(options.monitoring_labels)
    module = load_for_printing(target)
    spec = spec_of(manager_of(module, target))
    if not (spec.controllers or spec.has_webhooks or spec.tasks):
        raise SetupError(f"{target} has nothing to run. Call manager.add(YourReconciler()).")
    webhooks = WebhookManifests(installation, spec)
    if options.own_namespace:
        watched = dict.fromkeys([*flags.named_namespaces, installation.namespace])
        flags = attrs.evolve(flags, namespaces=tuple(watched))
    flags = webhooks.settings().over(attrs.evolve(flags, http=flags.http or _HTTP))
    settings = flags.over(spec.settings)
    _check_overrides(spec.settings, settings)
    settings = metrics_settings(installation, settings).over(settings)
    namespaced = {
        one.name for one in spec.declarations if target_of(one.codec).namespaced is not False
    }
    chosen = choose_by_mode(spec.declarations, settings, namespaced=namespaced)
    workload = workload_for(installation, spec, settings, replicas=options.replicas)
    _warn_of_pitfalls([*chosen, *spec.webhooks, *spec.tasks], settings)
    _tell_of_cryptography(spec, settings)
    if not options.crds:
        warn_of_lost_conversions(module)
    crds = crds_of(module) if options.crds or everything else []
    needs = needs_of(chosen, spec, settings, home=installation.namespace)
    account, *roles = rbac_for(installation, needs)
    monitoring = MonitoringManifests(installation, bool(settings.metrics_address), labels)
    manifests = {
        "crds": list(map(webhooks.with_conversion, crds)),
        # Never one that the user named: `kubectl delete -f` would take all else in it too.
        "namespace": [own_namespace(installation)] if is_namespace_ours else [],
        "service-account": [account],
        "rbac": [*roles, *monitoring.reader_role()],
        # After the RBAC, so that `kubectl delete -f` leaves no pod able to make the Secret again.
        "webhook-service": webhooks.service_and_secret(),
        "workload": [workload],
        "disruption-budget": [disruption_budget_for(installation)],
        "service-monitor": monitoring.service_monitor(),
        "alerts": monitoring.alerts() if options.alerts or everything else [],
        # Last, so that they hold up none of the above.
        "webhooks": webhooks.configurations(settings),
    }
    wanted = {
        "crds": options.crds,
        "disruption-budget": options.disruption_budget,
        "service-monitor": options.service_monitor,
        "alerts": options.alerts,
    }
    return Parts(
        installation=installation,
        manifests=manifests,
        left_out={part for part, is_wanted in wanted.items() if not is_wanted},
        is_coordinated=can_have_replicas(spec, settings),
        monitoring_labels=labels,
    )


def _tell_of_cryptography(spec: ManagerSpec, settings: Settings) -> None:
    """Tests and `dev` have what it takes from `local`, so only the pods would show the lack."""
    for_webhooks = spec.has_webhooks and not settings.webhook_cert_dir
    if for_webhooks or (settings.metrics_address and not settings.metrics_cert_dir):
        click.echo(
            "Note: the image must have reconcilekit's extra `webhooks`, to make its certificates.",
            err=True,
        )


def name_from(target: str) -> str:
    location = locate(target)
    text = location.stem if isinstance(location, Path) else location
    return re.sub(r"[-_. ]+", "-", text.lower()).strip("-")


def _check_overrides(coded: Settings, final: Settings) -> None:
    """Refuses a flag that clears a setting. The pod would read its empty variable as not set."""
    is_coordinated = final.leader_election or final.shard_group
    cleared = {
        "namespaces": coded.named_namespaces and not final.named_namespaces,
        "namespace_selector": coded.namespace_selector and not final.namespace_selector,
        "selector": coded.selector and not final.selector,
        "lease_namespace": coded.lease_namespace and not final.lease_namespace,
        "metrics_address": coded.metrics_address and not final.metrics_address,
        "leader_election": coded.leader_election and not is_coordinated,
        "sharding": coded.shard_group and not is_coordinated,
    }
    if names := [f"{name}=" for name, is_cleared in cleared.items() if is_cleared]:
        raise SetupError(
            "An empty flag cannot be passed on to a pod. "
            f"Remove {' and '.join(names)} from rk.Manager(...) instead."
        )


def warn_of_lost_conversions(module: ModuleType) -> None:
    """Only `manifests` knows the Service that a CRD must name."""
    manager = getattr(module, "manager", None)
    for name in converted_crds(spec_of(manager)) if isinstance(manager, Manager) else ():
        click.echo(
            f"Warning: the CRD {name} must call this operator to convert its versions, or fields "
            "are lost. Install it as `reconcilekit manifests` prints it, without --no-crds.",
            err=True,
        )


def _warn_of_pitfalls(
    declarations: Sequence[Declaration | WebhookDeclaration | TaskSpec], settings: Settings
) -> None:
    for target in guessed_targets(declarations):
        click.echo(
            f"Warning: an untyped kind was taken to be {target}, and namespaced. If that is "
            "wrong, declare it with @rk.resource(plural=, namespaced=), or add an rk.Permission.",
            err=True,
        )
    if settings.kubeconfig or settings.context:
        click.echo(
            "Warning: rk.Manager is given a kubeconfig or context, so the pod will not use its "
            "ServiceAccount. Pass those as flags of `run` instead.",
            err=True,
        )


def own_namespace(installation: Installation) -> Manifest:
    manifest = installation.manifest("v1", "Namespace", name=installation.namespace, namespace="")
    manifest["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] = "restricted"
    return manifest


def crds_of(module: ModuleType) -> list[dict[str, Any]]:
    """The CRDs of all but the external classes. Warns of any that may be another project's."""
    classes = [cls for cls in resource_classes_of(module) if not require_definition(cls).external]
    crds = generate_crds(classes)
    for crd in filter(is_too_large_for_client_side_apply, crds):
        click.echo(
            f"Warning: the CRD {crd['metadata']['name']} is too large for a plain `kubectl apply`. "
            "Use `kubectl apply --server-side`, or in Argo CD the option ServerSideApply=true.",
            err=True,
        )
    warn_of_unconverted_versions(classes, conversions_of(module))
    reconciled = reconciled_kinds_of(module)
    for cls in classes:
        definition = require_definition(cls)
        if reason := _why_maybe_foreign(definition, reconciled):
            click.echo(
                f"Warning: this prints the CRD {definition.crd_name}, but {reason}. If another "
                "project defines that kind, applying this can replace its CRD and erase fields of "
                f"its objects: add external=True to the @rk.resource of {cls.__name__}. "
                "If the kind is yours, add external=False.",
                err=True,
            )
    return crds


def generate_crds(classes: list[type]) -> list[dict[str, Any]]:
    """Warns once of each constraint that they lack."""
    warnings: list[str] = []
    crds = crds_for(classes, warnings.append)
    for warning in dict.fromkeys(warnings):
        click.echo(f"Warning: {warning}", err=True)
    return crds


def _why_maybe_foreign(definition: Definition, reconciled: set[tuple[str, str]]) -> str | None:
    if definition.external is False:
        return None
    # A module that reconciles nothing is a list of types, which says nothing of whose they are.
    if reconciled and (definition.group, definition.kind) not in reconciled:
        return f"the operator does not reconcile {definition.kind}"
    if definition.is_in_protected_group:
        return "its group belongs to Kubernetes"
    return None
