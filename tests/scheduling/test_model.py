"""Holds the scheduler against a model made of a dictionary and linear searches."""

import collections

import attrs
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from reconcilekit.scheduling.policy import Backoff, Lane, LanePolicy, Poll, Requeue, TerminalError
from reconcilekit.scheduling.scheduler import Scheduler
from tests.scheduling.helpers import FakeClock, assert_nothing_is_left

KEYS = st.integers(0, 7)
OUTCOMES = [None, Requeue(), Requeue(after=2), Poll(after=3), OSError(), TerminalError()]
POLICY = {"background_after_failures": 2, "catch_up_after_passes": 2, "background_after_passes": 3}


class NoJitter:
    def uniform(self, low, high):
        return 1


@attrs.define
class Wish:
    lane: Lane
    due: float
    changed: bool = False
    failures: int = 0
    passes: int = 0


class SchedulerAgainstModel(RuleBasedStateMachine):
    @initialize(workers=st.integers(1, 3), seats=st.integers(0, 1))
    def begin(self, workers, seats):
        self.clock, self.ordinary_workers, self.seats = FakeClock(), workers, seats
        self.queue = Scheduler(
            workers=workers + seats,
            lanes=LanePolicy(seats=seats, **POLICY),
            backoff=Backoff(first=1, cap=4),
            clock=self.clock,
            rng=NoJitter(),
        )
        self.wishes, self.running, self.groups = {}, {}, {}
        self.halted, self.forgotten, self.seated = set(), set(), set()

    def wish(self, key, new):
        old = self.wishes.get(key, new)
        changed = old.changed or new.changed
        self.wishes[key] = Wish(
            min(old.lane, new.lane),
            min(old.due, new.due),
            changed,
            0 if changed else old.failures,
            0 if changed else max(old.passes, new.passes),
        )

    def due(self):
        return {
            key: wish
            for key, wish in self.wishes.items()
            if wish.due <= self.clock.now and key not in self.running
        }

    def may_start(self):
        due = self.due()
        if len(self.running) - len(self.seated) < self.ordinary_workers:
            return set(due)
        if len(self.seated) == self.seats:
            return set()
        changes = [key for key in due if due[key].lane is Lane.CHANGE]
        load = collections.Counter(self.groups[key] for key in changes)
        load.update(job.group for job, _ in self.running.values() if job.lane is Lane.CHANGE)
        return {key for key in changes if load[self.groups[key]] <= 4}

    @rule(
        keys=st.lists(KEYS, min_size=1, max_size=6),
        lane=st.sampled_from(Lane),
        group=st.sampled_from("ab"),
        after=st.sampled_from([0, 0, 1, 5]),
    )
    def add(self, keys, lane, group, after):
        for key in keys:
            self.queue.add(key, lane=lane, group=group, after=after)
            self.groups[key] = group
            held = key in self.halted or (key in self.wishes and self.wishes[key].failures)
            if lane is Lane.CHANGE or not held:
                self.halted.discard(key)
                self.wish(key, Wish(lane, self.clock.now + after, lane is Lane.CHANGE))

    @rule(key=KEYS, group=st.sampled_from("ab"))
    def regroup(self, key, group):
        self.queue._queue.regroup(key, group)
        self.groups[key] = group

    @rule(key=KEYS)
    def forget(self, key):
        self.queue.forget(key)
        self.wishes.pop(key, None)
        self.halted.discard(key)
        self.forgotten |= {key} & self.running.keys()

    @rule(seconds=st.sampled_from([0.5, 1, 4]))
    def wait(self, seconds):
        self.clock.advance(seconds)

    @rule(times=st.integers(1, 4))
    def take(self, times):
        for _ in range(times):
            allowed, job = self.may_start(), self.queue.take()
            if job is None:
                assert not allowed, "work waits beside a worker that it may use"
                self.check_next_due()
                return
            assert job.key in allowed, "unwanted, early, already running or without a worker"
            wish = self.wishes.pop(job.key)
            assert (job.lane, job.failures) == (wish.lane, wish.failures)
            assert job.group == self.groups[job.key]
            if len(self.running) - len(self.seated) == self.ordinary_workers:
                self.seated.add(job.key)
            self.running[job.key] = job, wish

    def check_next_due(self):
        waiting = [wish.due for key, wish in self.wishes.items() if key not in self.running]
        timers = [due for due in waiting if due > self.clock.now]
        assert self.queue.next_due() == min(timers, default=None)

    @precondition(lambda self: self.running)
    @rule(index=st.integers(0, 3), outcome=st.sampled_from(OUTCOMES))
    def finish(self, index, outcome):
        key = list(self.running)[index % len(self.running)]
        job, ran = self.running.pop(key)
        self.seated.discard(key)
        self.queue.finish(job, outcome)
        now, changed = self.clock.now, key in self.wishes and self.wishes[key].changed
        if key in self.forgotten:
            self.forgotten.remove(key)
        elif isinstance(outcome, Poll):
            self.wish(key, Wish(Lane.BACKGROUND, now + outcome.after))
        elif isinstance(outcome, Requeue):
            lane = max(ran.lane, Lane(min(ran.passes, 2)))
            runaway = 1 + (ran.passes - 2) * 0.01 if ran.passes >= 2 else 0
            self.wish(key, Wish(lane, now + (outcome.after or runaway), passes=ran.passes + 1))
        elif isinstance(outcome, TerminalError) and not changed:
            self.wishes.pop(key, None)
            self.halted.add(key)
        elif outcome and not (changed and self.wishes[key].due <= now):
            lane = Lane.BACKGROUND if ran.failures else max(ran.lane, Lane.CATCH_UP)
            due = now + min(2**ran.failures, 4)
            if changed and self.wishes[key].due <= due:
                self.wishes[key].failures = ran.failures + 1
            else:
                self.wishes[key] = Wish(lane, due, False, ran.failures + 1, ran.passes)

    @rule()
    def a_flood_of_changes_starves_no_lane(self):
        waiting = {wish.lane for wish in self.due().values()}
        flood = range(100, 110)
        # A lower lane first earns what its runs are thought to cost, at a tenth of the time.
        step = max(1, *self.queue._queue.lanes.estimates) * 4
        for _ in range(60):
            if not waiting:
                break
            self.add(flood, Lane.CHANGE, "flood", 0)
            before = set(self.running)
            self.take(4)
            waiting -= {job.lane for key, (job, _) in self.running.items() if key not in before}
            self.wait(step)
            while self.running:
                self.finish(0, None)
            waiting &= {wish.lane for wish in self.due().values()}
        assert not waiting
        for key in flood:
            self.forget(key)

    @invariant()
    def no_more_jobs_than_workers(self):
        assert len(self.running) <= self.ordinary_workers + self.seats

    @rule()
    def depth_counts_what_is_due(self):
        lanes = [wish.lane for wish in self.due().values()]
        assert [self.queue.depth(lane) for lane in Lane] == [lanes.count(lane) for lane in Lane]

    def teardown(self):
        """No key is lost: all that is still wanted gets its run."""
        if not hasattr(self, "queue"):
            return
        while self.wishes or self.running:
            self.wait(10)
            self.take(1)
            self.finish(0, None)
        for key in list(self.halted):
            self.forget(key)
        assert_nothing_is_left(self.queue)


TestSchedulerAgainstModel = SchedulerAgainstModel.TestCase
