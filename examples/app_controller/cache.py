"""Keeps what was last fetched and rendered for each App, within one limit for all."""

import collections
import pickle
import zlib
from typing import Generic, NamedTuple, TypeVar

import reconcilekit as rk

from .render.pipeline import Fetched, Rendered

T = TypeVar("T")


class Packed(Generic[T]):
    """A compressed copy. Its bytes never leave this process."""

    def __init__(self, value: T) -> None:
        self._data = zlib.compress(pickle.dumps(value), 1)
        self.size = len(self._data)

    def open(self) -> T:
        value: T = pickle.loads(zlib.decompress(self._data))
        return value


class Entry(NamedTuple):
    uid: str
    inputs: object = None
    fetched_at: float = 0.0
    fetched: Packed[Fetched] | None = None
    """Only until it has been rendered."""
    rendered: Packed[Rendered] | None = None

    @property
    def size(self) -> int:
        return sum(part.size for part in (self.fetched, self.rendered) if part)


class RevisionCache:
    """Makes room at the cost of the tenant that holds most, so none can push out the others."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: dict[str, dict[str, Entry]] = {}  # In each tenant, the oldest is first.
        self._sizes = collections.Counter[str]()

    def get(self, key: rk.Key, uid: str) -> Entry:
        entry = self._entries.get(key.namespace, {}).get(key.name)
        return entry if entry and entry.uid == uid else Entry(uid)

    def put(self, key: rk.Key, entry: Entry) -> None:
        self.forget(key)
        if entry.size > self._limit:
            return
        self._entries.setdefault(key.namespace, {})[key.name] = entry
        self._sizes[key.namespace] += entry.size
        while self._sizes.total() > self._limit:
            [(tenant, _)] = self._sizes.most_common(1)
            self.forget(rk.Key(tenant, next(iter(self._entries[tenant]))))

    def forget(self, key: rk.Key) -> None:
        if entry := self._entries.get(key.namespace, {}).pop(key.name, None):
            self._sizes[key.namespace] -= entry.size
            if not self._entries[key.namespace]:
                del self._entries[key.namespace], self._sizes[key.namespace]
