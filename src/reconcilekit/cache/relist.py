"""Merges a whole list into a store that passes read and write meanwhile."""

from collections.abc import Callable

import attrs
import msgspec

from reconcilekit.cache.packing import Packed, pack, unpack
from reconcilekit.cache.reflector import Reflector
from reconcilekit.cache.store import AssumedState, Entry, Store, is_newer
from reconcilekit.cache.writes import Delta, WriteTracker
from reconcilekit.concurrency import paced
from reconcilekit.model.key import Key
from reconcilekit.scheduling.policy import Cause

# The version of the empty list of a kind that is not served: older than any object.
NO_VERSION = "0"
# A list holds both states of each changed object. Beyond so many bytes, one of them is packed.
UNPACKED_BYTES = 1024 * 1024


@attrs.define
class Listing:
    """One list, from its first request until it is stored."""

    began: int
    """The store's sequence number before the first request."""
    resource_version: str = NO_VERSION
    joining: "dict[str, Relister]" = attrs.Factory(dict)
    """The namespaces that a cluster-wide list is to take in, each with its relister until then."""
    entries: dict[Key, Entry | Packed] = attrs.Factory(dict)
    changed_bytes: int = 0
    elsewhere: set[Key] = attrs.Factory(set)
    """Stored objects that have moved to another replica's slots."""

    def is_older_than(self, version: str, sequence: int) -> bool:
        """Whether a version that we learned at `sequence` will come on the watch that follows."""
        return sequence > self.began and bool(is_newer(version, self.resource_version))


