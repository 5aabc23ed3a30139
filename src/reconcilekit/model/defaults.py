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
from reconcilekit.model.patch import WeakDefault
from reconcilekit.model.storable import Path, discard, value_at

# For each watched object, by its id: the attributes that were assigned.
_assigned: dict[int, set[str]] = {}


class _Layout(NamedTuple):
    """The fields of a class that matter here. Each dict maps wire names to attribute names."""

    defaulted: dict[str, str]
    """Those whose default is not None."""
    nested: dict[str, str]
    """Those that may hold attrs objects."""


Layouts = dict[type, _Layout]


def layouts_of(hint: Any, resolver: hints.TypeResolver) -> Layouts:
    """The layout of each attrs class in a type."""
    layouts: Layouts = {}

    def holds_class(hint: Any) -> bool:
        hint = hints.unwrap(hint)[0]
        if collection := hints.collection_of(hint):
            return holds_class(collection[2])
        # `set_condition` assigns all of a condition's fields, also those that it does not mean.
        if not hints.is_attrs_class(hint) or hint is Condition:
            return False
        if hint not in layouts:
            layout = layouts[hint] = _Layout({}, {})
            for field in hints.wire_fields(hint, resolver):
                if field.attribute.default not in (None, attrs.NOTHING):
                    layout.defaulted[field.name] = field.attribute.name
                if holds_class(field.hint):
                    layout.nested[field.name] = field.attribute.name
        return True

    holds_class(hint)
    return layouts


class StandIns:
    """The defaults that decoding put into one status, for fields that the stored one lacks.

    A holder is an attrs object with such fields. Most passes touch none, so only the holders are
    recorded at first, and their fields are listed on demand.
    """

    def __init__(self, layouts: Layouts, status: Any, stored: Any) -> None:
        self._layouts, self._status, self._is_first = layouts, status, stored is None
        # Each with its stored JSON, its path and the attributes that were assigned since.
        # Keeping the holder keeps its id from being reused.
        self._holders: list[tuple[Any, dict[str, Any], Path, set[str]]] = []
        for holder, part, path in _objects_in(layouts, status, stored, ("status",)):
            if not part.keys() >= layouts[type(holder)].defaulted.keys():
                _report_assignments(type(holder))
                assigned = _assigned[id(holder)] = set()
                self._holders.append((holder, part, path, assigned))

    @staticmethod
    def find(layouts: Layouts, status: Any, stored: Any) -> "StandIns | None":
        """None for the usual status, which is stored whole."""
        layout = layouts.get(type(status)) if type(stored) is dict else None
        if layout and not layout.nested and stored.keys() >= layout.defaulted.keys():
            return None
        return StandIns(layouts, status, stored) if layouts else None

    def set_in(self, status: Any) -> dict[Path, bool]:
        """Those that the pass has set: True if it assigned one, False if it replaced the holder."""
        found: dict[Path, bool] = {}
        if self._is_first and status is not self._status:
            found["status",] = False
        kept = {id(status)}
        if self._holders and self._holders[-1][0] is not status:  # Else it is the only one.
            kept.update(id(one) for one, _, _ in _objects_in(self._layouts, status, None, ()))
        for holder, part, path, assigned in self._holders:
            if assigned or id(holder) not in kept:
                for name, attribute in self._missing(holder, part).items():
                    if attribute in assigned or id(holder) not in kept:
                        # Assigning an object replaces a holder, and assigns none of its fields.
                        is_object = type(getattr(holder, attribute, None)) in self._layouts
                        found[*path, name] = attribute in assigned and not is_object
        return found

    def mark_as_changes(self, before: Any, after: Any, status: Any, *, omit_rest: bool) -> None:
        """Edits two encoded states, so that each default that was set is a change between them.

        With `omit_rest`, the other defaults are in neither, so a first status is written without.
        """
        # Innermost first: a path cannot lead through a `WeakDefault`.
        for path, is_assigned in reversed(self.set_in(status).items()):
            with contextlib.suppress(LookupError, TypeError):
                value_at(before, path[:-1])[path[-1]] = WeakDefault(value_at(before, path))
            if is_assigned:
                discard(path, before)
        for holder, part, path, _ in self._holders if omit_rest else ():
            # An index may mean another item by now. Stored items are never written whole anyway.
            for name in self._missing(holder, part) if int not in map(type, path) else ():
                with contextlib.suppress(LookupError, TypeError):
                    if value_at(before, path)[name] == value_at(after, path)[name]:
                        discard((*path, name), before, after)

    def _missing(self, holder: Any, part: dict[str, Any]) -> dict[str, str]:
        defaulted = self._layouts[type(holder)].defaulted
        return {name: attribute for name, attribute in defaulted.items() if name not in part}

    def __del__(self) -> None:
        for holder, _, _, assigned in self._holders:
            if _assigned.get(id(holder)) is assigned:
                del _assigned[id(holder)]


def _objects_in(
    layouts: Layouts, value: Any, stored: Any, path: Path
) -> Iterator[tuple[Any, dict[str, Any], Path]]:
    """Each attrs object in `value`, with the stored JSON at its place."""
    fields = stored if isinstance(stored, dict) else {}
    if layout := layouts.get(type(value)):
        yield value, fields, path
        for name, attribute in layout.nested.items():
            part = getattr(value, attribute, None)
            yield from _objects_in(layouts, part, fields.get(name), (*path, name))
    elif isinstance(value, dict):
        for key, part in value.items():
            text: Any = getattr(key, "value", key)  # A key may be an enum.
            yield from _objects_in(layouts, part, fields.get(text), (*path, text))
    elif isinstance(value, list | tuple):
        items = dict(enumerate(stored)) if isinstance(stored, list) else {}
        for index, part in enumerate(value):
            yield from _objects_in(layouts, part, items.get(index), (*path, index))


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
