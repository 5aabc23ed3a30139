"""One queue's workers, and the groups that line up for them."""

import collections
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from reconcilekit.scheduling.agenda import Agenda, Group, Job
from reconcilekit.scheduling.heap import Member
from reconcilekit.scheduling.lanes import Lane, LanePolicy
from reconcilekit.scheduling.quotas import Gate, Quota
from reconcilekit.scheduling.shares import LaneShares, Line, Share

if TYPE_CHECKING:
    from reconcilekit.scheduling.budget import Budget

# A group with more changes than this, waiting or running, is in a burst and gets no seat.
MOST_CHANGES_FOR_A_SEAT = 4
# There is a line for each lane, and one for the seats.
SEATS = 3


class Account(Member):
    """One group's use of its quota, over all the pools that share a budget."""

    __slots__ = ("gate", "lanes", "name", "parked", "tenants", "weight")

    def __init__(self, name: str) -> None:
        self.name = name
        self.slot = None
        self.gate = Gate()
        self.weight = 1.0
        self.tenants: list[Tenant] = []
        self.lanes: LaneShares | None = None
        # Whether it was taken out of a line because of its quota.
        self.parked = False

    def set_quota(self, quota: Quota, now: float) -> None:
        self.gate.set_quota(quota, now)
        self.weight = quota.weight
        for tenant in self.tenants:
            for share in filter(None, tenant.shares):
                share.weight = quota.weight

    def unpark(self, now: float) -> None:
        self.parked = False
        for tenant in self.tenants:
            tenant.changed(now)

    def pick_lane(self, waiting: Iterable[Lane], policy: LanePolicy) -> Lane:
        """Which of the group's own lanes is next, when its quota lets only one of them start."""
        self.lanes = self.lanes or LaneShares(policy.lower_share)
        return self.lanes.pick(sum({1 << lane for lane in waiting}))

    def owes_its_start_to_a_lower_lane(self, policy: LanePolicy, now: float) -> bool:
        """Lower lanes cannot take a seat, so changes that do could use up the whole rate."""
        tenants = (tenant for tenant in self.tenants if tenant.pool.has_asked())
        waiting = (lane for tenant in tenants for lane in Lane if tenant.ready[lane].size)
        return self.gate.is_rate_scarce(now) and self.pick_lane(waiting, policy) is not Lane.CHANGE


class Tenant(Group[Any]):
    """One group in one pool. It joins lines eagerly; `Pool.offer` weeds out what cannot run."""

    __slots__ = ("account", "pool", "shares")

    def __init__(self, name: str, pool: "Pool") -> None:
        super().__init__(name)
        self.pool = pool
        self.shares: list[Share[Tenant] | None] = [None, None, None, None]
        self.account = pool.budget.open_account(self)

    def may_take_seat(self) -> bool:
        waiting = self.ready[0].size
        return waiting > 0 and waiting + self.running_changes <= MOST_CHANGES_FOR_A_SEAT

    def changed(self, now: float) -> None:
        change, catch_up, background = self.ready
        if change.size:
            self._line_up(0, now)
            if change.size + self.running_changes <= MOST_CHANGES_FOR_A_SEAT:
                self._line_up(SEATS, now)
        if catch_up.size:
            self._line_up(1, now)
        if background.size:
            self._line_up(2, now)

    def emptied(self) -> None:
        for share in self.shares:
            if share:
                share.line.retire(share)
        self.shares.clear()
        self.pool.budget.close_account(self)

    def _line_up(self, line: int, now: float) -> None:
        share = self.shares[line]
        if share is None:
            share = self.shares[line] = Share(self, self.pool.lines[line], self.account.weight)
        if share.slot is None:
            share.line.join(share, now)


Offer = tuple[Share[Tenant], Lane]


class Pool:
    agenda: Agenda[Any]

    def __init__(self, budget: "Budget", workers: int, policy: LanePolicy) -> None:
        self.budget = budget
        self.gate = Gate()
        self.gate.set_quota(Quota(max_workers=workers), 0.0, seats=policy.seats)
        self.policy = policy
        self.lanes = LaneShares(policy.lower_share)
        self.lines: tuple[Line[Tenant], ...] = (Line(), Line(), Line(), Line())
        # Jobs that were started for this pool while another was asking.
        self.granted: collections.deque[Job[Any]] = collections.deque()
        self.last_asked = -math.inf
        self.wake: Callable[[], None] = lambda: None

    def has_asked(self) -> bool:
        """Until it has, it is granted nothing: jobs that nobody takes would hold the budget."""
        return self.last_asked > -math.inf

    def offer(self, now: float, *, seats_only: bool) -> Offer | None:
        """Whose turn it is, and in which lane."""
        if self.agenda.timers.size:
            self.agenda.release_due(now)
        lines = self.lines
        if seats_only or not self.gate.admits(now, False):
            share = self._first(SEATS, now) if self.gate.admits(now, True) else None
            return (share, Lane.CHANGE) if share else None

        change = self._first(0, now) if lines[0].size else None
        catch_up = self._first(1, now) if lines[1].size else None
        background = self._first(2, now) if lines[2].size else None
        waiting = (1 if change else 0) | (2 if catch_up else 0) | (4 if background else 0)
        lane = self.lanes.pick(waiting)
        share = (change, catch_up, background)[lane]
        return (share, lane) if share else None

    def urgency(self, offer: Offer) -> Lane:
        """The most urgent lane that waits for the offer just made to be taken up."""
        return Lane.CHANGE if offer[1] is Lane.CHANGE else self.lanes.most_urgent()

    def _first(self, index: int, now: float) -> Share[Tenant] | None:
        """The first group in a line that can run. Those that cannot leave the line."""
        line = self.lines[index]
        while line.size:
            share = line.first(now)
            tenant = share.owner
            if tenant.may_take_seat() if index == SEATS else tenant.ready[index].size:
                account = tenant.account
                if not account.gate.limited:
                    return share
                if not account.gate.admits(now, index in (0, SEATS) and tenant.may_take_seat()):
                    self.budget.park(account, now)
                elif index == SEATS and account.owes_its_start_to_a_lower_lane(self.policy, now):
                    account.parked = True
                else:
                    return share
            line.remove(share)
        return None
