"""Finds the children of an object, and judges which of them it may have."""

import functools
from typing import Any

import msgspec

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import AlreadyExists, Conflict, Forbidden, KindNotServed, NotFound
from reconcilekit.api.write import MERGE_PATCH, Write
from reconcilekit.cache.client import CachedClient
from reconcilekit.cache.store import Entry, ManagedFields, parse
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.errors import SetupError
from reconcilekit.model.fieldset import names_owner
from reconcilekit.model.key import Key
from reconcilekit.model.owner_mark import Owner, add_mark
from reconcilekit.runtime.passes.lifecycle import ActivePass
from reconcilekit.scheduling.key_queue import ActiveJob


class Ownership:
    """One object as the owner of children, in one pass. `owner` is as the pass was given it."""

    def __init__(self, active: ActivePass, owner: Entry, job: ActiveJob[Any] | None = None) -> None:
        self.active = active
        self.deps = active.deps
        self.owner = owner
        self.tried: set[tuple[str, str, Key | None]] = set()
        """The group, kind and key of each child that it tried to apply. `None` is any key."""
        self._job = job

    @functools.cached_property
    def client(self) -> CachedClient:
        return self.active.client(self.owner.key.namespace, self._job)

    def locate(self, kind: ApiResource, document: dict[str, Any]) -> Key:
        """Gives a child its namespace, which by default is the owner's."""
        owner = self.owner
        metadata = document["metadata"] = document.get("metadata") or {}
        namespace = (metadata.get("namespace") or owner.key.namespace) if kind.namespaced else ""
        metadata["namespace"], key = namespace, Key(namespace, metadata.get("name") or "")
        if kind.namespaced and not namespace:
            raise SetupError(
                f"{kind.kind} {key} needs metadata.namespace, because its owner has none."
            )
        return key

    def place(self, kind: ApiResource, document: dict[str, Any]) -> bool:
        """Locates a child, and returns whether it can carry an owner reference."""
        owner, owner_kind = self.owner, self.deps.primary.resource
        key = self.locate(kind, document)
        namespace, metadata = key.namespace, document["metadata"]
        if not owner_kind.namespaced or namespace == owner.key.namespace:
            return True
        owned = self.deps.owned.get((kind.api_version, kind.kind))
        if not (owned and owned.is_anywhere):
            raise SetupError(
                f"{kind.kind} {key} is outside the namespace of its owner, {owner_kind.kind} "
                f"{owner.key}, so it would be garbage-collected. Put rk.Watch(..., anywhere=True) "
                "in `owns`, or write it with ctx.client.apply and remove it in `finalize`."
            )
        if any(one.get("controller") for one in metadata.get("ownerReferences") or ()):
            raise SetupError(
                f"{kind.kind} {key} would have two controllers. Remove `controller` from its "
                "owner reference, or write it with ctx.client.apply."
            )
        if not owned.informers[0].watches_namespace(namespace):
            raise SetupError(
                f"{kind.kind} {key} is in a namespace that this operator does not watch, so it "
                "could not be deleted with its owner. Add that namespace to the operator's."
            )
        return False

    def with_owner(self, body: dict[str, Any], *, by_reference: bool) -> dict[str, Any]:
        """A copy of a child that names its owner."""
        owner, kind, metadata = self.owner, self.deps.primary.resource, dict(body["metadata"])
        if by_reference:
            given = metadata.get("ownerReferences") or ()
            ours = {
                "apiVersion": kind.api_version,
                "kind": kind.kind,
                "name": owner.key.name,
                "uid": owner.uid,
                "controller": True,
                "blockOwnerDeletion": True,
            }
            metadata["ownerReferences"] = [
                *(one for one in given if one.get("uid") != owner.uid),
                ours,
            ]
        else:
            add_mark(
                metadata,
                Owner(kind.group, kind.kind, owner.key.name, owner.uid, owner.key.namespace),
            )
        return {**body, "metadata": metadata}

    def controls(self, child: Entry | None) -> bool:
        return bool(child and child.owner and child.owner.uid == self.owner.uid)

    def applied_fields(self, child: Entry) -> ManagedFields | None:
        """What this reconciler has applied to an object, if anything."""
        return child.applied_by(self.deps.name)

    def has_applied(self, child: Entry) -> bool:
        """Whether this reconciler made the object its child. A copy of its metadata is not."""
        applied = self.applied_fields(child)
        return self.controls(child) and applied is not None and names_owner(applied.fields)

    def is_shared(self, body: bytes) -> bool:
        """Whether another reconciler applies it as this owner's child too. Needs a live read."""
        uid = self.owner.uid.encode()
        return any(
            one["operation"] == "Apply"
            and one.get("manager") != self.deps.name
            and names_owner(msgspec.json.encode(one.get("fieldsV1")).replace(uid, b""))
            for one in managed_fields_of(body)
        )

    async def may_own(self, kind: ApiResource, child: Entry | None, *, live: bool = False) -> bool:
        """Raises if the child may not be applied at all. `live` does not trust the cached owner."""
        ours, theirs = self.deps.primary.resource, child.owner if child else None
        # The server allows one controller, but two owners of one reconciler are the same field
        # manager: each would quietly take the child from the other, for ever.
        if child and theirs and theirs.uid != self.owner.uid:
            home = theirs.namespace or child.key.namespace
            key = Key(home if ours.namespaced else "", theirs.name)
            if (theirs.group, theirs.kind, key) != (ours.group, ours.kind, self.owner.key):
                raise AlreadyExists(
                    f"{kind.kind} {child.key} belongs to {theirs.kind} "
                    f"{key if theirs.namespace else theirs.name}. Give this child another name."
                )
        # A child that does not name us may just have been orphaned, before our cache knows.
        is_adoption = child is not None and not self.controls(child)
        if not await self.check_owner(live=live or is_adoption):
            return True
        if is_adoption and not self.owner.deleting:
            raise self._refusal("is being deleted")
        return not is_adoption  # `finalize` may write to an orphan, but not take it back.

    async def check_owner(self, *, live: bool = False) -> bool:
        """Raises if the owner has gone or is orphaning. Returns whether it is being deleted."""
        owners, key = self.deps.primary, self.owner.key
        owner = None if live or key in owners.store.stale_keys else owners.store.get(key)
        # One that is not cached may only have left the scope.
        if owner is None and (body := await self.read(owners.resource, key)):
            owner = owners.parse(body)
        if owner is None or owner.uid != self.owner.uid:
            raise self._refusal("has been deleted")
        if is_orphaning(owner):
            raise self._refusal("is being deleted, and its children orphaned")
        return owner.deleting

    async def read(self, kind: ApiResource, key: Key) -> bytes | None:
        """From the server."""
        try:
            try:
                return await self.client.read(kind, key, live=True)
            except Forbidden:
                # An apply needs only `create` and `patch`. An empty patch shows the object too.
                return await self.client.write(Write(kind, key, "patch", {}, MERGE_PATCH))
        except KindNotServed:
            raise
        except NotFound:
            return None

    def parse(self, kind: ApiResource, body: bytes | None) -> Entry | None:
        managers = self.deps.takes_over | {self.deps.name}
        return parse(body, kind.api_version, kind.kind, False, managers) if body else None

    async def delete(self, kind: ApiResource, child: Entry) -> None:
        """Raises Conflict unless it is still just as it was judged."""
        lock = {"uid": child.uid, "resourceVersion": child.resource_version}
        options = {"propagationPolicy": "Background", "preconditions": lock}
        await self.client.write(Write(kind, child.key, "delete", options))

    def _refusal(self, reason: str) -> Conflict:
        return Conflict(
            f"{self.deps.primary.kind} {self.owner.key} {reason}, so its children are left alone.",
            reason="OwnerDeleted",
        )


def managed_fields_of(body: bytes) -> list[dict[str, Any]]:
    return msgspec.json.decode(body)["metadata"].get("managedFields") or []


def is_orphaning(owner: Entry) -> bool:
    return owner.deleting and "orphan" in decode_metadata(owner.body).finalizers
