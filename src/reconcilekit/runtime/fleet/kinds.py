"""Which of an operator's own kinds the members of its fleet must serve."""

from collections.abc import Iterable, Iterator
from typing import Any

from reconcilekit.model.codec import Codec
from reconcilekit.model.resource import definition_of
from reconcilekit.runtime.reconciler.declaration import Declaration


def classes_in_member(declarations: Iterable[Declaration]) -> list[type]:
    """Those that it reconciles, owns, watches or has a permission for there."""
    classes = [codec.cls for one in declarations for codec in _codecs_in_member(one)]
    definitions = {cls: definition_of(cls) for cls in classes}
    return [
        cls for cls, definition in definitions.items() if definition and not definition.external
    ]


def _codecs_in_member(declaration: Declaration) -> Iterator[Codec[Any]]:
    if declaration.in_fleet:
        yield from declaration.codecs()
    yield from (watch.codec for watch in declaration.fleet_children)
    for grant in declaration.permissions:
        if grant.codec and (declaration.in_fleet if grant.in_fleet is None else grant.in_fleet):
            yield grant.codec
