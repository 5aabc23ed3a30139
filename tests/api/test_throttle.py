"""The throttle's decisions, in virtual time."""

import heapq
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconcilekit.api.throttle import (
    CHANGE_PATIENCE,
    LONGEST_HOLD,
    MEMORY_SECONDS,
    PATIENCE,
    Priority,
    Target,
    Throttle,
)

quick = settings(max_examples=100, derandomize=True, deadline=None)
targets = st.builds(
    Target,
    st.sampled_from(["", "tenant"]),
    st.sampled_from(Priority),
    st.sampled_from(["secrets", "pods"]),
    st.sampled_from(["secrets", "pods", None]),
    st.integers(0, 3),
)
# Each is a request, its Retry-After or None if it is taken, whether that is overload, and a pause.
histories = st.lists(
    st.tuples(
        targets, st.sampled_from([None, 0, 1, 32, 86_400]), st.booleans(), st.integers(0, 40)
    ),
    max_size=30,
)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def target(request=0, priority=Priority.BACKGROUND, collection="secrets", user=""):
    return Target(user, priority, collection, collection, request)


def answer(throttle, asked, retry_after, is_overload=False):
    throttle.begin(asked.user, asked.priority)
    if retry_after is None:
        throttle.accepted(asked)
    else:
        throttle.refused(asked, retry_after, is_overload=is_overload)
    throttle.end(asked.user, asked.priority)


@quick
@given(histories)
def test_a_refused_request_is_held_for_its_time_and_nothing_beyond_two_minutes(history):
    throttle, promised = Throttle(clock := Clock()), {}
    for asked, retry_after, is_overload, pause in history:
        answer(throttle, asked, retry_after, is_overload)
        if retry_after is not None:
            promised[asked] = clock.now + min(retry_after, LONGEST_HOLD)
        clock.now += pause
        for each, until in promised.items():
            assert until - clock.now <= throttle.held_for(each) <= LONGEST_HOLD
            if until > clock.now:
                assert throttle.is_active
                assert throttle.held_for(each._replace(priority=Priority.CATCH_UP)) > 0


@quick
@given(histories, targets)
def test_neither_another_users_refusals_nor_a_lower_lanes_hold_a_change(history, change):
    throttle, change = Throttle(clock := Clock()), change._replace(priority=Priority.CHANGE)
    for asked, retry_after, is_overload, pause in history:
        if (asked.user, asked.priority) != (change.user, Priority.CHANGE):
            answer(throttle, asked, retry_after, is_overload)
        clock.now += pause
        assert throttle.held_for(change) == throttle.seat_in(change) == 0


@quick
@given(histories, targets)
def test_the_less_urgent_never_waits_less_and_all_is_forgotten(history, other):
    throttle = Throttle(clock := Clock())
    for asked, retry_after, is_overload, pause in history:
        answer(throttle, asked, retry_after, is_overload)
        waits = [throttle.held_for(other._replace(priority=each)) for each in Priority]
        assert waits == sorted(waits)
        clock.now += pause
    clock.now += LONGEST_HOLD + MEMORY_SECONDS
    answer(throttle, other, None)
    assert (throttle.is_active, throttle.in_flight) == (False, {})


@pytest.mark.parametrize(
    ("is_overload", "first_kind", "other_kind"),
    [(False, "events", 0), (True, "secrets", 0), (True, "events", 32)],
)
def test_three_refusals_in_a_row_hold_their_scope_until_one_is_taken(
    is_overload, first_kind, other_kind
):
    throttle = Throttle(Clock())
    answer(throttle, target("first", collection=first_kind), 32, is_overload)
    answer(throttle, target("taken"), None)
    for request in range(3):
        assert throttle.held_for(target("new")) == 0
        answer(throttle, target(request), 32, is_overload)
    assert throttle.held_for(target("new")) == 32
    assert throttle.held_for(target("new", collection="pods")) == other_kind

    answer(throttle, target("urgent", Priority.CHANGE), None)
    assert throttle.held_for(target("new")) == 0


def test_overload_limits_other_kinds_only_once_two_are_refused():
    throttle, change = Throttle(Clock()), target(1, Priority.CHANGE)
    throttle.begin("")
    for _ in range(5):
        answer(throttle, target(collection="events"), 60, is_overload=True)
    assert throttle.held_for(target(1)) == throttle.seat_in(change) == 0
    answer(throttle, target(collection="pods"), 60, is_overload=True)
    assert throttle.seat_in(change) > 0


def test_slow_requests_keep_a_seat_from_others_only_briefly():
    throttle = Throttle(Clock())
    throttle.begin("")
    answer(throttle, target(), 32, is_overload=True)
    assert throttle.seat_in(target(1)) == PATIENCE
    assert throttle.seat_in(target(1, Priority.CHANGE)) == CHANGE_PATIENCE
    assert throttle.seat_in(target(1, user="tenant")) == 0


@settings(quick, max_examples=15)
@given(st.integers(1, 20), st.sampled_from([1, 2, 8]))
def test_it_finds_the_servers_seats_and_speeds_up_when_there_are_more(seats, retry_after):
    throttle, ends, served, refused = Throttle(clock := Clock()), [], 0, 0
    workers, request_seconds, overloaded_for = 40, 0.1, 20

    def fill(capacity):
        nonlocal refused
        asked = target(request=None)
        while len(ends) < workers and not (throttle.held_for(asked) or throttle.seat_in(asked)):
            if len(ends) < capacity:
                throttle.begin("", asked.priority)
                heapq.heappush(ends, clock.now + request_seconds)
            else:
                refused += 1
                answer(throttle, asked, retry_after, is_overload=True)

    while clock.now < overloaded_for + retry_after + 10:
        fill(seats if clock.now < overloaded_for else math.inf)
        clock.now = heapq.heappop(ends)
        served += clock.now <= overloaded_for
        throttle.accepted(target(request=None))
        throttle.end("", Priority.BACKGROUND)
    assert served >= 0.95 * seats * overloaded_for / request_seconds
    assert refused <= overloaded_for / retry_after + 1
    assert throttle.seats("") >= workers
