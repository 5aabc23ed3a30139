"""What passes do with the fleet: list its members, use them, and keep children in them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import anyio
import msgspec

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, ClusterUnavailable, Conflict
from reconcilekit.cache.client import CachedClient
from reconcilekit.cache.queries import children_of
from reconcilekit.cache.store import Entry
from reconcilekit.model.codec import Codec, codec_of, decode_metadata, metadata_of
from reconcilekit.model.errors import DecodeError, SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.cluster import HOME, Cluster
from reconcilekit.runtime.fleet.dependents import Dependents, Target
from reconcilekit.runtime.fleet.listing import Listing
from reconcilekit.runtime.fleet.member_children import MemberChildren
from reconcilekit.runtime.fleet.ownership import MemberOwnership
from reconcilekit.runtime.fleet.record import EMPTY, Record, patch_to, read_record
from reconcilekit.runtime.passes.children.apply import apply_child
from reconcilekit.runtime.passes.children.ownership import Ownership
from reconcilekit.runtime.passes.children.prune import (
    delete_marked_children,
    marked_children,
    orphan_marked_children,
    prune,
)
from reconcilekit.runtime.passes.failures import CONNECTING
from reconcilekit.runtime.passes.lifecycle import ActivePass
from reconcilekit.runtime.passes.working_copy import ObjectWriter, WorkingCopy
from reconcilekit.runtime.reconciler.declaration import Declaration
from reconcilekit.scheduling.key_queue import Priority
from reconcilekit.scheduling.policy import Lane, Requeue

T = TypeVar("T")


class Members(Protocol):
    """The running fleet, as passes see it."""

    home: Cluster
    listings: dict[str, Listing]

    def need(self, name: str, slot: int) -> float:
        """Has a member connected. Returns how much longer it may be worth waiting for that."""

    def children_in(self, name: str, slot: int) -> MemberChildren:
        """Raises ClusterUnavailable."""

    def with_children(self, slot: int) -> list[MemberChildren]:
        """Those that are connected and ready."""

    async def catch_up(self, slot: int) -> None:
        """Returns once `listings` is as new as what the slot's last holder saw."""


