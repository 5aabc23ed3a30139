"""Makes one object the child of another."""

from typing import Any

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import AlreadyExists
from reconcilekit.cache.entry import Entry, Owner
from reconcilekit.cache.mirrors import Mirrors
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key


def adopt(
    child: dict[str, Any],
    child_kind: ApiResource,
    mirrors: Mirrors,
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
    for mirror in mirrors.of(child_kind):
        known = None if key in mirror.store.doubts else mirror.store.get(key)
        if known and known.owner and known.owner != ours:
            raise AlreadyExists(
                f"{child_kind.kind} {key} belongs to {known.owner.kind} {known.owner.name}. "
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
