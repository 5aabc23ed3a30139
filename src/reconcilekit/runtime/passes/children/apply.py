"""Applies one child, unless the cache shows that this would change nothing.

An apply is locked on the state of the child that its ownership was judged on. So neither a cache
that is behind nor another pass, on any replica, can make it take a child that is not its to take.
"""

import contextlib
import hashlib
from typing import Any, TypeVar

import msgspec

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import Conflict, Invalid, NotFound
from reconcilekit.api.write import MERGE_PATCH, Write
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.cache.store import Entry, version_of
from reconcilekit.model.codec import codec_of
from reconcilekit.model.errors import SetupError
from reconcilekit.model.fieldset import FieldSet
from reconcilekit.runtime.passes.children.ownership import Ownership
from reconcilekit.runtime.passes.children.recreate import (
    check_creatable,
    is_about_immutable_field,
    would_come_out_the_same,
)
from reconcilekit.runtime.passes.children.takeover import (
    has_string_data,
    managers_to_take,
    taken_over,
)
from reconcilekit.runtime.passes.failures import ChildTerminating

T = TypeVar("T")

# No object has this version, so an apply that names it can only create one.
_ABSENT = "1"
_LOCKED_ATTEMPTS = 4


async def apply_child(ownership: Ownership, child: T, *, recreate: bool) -> T:
    """Returns the child as stored."""
    codec, deps = codec_of(child), ownership.deps
    owned = deps.owned.get((codec.api_version, codec.kind))
    if recreate and not (owned and owned.is_pruned):
        raise SetupError(f"recreate=True may delete a {codec.kind}. Add its type to `prunes`.")
    if owned is None:
        deps.warn_once(
            "a child's type is not in `owns`",
            kind=codec.kind,
            hint="Its changes wake nobody, and each apply is read and sent. Add it to `owns`.",
        )
    try:
        kind = await deps.cluster.client.discovery.resolve(codec.api_version, codec.kind)
        apply = Apply(ownership, kind, codec.encode(child), owned.informers if owned else [])
    except BaseException:
        # We cannot tell which child was meant, so none of the kind may be pruned.
        ownership.tried.add((codec.api_version.rpartition("/")[0], codec.kind, None))
        raise
    ownership.tried.add((kind.group, kind.kind, apply.key))
    return codec.decode(await apply.run(recreate=recreate))


