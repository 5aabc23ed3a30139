"""Reads a manager's entry in `managedFields`, to tell whether its apply would change anything.

Comparing a document with the stored object is not enough: that cannot show a field which is no
longer sent. The entry lists the fields of the last apply, less those that others have taken since.
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import msgspec

from reconcilekit.model.builtin import is_wholly_typed
from reconcilekit.model.owner_mark import ANNOTATION
from reconcilekit.model.patch import is_same
from reconcilekit.model.quantity import is_quantity_at, is_same_quantity

_ABSENT: Any = msgspec.UNSET
# The server rewrites the quantities of these groups. A ControllerRevision's data is free-form.
_GROUPS_WITH_QUANTITIES = ("", "apps", "autoscaling", "batch")


class _Items(NamedTuple):
    """The items that we own in a list which the server merges item by item."""

    key_names: tuple[str, ...]
    """The fields that identify an item. With none, the item is a scalar and identifies itself."""
    by_key: dict[Any, "_Node"]


_Node: TypeAlias = "dict[str, _Node] | _Items | None"
"""What we own of a value: some of its fields, some of its items, or with `None` all of it."""


class FieldSet:
    """The fields that one manager has applied to an object, beside that object's values.

    `fields` is the entry's FieldsV1 text, in which the UID `owner_uid` has been left blank.
    """

    def __init__(self, fields: bytes, body: bytes, owner_uid: str) -> None:
        self._root = _parse(fields)
        self._stored = stored = msgspec.json.decode(body)
        self._owner_uid = owner_uid
        self._omits_empty = is_wholly_typed(stored["apiVersion"], stored["kind"])
        self._has_quantities = (
            stored["apiVersion"].rpartition("/")[0] in _GROUPS_WITH_QUANTITIES
            and stored["kind"] != "ControllerRevision"
        )

    def is_just(self, document: dict[str, Any]) -> bool:
        """Whether these are exactly the document's fields, with its values, in its order."""
        # The server lists none of the fields that name the object.
        wanted = {**document, "metadata": dict(document["metadata"])}
        del wanted["apiVersion"], wanted["kind"], wanted["metadata"]["name"]
        wanted["metadata"].pop("namespace", None)
        return self._holds(wanted, self._root, self._stored, ())

    def values(self) -> Any:
        """The stored values of these fields, as JSON data that is only good for comparing."""
        return self._values(self._root, self._stored)

    def _holds(self, wanted: Any, node: _Node, stored: Any, path: tuple[str, ...]) -> bool:
        if node is None:
            # A built-in kind does not store an empty value, though it lists the field as ours.
            if stored is _ABSENT:
                return not wanted and wanted is not None
            return self._equals(wanted, stored, path)
        if isinstance(node, _Items):
            ours = self._our_items(node, stored)
            return (
                type(wanted) is list
                and len(wanted) == len(ours) == len(node.by_key)
                and all(
                    self._holds(one, *pair, path) for one, pair in zip(wanted, ours, strict=True)
                )
            )
        fields = stored if type(stored) is dict else {}
        if type(wanted) is not dict or not (
            wanted.keys() == node.keys() or self._lacks_only_empty_lists(wanted, node, fields)
        ):
            return False
        for name, inner in node.items():
            value, found = wanted[name], fields.get(name, _ABSENT)
            # Most fields are text, and equal. A call for each would double the cost.
            is_plain = type(value) is str and value == found
            if not (is_plain or self._holds(value, inner, found, (*path, name))):
                return False
        return True

    def _lacks_only_empty_lists(
        self, wanted: dict[str, Any], node: dict[str, _Node], stored: dict[str, Any]
    ) -> bool:
        """The entry has nothing to list for an empty list whose items are merged by key."""
        unstored: list[Any] | None = [] if self._omits_empty else None
        return node.keys() <= wanted.keys() and all(
            wanted[name] == [] == stored.get(name, unstored) for name in wanted.keys() - node.keys()
        )

    def _equals(self, wanted: Any, stored: Any, path: tuple[str, ...]) -> bool:
        if type(wanted) is dict and type(stored) is dict:
            return wanted.keys() == stored.keys() and all(
                self._equals(value, stored[name], (*path, name)) for name, value in wanted.items()
            )
        if type(wanted) is list and type(stored) is list:
            return len(wanted) == len(stored) and all(
                self._equals(*pair, path) for pair in zip(wanted, stored, strict=True)
            )
        return is_same(wanted, stored) or (
            self._has_quantities and is_quantity_at(path) and is_same_quantity(wanted, stored)
        )

    def _our_items(self, node: _Items, stored: Any) -> list[tuple[_Node, Any]]:
        """In their stored order, each with what we own of it."""
        found = []
        for item in stored if type(stored) is list else ():
            key = _key_of(item, node.key_names)
            key = ("",) if key == (self._owner_uid,) and node.key_names == ("uid",) else key
            if key in node.by_key:
                found.append((node.by_key[key], item))
        return found

    def _values(self, node: _Node, stored: Any) -> Any:
        if isinstance(node, _Items):
            return [self._values(*pair) for pair in self._our_items(node, stored)]
        if node and type(stored) is dict:
            return {name: self._values(node[name], stored[name]) for name in node if name in stored}
        return stored


def names_owner(fields: bytes) -> bool:
    """Whether FieldsV1 text, with the owner's UID left blank, has its reference or its mark."""
    return rb'"k:{\"uid\":\"\"}"' in fields or f'"f:{ANNOTATION}"'.encode() in fields


@functools.lru_cache(maxsize=512)
def _parse(fields: bytes) -> _Node:
    return _node_of(msgspec.json.decode(fields or b"{}"))


def _node_of(tree: dict[str, Any]) -> _Node:
    """In FieldsV1, "f:" starts a field, "k:" an item's key, "v:" a set's value; "." is the node."""
    steps = {name: inner for name, inner in tree.items() if name != "."}
    if all(name.startswith("f:") for name in steps):
        return {name[2:]: _node_of(inner) for name, inner in steps.items()} or None
    items = [(msgspec.json.decode(name[2:]), _node_of(inner)) for name, inner in steps.items()]
    is_keyed = all(name.startswith("k:") for name in steps)
    names = tuple(sorted({name for key, _ in items for name in key})) if is_keyed else ()
    return _Items(names, {_key_of(key, names): node for key, node in items})


def _key_of(item: Any, names: tuple[str, ...]) -> Any:
    if names and type(item) is dict:
        return tuple(map(item.get, names))
    return msgspec.json.encode(item, order="sorted")
