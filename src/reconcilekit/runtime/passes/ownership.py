"""Makes one object the child of another."""

import contextlib
from typing import Any

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import AlreadyExists, NotFound
from reconcilekit.cache.client import CachedClient
from reconcilekit.cache.entry import Entry, Owner
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key


async def adopt(
    child: dict[str, Any],
    child_kind: ApiResource,
    client: CachedClient,
    owner: Entry,
    owner_kind: ApiResource,
) -> None:
    """Gives an encoded child its namespace and its controller reference."""
    metadata = child["metadata"] = child.get("metadata") or {}
    namespace = (metadata.get("namespace") or owner.key.namespace) if child_kind.namespaced else ""
    key = Key(namespace, metadata.get("name") or "")
    if owner_kind.namespaced and namespace != owner.key.namespace:
        raise SetupError(
            f"{child_kind.kind} {key} is outside the namespace of its owner, {owner_kind.kind} "
            f"{owner.key}, so it would be garbage-collected. Write it with ctx.client.apply, "
            "and remove it in `finalize`."
        )
    if child_kind.namespaced and not namespace:
        raise SetupError(
            f"{child_kind.kind} {key} needs metadata.namespace, because its owner has none."
        )
    # The server allows one controller, but two owners of one reconciler are the same field
    # manager: each would quietly take the child from the other, for ever.
    ours = Owner(owner_kind.group, owner_kind.kind, owner.key.name)
    if (theirs := await _owner_of(client, child_kind, key)) and theirs != ours:
        raise AlreadyExists(
            f"{child_kind.kind} {key} belongs to {theirs.kind} {theirs.name}. "
            "Give this child another name."
        )

    others = [ref for ref in metadata.get("ownerReferences") or () if ref.get("uid") != owner.uid]
    reference = {
        "apiVersion": owner_kind.api_version,
        "kind": owner_kind.kind,
        "name": owner.key.name,
        "uid": owner.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }
    metadata.update(namespace=namespace, ownerReferences=[*others, reference])


async def _owner_of(client: CachedClient, kind: ApiResource, key: Key) -> Owner | None:
    """As far as is known, for a kind that is cached. Its owner may be on another replica."""
    mirrors = client._mirrors.of(kind)
    for mirror in mirrors:
        if key not in mirror.store.doubts and (known := mirror.store.get(key)):
            return known.owner
    if key.name and any(one.portion and not one.has_all_of(key.namespace) for one in mirrors):
        with contextlib.suppress(NotFound):
            return mirrors[0].parse(await client._read(kind, key, live=True)).owner
    return None
