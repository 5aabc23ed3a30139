"""How a Manager's objects are divided between replicas."""

import re

import attrs

from reconcilekit.coordination.assigners import Assigner, Balanced, Pinned, check_assigner
from reconcilekit.model.checks import checked, whole
from reconcilekit.model.errors import SetupError
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.scheduling.fairness import (
    ByLabel,
    Grouping,
    by_cluster,
    by_namespace,
    check_grouping,
)

# With more, a table or a heartbeat might not fit in a Lease's annotations.
_MOST_SLOTS = 8192


def by_object(metadata: ObjectMeta) -> str:
    """Each object is a shard key of its own, as `namespace/name`."""
    return f"{metadata.namespace}/{metadata.name}"


@attrs.frozen(kw_only=True)
class Sharding:
    """Replicas with the same `group` share the work. They must agree on `by` and `slots`.

    A function as `by` is stored and compared by its `__name__`. Keep that name while the function
    gives the same keys, and change it when the keys change.
    """

    group: str
    by: Grouping = by_namespace
    assigner: Assigner = attrs.Factory(Balanced)
    slots: int = checked(whole(1), 1024)

    def __attrs_post_init__(self) -> None:
        check_lease_name("The shard group", self.group)
        check_grouping("Sharding(by=)", self.by)
        check_assigner("Sharding(assigner=)", self.assigner)
        if self.slots > _MOST_SLOTS:
            raise SetupError(f"Sharding(slots={self.slots}) is too many. Use up to {_MOST_SLOTS}.")
        if isinstance(self.assigner, Pinned):
            self.assigner._check_slots(self.slots)  # noqa: SLF001


def key_name(by: Grouping) -> str:
    """The name of `by` that the shard table records, so that replicas that disagree find out."""
    if isinstance(by, ByLabel):
        return f"label {by.label}"
    if by is by_namespace or by is by_object or by is by_cluster:
        return by.__name__.removeprefix("by_")
    return f"function {getattr(by, '__name__', type(by).__name__)}"


def check_lease_name(what: str, name: object) -> None:
    label = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
    if (
        not isinstance(name, str)
        or len(name) > 63
        or not re.fullmatch(rf"{label}(\.{label})*", name)
    ):
        raise SetupError(
            f"{what} cannot be named {name!r}. "
            "Use at most 63 lower-case letters, digits, hyphens and dots."
        )