class FleetPass:
    """One pass's dealings with the fleet."""

    def __init__(
        self, members: Members, dependents: Dependents, declaration: Declaration, active: ActivePass
    ) -> None:
        self.targets: set[Target] = set()
        self._dependents, self._members = dependents, members
        self._declaration = declaration
        self._finalizer = self._declaration.finalizer or ""
        self._active = active
        # The children that this pass has tried to apply, by server, and the UIDs of those it has.
        # Two members may be one cluster, and neither must prune what was meant for the other.
        self._tried: dict[str, set[Any]] = {}
        self._servers: dict[str, str] = {}
        self._wanted_uids: set[str] = set()
        # The kind and name of each child that could not be applied in some member.
        self._failed: set[tuple[str, str]] = set()
        self._record = EMPTY
        self._recording = anyio.Lock()

    def clusters(self, selector: Selector) -> dict[str, dict[str, str]]:
        self._depend_on(selector)
        return {
            name: dict(listing.labels)
            for name, listing in self._members.listings.items()
            if selector.matches(listing.labels)
        }

    def client(self, cluster: str) -> CachedClient:
        active = self._active
        if cluster == HOME:
            return active.client(active.subject.key.namespace, cluster=self._members.home)
        member = self._use(cluster)
        client = active.client(active.subject.key.namespace, cluster=member.cluster)
        client.applied = self._tried_in(cluster)
        return client

    async def prepare(self, copy: WorkingCopy[Any], *, is_orphaning: bool) -> Requeue | None:
        self._record = self._read(decode_metadata(copy.writer.body))
        if is_orphaning and self._record.clusters and not self._record.orphan:
            await self._write(copy, lambda record: msgspec.structs.replace(record, orphan=True))
        if self._record.clusters:
            await self._members.catch_up(self._active.slot)
        await self._let_go_of_those_that_left(copy)
        waits = [self._need(name) for name in self._record.clusters]
        job = self._active.job
        # Otherwise every restart would have each object report that its members are connecting.
        may_wait = job.lane is Lane.BACKGROUND or job.priority is Priority.FAN_OUT
        return Requeue(after=max(waits)) if may_wait and any(waits) else None

    async def apply(self, copy: WorkingCopy[Any], cluster: str, child: T, *, recreate: bool) -> T:
        codec = codec_of(child)
        kinds = [
            (one.codec.api_version, one.codec.kind) for one in self._declaration.fleet_children
        ]
        if cluster == HOME or (codec.api_version, codec.kind) not in kinds:
            raise SetupError(
                f"A {codec.kind} in another cluster could not be deleted with its owner. For an "
                f"object at home, put rk.Watch({codec.cls.__name__}, in_fleet=True) in `owns`. "
                "Or else write it with ctx.client_for(cluster).apply."
            )
        try:
            ownership = await self._recorded_ownership(copy, cluster, codec)
            stored = await apply_child(ownership, child, recreate=recreate)
        except BaseException:
            with contextlib.suppress(DecodeError):
                self._failed.add((codec.kind, metadata_of(child).name))
            raise
        self._wanted_uids.add(metadata_of(stored).uid)
        return stored

    async def prune(
        self,
        copy: WorkingCopy[Any],
        home: Ownership,
        keep: Sequence[object],
        applied: set[tuple[str, str, Key]],
    ) -> None:
        """Home may be a member too, and each then sees the children of the other."""
        if not self._declaration.fleet_children:
            await prune(home, keep, applied)
            return
        perhaps_wanted = set()
        for kind, child in _cached_children(home):
            names = {(kind.group, kind.kind, key) for key in (child.key, None)}
            is_marked = child.owner and child.owner.namespace is not None
            if names & (home.tried | applied):
                self._wanted_uids.add(child.uid)
            elif is_marked and (kind.kind, child.key.name) in self._failed:
                perhaps_wanted.add(child.uid)
        await prune(home, keep, applied, self._wanted_uids | perhaps_wanted)
        await self._prune_in_members(copy, keep)

    async def end_children(self, copy: WorkingCopy[Any], *, is_orphaning: bool) -> None:
        orphans = is_orphaning or self._record.orphan
        done, errors = set(), []
        for name in await self._holders(copy):
            try:
                ownership = self._ownership_in(self._use(name), copy)
                await (orphan_marked_children if orphans else delete_marked_children)(ownership)
                done.add(name)
            except ApiError as error:
                self._report(copy, f"Its deletion waits for its children in cluster {name}.", error)
                errors.append(error)
        if errors:
            await self._change_record(copy, remove=done)
            raise min(errors, key=lambda error: error.reason == CONNECTING)

    async def _prune_in_members(self, copy: WorkingCopy[Any], keep: Sequence[object]) -> None:
        """Goes on past a member that fails, and then raises the first error but an outage."""
        emptied, errors = set(), []
        for name in await self._holders(copy):
            try:
                ownership = self._ownership_in(self._use(name), copy)
                await prune(ownership, keep, set(), self._wanted_uids)
                if not (ownership.tried or await _has_children(ownership)):
                    emptied.add(name)
            except ClusterUnavailable as error:
                if not self._tried_in(name):
                    self._report(copy, f"Its children in cluster {name} are not pruned yet.", error)
            except ApiError as error:
                errors.append(error)
        await self._change_record(copy, remove=emptied)
        if errors:
            raise errors[0]

    async def _recorded_ownership(
        self, copy: WorkingCopy[Any], cluster: str, codec: Codec[Any]
    ) -> MemberOwnership:
        try:
            self._use(cluster)
            if cluster not in self._record.clusters:
                await self._change_record(copy, add={cluster})
            return self._ownership_in(self._use(cluster), copy)
        except BaseException:
            # The member may be back before this pass prunes.
            group = codec.api_version.rpartition("/")[0]
            self._tried_in(str(cluster)).add((group, codec.kind, None))
            raise

    def _depend_on(self, target: Target) -> None:
        self.targets.add(target)
        self._dependents.add(self._active.subject, self._active.slot, target)

    def _need(self, name: str) -> float:
        if not isinstance(name, str):
            raise SetupError(f"A cluster is named by a str, not by {type(name).__name__}.")
        self._depend_on(name)
        return self._members.need(name, self._active.slot)

    def _use(self, name: str) -> MemberChildren:
        self._need(name)
        return self._members.children_in(name, self._active.slot)

    def _tried_in(self, name: str) -> set[Any]:
        access = (listing := self._members.listings.get(name)) and listing.access
        # Its Secret may change before the pass prunes.
        server = self._servers.setdefault(name, access.config.cluster.server if access else name)
        return self._tried.setdefault(server, set())

    def _ownership_in(self, member: MemberChildren, copy: WorkingCopy[Any]) -> MemberOwnership:
        home, deps = Ownership(self._active, copy.entry), member.deps[self._declaration.name]
        return MemberOwnership(home, deps, self._tried_in(member.name))

    async def _holders(self, copy: WorkingCopy[Any]) -> list[str]:
        """The recorded members, once those are among them whose caches show an unwanted child."""
        found = set()
        for member in self._members.with_children(self._active.slot):
            # There may be hundreds, and most have nothing of this owner's.
            if not any(children_of(one.store, copy.entry.uid) for one in member.informers()):
                continue
            ownership = self._ownership_in(member, copy)
            for kind, child in _cached_children(ownership):
                if child.uid in self._wanted_uids:
                    ownership.tried.add((kind.group, kind.kind, child.key))
                elif not ownership.tried:
                    found.add(member.name)
        await self._change_record(copy, add=found - self._record.clusters)
        return sorted(self._record.clusters)

    async def _let_go_of_those_that_left(self, copy: WorkingCopy[Any]) -> None:
        left = set(self._record.clusters - self._members.listings.keys())
        for name in sorted(left):
            message = f"Cluster {name} has left the fleet. The children there stay as they are."
            self._active.record_event(copy.entry, "ClusterLeft", message, warning=True)
            self._active.log.warning("leaving children in a cluster that has left", left=name)
        await self._change_record(copy, remove=left)

    def _report(self, copy: WorkingCopy[Any], what: str, error: ApiError) -> None:
        if error.reason != CONNECTING:
            message = f"{what} {error.message}"
            self._active.record_event(copy.entry, "ClusterUnavailable", message, warning=True)

    def _read(self, metadata: ObjectMeta) -> Record:
        if (record := read_record(metadata, self._finalizer)) is None:
            self._active.deps.warn_once(
                "cannot read which clusters hold an object's children; looking in all",
                annotation=self._finalizer,
            )
            return msgspec.structs.replace(EMPTY, clusters=frozenset(self._members.listings))
        return record

    async def _change_record(
        self, copy: WorkingCopy[Any], *, add: set[str] | None = None, remove: set[str] | None = None
    ) -> None:
        def change(record: Record) -> Record:
            clusters = record.clusters.union(add or ()).difference(remove or ())
            return msgspec.structs.replace(record, clusters=clusters)

        if add or remove:
            await self._write(copy, change)

    async def _write(self, copy: WorkingCopy[Any], change: Callable[[Record], Record]) -> None:
        def patch(metadata: ObjectMeta) -> dict[str, Any]:
            return patch_to(change(self._read(metadata)), metadata, self._finalizer)

        async with self._recording:
            writer = copy.writer
            try:
                await writer.patch(lambda _: patch(decode_metadata(writer.body)))
            except Conflict:
                # The copy's own writer stays behind, so that `ctx.save` still sees the conflict.
                writer = ObjectWriter(self._active, copy.entry)
                if not await writer.rebase_metadata(patch):
                    raise _owner_deleted(copy.entry.key) from None
            self._record = self._read(decode_metadata(writer.body))


def _cached_children(ownership: Ownership) -> list[tuple[ApiResource, Entry]]:
    return [
        (informer.resource, child)
        for owned in ownership.deps.owned.values()
        for informer in owned.informers
        for child in children_of(informer.store, ownership.owner.uid)
        if ownership.has_applied(child)
    ]


async def _has_children(ownership: Ownership) -> bool:
    """Before a member is struck from the record, the server itself must say that it has none."""
    if _cached_children(ownership):
        return True
    return any([ownership.has_applied(child) async for _, child in marked_children(ownership)])


def _owner_deleted(key: Key) -> Conflict:
    return Conflict(
        f"{key} has been deleted, so its children are left alone.", reason="OwnerDeleted"
    )
