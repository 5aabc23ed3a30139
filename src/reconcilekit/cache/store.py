"""The objects of one kind: as the watch told them, and as our own writes have left them since."""

from reconcilekit.cache.entry import Entry, is_newer
from reconcilekit.cache.index import IndexTable
from reconcilekit.model.key import Key


class Store:
    """Readers see the newest state. Triggers compare watched states, never responses."""

    def __init__(self) -> None:
        self.indexes = IndexTable()
        self._newest: dict[str, dict[str, Entry]] = {}
        # The watched state of each key whose newest state is a response.
        self._behind: dict[Key, Entry | None] = {}
        # Keys that must be read live, each with the moment when that began.
        self.doubts: dict[Key, int] = {}
        self._responded: dict[Key, int] = {}
        self._moment = 0

    def __len__(self) -> int:
        return sum(map(len, self._newest.values()))

    def moment(self) -> int:
        """Orders what we learned, whatever the server's versions do."""
        self._moment += 1
        return self._moment

    def get(self, key: Key) -> Entry | None:
        names = self._newest.get(key[0])
        return names.get(key[1]) if names else None

    def watched(self, key: Key) -> Entry | None:
        return self._behind[key] if key in self._behind else self.get(key)

    def entries(self, namespace: str = "") -> list[Entry]:
        """Those in one namespace, or all."""
        if namespace:
            return list(self._newest.get(namespace, {}).values())
        return [entry for names in self._newest.values() for entry in names.values()]

    def apply_event(self, key: Key, entry: Entry | None, version: str) -> Entry | None:
        """Takes in what the watch said, and returns what it had said before."""
        old = self.watched(key)
        newest = self.get(key)
        if key in self._behind and newest and is_newer(newest.version, version):
            self._behind[key] = entry
            return old
        self._settle(key, entry)
        return old

    def apply_listed(
        self, key: Key, entry: Entry | None, list_version: str, began: int
    ) -> Entry | None:
        """As `apply_event`. A list outranks all that was known before it `began`."""
        if self.doubts.get(key, began) < began:
            del self.doubts[key]
        if self._responded.get(key, 0) > began:
            return self.apply_event(key, entry, list_version)
        old = self.watched(key)
        self._settle(key, entry)
        return old

    def apply_response(self, entry: Entry) -> None:
        """Takes in a state that the watch has yet to deliver."""
        key = entry.key
        newest = self.get(key)
        if newest is None or is_newer(entry.version, newest.version):
            self._behind.setdefault(key, newest)
            self._responded[key] = self.moment()
            self._replace(key, entry)

    def doubt(self, key: Key) -> None:
        self.doubts[key] = self.moment()

    def drop(self, key: Key) -> None:
        self.doubts.pop(key, None)
        self._settle(key, None)

    def _settle(self, key: Key, entry: Entry | None) -> None:
        if key in self._behind:
            del self._behind[key], self._responded[key]
        self._replace(key, entry)

    def _replace(self, key: Key, entry: Entry | None) -> None:
        namespace, name = key
        old = self.get(key)
        if old and old.indexed:
            self.indexes.remove(old)
        if entry:
            self._newest.setdefault(namespace, {})[name] = entry
            if entry.indexed:
                self.indexes.add(entry)
        elif old:
            del self._newest[namespace][name]
            if not self._newest[namespace]:
                del self._newest[namespace]
