"""What a Manager was told to run, and the parts that are built from that."""

import hashlib
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import KindNotServed
from reconcilekit.api.rest import RestClient
from reconcilekit.coordination.coordinator import CoordinationConfig
from reconcilekit.coordination.participant import Timings
from reconcilekit.coordination.sharding import Sharding
from reconcilekit.model.codec import Codec
from reconcilekit.model.errors import SetupError
from reconcilekit.model.resource import definition_of, require_definition
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.batch.runner import BatchController
from reconcilekit.runtime.cluster import Cluster
from reconcilekit.runtime.controller.controller import ControllerSpec
from reconcilekit.runtime.controller.objects import ObjectController
from reconcilekit.runtime.fleet.base import Fleet
from reconcilekit.runtime.passes.lifecycle import Observer
from reconcilekit.runtime.reconciler.base import BatchReconciler
from reconcilekit.runtime.reconciler.declaration import Declaration
from reconcilekit.runtime.settings import Settings
from reconcilekit.runtime.sharding.barrier import CacheBarrier
from reconcilekit.runtime.sharding.handover import Handover

if TYPE_CHECKING:
    from reconcilekit.model.conversion import Conversion
    from reconcilekit.runtime.checks import CheckSpec
    from reconcilekit.runtime.tasks import TaskSpec
    from reconcilekit.runtime.webhooks.declaration import WebhookDeclaration


@attrs.define(kw_only=True)
class ManagerSpec:
    """All that a `Manager` describes. Nothing in it runs."""

    settings: Settings
    sharding: Sharding | None
    shutdown_grace: float
    fleet: Fleet | None = None
    controllers: list[ControllerSpec] = attrs.Factory(list)
    observers: list[Callable[[str], Observer]] = attrs.Factory(list)
    """Each makes an observer for the controller that it is given the name of."""
    webhooks: "list[WebhookDeclaration]" = attrs.Factory(list)
    conversions: "list[Conversion]" = attrs.Factory(list)
    tasks: "list[TaskSpec]" = attrs.Factory(list)
    checks: "list[CheckSpec]" = attrs.Factory(list)

    @property
    def has_webhooks(self) -> bool:
        return bool(self.webhooks or self.conversions)

    @property
    def declarations(self) -> list[Declaration]:
        return [one.declaration for one in self.controllers]

    def types(self) -> list[type[Any]]:
        """All that its reconcilers and webhooks handle, own, cache, convert or have leave for."""
        codecs = [codec for one in self.declarations for codec in one.named_codecs()]
        codecs += [codec for one in self.webhooks for codec in one.named_codecs()]
        codecs += [codec for one in self.tasks for codec in one.named_codecs()]
        versions = [cls for one in self.conversions for cls in (one.spoke, one.hub)]
        return list(dict.fromkeys([*(codec.cls for codec in codecs), *versions]))

    def sharding_for(self, settings: Settings) -> Sharding | None:
        """A flag can name another group than the code does, or none."""
        if not (group := settings.shard_group):
            return None
        return attrs.evolve(self.sharding, group=group) if self.sharding else Sharding(group=group)


def controller_class(spec: ControllerSpec) -> type[BatchController | ObjectController]:
    return BatchController if isinstance(spec.reconciler, BatchReconciler) else ObjectController


async def build_handover(
    home: Cluster,
    controllers: Sequence[ControllerSpec],
    settings: Settings,
    sharding: Sharding | None,
) -> Handover | None:
    """`None` without an election or a shard group."""
    if not (name := settings.shard_group or settings.leader_election):
        return None
    assert settings.lease_duration
    scopes = []
    for one in controllers:
        if one.declaration.in_fleet:
            selector = one.selector & Selector.parse(settings.selector)
            where = sorted(settings.named_namespaces), Selector.parse(settings.namespace_selector)
            scopes.append((one.declaration.name, f"in the fleet; {selector}; {where}"))
            continue
        primary = await home.primary_informer(one.declaration.codec, one.selector)
        scopes.append((one.declaration.name, home.describe_scope(primary)))
    config = CoordinationConfig(
        name=name,
        sharding=sharding,
        identity=settings.replica_name,
        scope=hashlib.blake2b(repr(sorted(scopes)).encode(), digest_size=6).hexdigest(),
        namespace=settings.lease_namespace or home.client.namespace,
        timings=Timings(settings.lease_duration),
        kubeconfig=settings.kubeconfig,
        context=settings.context,
    )
    at_home = (one for one in controllers if not one.declaration.in_fleet)
    needs_all = any(controller_class(one).needs_all_objects for one in at_home)
    return Handover(config, CacheBarrier(home.informers, home.namespace_informers, needs_all))


async def chosen_by_mode(
    client: RestClient, declarations: Sequence[Declaration], settings: Settings
) -> set[str]:
    """The names of the controllers to run. The cluster must serve the kinds that those require."""
    reconciled = {one.codec.cls for one in declarations}
    namespaced = {
        one.name
        for one in declarations
        if settings.mode in ("cluster", "namespace") and await _is_namespaced(client, one.codec)
    }
    chosen = choose_by_mode(declarations, settings, namespaced=namespaced)
    for declaration in chosen:
        for codec in declaration.required_codecs():
            await _resolve(client, codec, is_reconciled=codec.cls in reconciled)
    return {declaration.name for declaration in chosen}


def choose_by_mode(
    declarations: Sequence[Declaration], settings: Settings, *, namespaced: set[str]
) -> list[Declaration]:
    """`namespaced` names the controllers of namespaced kinds."""
    mode = settings.mode or "normal"
    if mode == "namespace" and not (settings.named_namespaces or settings.namespace_selector):
        raise SetupError(
            "Mode `namespace` needs to be told which. Give --namespace or --namespace-selector."
        )
    chosen = [
        one
        for one in declarations
        if mode == "normal" or (one.name in namespaced) == (mode == "namespace")
    ]
    if declarations and not chosen:
        wanted = "namespaced" if mode == "namespace" else "cluster-scoped"
        raise SetupError(
            f"Mode `{mode}` has nothing to run: no reconciler is for a {wanted} kind. "
            "Use --mode normal."
        )
    return chosen


async def _is_namespaced(client: RestClient, codec: Codec[Any]) -> bool:
    # A class knows its scope, so the CRDs of the other mode need not be installed.
    known = definition_of(codec.cls) or await _resolve(client, codec, is_reconciled=True)
    return known.namespaced


async def _resolve(client: RestClient, codec: Codec[Any], *, is_reconciled: bool) -> ApiResource:
    try:
        return await client.discovery.resolve(codec.api_version, codec.kind)
    except KindNotServed:
        if definition_of(codec.cls) is None:
            raise
        raise KindNotServed(
            f"The cluster at {client.connection.server} does not serve {codec.kind} "
            f"({codec.api_version}). {_how_to_install(codec.cls, is_reconciled=is_reconciled)}"
        ) from None


def _how_to_install(cls: type, *, is_reconciled: bool) -> str:
    """Offers the generated CRD only for the operator's own kind: it would replace another's."""
    definition = require_definition(cls)
    if definition.external is None:
        is_own = is_reconciled and not definition.is_in_protected_group
    else:
        is_own = not definition.external
    if is_own:
        return f"Install its CRD with: reconcilekit crds {_source_of(cls)} | kubectl apply -f -"
    return (
        "Install the CRD of the project that defines it, in a release that has this version. "
        "`reconcilekit dev` takes that file with --crds, and `rk_run` with crds=."
    )


def _source_of(cls: type) -> str:
    path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return shlex.quote(os.path.relpath(path)) if path else "FILE"
