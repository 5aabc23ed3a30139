"""Applies the children of an object, so that each has one live owner.

An apply is locked on the state of the child that its ownership was judged on. So neither a cache
that is behind nor another pass, on any replica, can make it take a child that is not its to take.
"""

from typing import Any

import attrs
import msgspec

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import AlreadyExists, Conflict, Forbidden, KindNotServed, NotFound
from reconcilekit.api.write import MERGE_PATCH, Write
from reconcilekit.cache.client import CachedClient
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.cache.store import Entry, Owner, parse
from reconcilekit.model.codec import decode_metadata
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.runtime.passes.takeover import has_fields_to_take, taken_over

# No object has this version, so an apply that names it can only create one.
_ABSENT = "1"
_LOCKED_ATTEMPTS = 4


@attrs.frozen
class Children:
    """The children that one reconciler applies for one object."""

    client: CachedClient
    owner: Entry
    """As the pass was given it."""
    owners: SharedInformer
    field_manager: str
    takes_over: frozenset[str]

    async def apply(self, kind: ApiResource, document: dict[str, Any]) -> bytes:
        """Returns the child as stored."""
        key = self._place(kind, document)
        is_known, child = self._cached(kind, key)
        attempt = 0
        while True:
            body = None if is_known else await self._read(kind, key)
            if not is_known:
                child = self._parse(kind, body) if body else None
            # The child may change faster than it can be read. If it is ours, that must not stop us.
            is_locked = attempt < _LOCKED_ATTEMPTS or not self._controls(child)
            is_owned = await self._may_own(kind, child, is_locked=is_locked)
            try:
                version = await self._take_over(kind, child, body) if child else _ABSENT
                write = self.client.apply_write(kind, document)
                metadata = write.body["metadata"]  # type: ignore[call-overload]
                if is_owned:
                    metadata["ownerReferences"] = self._references(metadata)
                if is_locked:
                    metadata["resourceVersion"] = version
                elif child:
                    metadata["uid"] = child.uid
                return await self.client.write(write)
            except Conflict:
                if attempt == _LOCKED_ATTEMPTS:
                    raise
            is_known, attempt = False, attempt + 1

    def _place(self, kind: ApiResource, document: dict[str, Any]) -> Key:
        """Gives the child its namespace."""
        owner, owner_kind = self.owner, self.owners.resource
        metadata = document["metadata"] = document.get("metadata") or {}
        namespace = (metadata.get("namespace") or owner.key.namespace) if kind.namespaced else ""
        key = Key(namespace, metadata.get("name") or "")
        if owner_kind.namespaced and namespace != owner.key.namespace:
            raise SetupError(
                f"{kind.kind} {key} is outside the namespace of its owner, {owner_kind.kind} "
                f"{owner.key}, so it would be garbage-collected. Write it with ctx.client.apply, "
                "and remove it in `finalize`."
            )
        if kind.namespaced and not namespace:
            raise SetupError(
                f"{kind.kind} {key} needs metadata.namespace, because its owner has none."
            )
        if not (key.name and isinstance(key.name, str)):
            raise SetupError(f"This {kind.kind} has no name. Set metadata.name.")
        metadata["namespace"] = namespace
        return key

    def _cached(self, kind: ApiResource, key: Key) -> tuple[bool, Entry | None]:
        """Whether the cache has a view of the child, which may be that there is none."""
        informers = [
            one
            for one in self.client.informers_of(kind, key.namespace)
            if self.field_manager in one.field_managers and key not in one.store.stale_keys
        ]
        return bool(informers), next(filter(None, (one.store.get(key) for one in informers)), None)

    async def _read(self, kind: ApiResource, key: Key) -> bytes | None:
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

    def _parse(self, kind: ApiResource, body: bytes) -> Entry:
        managers = self.takes_over | {self.field_manager}
        return parse(body, kind.api_version, kind.kind, False, managers)

    def _controls(self, child: Entry | None) -> bool:
        references = decode_metadata(child.body).owner_references if child else ()
        return any(one.uid == self.owner.uid for one in references)

    async def _may_own(self, kind: ApiResource, child: Entry | None, *, is_locked: bool) -> bool:
        """Raises if the child may not be applied at all."""
        owner_kind = self.owners.resource
        # The server allows one controller, but two owners of one reconciler are the same field
        # manager: each would quietly take the child from the other, for ever.
        ours = Owner(owner_kind.group, owner_kind.kind, self.owner.key.name)
        if child and child.owner and child.owner != ours:
            raise AlreadyExists(
                f"{kind.kind} {child.key} belongs to {child.owner.kind} {child.owner.name}. "
                "Give this child another name."
            )
        # A child without our reference may just have been orphaned, before our cache knows.
        is_adoption = child is not None and not self._controls(child)
        owner = await self._current_owner(live=is_adoption or not is_locked)
        if owner is None or owner.uid != self.owner.uid:
            raise self._refusal("has been deleted")
        if not owner.deleting:
            return True
        if "orphan" in decode_metadata(owner.body).finalizers:
            raise self._refusal("is being deleted, and its children orphaned")
        if is_adoption and not self.owner.deleting:
            raise self._refusal("is being deleted")
        return not is_adoption  # `finalize` may write to an orphan, but not take it back.

    async def _current_owner(self, *, live: bool) -> Entry | None:
        owners, key = self.owners, self.owner.key
        cached = None if live or key in owners.store.stale_keys else owners.store.get(key)
        if cached:
            return cached
        # One that is not cached may only have left the scope.
        body = await self._read(owners.resource, key)
        return owners.parse(body) if body else None

    def _refusal(self, reason: str) -> Conflict:
        return Conflict(
            f"{self.owners.kind} {self.owner.key} {reason}, so its child was not applied.",
            reason="OwnerDeleted",
        )

    async def _take_over(self, kind: ApiResource, child: Entry, body: bytes | None) -> str:
        """Returns the child's resourceVersion."""
        if not has_fields_to_take(child.managed, self.field_manager, self.takes_over):
            return child.resource_version
        body = body or await self._read(kind, child.key)
        if body is None:
            return _ABSENT
        entries = taken_over(msgspec.json.decode(body), self.field_manager, self.takes_over)
        patch = {"metadata": {"resourceVersion": child.resource_version, "managedFields": entries}}
        reply = await self.client.write(Write(kind, child.key, "patch", patch, MERGE_PATCH))
        return self._parse(kind, reply).resource_version

    def _references(self, metadata: dict[str, Any]) -> list[dict[str, Any]]:
        owner, kind = self.owner, self.owners.resource
        others = [
            one for one in metadata.get("ownerReferences") or () if one.get("uid") != owner.uid
        ]
        ours = {
            "apiVersion": kind.api_version,
            "kind": kind.kind,
            "name": owner.key.name,
            "uid": owner.uid,
            "controller": True,
            "blockOwnerDeletion": True,
        }
        return [*others, ours]
