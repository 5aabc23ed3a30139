import collections
import heapq
import itertools
import random

from reconcilekit.scheduling.scheduler import Scheduler


class FakeClock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


def scheduler(clock, workers=1, **options):
    return Scheduler(workers=workers, clock=clock, rng=random.Random(0), **options)


def fill(queue, prefix, count, **options):
    for number in range(count):
        queue.add(f"{prefix}{number}", **options)


def take_all(queue):
    return list(iter(queue.take, None))


def keys(jobs):
    return [job.key for job in jobs]


def take_when_due(queue, clock):
    while not (job := queue.take()):
        due = queue.next_due()
        assert due > clock.now
        clock.now = due
    return job


def drain(queue):
    """Runs all that is due, one job at a time."""
    jobs = []
    while job := queue.take():
        jobs.append(job)
        queue.finish(job)
    return jobs


def run_backlogged(queues, clock, seconds, cost):
    """Asks for each key again as it finishes. Returns the jobs, with the time that each ran."""
    end, running, order, ran = clock.now + seconds, [], itertools.count(), []
    while clock.now < end:
        for queue in queues * 2:
            for job in take_all(queue):
                heapq.heappush(running, (clock.now + cost(job), next(order), queue, job))
                ran.append((job, min(cost(job), end - clock.now)))
        dues = [due for queue in queues if (due := queue.next_due()) is not None]
        clock.now = min(dues + [first[0] for first in running[:1]])
        if running and running[0][0] <= clock.now:
            *_, queue, job = heapq.heappop(running)
            queue.add(job.key, lane=job.lane, group=job.group)
            queue.finish(job)
    for *_, queue, job in running:
        queue.finish(job)
    return ran


def shares(ran, by):
    """The part of all worker time that went to each `by`: "lane" or "group"."""
    total, parts = sum(seconds for _, seconds in ran), collections.Counter()
    for job, seconds in ran:
        parts[getattr(job, by)] += seconds / total
    return parts


def assert_nothing_is_left(queue):
    inner, arbiter = queue._queue, queue._queue.arbiter
    assert not queue._queue.key_queue.items
    assert not queue._queue.key_queue.groups
    assert not queue._queue.key_queue.timers.size
    assert not any(fair_queue.size for fair_queue in inner.fair_queues)
    assert not inner.granted
    assert not inner.limiter.running
    assert not inner.limiter.ordinary
    assert not arbiter.runs
    assert not arbiter.group_limits
    assert queue.next_due() is None
