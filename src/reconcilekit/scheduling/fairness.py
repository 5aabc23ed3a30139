"""How work is grouped, and what each group may use."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import attrs

from reconcilekit.model.checks import instance_of, optional
from reconcilekit.model.errors import SetupError
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.selector import Selector
from reconcilekit.scheduling.policy import Quota
from reconcilekit.scheduling.priority_queue import Arbiter

Grouping: TypeAlias = Callable[[ObjectMeta], str]

CLUSTER_LABEL = "reconcilekit/cluster"


def by_namespace(metadata: ObjectMeta) -> str:
    """Each namespace is a group. Cluster-scoped objects share the group `""`."""
    return metadata.namespace


def by_cluster(metadata: ObjectMeta) -> str:
    """Each member of the fleet is a group, with all of its objects.

    An object at home joins the one that its label or annotation `reconcilekit/cluster` names.
    Without either, it is in the group `""`.
    """
    return metadata.labels.get(CLUSTER_LABEL) or metadata.annotations.get(CLUSTER_LABEL, "")


@attrs.frozen
class ByLabel:
    """The grouping that `by_label` gives."""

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


_check_quota = optional(instance_of(Quota))


class Fairness:
    """Gives each group its share of worker time, within its quota.

    `quotas` maps a group's name to its quota, and `default` is the quota of each other group.
    `total` limits all groups together. Controllers or queues that are given the same `Fairness`
    share one budget: each limit holds over all of them.
    """

    def __init__(
        self,
        *,
        by: Grouping = by_namespace,
        default: Quota | None = None,
        quotas: Mapping[str, Quota] | None = None,
        total: Quota | None = None,
    ) -> None:
        check_grouping("Fairness(by=)", by)
        self._by = by
        self._arbiter = Arbiter()
        self.update(default=default, quotas=quotas, total=total)

    def update(
        self,
        *,
        default: Quota | None = None,
        quotas: Mapping[str, Quota | None] | None = None,
        total: Quota | None = None,
    ) -> None:
        """Changes the quotas that are given, at once. `None` in `quotas` restores the default.

        Passes that are running finish. Call it from the event loop's thread.
        """
        _check_quota("Fairness(default=)", default)
        _check_quota("Fairness(total=)", total)
        quotas = {} if quotas is None else quotas
        if not isinstance(quotas, Mapping) or not all(isinstance(name, str) for name in quotas):
            raise SetupError("Fairness(quotas=) must map group names, as str, to rk.Quota.")
        for name, quota in quotas.items():
            _check_quota(f"Fairness(quotas=)[{name!r}]", quota)
        if total and total.weight != 1:
            raise SetupError("Fairness(total=) is weighed against nothing. Leave its weight out.")
        self._arbiter.update(default, quotas, total)


def internals_of(fairness: Fairness | None) -> tuple[Grouping, Arbiter]:
    """What a Fairness hides from users. Without one, a queue is fair between namespaces."""
    fairness = fairness or Fairness()
    return fairness._by, fairness._arbiter  # noqa: SLF001
