"""Tells a default that a pass has set in a status from one that only stands in for a missing field.

`status.ready = False` leaves an object as it was if False is the default, so comparing it with
its earlier self shows nothing. The assignment itself must be seen.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs

from reconcilekit.model import hints
from reconcilekit.model.conditions import Condition

Path = tuple[str | int, ...]

# For each watched object, by its id: the attributes that were assigned.
_assigned: dict[int, set[str]] = {}


class _Layout(NamedTuple):
    """The fields of a class that have a default, and those that may hold classes with such fields.

    Each is an attribute's name by its wire name.
    """

    defaulted: dict[str, str]
    nested: dict[str, str]


Layouts = dict[type, _Layout]


def layouts_of(hint: Any, scope: hints.Scope) -> Layouts:
    """The layout of each attrs class in a type."""
    layouts: Layouts = {}

    def holds_class(hint: Any) -> bool:
        hint = hints.unwrap(hint)[0]
        if collection := hints.collection_of(hint):
            return holds_class(collection[2])
        # `set_condition` assigns all of a condition's fields, also those that it does not mean.
        if not (isinstance(hint, type) and attrs.has(hint)) or hint is Condition:
            return False
        if hint not in layouts:
            layout = layouts[hint] = _Layout({}, {})
            for member in hints.members_of(hint, scope):
                if member.attribute.default not in (None, attrs.NOTHING):
                    layout.defaulted[member.name] = member.attribute.name
                if holds_class(member.hint):
                    layout.nested[member.name] = member.attribute.name
        return True

    holds_class(hint)
    return layouts


class StandIns:
    """The defaults that decoding put into one status, for fields that the stored one lacks."""

    def __init__(self, layouts: Layouts, status: Any, stored: Any) -> None:
        self._layouts = layouts
        # Each one's holder, attribute and path. Keeping the holder keeps its id from being reused.
        self._fields: list[tuple[Any, str, Path]] = []
        self._assigned: dict[int, set[str]] = {}
        if stored is None:
            self._fields.append((status, "", ("status",)))
        for holder, part, path in _holders(layouts, status, stored, ("status",)):
            for name, attribute in layouts[type(holder)].defaulted.items():
                if name not in part:
                    self._fields.append((holder, attribute, (*path, name)))
                    self._watch(holder)

    @staticmethod
    def find(layouts: Layouts, status: Any, stored: Any) -> "StandIns | None":
        """None for the usual status, which is stored whole."""
        if layout := layouts.get(type(status)):
            is_whole = type(stored) is dict and stored.keys() >= layout.defaulted.keys()
            if is_whole and not layout.nested:
                return None
        return StandIns(layouts, status, stored) if layouts else None

    def set_in(self, status: Any) -> list[Path]:
        """The paths of those that were assigned since, or whose holder was replaced."""
        if not self._fields:
            return []
        kept = {id(status)} | {id(one) for one, _, _ in _holders(self._layouts, status, None, ())}
        return [
            path
            for holder, attribute, path in self._fields
            if id(holder) not in kept or attribute in self._assigned.get(id(holder), ())
        ]

    def leave_out(self, before: Any, after: Any, status: Any, *, unchanged_too: bool) -> None:
        """Edits two encoded states, so that each default that was set is a change between them.

        With `unchanged_too`, the others are in neither, and so a first status is written without.
        """
        for path in self.set_in(status):
            with contextlib.suppress(LookupError, TypeError):
                del _at(before, path[:-1])[path[-1]]
        for _, _, path in self._fields if unchanged_too else ():
            # An index may mean another item by now. Stored items are never written whole anyway.
            if all(isinstance(step, str) for step in path):
                with contextlib.suppress(LookupError, TypeError):
                    if _at(before, path) == _at(after, path):
                        del _at(before, path[:-1])[path[-1]], _at(after, path[:-1])[path[-1]]

    def _watch(self, holder: Any) -> None:
        if id(holder) not in self._assigned:
            _report_assignments(type(holder))
            _assigned[id(holder)] = self._assigned[id(holder)] = set()

    def __del__(self) -> None:
        for key, names in self._assigned.items():
            if _assigned.get(key) is names:
                del _assigned[key]


def _holders(
    layouts: Layouts, value: Any, stored: Any, path: Path
) -> Iterator[tuple[Any, dict[str, Any], Path]]:
    """Each attrs object in `value`, with the stored JSON at its place."""
    fields = stored if isinstance(stored, dict) else {}
    if layout := layouts.get(type(value)):
        yield value, fields, path
        for name, attribute in layout.nested.items():
            part = getattr(value, attribute, None)
            yield from _holders(layouts, part, fields.get(name), (*path, name))
    elif isinstance(value, dict):
        for key, part in value.items():
            text: Any = getattr(key, "value", key)  # A key may be an enum.
            yield from _holders(layouts, part, fields.get(text), (*path, text))
    elif isinstance(value, list | tuple):
        items = dict(enumerate(stored)) if isinstance(stored, list) else {}
        for index, part in enumerate(value):
            yield from _holders(layouts, part, items.get(index), (*path, index))


def _at(document: Any, path: Path) -> Any:
    for step in path:
        document = document[step]
    return document


def _report_assignments(cls: Any) -> None:
    """Wraps the class's `__setattr__`, once. A subclass instead would break `==` and `type()`."""
    assign = cls.__setattr__
    if assign.__name__ == "assign_and_report":
        return

    def assign_and_report(obj: Any, name: str, value: Any) -> None:
        assign(obj, name, value)
        if _assigned and id(obj) in _assigned:
            _assigned[id(obj)].add(name)

    cls.__setattr__ = assign_and_report
