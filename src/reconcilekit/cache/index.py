"""Finds cached objects by something other than their name."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from reconcilekit.cache.entry import Entry
from reconcilekit.model.codec import Codec, codec_for, decode_metadata
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.resource import Resource

T = TypeVar("T")


class Index(Generic[T]):
    """Files each object of a type under the value, or values, that `by` gives for it."""

    def __init__(self, cls: type[T], /, *, by: Callable[[T], str | Iterable[str] | None]) -> None:
        if not callable(by):
            raise SetupError(f"Index(by=) must be a function of the object, not {by!r}.")
        self._codec = codec_for(cls)
        self._by = by

    def __repr__(self) -> str:
        return f"Index({self._codec.kind}, by={getattr(self._by, '__name__', self._by)})"


def decode(codec: Codec[T], entry: Entry, metadata_only: bool) -> T:
    """A private copy. With only its metadata, a resource could not fill its required fields."""
    if metadata_only and issubclass(codec.cls, Resource):
        bare: Any = Resource(metadata=decode_metadata(entry.body))
        return bare  # type: ignore[no-any-return]
    return codec.decode(entry.body)


def values_of(index: Index[Any], entry: Entry, metadata_only: bool) -> set[str]:
    values = index._by(decode(index._codec, entry, metadata_only))
    return {values} if isinstance(values, str) else set(values or ())


class IndexTable:
    def __init__(self) -> None:
        self._names: dict[tuple[Index[Any], str], dict[str, set[str]]] = {}

    def add(self, entry: Entry) -> None:
        namespace, name = entry.key
        for filing in entry.indexed:
            self._names.setdefault(filing, {}).setdefault(namespace, set()).add(name)

    def remove(self, entry: Entry) -> None:
        namespace, name = entry.key
        for filing in entry.indexed:
            namespaces = self._names[filing]
            namespaces[namespace].remove(name)
            if not namespaces[namespace]:
                del namespaces[namespace]
            if not namespaces:
                del self._names[filing]

    def keys(self, index: Index[Any], value: str, namespace: str | None) -> list[Key]:
        found = self._names.get((index, value), {})
        namespaces = found if namespace is None else [namespace]
        return [Key(at, name) for at in namespaces for name in found.get(at, ())]
