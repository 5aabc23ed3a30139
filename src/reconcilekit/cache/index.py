"""Finds cached objects by something other than their name."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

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
        self._codec, self._by = codec_for(cls), by

    def __repr__(self) -> str:
        return f"Index({self._codec.kind}, by={getattr(self._by, '__name__', self._by)})"


def codec_of_index(index: Index[T]) -> Codec[T]:
    return index._codec  # noqa: SLF001


def is_of_kind(index: Index[Any], api_version: str, kind: str) -> bool:
    codec = codec_of_index(index)
    return (codec.api_version, codec.kind) == (api_version, kind)


def decode(codec: Codec[T], entry: Entry, metadata_only: bool) -> T:
    """A private copy. With only its metadata, a resource could not fill its required fields."""
    if metadata_only and issubclass(codec.cls, Resource):
        bare: Any = Resource(metadata=decode_metadata(entry.body))
        return bare  # type: ignore[no-any-return]
    return codec.decode(entry.body)


def values_of(index: Index[Any], entry: Entry, metadata_only: bool) -> set[str]:
    values = index._by(decode(codec_of_index(index), entry, metadata_only))  # noqa: SLF001
    return {values} if isinstance(values, str) else set(values or ())
