"""Gathers all that a cluster needs to run an operator."""

import re
from collections.abc import Sequence
from pathlib import Path

import attrs
import click

from reconcilekit.cli.crds import crds_of
from reconcilekit.cli.loading import load_for_printing, locate, manager_of
from reconcilekit.cli.needs import guessed_targets, needs_of
from reconcilekit.cli.rbac import rbac_for
from reconcilekit.cli.release import Manifest, Release
from reconcilekit.cli.workload import workload_for
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.builder import choose_by_mode
from reconcilekit.runtime.manager import spec_of
from reconcilekit.runtime.reconciler.declaration import Declaration
from reconcilekit.runtime.reconciler.permissions import target_of
from reconcilekit.runtime.settings import Settings

_HTTP = ":8080"


def manifests_of(
    target: str,
    flags: Settings,
    *,
    image: str,
    name: str | None,
    install_namespace: str | None,
    replicas: int | None,
    crds: bool,
) -> list[Manifest]:
    """Reads no variable: those of this shell are not the pod's."""
    name = _name_from(target) if name is None else name
    namespace = f"{name}-system" if install_namespace is None else install_namespace
    release = Release(name=name, namespace=namespace, image=image)
    module = load_for_printing(target)
    manager = manager_of(module, target)
    if not spec_of(manager).controllers:
        raise SetupError(f"{target} has nothing to run. Call manager.add(YourReconciler()).")
    settings = attrs.evolve(flags, http=flags.http or _HTTP).over(spec_of(manager).settings)
    _check_overrides(spec_of(manager).settings, settings)
    declarations = spec_of(manager).declarations
    namespaced = {one.name for one in declarations if target_of(one.codec).namespaced is not False}
    chosen = choose_by_mode(declarations, settings, namespaced=namespaced)
    workload = workload_for(
        release,
        settings,
        sharding=spec_of(manager).sharding_for(settings),
        replicas=replicas,
        shutdown_grace=spec_of(manager).shutdown_grace,
    )
    _warn_of_doubts(chosen, settings)
    return [
        *(crds_of(module) if crds else ()),
        # Never one that the user named: `kubectl delete -f` would take all else in it too.
        *([_own_namespace(release)] if install_namespace is None else ()),
        *rbac_for(release, needs_of(chosen, settings, home=namespace)),
        workload,
    ]


def _name_from(target: str) -> str:
    location = locate(target)
    text = location.stem if isinstance(location, Path) else location
    return re.sub(r"[-_. ]+", "-", text.lower()).strip("-")


def _check_overrides(coded: Settings, final: Settings) -> None:
    """The pod reads an empty variable as not set, so it would do what the code says."""
    is_coordinated = final.leader_election or final.shard_group
    cleared = {
        "namespaces": coded.named_namespaces and not final.named_namespaces,
        "namespace_selector": coded.namespace_selector and not final.namespace_selector,
        "selector": coded.selector and not final.selector,
        "lease_namespace": coded.lease_namespace and not final.lease_namespace,
        "leader_election": coded.leader_election and not is_coordinated,
        "sharding": coded.shard_group and not is_coordinated,
    }
    if names := [f"{name}=" for name, is_cleared in cleared.items() if is_cleared]:
        raise SetupError(
            "An empty flag cannot be passed on to a pod. "
            f"Remove {' and '.join(names)} from rk.Manager(...) instead."
        )


def _warn_of_doubts(declarations: Sequence[Declaration], settings: Settings) -> None:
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


def _own_namespace(release: Release) -> Manifest:
    manifest = release.manifest("v1", "Namespace", name=release.namespace, namespace="")
    manifest["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] = "restricted"
    return manifest
