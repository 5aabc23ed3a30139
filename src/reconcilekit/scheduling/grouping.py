"""Ways to name the group or shard key of an object, from its metadata."""

from collections.abc import Callable
from typing import TypeAlias

import attrs

from reconcilekit.model.errors import SetupError
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.selector import Selector

Grouping: TypeAlias = Callable[[ObjectMeta], str]


def by_namespace(metadata: ObjectMeta) -> str:
    """Each namespace is a group. Cluster-scoped objects share the group `""`."""
    return metadata.namespace


@attrs.frozen
class ByLabel:
    label: str

    def __call__(self, metadata: ObjectMeta) -> str:
        return metadata.labels.get(self.label, "")


def by_label(label: str) -> Grouping:
    """Each value of a label is a group. Objects without it share the group `""`."""
    Selector.parse({label: ""})
    return ByLabel(label)


def check_grouping(name: str, by: object) -> None:
    if not callable(by) or by is by_label:
        raise SetupError(
            f"{name} must be rk.by_namespace, rk.by_label('key') or a function of the metadata, "
            f"not {by!r}."
        )
