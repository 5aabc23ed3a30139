"""Deletes the children that an object no longer wants, and those that Kubernetes cannot collect."""

import contextlib
from collections.abc import Callable, Iterable, Mapping

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import Conflict, KindNotServed, NotFound
from reconcilekit.cache.queries import children_of
from reconcilekit.cache.store import Entry
from reconcilekit.model.codec import codec_of, metadata_of
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.owner_mark import LABEL
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.passes.children.ownership import Ownership

_ATTEMPTS = 4


async def prune(ownership: Ownership, keep: object, applied: set[tuple[str, str, Key]]) -> None:
    """`applied` is what the pass has sent through `ctx.client.apply`."""
    owned = [one for one in ownership.deps.owned.values() if one.is_pruned]
    if not owned:
        raise SetupError("ctx.prune() may delete nothing. Name types in `prunes`: (V1ConfigMap,).")
    is_one = isinstance(keep, str | Key | Mapping) or not isinstance(keep, Iterable)
    kept = [_matcher(one, ownership.owner.key.namespace) for one in ([keep] if is_one else keep)]  # type: ignore[attr-defined]
    for informer in (informer for one in owned for informer in one.informers):
        kind = informer.resource
        for child in children_of(informer.store, ownership.owner.uid):
            name, any_name = (kind.group, kind.kind, child.key), (kind.group, kind.kind, None)
            is_wanted = name in ownership.tried or any_name in ownership.tried or name in applied
            if not (is_wanted or any(matches(kind, child.key) for matches in kept)):
                await ownership.check_owner()
                await _delete_if_ours(ownership, kind, child)


async def delete_marked_children(ownership: Ownership) -> None:
    """For an owner that is being deleted. It asks the server: no later pass would mend a miss."""
    selector = Selector.parse({LABEL: ownership.owner.uid})
    for owned in ownership.deps.owned.values():
        informer = owned.informers[0]
        for namespace in list(informer.reflectors) if owned.is_anywhere else ():
            # An optional kind has no children while its CRD is missing.
            with contextlib.suppress(*([KindNotServed] if informer.is_optional else [])):
                kind = informer.resource
                for body in await ownership.client.read_all(kind, namespace, selector, live=True):
                    await _delete_if_ours(ownership, kind, ownership.parse(kind, body))


async def _delete_if_ours(ownership: Ownership, kind: ApiResource, child: Entry | None) -> None:
    """It must have our fields too: two reconcilers can share an owner, and metadata is copied."""
    for attempt in range(_ATTEMPTS):
        if (
            not (child and ownership.controls(child) and ownership.applied_fields(child))
            or child.deleting
        ):
            return
        try:
            await ownership.delete(kind, child)
        except NotFound:
            return
        except Conflict:
            if attempt == _ATTEMPTS - 1:
                raise
            uid, child = child.uid, ownership.parse(kind, await ownership.read(kind, child.key))
            child = child if child and child.uid == uid else None
        else:
            ownership.active.log.info("deleted a child", kind=kind.kind, child=str(child.key))
            return


def _matcher(kept: object, namespace: str) -> Callable[[ApiResource, Key], bool]:
    """A name or a key keeps children of every type, and an object only itself."""
    if isinstance(kept, str | Key):
        return lambda _, key: kept in (key, key.name)
    codec, metadata = codec_of(kept), metadata_of(kept)
    if not metadata.name:
        raise SetupError(f"A {codec.kind} in ctx.prune(keep=) has no name. Set metadata.name.")
    group_kind = codec.api_version.rpartition("/")[0], codec.kind
    return lambda kind, key: (
        (kind.group, kind.kind) == group_kind
        and key.name == metadata.name
        and key.namespace in ("", metadata.namespace or namespace or key.namespace)
    )
