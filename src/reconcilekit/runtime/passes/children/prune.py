"""Deletes the children that an object no longer wants, and those that Kubernetes cannot collect."""

import contextlib
from collections.abc import AsyncIterator, Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import Conflict, KindNotServed, NotFound
from reconcilekit.api.write import MERGE_PATCH, Write
from reconcilekit.cache.informer import ALL_NAMESPACES
from reconcilekit.cache.queries import children_of
from reconcilekit.cache.store import Entry
from reconcilekit.model.codec import codec_of, metadata_of
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.owner_mark import ANNOTATION, LABEL
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.passes.children.ownership import Ownership, managed_fields_of

_ATTEMPTS = 4


def listed(keep: Any) -> list[object]:
    """What `keep=` was given, which may be a single child."""
    is_one = isinstance(keep, str | Key | Mapping) or not isinstance(keep, Iterable)
    return [keep] if is_one else list(keep)


async def prune(
    ownership: Ownership,
    keep: Sequence[object],
    applied: set[tuple[str, str, Key]],
    spared: Container[str] = (),
) -> None:
    """`applied` is what the pass has sent through `ctx.client.apply`. `spared` has UIDs."""
    owned = [one for one in ownership.deps.owned.values() if one.is_pruned]
    kept = [_matcher(one, ownership.owner.key.namespace) for one in keep]
    for informer in (informer for one in owned for informer in one.informers):
        kind = informer.resource
        for child in children_of(informer.store, ownership.owner.uid):
            name, any_name = (kind.group, kind.kind, child.key), (kind.group, kind.kind, None)
            is_wanted = name in ownership.tried or any_name in ownership.tried or name in applied
            if not (
                is_wanted
                or child.uid in spared
                or any(matches(kind, child.key) for matches in kept)
            ):
                await ownership.check_owner()
                await _delete_if_ours(ownership, kind, child)


async def delete_marked_children(ownership: Ownership) -> None:
    """For an owner that is being deleted."""
    async for kind, child in marked_children(ownership):
        await _delete_if_ours(ownership, kind, child)


async def orphan_marked_children(ownership: Ownership) -> None:
    """Takes the marks off, as the garbage collector does owner references."""
    unmarked = {"labels": {LABEL: None}, "annotations": {ANNOTATION: None}}
    async for kind, child in marked_children(ownership):
        patch = {"metadata": {**unmarked, "uid": child.uid}}
        with contextlib.suppress(NotFound):
            await ownership.client.write(Write(kind, child.key, "patch", patch, MERGE_PATCH))


async def marked_children(ownership: Ownership) -> AsyncIterator[tuple[ApiResource, Entry]]:
    """The server knows those that the cache has yet to see, and the cache those with no label."""
    uid = ownership.owner.uid
    for owned in (one for one in ownership.deps.owned.values() if one.is_anywhere):
        informer = owned.informers[0]
        kind, selector = informer.resource, Selector.parse({LABEL: uid})
        found = {one.key: one for one in children_of(informer.store, uid)}
        namespaces = [ALL_NAMESPACES] if informer.scope.wide else list(informer.reflectors)
        # An optional kind has no children while its CRD is missing.
        with contextlib.suppress(*([KindNotServed] if informer.is_optional else [])):
            for namespace in namespaces:
                for body in await ownership.client.read_all(kind, namespace, selector, live=True):
                    child = ownership.parse(kind, body)
                    if child and informer.watches_namespace(child.key.namespace):
                        found[child.key] = child
        for child in found.values():
            if child.owner and child.owner.namespace is not None and ownership.controls(child):
                yield kind, child


async def _delete_if_ours(ownership: Ownership, kind: ApiResource, seen: Entry) -> None:
    """It is read first, because the cache does not keep the fields of other reconcilers."""
    if seen.deleting or not ownership.has_applied(seen):
        return
    for attempt in range(_ATTEMPTS):
        body = await ownership.read(kind, seen.key)
        child = ownership.parse(kind, body)
        if not (body and child and child.uid == seen.uid and ownership.has_applied(child)):
            return
        try:
            if ownership.is_shared(body):
                await _leave_to_others(ownership, kind, child, body)
            elif not child.deleting:
                await ownership.delete(kind, child)
                ownership.active.log.info("deleted a child", kind=kind.kind, child=str(child.key))
        except NotFound:
            return
        except Conflict:
            if attempt == _ATTEMPTS - 1:
                raise
        else:
            return


async def _leave_to_others(
    ownership: Ownership, kind: ApiResource, child: Entry, body: bytes
) -> None:
    """Drops our entry, so that the last reconciler to want the child can prune it."""
    ours = ownership.deps.name, "Apply"
    rest = [
        one for one in managed_fields_of(body) if (one.get("manager"), one["operation"]) != ours
    ]
    patch = {"metadata": {"resourceVersion": child.resource_version, "managedFields": rest}}
    await ownership.client.write(Write(kind, child.key, "patch", patch, MERGE_PATCH))


def _matcher(kept: object, namespace: str) -> Callable[[ApiResource, Key], bool]:
    """A name or a key keeps children of every type, and an object only itself."""
    if isinstance(kept, str | Key):
        return lambda _, key: kept in (key, key.name, str(key))
    codec, metadata = codec_of(kept), metadata_of(kept)
    if not metadata.name:
        raise SetupError(f"A {codec.kind} in ctx.prune(keep=) has no name. Set metadata.name.")
    group_kind = codec.api_version.rpartition("/")[0], codec.kind
    return lambda kind, key: (
        (kind.group, kind.kind) == group_kind
        and key.name == metadata.name
        and key.namespace in ("", metadata.namespace or namespace or key.namespace)
    )
