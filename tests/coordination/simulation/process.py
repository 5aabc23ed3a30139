"""A replica's process: its clock, its connection, and the driver of its protocol."""

import math

from reconcilekit.coordination.leases import Failure, Get, ListAll, Wait
from reconcilekit.model.errors import SetupError
from tests.coordination.simulation.workers import Workers

WATCH_SECONDS = 60


class Process:
    """Each fault lasts until the world's clock reads its `..._until`."""

    def __init__(self, world, identity, timings, new_participant, *, offset=0.0, rate=1.0):
        self.world = world
        self.identity = identity
        self.timings = timings
        self.new_participant = new_participant
        self.paused_until = self.cut_until = self.lossy_until = -math.inf
        self.stale_until = self.silent_until = -math.inf
        self.writes_to_swallow = 0
        self.is_running, self.is_leaving = True, False
        self.error = None
        self.incarnations = 1
        self._offset, self._rate = offset, rate
        self.life = Life(self)

    def clock(self):
        return self._offset + self.world.now * self._rate

    def when(self, reading):
        """The world's time at which this clock has reached `reading`."""
        return (reading - self._offset) / self._rate + 1e-7

    def crash(self):
        if self.is_running:
            self.is_running = False
            self.life.end(is_killed=True)

    def leave(self, patience=10):
        def tell():
            self.is_leaving = True
            self.life.tell(lambda participant: participant.leave(patience=patience))

        if self.paused_until > self.world.now:
            self.world.at(self.paused_until, self.leave, patience)
        elif self.is_running:
            tell()

    def pause(self, seconds):
        self.paused_until = max(self.paused_until, self.world.now + seconds)

    def replace_life(self):
        self.life.end(is_killed=False)
        if self.is_leaving or self.error:
            self.is_running = False
        else:
            self.incarnations += 1
            self.life = Life(self)


class Life:
    """One incarnation, driven as the Coordinator drives it."""

    def __init__(self, process):
        self.process, self.world = process, process.world
        self.participant = process.new_participant(process)
        self.workers = Workers(self)
        self.is_over = False
        self._tasks = []
        self._waiting = {}
        self._alarms = {}
        self._cursor = None
        self._watch = 0
        self._is_reading = False
        self._delivered_at = -math.inf
        self.after(0, self._list)

    def after(self, seconds, action, *arguments):
        self.world.at(self.world.now + seconds, self._run, action, arguments)

    def _run(self, action, arguments):
        if self.is_over:
            return
        if self.process.paused_until > self.world.now:
            self.world.at(self.process.paused_until, self._run, action, arguments)
            return
        try:
            action(*arguments)
        except SetupError as error:
            self.process.error = error
        if not self.is_over and (self.participant.has_ended or self.process.error):
            self.process.replace_life()

    def end(self, *, is_killed):
        self.is_over = True
        self.workers.stop(is_killed=is_killed)

    def tell(self, message):
        def deliver():
            message(self.participant)
            self.participant.has_ended |= self.process.is_leaving and not self._tasks
            self._notice()

        self._run(deliver, ())

    def _notice(self):
        self.workers.follow(self.participant.assignment())
        self._wake_all()

    def _wake_all(self):
        for task in list(self._waiting):
            self._step(task, None)

    def _step(self, task, reply):
        self._waiting.pop(task, None)
        if self.participant.has_ended:
            return
        request = next(task, None) if reply is None else _send(task, reply)
        self.workers.follow(self.participant.assignment())
        if reply is not None:
            self._wake_all()
        if isinstance(request, Wait):
            self._waiting[task] = request.until
            if request.until < self._alarms.get(task, math.inf):
                self._set_alarm(task, request.until)
        elif request:
            self._request(request, lambda reply: self._step(task, reply))

    def _set_alarm(self, task, until):
        self._alarms[task] = until
        self.after(max(self.process.when(until) - self.world.now, 0), self._ring, task, until)

    def _ring(self, task, until):
        if self._alarms.get(task) != until:
            return
        del self._alarms[task]
        wanted = self._waiting.get(task, math.inf)
        if wanted <= until:
            self._step(task, None)
        elif wanted < math.inf:
            self._set_alarm(task, wanted)

    def _request(self, request, on_reply):
        world, process, rng = self.world, self.process, self.world.rng
        timeout = process.timings.request_timeout
        there, back = world.latency(), world.latency()
        fate = "answered"
        if process.writes_to_swallow and not isinstance(request, Get | ListAll):
            process.writes_to_swallow -= 1
            fate = "dropped"
        elif world.now < process.cut_until:
            fate = "dropped"
        elif world.now < process.lossy_until:
            fate = rng.choice(["answered", "slow", "slow", "dropped", "unanswered", "late"])
        if fate == "slow":
            there, back = rng.uniform(0, timeout / 2), rng.uniform(0, timeout / 2)
        elif fate == "late":
            there = rng.uniform(0, world.latest_landing)
            world.last_landing = max(world.last_landing, world.now + there)

        def land():
            reply = world.store.handle(request)
            if fate in ("answered", "slow"):
                self.after(back, on_reply, reply)

        world.requests += 1
        if fate != "dropped":
            world.at(world.now + there, land)
        if fate not in ("answered", "slow"):
            # A refused connection fails at once, and a swallowed request takes its whole time.
            is_quick = (
                world.now < max(process.cut_until, process.lossy_until) and rng.random() < 0.3
            )
            self.after(back if is_quick else timeout, on_reply, Failure.LOST)

    def _list(self):
        self._cursor = None
        self._watch += 1
        if self.world.now < self.process.cut_until:
            self.after(self.process.timings.renew_every, self._list)
            return
        store, known = self.world.store, list(self.participant.cache.leases.values())
        self.after(
            self.world.latency(), self._listed, known, list(store.leases.values()), len(store.log)
        )

    def _listed(self, known, leases, cursor):
        cache, uids = self.participant.cache, {lease.uid for lease in leases}
        for lease in leases:
            cache.observe(lease)
        for lease in known:
            if lease.uid not in uids:
                cache.observe_deletion(lease)
        self._cursor = cursor
        self.hear_of_change()
        self.after(WATCH_SECONDS, self._list_again, self._watch)
        if not self._tasks:
            self._tasks = self.participant.tasks()
            self._waiting = dict.fromkeys(self._tasks, math.inf)
        self._notice()

    def _list_again(self, watch):
        if watch == self._watch:
            self._list()

    def hear_of_change(self):
        if self._cursor is not None and not self._is_reading:
            self._is_reading = True
            self.after(self.world.watch_lag + self.world.latency(), self._read_watch)

    def _read_watch(self):
        world, process = self.world, self.process
        self._is_reading = False
        if self._cursor is None:
            return
        if world.now < (broken_until := max(process.cut_until, process.silent_until)):
            self._cursor = None
            self.after(broken_until - world.now, self._list_again, self._watch)
            return
        events, self._cursor = world.store.log[self._cursor :], len(world.store.log)
        due = world.now
        if world.now < process.stale_until:
            due = world.rng.uniform(world.now, process.stale_until)
        if max(due, self._delivered_at) > world.now:
            self._delivered_at = max(due, self._delivered_at + 1e-6)
            self.after(self._delivered_at - world.now, self._deliver, events, self._watch)
        else:
            self._deliver(events, self._watch)

    def _deliver(self, events, watch):
        if watch == self._watch:
            cache = self.participant.cache
            for lease, is_deleted in events:
                (cache.observe_deletion if is_deleted else cache.observe)(lease)
            self._notice()


def _send(task, reply):
    try:
        return task.send(reply)
    except StopIteration:
        return None
