"""How one controller is run."""

import attrs

from reconcilekit.model.selector import Selector
from reconcilekit.scheduling.checks import optional, positive
from reconcilekit.scheduling.delays import Backoff, Debounce
from reconcilekit.scheduling.fairness import Fairness
from reconcilekit.scheduling.lanes import LanePolicy
from reconcilekit.scheduling.scheduler import check_options


@attrs.frozen(kw_only=True)
class Options:
    workers: int
    timeout: float | None
    resync: float | None
    selector: Selector
    fairness: Fairness | None
    lanes: LanePolicy | None
    backoff: Backoff | None
    debounce: Debounce | None

    def __attrs_post_init__(self) -> None:
        check_options(self.workers, self.fairness, self.lanes, self.backoff, self.debounce)
        optional(positive)("timeout", self.timeout)
        optional(positive)("resync", self.resync)
