"""Synchronous reads of cached objects."""

from collections.abc import Sequence
from typing import Any, TypeVar, overload

from reconcilekit.cache.entry import Entry
from reconcilekit.cache.index import Index, decode
from reconcilekit.cache.mirror import Mirror
from reconcilekit.model.codec import Codec, codec_for, decode_metadata
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector, SelectorLike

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
            if mirror.resource.namespaced and not namespace:
                raise SetupError(f"A {codec.kind} is in a namespace. Pass namespace= to cache.get.")
            if entry := mirror.store.get(Key(_scope(mirror, namespace), name)):
                return decode(codec, entry, mirror.metadata_only)
        return None

    @overload
    def keys(self, cls: type[Any], /, *, namespace: str | None = None) -> list[Key]: ...

    @overload
    def keys(
        self, index: Index[Any], value: str, /, *, namespace: str | None = None
    ) -> list[Key]: ...

    def keys(self, which: Any, value: Any = None, /, *, namespace: str | None = None) -> list[Key]:
        """The keys of a type, or those that an index files under `value`. Nothing is decoded."""
        if isinstance(which, Index):
            return sorted(self._found(which, value, namespace))
        return sorted(self._all(codec_for(which), namespace))

    def find(self, index: Index[T], value: str, /, *, namespace: str | None = None) -> list[T]:
        """The objects that an index files under `value`."""
        return _decoded(index._codec, self._found(index, value, namespace))

    def list(
        self, cls: type[T], /, *, namespace: str | None = None, selector: SelectorLike = None
    ) -> list[T]:
        """The objects whose labels match `selector`, in one namespace or else in all, by key."""
        codec, wanted = codec_for(cls), Selector.parse(selector)
        matching = {
            key: (entry, mirror)
            for key, (entry, mirror) in self._all(codec, namespace).items()
            if not wanted or wanted.matches(decode_metadata(entry.body).labels)
        }
        return _decoded(codec, matching)

    def _all(self, codec: Codec[Any], namespace: str | None) -> dict[Key, tuple[Entry, Mirror]]:
        return {
            entry.key: (entry, mirror)
            for mirror in reversed(self._mirrors_of(codec))
            for entry in mirror.store.entries(_scope(mirror, namespace))
        }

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
