"""The objects of one kind: as the watch told them, and as our own writes have left them since."""

import itertools
from typing import NamedTuple

import attrs

from reconcilekit.cache.entry import Entry, is_newer
from reconcilekit.cache.index import IndexTable
from reconcilekit.model.key import Key

ANY_UID = "*"
_MOST_UNSEEN_DELETIONS = 1024


@attrs.frozen
class Doubt:
    """Why a key must be read live. A live read or a list that begins after `moment` ends it."""

    moment: int
    ends_with: str | None
    """The UID whose watched deletion ends it too, if there is one."""


class Shown(NamedTuple):
    """A state that a response showed, so that a pass may rely on it."""

    key: Key
    entry: Entry | None
    version: str
    moment: int


@attrs.define
class _Lead:
    """A response has told us of `version`, while the watch is still at `watched`."""

    watched: Entry | None
    version: str
    moment: int
    earlier: tuple[Shown, ...] = ()
    """What other responses showed on the way there."""

    def forget_until(self, version: str) -> None:
        self.earlier = tuple(one for one in self.earlier if is_newer(one.version, version))


class Store:
    """Readers see the newest state. Triggers compare watched states, never responses."""

    def __init__(self) -> None:
        self.indexes = IndexTable()
        self.doubts: dict[Key, Doubt] = {}
        self._newest: dict[str, dict[str, Entry]] = {}
        self._leads: dict[Key, _Lead] = {}
        self._unseen_deletions: dict[str, None] = {}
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
        return self._leads[key].watched if key in self._leads else self.get(key)

    def entries(self, namespace: str = "") -> list[Entry]:
        """Those in one namespace, or all."""
        if namespace:
            return list(self._newest.get(namespace, {}).values())
        return list(itertools.chain.from_iterable(map(dict.values, self._newest.values())))

    def unsettled_keys(self, namespace: str) -> set[Key]:
        """Those in doubt or ahead of the watch, in one namespace or in all."""
        return {key for key in (*self.doubts, *self._leads) if namespace in ("", key.namespace)}

    def versions_ahead(self) -> list[str]:
        """Those that responses have told of, and the watch has yet to reach."""
        return [lead.version for lead in self._leads.values()]

    def shown(self, key: Key) -> tuple[Shown, ...]:
        """All that responses have shown ahead of the watch."""
        lead = self._leads.get(key)
        return (*lead.earlier, Shown(key, self.get(key), lead.version, lead.moment)) if lead else ()

    def apply_event(self, key: Key, entry: Entry | None, version: str) -> Entry | None:
        """Takes in what the watch said, and returns what it had said before."""
        old = self.watched(key)
        lead = self._leads.get(key)
        if lead and is_newer(lead.version, version):
            lead.watched = entry
            lead.forget_until(version)
        else:
            self._settle(key, entry)
        return old

    def apply_listed(
        self, key: Key, entry: Entry | None, list_version: str, began: int
    ) -> Entry | None:
        """As `apply_event`. A list outranks all that was known before it `began`."""
        self.end_doubt(key, began)
        lead = self._leads.get(key)
        if lead and lead.moment > began:
            return self.apply_event(key, entry, list_version)
        old = self.watched(key)
        self._settle(key, entry)
        return old

    def apply_response(self, key: Key, entry: Entry | None, version: str) -> None:
        """Takes in a state that the watch has yet to reach. No entry: gone, or out of scope."""
        lead = self._leads.get(key)
        if lead is None:
            self._leads[key] = _Lead(self.get(key), version, self.moment())
            self._replace(key, entry)
        elif is_newer(version, lead.version):
            self._leads[key] = _Lead(lead.watched, version, self.moment(), self.shown(key))
            self._replace(key, entry)
        elif version != lead.version:
            lead.earlier += (Shown(key, entry, version, self.moment()),)

    def catch_up(self, namespace: str, position: str) -> None:
        """Forgets the responses that the watch has passed. An absence may have no event."""
        for key, lead in list(self._leads.items()):
            if namespace in ("", key.namespace):
                lead.forget_until(position)
                if not is_newer(lead.version, position):
                    self._settle(key, lead.watched)

    def doubt(self, key: Key, *, ends_with: str | None = None) -> None:
        """Of two reasons for doubt, the one that is harder to end counts."""
        if (earlier := self.doubts.get(key)) and earlier.ends_with not in (ANY_UID, ends_with):
            ends_with = earlier.ends_with if ends_with == ANY_UID else None
        self.doubts[key] = Doubt(self.moment(), ends_with)

    def doubt_if_seen(self, uid: str) -> None:
        """For a deletion outside the selector, as far as we know, which no event would confirm.

        If the object turns up after all, the watch was behind, and only then is it in doubt.
        """
        self._unseen_deletions[uid] = None
        if len(self._unseen_deletions) > _MOST_UNSEEN_DELETIONS:
            del self._unseen_deletions[next(iter(self._unseen_deletions))]

    def end_doubt(self, key: Key, read_began: int) -> None:
        if (doubt := self.doubts.get(key)) and doubt.moment < read_began:
            del self.doubts[key]

    def saw_deletion(self, entry: Entry) -> None:
        if (doubt := self.doubts.get(entry.key)) and doubt.ends_with in (ANY_UID, entry.uid):
            del self.doubts[entry.key]

    def drop(self, key: Key) -> None:
        self.doubts.pop(key, None)
        self._settle(key, None)

    def _settle(self, key: Key, entry: Entry | None) -> None:
        self._leads.pop(key, None)
        self._replace(key, entry)

    def _replace(self, key: Key, entry: Entry | None) -> None:
        namespace, name = key
        old = self.get(key)
        if old is entry:
            return
        if old and old.indexed:
            self.indexes.remove(old)
        if entry:
            self._newest.setdefault(namespace, {})[name] = entry
            if entry.uid in self._unseen_deletions and not entry.deleting:
                del self._unseen_deletions[entry.uid]
                self.doubt(key, ends_with=entry.uid)
            if entry.indexed:
                self.indexes.add(entry)
        elif old:
            del self._newest[namespace][name]
            if not self._newest[namespace]:
                del self._newest[namespace]
