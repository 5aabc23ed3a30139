"""Turns watched changes into the keys that they concern."""

from collections.abc import Sequence
from typing import Any

import attrs

from reconcilekit.api.discovery import ApiResource
from reconcilekit.cache.echoes import Delta
from reconcilekit.cache.entry import Entry, is_newer
from reconcilekit.cache.index import decode
from reconcilekit.cache.reader import Cache
from reconcilekit.model.codec import Codec
from reconcilekit.model.errors import DecodeError
from reconcilekit.model.failures import as_exception, encodable, text_of
from reconcilekit.model.key import Key
from reconcilekit.runtime.authoring.predicates import MetadataChanged, Predicate
from reconcilekit.runtime.authoring.reconciler import check_key
from reconcilekit.runtime.authoring.watch import Watch
from reconcilekit.telemetry.logs import Logger


@attrs.frozen
class Triggers:
    primary: ApiResource
    cache: Cache
    log: Logger
    takes_batch_keys: bool

    def passes(
        self, delta: Delta, when: Sequence[Predicate], codec: Codec[Any], metadata_only: bool
    ) -> bool:
        old, new = delta.old, delta.new
        if not (when and old and new) or old.deleting != new.deleting:
            return True
        if is_newer(new.version, old.version) is False:
            return True  # etcd was restored, which may have undone what a pass wrote.
        try:
            return any(
                predicate._between(old, new)
                if isinstance(predicate, MetadataChanged)
                else predicate(decode(codec, old, metadata_only), decode(codec, new, metadata_only))
                for predicate in when
            )
        except DecodeError:
            return True
        except BaseException as error:
            changed, trace = _named(codec, new), as_exception(error)
            self.log.error("a predicate failed; running a pass", changed=changed, exc_info=trace)
            return True

    def keys_for(self, delta: Delta, watch: Watch[Any]) -> list[Key | str]:
        """Both the old and the new state count: a child can change its owner."""
        if not self.passes(delta, watch._when, watch._codec, watch._metadata_only):
            return []
        entries = [entry for entry in (delta.old, delta.new) if entry]
        return list(dict.fromkeys(key for entry in entries for key in self._map(entry, watch)))

    def _map(self, entry: Entry, watch: Watch[Any]) -> list[Key | str]:
        if watch._to is None:
            owner, primary = entry.owner, self.primary
            if owner is None or (owner.group, owner.kind) != (primary.group, primary.kind):
                return []
            return [Key(entry.key.namespace if primary.namespaced else "", owner.name)]
        try:
            found = watch._to(decode(watch._codec, entry, watch._metadata_only), self.cache)
            keys = [found] if isinstance(found, Key | str) else list(found or ())
            return [self._checked(key) for key in keys]
        except BaseException as error:
            self.log.error(
                "a watch's `to` failed",
                changed=_named(watch._codec, entry),
                error=text_of(as_exception(error)),
                exc_info=not isinstance(error, DecodeError),
            )
            return []

    def _checked(self, key: object) -> Key | str:
        if isinstance(key, str) and self.takes_batch_keys:
            return encodable(key)
        if not isinstance(key, Key):
            raise TypeError(f"It must give rk.Key(namespace, name), not a {type(key).__name__}.")
        check_key(key)
        return key if self.primary.namespaced else Key("", key.name)


def _named(codec: Codec[Any], entry: Entry) -> str:
    return f"{codec.kind} {entry.key}"
