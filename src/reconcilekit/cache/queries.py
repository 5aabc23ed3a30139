"""Finds cached objects by label or by owner, at the cost of what is found."""

import functools

import msgspec

from reconcilekit.cache.store import Entry, Store
from reconcilekit.model.selector import Selector


class _Metadata(msgspec.Struct, gc=False):
    """The part of an object's metadata that a selector reads."""

    labels: dict[str, str] | None = None


class _Object(msgspec.Struct, gc=False):
    """Any object, for its metadata."""

    metadata: _Metadata


_decode = msgspec.json.Decoder(_Object).decode


def matching(store: Store, namespace: str, selector: Selector) -> list[Entry]:
    """The entries in one namespace, or in all, that a selector matches. They are in no order."""
    if not selector:
        return store.entries(namespace)
    candidates = []
    for label, values in selector.required_labels():
        # Without values, the label only has to be there.
        value_of = functools.partial(_label_of, label, bool(values), bool(namespace))
        lookup = store.lookup(value_of.args, value_of)
        candidates.append([lookup.keys((namespace, value)) for value in values or [""]])
    if candidates:
        fewest = min(candidates, key=lambda found: sum(map(len, found)))
        entries = [entry for keys in fewest for key in keys if (entry := store.get(key))]
    else:
        entries = store.entries(namespace)
    return [entry for entry in entries if selector.matches(_decode(entry.body).metadata.labels)]


def children_of(store: Store, owner_uid: str) -> list[Entry]:
    lookup = store.lookup("owner", lambda entry: entry.owner and entry.owner.uid)
    return [entry for key in sorted(lookup.keys(owner_uid)) if (entry := store.get(key))]


def _label_of(
    label: str, by_value: bool, by_namespace: bool, entry: Entry
) -> tuple[str, str] | None:
    value = (_decode(entry.body).metadata.labels or {}).get(label)
    if value is None:
        return None
    return entry.key.namespace if by_namespace else "", value if by_value else ""
