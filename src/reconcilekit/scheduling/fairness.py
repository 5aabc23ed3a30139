"""How work is grouped, and what each group may use."""

from collections.abc import Mapping

from reconcilekit.model.errors import SetupError
from reconcilekit.scheduling.budget import Budget
from reconcilekit.scheduling.checks import instance_of, optional
from reconcilekit.scheduling.grouping import Grouping, by_namespace, check_grouping
from reconcilekit.scheduling.quotas import Quota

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
        self._budget = Budget()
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
        self._budget.update(default, quotas, total)