@attrs.define(eq=False, repr=False)
class Relister:
    """Stores the lists of one reflector and reports what they changed, like client-go's `Replace`.

    A long list is stored in steps, between which other tasks run. Subscribers hear of it only
    once all of it is stored.
    """

    reflector: Reflector
    _store: Store
    _writes: WriteTracker
    _is_in_shard: Callable[[Entry], bool]
    _indexed: Callable[[Entry], Entry]
    _report: Callable[[Key, Entry | None, Entry | None], None]
    applying_list_version: str = ""
    """The version of a list that is only partly stored. Otherwise empty."""
    unreported: dict[Key, Entry | Packed | None] = attrs.Factory(dict)
    """For each key that a list has changed, what subscribers last heard, until they are told."""
    skipped: dict[tuple[Key, str], AssumedState] = attrs.Factory(dict)
    """States that responses showed and no watch will. They are emitted after the next list."""
    namespaces: set[str] | None = None
    """If given, the only ones that it stores, of all that a cluster-wide reflector is sent."""
    filling: set[str] = attrs.Factory(set)
    """Those of them whose first list is being stored."""

    def covers(self, namespace: str) -> bool:
        if self.namespaces is None:
            return self.reflector.namespace in ("", namespace)
        return namespace in self.namespaces

    def adopt(self, namespace: str, earlier: "Relister") -> None:
        """Takes a namespace in. The list that is about to be stored began after `earlier` ended."""
        assert self.namespaces is not None
        self.namespaces.add(namespace)
        if earlier.reflector.has_synced:
            self.reflector.has_synced = True  # Readers go on through the move, as through a relist.
        else:
            self.filling.add(namespace)
        self._inherit(namespace, earlier)

    def succeed(self, earlier: "Relister") -> None:
        """Goes on, in its own namespace, from what another has stored."""
        ours, theirs = self.reflector, earlier.reflector
        ours.has_synced = theirs.has_synced and ours.namespace not in earlier.filling
        ours.is_absent = theirs.is_absent
        ours.advance_to(theirs.last_resource_version)
        self.applying_list_version = earlier.applying_list_version
        self._inherit(ours.namespace, earlier)

    def _inherit(self, namespace: str, earlier: "Relister") -> None:
        self.unreported |= earlier.take_unreported(namespace)
        self.skipped |= {at: one for at, one in earlier.skipped.items() if at[0][0] == namespace}
        if earlier.reflector.version_went_backwards:
            self.reflector.distrust_version()

    def take_unreported(self, namespace: str) -> dict[Key, Entry | None]:
        keys = [key for key in self.unreported if namespace in ("", key.namespace)]
        return {key: unpack(self.unreported.pop(key)) for key in keys}

    def leave(self, namespace: str) -> None:
        if self.namespaces is not None:
            self.namespaces.discard(namespace)
            self.filling.discard(namespace)
            self.skipped = {at: one for at, one in self.skipped.items() if at[0][0] != namespace}

    def add(self, listing: Listing, entry: Entry) -> None:
        """Collects one item of a list. Nothing is stored before `store`."""
        known = self._store.watched(entry.key)
        if not self._is_in_shard(entry):
            if (had := known or self._store.get(entry.key)) and had.uid == entry.uid:
                listing.elsewhere.add(entry.key)
        elif known is None:
            listing.entries[entry.key] = self._indexed(entry)
        elif _is_same(known, entry):
            # Sharing unchanged entries keeps a relist from doubling the memory.
            listing.entries[known.key] = known
        else:
            _share_fields(known, self._indexed(entry))
            listing.changed_bytes += len(entry.body)
            is_much = listing.changed_bytes > UNPACKED_BYTES
            listing.entries[entry.key] = pack(entry, known) if is_much else entry

    async def differences(self, listing: Listing) -> list[Key]:
        """Removals come last, so that a partly stored list never makes the cache look empty."""
        store, listed = self._store, listing.entries
        keys = [key async for key in paced(listed) if store.get(key) is not listed[key]]
        stored = store.entries(self.reflector.namespace)
        return keys + [old.key async for old in paced(stored) if old.key not in listed]

    async def store(self, listing: Listing, differences: list[Key]) -> None:
        """Makes the store agree with a whole list, and tells no subscriber yet."""
        version = listing.resource_version
        self._writes.forget(
            lambda key, write: (
                self.covers(key.namespace)
                and not listing.is_older_than(write.resource_version or version, write.answered_at)
            )
        )
        for write in self._writes.in_flight():
            write.overlapped_list |= self.covers(write.key.namespace)
        self.applying_list_version = version
        differences += self._store.unsettled_keys(self.reflector.namespace)
        async for key in paced(differences):
            if self.covers(key.namespace):
                self._store_key(listing, key)
        self.applying_list_version = ""
        self.reflector.advance_to(version)

    def _store_key(self, listing: Listing, key: Key) -> None:
        held = listing.entries.get(key)
        if new := unpack(held):
            listing.entries[key] = new
        if new and not self._is_in_shard(new):  # Its slot was lost since it was read.
            new = None
            del listing.entries[key]
            listing.elsewhere.add(key)
        for state in self._store.assumed_states(key):
            if not listing.is_older_than(state.resource_version, state.sequence):
                self.skip(state)
        stale = self._store.stale_keys.get(key)
        old = self._store.apply_listed(key, new, listing.resource_version, listing.began)
        if old is not new:
            kept = pack(old, new) if old and new and isinstance(held, Packed) else old
            self.unreported.setdefault(key, kept)
        is_back = stale and new and stale.ends_with == new.uid and not new.deleting
        if is_back and key not in self._store.stale_keys:  # We deleted it, and etcd was restored.
            self.skip(AssumedState(key, None, NO_VERSION, listing.began))

    async def report(self, listing: Listing) -> None:
        """Tells subscribers what a stored list changed, and then of the states that it skipped."""
        async for key in paced(list(self.unreported)):
            if key not in self.unreported:
                continue  # Its namespace has left.
            old, new = unpack(self.unreported.pop(key)), unpack(listing.entries.get(key))
            if new and not old and (key.namespace in self.filling or not self.reflector.has_synced):
                self._writes.deliver(Delta(Cause.INITIAL, key, None, new), listed=True)
            elif key in listing.elsewhere:
                self._writes.deliver(Delta(Cause.DELETE, key, old, None, moved=True), listed=True)
            else:
                self._report(key, old, new)
        self.unreported.clear()  # Only this gives its memory back.
        while self.skipped:
            async for at in paced(list(self.skipped)):
                if at not in self.skipped:
                    continue
                key, ours, version, sequence = self.skipped.pop(at)
                if listing.is_older_than(version, sequence):
                    self._store.apply_response(key, ours and self._indexed(ours), version)
                else:
                    self.emit_skipped_state(key, ours, moved=key in listing.elsewhere)
        self.filling.clear()

    def skip(self, state: AssumedState) -> None:
        self.skipped[state.key, state.resource_version] = state

    def emit_skipped_state(self, key: Key, ours: Entry | None, *, moved: bool = False) -> None:
        """Emits the change from a state of ours that the watch skipped, so that its owner wakes.

        Somebody may have undone our write. The watched states before and after it are then alike,
        and nothing else would start a pass.
        """
        new = self._store.watched(key)
        if ours and (not self._is_in_shard(ours) or (new and _is_same(ours, new))):
            return
        if ours and moved and not new:
            self._writes.deliver(Delta(Cause.DELETE, key, ours, None, moved=True), listed=True)
        elif ours and new and ours.uid != new.uid:
            self._writes.deliver(Delta(Cause.DELETE, key, ours, None, superseded=True), listed=True)
        else:
            self._report(key, ours, new)


def _share_fields(known: Entry, listed: Entry) -> None:
    """What has not changed need not be in memory twice."""
    listed.key = known.key
    for name in ("uid", "owner", "indexed"):
        if getattr(listed, name) == getattr(known, name):
            setattr(listed, name, getattr(known, name))


def _is_same(known: Entry, listed: Entry) -> bool:
    """After a restore one version can name two states. The order of fields may vary."""
    if known.resource_version != listed.resource_version:
        return False
    if known.body == listed.body:
        return True
    return bool(msgspec.json.decode(known.body) == msgspec.json.decode(listed.body))
