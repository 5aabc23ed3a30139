"""Filters for updates. Creations and deletions always get through."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from reconcilekit.cache.entry import Entry
from reconcilekit.model.codec import decode_metadata, metadata_of
from reconcilekit.model.errors import SetupError
from reconcilekit.model.metadata import ObjectMeta

Predicate: TypeAlias = Callable[[Any, Any], bool]
When: TypeAlias = Predicate | Sequence[Predicate]


@attrs.frozen(repr=False)
class MetadataChanged:
    """A predicate that can judge cached entries without decoding the objects."""

    _field: str

    def __call__(self, old: Any, new: Any) -> bool:
        return self._differs(metadata_of(old), metadata_of(new))

    def _between(self, old: Entry, new: Entry) -> bool:
        if self._field == "generation":
            # Some kinds have no generation. Dropping all their updates would make us deaf.
            return old.generation != new.generation or not new.generation
        return self._differs(decode_metadata(old.body), decode_metadata(new.body))

    def _differs(self, old: ObjectMeta, new: ObjectMeta) -> bool:
        return bool(getattr(old, self._field) != getattr(new, self._field))

    def __repr__(self) -> str:
        return f"{self._field}_changed"


# Not `Predicate`: in a class body, a type checker would take that for a method.
generation_changed: MetadataChanged = MetadataChanged("generation")
"""For `when`: the spec changed. For a kind that has no generation, every update gets through."""
labels_changed: MetadataChanged = MetadataChanged("labels")
"""For `when`: the labels changed."""
annotations_changed: MetadataChanged = MetadataChanged("annotations")
"""For `when`: the annotations changed."""


def checked_predicates(name: str, when: When) -> tuple[Predicate, ...]:
    predicates = tuple(when) if isinstance(when, list | tuple) else (when,)
    for predicate in predicates:
        check_function(name, predicate, "old", "new")
    return predicates


def check_function(name: str, function: Any, *parameters: str) -> None:
    """Refuses what is not a synchronous function of these parameters."""
    try:
        inspect.signature(function).bind(*parameters)
        fits = not inspect.iscoroutinefunction(function)
    except TypeError:
        fits = False
    if not fits:
        raise SetupError(
            f"{name} must be a plain (not async) function of ({', '.join(parameters)}), "
            f"not {function!r}."
        )
