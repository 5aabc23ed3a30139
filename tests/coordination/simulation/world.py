"""Runs the real protocols on simulated time, in an order that a seed decides."""

import collections
import heapq
import itertools
import random

from reconcilekit.coordination.election import LeaderElector
from reconcilekit.coordination.formats import decode_table, table_name
from reconcilekit.coordination.member import ShardMember
from reconcilekit.coordination.participant import Timings
from reconcilekit.coordination.sharding import Sharding
from tests.coordination.simulation.process import Process
from tests.coordination.simulation.store import Store

DURATION = 15
NAME = "widgets"
TABLE = table_name(NAME)
_MOST_EVENTS_A_SECOND = 100_000


class World:
    """A shard group, or with no `sharding` an election."""

    def __init__(self, sharding=None, *, seed=0):
        self.sharding = sharding
        self.slots = sharding.slots if sharding else 1
        self.rng = random.Random(seed)
        self.now = 0.0
        self.store = Store(lambda: self.now, self._tell_watches)
        self.processes = []
        self.complaints = []
        self.working = []
        self.last_workers = {}
        self.moves = self.requests = 0
        self.watch_lag = self.unmarked_drains = 0.0
        self.latest_landing = 2 * DURATION
        self.last_landing = 0.0
        self.idle_marks = {}
        self.longest_drain = self.longest_load = 0.2
        self.longest_gap = 0.0
        self._unserved_since = None
        self._events = []
        self._order = itertools.count()

    @classmethod
    def sharded(cls, *, seed=0, **options):
        return cls(Sharding(group=NAME, **options), seed=seed)

    def start(self, identity, *, duration=DURATION, sharding=None, scope="", **clock):
        def new_participant(process):
            common = {
                "identity": identity,
                "incarnation": f"{self.rng.getrandbits(48):012x}",
                "timings": process.timings,
                "clock": process.clock,
                "rng": self.rng,
            }
            if not self.sharding:
                return LeaderElector(NAME, **common)
            return ShardMember(
                sharding or self.sharding,
                scope=scope,
                log_throttled=self.complaints.append,
                **common,
            )

        process = Process(self, identity, Timings(duration), new_participant, **clock)
        self.processes = [*self.running, process]
        return process

    @property
    def running(self):
        return [process for process in self.processes if process.is_running]

    @property
    def table(self):
        lease = self.store.leases.get(TABLE)
        return lease and decode_table(lease.annotation, TABLE)

    def latency(self):
        return 0.001 + 0.009 * self.rng.random()

    def drain_time(self):
        return self.rng.uniform(0, self.longest_drain)

    def load_time(self):
        return self.rng.uniform(0, self.longest_load)

    def at(self, moment, action, *arguments):
        heapq.heappush(self._events, (moment, next(self._order), action, arguments))

    def run(self, seconds, *, until=None):
        """Says whether it stopped early, after the event that made `until` true."""
        end, events = self.now + seconds, self._events
        second, count = self.now, 0
        while events and events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
            if until and until():
                return True
            second, count = (second, count + 1) if self.now < second + 1 else (self.now, 0)
            assert count < _MOST_EVENTS_A_SECOND, "The protocol spins."
        self.now = end
        return False

    def settle(self, within=4 * DURATION):
        deadline = self.now + within
        while not self.is_settled():
            assert self.now < deadline, f"Unsettled at {self.now:.0f} s: {self.shares()}"
            self.run(1)

    def is_settled(self):
        """Every slot is served, everybody who is staying takes part, and nothing is on its way."""
        running = self.running
        workers = [process.life.workers for process in running]
        if any(process.is_leaving for process in running):
            return False
        if sum(len(one.serving) for one in workers) != self.slots:
            return False
        if not self.sharding:
            return all(one.assignment.in_touch_until > one.process.clock() for one in workers)
        table = self.table
        return bool(
            table
            and table.wanted == table.holders
            and set(table.members) == {one.assignment.incarnation for one in workers}
            and len(self.store.leases) == len(running) + 1
        )

    def shares(self):
        shares = collections.Counter()
        for process in self.running:
            shares[process.identity] += len(process.life.workers.serving)
        return dict(shares)

    def owners(self):
        return {slot: one.identity for one in self.running for slot in one.life.workers.serving}

    def writes_to(self, name):
        return sum(lease.name == name for lease, _ in self.store.log)

    def measure_gaps(self):
        """From now on, `longest_gap` is the longest that any slot has waited for an owner."""
        self._unserved_since, self.longest_gap = {}, 0.0

    def note_service(self):
        if self._unserved_since is None:
            return
        owners = self.owners()
        for slot in range(self.slots):
            if slot not in owners:
                self._unserved_since.setdefault(slot, self.now)
            elif slot in self._unserved_since:
                self.longest_gap = max(self.longest_gap, self.now - self._unserved_since.pop(slot))

    def _tell_watches(self):
        for process in self.processes:
            if process.is_running:
                process.life.hear_of_change()
