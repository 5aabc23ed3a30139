"""Which controllers a process runs, and in which namespaces."""

import os
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from anyio.abc import TaskGroup

from reconcilekit.api.client import Client
from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import KindNotServed
from reconcilekit.cache.mirror import ALL_NAMESPACES, Mirror
from reconcilekit.cache.mirrors import Mirrors
from reconcilekit.model.codec import Codec, codec_for
from reconcilekit.model.errors import SetupError
from reconcilekit.model.resource import definition_of, require_definition
from reconcilekit.model.selector import Selector
from reconcilekit.model.untyped import Untyped
from reconcilekit.runtime.authoring.declaration import Declaration
from reconcilekit.runtime.operating.settings import Settings


async def chosen_by_mode(
    client: Client, declarations: Sequence[Declaration], settings: Settings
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
    if not chosen:
        wanted = "namespaced" if mode == "namespace" else "cluster-scoped"
        raise SetupError(
            f"Mode `{mode}` has nothing to run: no reconciler is for a {wanted} kind. "
            "Use --mode normal."
        )
    return chosen


async def follow_namespaces(
    watching: Mirrors, mirrors: Mirrors, settings: Settings, tasks: TaskGroup
) -> None:
    """Points `mirrors` at the namespaces in scope. `watching` gets the watch on those, if any."""
    named = settings.named_namespaces
    if not settings.namespace_selector:
        mirrors.follow(named or [ALL_NAMESPACES], tasks)
        return
    selector = Selector.parse(settings.namespace_selector)
    codec = codec_for(Untyped.of("v1", "Namespace"))
    # One that is terminating stays in scope, so that its objects can still be finalized.
    selected = await watching.get(codec, selector, metadata_only=True)

    def follow(_: object = None) -> None:
        names = {entry.key.name for entry in selected.store.entries()}
        mirrors.follow(names.intersection(named or names), tasks)

    watching.follow([ALL_NAMESPACES], tasks)
    await watching.wait_started()
    selected.subscribers.append(follow)
    follow()


def describe_scope(primary: Mirror, settings: Settings) -> str:
    """Equal for two processes only if they see the same objects. Batch records store it."""
    namespaced = primary.resource.namespaced
    parts = {
        "labels": str(primary.selector),
        "namespaces": ",".join(sorted(settings.named_namespaces)) if namespaced else "",
        "namespace-labels": str(Selector.parse(settings.namespace_selector)) if namespaced else "",
    }
    return "; ".join(f"{name} {text}" for name, text in parts.items() if text)


async def _is_namespaced(client: Client, codec: Codec[Any]) -> bool:
    # A class knows its scope, so the CRDs of the other mode need not be installed.
    known = definition_of(codec.cls) or await _resolve(client, codec, is_reconciled=True)
    return known.namespaced


async def _resolve(client: Client, codec: Codec[Any], *, is_reconciled: bool) -> ApiResource:
    try:
        return await client._discovery.resolve(codec.api_version, codec.kind)
    except KindNotServed:
        if definition_of(codec.cls) is None:
            raise
        raise KindNotServed(
            f"The cluster at {client._connection.server} does not serve {codec.kind} "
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
        "`reconcilekit dev` takes that file with --apply."
    )


def _source_of(cls: type) -> str:
    path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return shlex.quote(os.path.relpath(path)) if path else "FILE"
