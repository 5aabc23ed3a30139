import datetime
import math
import re

import pytest

from reconcilekit.model.errors import SetupError
from reconcilekit.scheduling.fairness import Fairness, by_label
from reconcilekit.scheduling.policy import Backoff, Debounce, LanePolicy, Poll, Quota, Requeue
from reconcilekit.scheduling.scheduler import Scheduler
from tests.scheduling.helpers import assert_nothing_is_left, scheduler

BAD = {
    Quota: {
        "weight": [0, -1, math.nan, "2", True],
        "max_workers": [0, 1.5],
        "rate": [0, -1, math.inf],
        "burst": [0],
    },
    Backoff: {"first": [0, 301], "cap": [-1]},
    Debounce: {"quiet": [0, 3], "longest": [None]},
    LanePolicy: {"lower_share": [0, 0.5], "seats": [-1], "catch_up_after_passes": [0, 101]},
    Poll: {"after": [0, None]},
    Requeue: {"after": [-1, math.nan]},
    Fairness: {
        "by": ["namespace", by_label],
        "default": [4],
        "quotas": [[], {1: Quota()}, {"a": 4}],
        "total": [4, Quota(weight=2)],
    },
    Scheduler: {
        "workers": [0, 2.0, None],
        "fairness": [Quota()],
        "lanes": [1],
        "backoff": [1],
        "debounce": [1],
    },
}
REQUIRED = {Debounce: {"quiet": 1, "longest": 2}, Scheduler: {"workers": 1}}


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [(cls, name, value) for cls in BAD for name in BAD[cls] for value in BAD[cls][name]],
)
def test_a_bad_setting_is_refused_by_name(cls, name, value):
    with pytest.raises(SetupError, match=name):
        cls(**REQUIRED.get(cls, {}) | {name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("after", -1), ("after", math.nan), ("after", None), ("lane", 0), ("cause", ""), ("group", 7)],
)
def test_a_bad_request_is_refused_by_name_and_leaves_nothing(clock, name, value):
    queue = scheduler(clock)
    with pytest.raises(SetupError, match=name):
        queue.add("a", **{name: value})
    assert_nothing_is_left(queue)


def test_seats_must_leave_a_worker():
    with pytest.raises(SetupError, match=re.escape("LanePolicy(seats=2)")):
        Scheduler(workers=2, lanes=LanePolicy(seats=2))


def test_a_shared_budget_needs_one_clock(clock):
    fairness = Fairness()
    scheduler(clock, fairness=fairness)
    with pytest.raises(SetupError, match="same clock"):
        Scheduler(workers=1, fairness=fairness)


def test_a_job_ends_once_and_with_an_outcome(clock):
    queue = scheduler(clock)
    queue.add("a")
    job = queue.take()
    with pytest.raises(TypeError, match="not True"):
        queue.finish(job, True)
    queue.finish(job)
    with pytest.raises(ValueError, match="not running"):
        queue.finish(job)


def test_a_timedelta_is_told_that_times_are_seconds():
    with pytest.raises(SetupError, match="Times are seconds"):
        Poll(after=datetime.timedelta(minutes=5))