class Apply:
    """One call of `ctx.apply`."""

    def __init__(
        self,
        ownership: Ownership,
        kind: ApiResource,
        document: dict[str, Any],
        informers: list[SharedInformer],
    ) -> None:
        by_reference = ownership.place(kind, document)
        self.key, self._unowned = ownership.deps.cluster.client.apply_intent(kind, document)
        self._document = ownership.with_owner(self._unowned, by_reference=by_reference)
        self._ownership, self._deps = ownership, ownership.deps
        self._kind = kind
        self._informers = informers

    async def run(self, *, recreate: bool) -> bytes:
        ownership, kind = self._ownership, self._kind
        informer, child = self._cached()
        if informer and child and await self._would_change_nothing(informer, child):
            await ownership.may_own(kind, child)
            if not (recreate and child.deleting):
                ownership.active.applies_skipped += 1
                return child.body
        attempt = 0
        while True:
            is_live = attempt > 0 or informer is None
            body = await ownership.read(kind, self.key) if is_live else None
            child = ownership.parse(kind, body) if is_live else child
            if recreate and child and child.deleting:
                message = f"{kind.kind} {self.key} is being deleted, and will then be made anew."
                raise ChildTerminating(message, ownership.owner.key)
            # The child may change faster than it can be read. If it is ours, that must not stop us.
            is_locked = attempt < _LOCKED_ATTEMPTS or not ownership.controls(child)
            is_owned = await ownership.may_own(kind, child, live=not is_locked)
            try:
                return await self._send(child, body, is_owned=is_owned, is_locked=is_locked)
            except Conflict:
                if attempt == _LOCKED_ATTEMPTS:
                    raise
            except Invalid as error:
                may_recreate = recreate and attempt < _LOCKED_ATTEMPTS
                if not (may_recreate and is_about_immutable_field(error)):
                    raise
                if unchanged := await self._delete_to_recreate(error):
                    return unchanged
            attempt += 1

    def _cached(self) -> tuple[SharedInformer | None, Entry | None]:
        """An informer that would hold the child if it existed, and the child if it does."""
        key, labels, would_hold = self.key, self._document["metadata"].get("labels"), None
        for informer in self._informers:
            if informer.narrowing.transform:
                continue  # What it holds can neither be compared nor be returned as the child.
            if informer.watches_namespace(key.namespace) and key not in informer.store.stale_keys:
                if child := informer.store.get(key):
                    return informer, child
                fields = informer.narrowing.fields
                if informer.selector.matches(labels) and fields.matches(self._document):
                    would_hold = informer
        return would_hold, None

    async def _would_change_nothing(self, informer: SharedInformer, child: Entry) -> bool:
        reflector = informer.reflector(self.key.namespace)
        if not (reflector and reflector.has_synced) or reflector.error:
            return False
        if informer.metadata_only:
            return self._deps.rewritten.get(child.uid) == self._digest(child.resource_version)
        if (fields := self._our_fields(child)) is None:
            return False
        if fields.is_just(self._document):
            return True
        if child.uid in self._deps.rewritten:
            return self._deps.rewritten[child.uid] == self._digest_of_fields(child, fields)
        # A None that the kind cannot store is not sent.
        sent = await self._ownership.client.storable(self._kind, self._document)
        return sent is not self._document and fields.is_just(sent)

    def _our_fields(self, child: Entry) -> FieldSet | None:
        """`None` unless it is our child, and our last apply is all that there is to go by."""
        applied = self._ownership.applied_fields(child)
        if applied is None or applied.api_version != self._kind.api_version:
            return None
        if not self._ownership.controls(child) or self._has_fields_to_take(child):
            return None
        return FieldSet(applied.fields, child.body, self._ownership.owner.uid)

    def _has_fields_to_take(self, child: Entry) -> bool:
        name, earlier = self._deps.name, self._deps.takes_over
        return has_string_data(self._kind, child, name) or bool(
            earlier and managers_to_take(child, name, earlier)
        )

    def _digest(self, stored: object) -> bytes:
        """Changes with the document, and with what is given of the stored child."""
        text = msgspec.json.encode([self._document, stored], order="sorted")
        return hashlib.blake2b(text, digest_size=16).digest()

    def _digest_of_fields(self, child: Entry, fields: FieldSet) -> bytes:
        return self._digest([self._ownership.applied_fields(child), fields.values()])

    async def _send(
        self, child: Entry | None, body: bytes | None, *, is_owned: bool, is_locked: bool
    ) -> bytes:
        client = self._ownership.client
        version = await self._take_over(child, body) if child else _ABSENT
        lock = {"uid": child.uid} if child and not is_locked else {"resourceVersion": version}
        document = self._document if is_owned else self._unowned
        document = {**document, "metadata": {**document["metadata"], **lock}}
        self._ownership.active.applies_sent += 1
        reply = await client.write(client.apply_write(self._kind, self.key, document))
        self._remember(reply)
        return reply

    def _remember(self, reply: bytes) -> None:
        """Notes how the server stored the document, if comparing the two would not show that."""
        informer, child = self._cached()
        if not (informer and child):
            return  # Nothing would be skipped, and no event would end the note.
        if informer.metadata_only:
            self._deps.rewritten[child.uid] = self._digest(version_of(reply))
            return
        if version_of(reply) != child.resource_version:
            child = self._ownership.parse(self._kind, reply) or child
        fields = self._our_fields(child)
        if fields is None or fields.is_just(self._document):
            self._deps.rewritten.pop(child.uid, None)
        else:
            self._deps.rewritten[child.uid] = self._digest_of_fields(child, fields)

    async def _take_over(self, child: Entry, body: bytes | None) -> str:
        """Returns the child's resourceVersion."""
        deps, ownership = self._deps, self._ownership
        if not self._has_fields_to_take(child):
            return child.resource_version
        if (body := body or await ownership.read(self._kind, self.key)) is None:
            return _ABSENT
        managers = managers_to_take(child, deps.name, deps.takes_over)
        entries = taken_over(msgspec.json.decode(body), deps.name, managers)
        patch = {"metadata": {"resourceVersion": child.resource_version, "managedFields": entries}}
        return version_of(
            await ownership.client.write(Write(self._kind, self.key, "patch", patch, MERGE_PATCH))
        )

    async def _delete_to_recreate(self, error: Invalid) -> bytes | None:
        """Returns the stored child instead, if a new one would be just the same."""
        ownership, kind = self._ownership, self._kind
        body = await ownership.read(kind, self.key)
        if not (body and (child := ownership.parse(kind, body))):
            return None
        if not ownership.has_applied(child) or ownership.is_shared(body):
            raise error
        await check_creatable(ownership, kind, self.key, self._document, error)
        if await would_come_out_the_same(ownership, kind, self._document, child):
            self._remember(body)
            return body
        # If it has changed or gone meanwhile, the next attempt looks again.
        with contextlib.suppress(Conflict, NotFound):
            await ownership.delete(kind, child)
            ownership.active.log.info(
                "recreating a child", kind=kind.kind, child=str(self.key), fields=list(error.fields)
            )
        return None
