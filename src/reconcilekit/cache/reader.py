"""Synchronous reads of cached objects."""

from collections.abc import Sequence
from typing import Any, TypeVar

from reconcilekit.cache.entry import Entry
from reconcilekit.cache.index import Index, decode
from reconcilekit.cache.mirror import Mirror
from reconcilekit.model.codec import Codec, codec_for
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key

T = TypeVar("T")


class Cache:
    """What is cached of the types that are watched. Each object read is a private copy.

    It never asks the server, so an object outside the namespaces or selector is simply absent.
    """

    def __init__(self, mirrors: Sequence[Mirror]) -> None:
        # Whole objects are preferred to their metadata.
        self._mirrors = sorted(mirrors, key=lambda mirror: mirror.metadata_only)

    def get(self, cls: type[T], name: str, /, *, namespace: str | None = None) -> T | None:
        """One object, or `None`. A namespaced kind needs `namespace`."""
        codec = codec_for(cls)
        for mirror in self._mirrors_of(codec):
            if entry := mirror.store.get(Key(_scope(mirror, namespace), name)):
                return decode(codec, entry, mirror.metadata_only)
        return None

    def keys(self, index: Index[Any], value: str, /, *, namespace: str | None = None) -> list[Key]:
        """The keys of the objects that an index files under `value`. Nothing is decoded."""
        return sorted(self._found(index, value, namespace))

    def find(self, index: Index[T], value: str, /, *, namespace: str | None = None) -> list[T]:
        """The objects that an index files under `value`."""
        return _decoded(index._codec, self._found(index, value, namespace))

    def list(self, cls: type[T], /, *, namespace: str | None = None) -> list[T]:
        """The objects of a type, in one namespace or else in all, in order of key."""
        codec = codec_for(cls)
        found = {
            entry.key: (entry, mirror)
            for mirror in reversed(self._mirrors_of(codec))
            for entry in mirror.store.entries(_scope(mirror, namespace))
        }
        return _decoded(codec, found)

    def _found(
        self, index: Index[Any], value: str, namespace: str | None
    ) -> dict[Key, tuple[Entry, Mirror]]:
        mirrors = [mirror for mirror in self._mirrors if index in mirror.indexes]
        if not mirrors:
            raise SetupError(f"{index!r} is not declared. Add it to `indexes`.")
        return {
            key: (entry, mirror)
            for mirror in reversed(mirrors)
            for key in mirror.store.indexes.keys(index, value, _scope(mirror, namespace) or None)
            if (entry := mirror.store.get(key))
        }

    def _mirrors_of(self, codec: Codec[Any]) -> Sequence[Mirror]:
        kind = codec.api_version, codec.kind
        mirrors = [one for one in self._mirrors if (one.api_version, one.kind) == kind]
        if not mirrors:
            raise SetupError(
                f"{codec.kind} is not cached here. Watch it, or read it with the client."
            )
        return mirrors


def _scope(mirror: Mirror, namespace: str | None) -> str:
    """As with the client, a cluster-scoped kind ignores the namespace."""
    return (namespace or "") if mirror.resource.namespaced else ""


def _decoded(codec: Codec[T], found: dict[Key, tuple[Entry, Mirror]]) -> list[T]:
    pairs = (found[key] for key in sorted(found))
    return [decode(codec, entry, mirror.metadata_only) for entry, mirror in pairs]
