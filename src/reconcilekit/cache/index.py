"""Finds cached objects by something other than their name."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import attrs

from reconcilekit.cache.store import Entry
from reconcilekit.model.codec import Codec, codec_for, decode_metadata
from reconcilekit.model.errors import SetupError
from reconcilekit.model.resource import Resource

T = TypeVar("T")


class Index(Generic[T]):
    """Files each object of a type under the value, or values, that `by` gives for it."""

    def __init__(self, cls: type[T], /, *, by: Callable[[T], str | Iterable[str] | None]) -> None:
        if not callable(by):
            raise SetupError(f"Index(by=) must be a function of the object, not {by!r}.")
        self._indexer = Indexer(codec_for(cls), by)

    def __repr__(self) -> str:
        by = self._indexer.by
        return f"Index({self._indexer.codec.kind}, by={getattr(by, '__name__', by)})"


def indexer_of(index: Index[T]) -> "Indexer[T]":
    """What a public `Index` was given, for the library's own use."""
    return index._indexer  # noqa: SLF001


@attrs.frozen(eq=False)
class Indexer(Generic[T]):
    """The inside of an `Index`: the type that it is for, and its function."""

    codec: Codec[T]
    by: Callable[[T], str | Iterable[str] | None]

    def is_for(self, api_version: str, kind: str) -> bool:
        return (self.codec.api_version, self.codec.kind) == (api_version, kind)


def decode(codec: Codec[T], entry: Entry, metadata_only: bool) -> T:
    """A private copy. With only its metadata, a resource could not fill its required fields."""
    if metadata_only and issubclass(codec.cls, Resource):
        bare: Any = Resource(metadata=decode_metadata(entry.body))
        return bare  # type: ignore[no-any-return]
    return codec.decode(entry.body)


def values_of(index: Index[Any], entry: Entry, metadata_only: bool) -> set[str]:
    indexer = indexer_of(index)
    values = indexer.by(decode(indexer.codec, entry, metadata_only))
    return {values} if isinstance(values, str) else set(values or ())
