"""A burst of events on an object that many watch."""

import asyncio
import contextlib
import types

from hypothesis import given
from hypothesis import strategies as st

import reconcilekit as rk
from reconcilekit.runtime.controller import fan_out
from reconcilekit.runtime.controller.fan_out import FanOut, Reason
from tests.scheduling.helpers import FakeClock
from tests.support.gadgets import Gadget, Noting, config_map, gadget

OUTSIDE = Reason(None, False, False)
MANY = list(range(1000))


class Watched:
    """A FanOut in virtual time. A state is the keys that `to` gives for it."""

    def __init__(self, *, to_seconds=0.0):
        self.clock, self.calls, self.woken, self.last = FakeClock(), 0, [], {}
        self.to_seconds = to_seconds
        self.fan_out = FanOut(self.to, self.wake, contextlib.nullcontext, self.clock)

    def to(self, state, _):
        self.calls += 1
        self.clock.advance(self.to_seconds)
        return state.keys

    def wake(self, key, *_):
        self.woken.append(key)

    def edit(self, keys, *, namespace="a", name="shared", size=0):
        key, state = rk.Key(namespace, name), types.SimpleNamespace(keys=keys, body=bytes(size))
        self.fan_out.add(self, key, list(filter(None, (self.last.get(key), state))), OUTSIDE)
        self.last[key] = state

    def run(self, seconds=60):
        self.clock.advance(seconds)
        while self.fan_out.step():
            pass


def test_a_few_keys_are_woken_at_once():
    watched = Watched()
    watched.edit([1])
    watched.edit([2])
    assert watched.woken == [1, 1, 2]
    assert watched.fan_out.is_idle()


def test_a_burst_costs_what_one_event_does():
    watched = Watched()
    for _ in range(600):
        watched.edit(MANY)
        watched.run(0.005)
    watched.run()
    assert (watched.woken, watched.calls) == (MANY, 3)
    assert watched.fan_out.is_idle()


def test_a_burst_of_a_slow_mapping_is_merged_after_its_first_event():
    watched = Watched(to_seconds=0.1)
    for _ in range(600):
        watched.edit([1])
    assert watched.woken == [1]
    watched.run()
    assert (watched.woken, watched.calls) == ([1, 1], 3)


def test_a_state_between_equal_ends_wakes_its_key_unless_mapping_is_very_slow():
    watched = Watched(to_seconds=0.006)
    for owner in "aaba":
        watched.edit([owner])
    watched.run()
    assert watched.woken == ["a", "a", "b"]


async def test_many_bursts_share_one_turn_of_the_loop():
    watched = Watched(to_seconds=0.001)
    for number in range(200):
        watched.edit([number], name=str(number))
    running, turns = asyncio.create_task(watched.fan_out.run()), 0
    while not watched.fan_out.is_idle():
        await asyncio.sleep(0)
        turns += 1
    running.cancel()
    assert (len(watched.woken), turns < 60) == (200, True)


def test_a_burst_without_end_still_wakes_its_keys():
    watched = Watched()
    for _ in range(round(2.5 * fan_out.LONGEST_BURST_SECONDS / 0.1)):
        watched.edit(MANY)
        watched.run(0.1)
    assert watched.woken == MANY * 2


def test_a_burst_of_large_states_is_not_held_for_long():
    watched = Watched()
    for _ in range(20):
        watched.edit(MANY, size=2**20)
        watched.run(0)
    assert watched.woken == MANY


def test_namespaces_take_turns():
    watched = Watched(to_seconds=0.004)
    for number in range(100):
        watched.edit([number], name=str(number))
    watched.edit(["other"], namespace="b")
    watched.run()
    assert len(watched.woken) == 101
    assert watched.woken.index("other") < 5


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.booleans(), st.sampled_from([0, 0.1, 1]))),
    st.sampled_from([0, 0.001, 0.1]),
)
def test_the_keys_of_every_state_are_woken_when_they_differ(edits, to_seconds):
    watched, expected = Watched(to_seconds=to_seconds), set()
    for number, (name, is_wide, pause) in enumerate(edits):
        keys = [(number, at) for at in range(100 if is_wide else 1)]
        expected.update(keys)
        watched.edit(keys, name=name)
        if pause:
            watched.run(pause)
    watched.run()
    assert set(watched.woken) == expected
    assert watched.fan_out.is_idle()


async def test_a_burst_on_the_server_gives_each_watcher_one_pass(
    client, namespace, operate, monkeypatch
):
    monkeypatch.setattr(fan_out, "MOST_KEYS_AT_ONCE", 2)
    # Long enough for a slow machine to stay within one burst.
    monkeypatch.setattr(fan_out, "QUIET_SECONDS", 2)
    for name in "abc":
        await client.create(gadget(namespace, name))
    shared = await client.create(config_map(namespace))
    watch = rk.Watch(
        rk.Untyped.of("v1", "ConfigMap"),
        to=lambda _, cache: cache.keys(Gadget, namespace=namespace),
        selector={"shared": "yes"},
    )
    reconciler = Noting(watches=(watch,))
    async with operate(reconciler) as manager:
        await manager.wait_settled()
        reconciler.passes.clear()
        for number in range(20):
            change = {"metadata": {"labels": {"shared": "yes"}}, "data": {"v": str(number)}}
            await client.patch(shared, change)
        await manager.wait_settled()
    assert sorted(reconciler.passes) == [(name, rk.Cause.WATCH, rk.Lane.CHANGE) for name in "abc"]
