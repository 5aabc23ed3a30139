"""A write of ours that is undone where no watch can tell of it must still wake its owner."""

import types

import pytest

from reconcilekit.api.write import Write
from reconcilekit.cache import client as responses
from reconcilekit.scheduling.policy import Cause
from tests.cache.test_interleavings import (
    KEYS,
    THINGS,
    Interleavings,
    encoded,
    pause_after_every_object,  # noqa: F401
    stamped,
)

A, B = KEYS


def started(*watched, selector=None):
    world = Interleavings()
    world.start(selector=selector)
    for key in watched:
        world.foreign_write(key, "spec")
        world.event(bookmark=False)
    world.deltas.clear()
    return world


def write(world, what="spec", *, answered=True):
    world.own_write(A, what, locked=False, at_once=answered)
    return world.now


def restore(world, *, lost):
    del world.history[-lost:]
    world.informer.subscribers = [world.deltas.append]  # The model's checks know no restore.


def relist(world):
    world.begin_list()
    world.finish_list()


@pytest.mark.parametrize("turns", [None, *range(12)])
@pytest.mark.parametrize("theirs", [["delete"], ["delete", "spec"], ["spec"]])
@pytest.mark.parametrize("existed", [False, True])
async def test_the_reply_may_come_at_any_point_of_the_list(existed, theirs, turns):
    world = started(*[A] * existed)
    world.foreign_write(B, "spec")
    ours = write(world, answered=turns is None)
    for what in theirs:
        world.foreign_write(A, what)
    world.begin_list()
    world.commit_part_of_list(turns or 0)
    if world.replies:
        world.answer(0, lost=False)
    world.finish_list()

    assert world.has_heard_the_end_of(ours)
    world.teardown()


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("later", ["spec", "label", "delete"])
async def test_another_pass_may_have_written_over_it(later, in_order):
    world = started(selector="on=yes")
    ours = write(world, answered=in_order)
    write(world, later)
    if not in_order:
        world.answer(0, lost=False)
    world.live_read(A)
    relist(world)

    assert world.has_heard_the_end_of(ours)
    world.teardown()


async def test_a_live_read_may_have_found_it_gone():
    world = started()
    ours = write(world)
    world.foreign_write(A, "delete")
    world.store.invalidate(A)
    world.live_read(A)
    relist(world)

    assert world.has_heard_the_end_of(ours)
    world.teardown()


async def test_a_write_that_is_newer_than_the_list_is_left_to_the_watch():
    world = started()
    first = write(world)
    world.foreign_write(A, "delete")
    world.begin_list()
    write(world)
    world.finish_list()

    assert [(one.cause, one.old.resource_version) for one in world.deltas] == [
        (Cause.DELETE, str(first))
    ]
    world.teardown()
    assert world.deltas[-1].echo_of


async def test_what_we_took_out_of_the_selector_may_be_put_back():
    world = started(A, selector="on=yes")
    ours = write(world, "label")
    world.foreign_write(A, "label")
    relist(world)

    assert world.has_heard_the_end_of(ours)
    world.teardown()


@pytest.mark.parametrize("what", ["spec", "delete"])
async def test_a_restore_may_undo_it(what):
    world = started(A)
    write(world, what)
    restore(world, lost=1)
    relist(world)

    assert world.deltas[-1].new is world.store.get(A)


@pytest.mark.parametrize("is_noticed", [False, True])
async def test_what_is_made_after_a_restore_waits_for_the_list(is_noticed):
    """Until then it only looks gone, and each pass that applied it would cause the next."""
    world = started(B, B, B)
    restore(world, lost=2)
    if is_noticed:
        world.reflector.distrust_version()
    ours = write(world)
    write(world, "nothing")
    assert not world.deltas

    world.foreign_write(A, "delete")
    relist(world)
    assert world.has_heard_the_end_of(ours)


async def test_what_is_made_during_the_list_after_a_restore_is_left_to_the_watch_or_the_next():
    world = started()
    world.reflector.distrust_version()
    world.begin_list()
    ours = write(world)
    world.finish_list()
    assert not world.deltas

    world.foreign_write(A, "delete")
    relist(world)
    assert world.has_heard_the_end_of(ours)


@pytest.mark.parametrize("turns", [None, *range(8)])
async def test_what_moved_to_another_replica_is_not_called_deleted(turns):
    world = started(A)
    ours = write(world, answered=turns is None)
    world.informer.shard_filter = types.SimpleNamespace(
        has=lambda entry: int(entry.resource_version) <= ours
    )
    world.informer.subscribers = [world.deltas.append]  # The model's checks know no shards.
    world.foreign_write(A, "label")
    world.begin_list()
    world.commit_part_of_list(turns or 0)
    if world.replies:
        world.answer(0, lost=False)
    world.finish_list()

    assert {(delta.cause, delta.moved) for delta in world.deltas} == {(Cause.DELETE, True)}


@pytest.mark.parametrize("answered", [True, False])
async def test_what_the_watch_has_told_is_not_told_again(answered):
    world = started(A)
    write(world, "status", answered=answered)
    write(world, "status", answered=answered)
    world.event(bookmark=False)
    if not answered:
        world.event(bookmark=False)
    while world.replies:
        world.answer(0, lost=False)
    relist(world)
    relist(world)

    assert len(world.deltas) == 2
    world.teardown()


async def test_a_write_outside_the_selector_leaves_nothing_to_tell():
    world = started(B, selector="on=yes")
    other = {"metadata": {**A._asdict(), "uid": "u", "labels": {"on": "no"}}}
    create = Write(THINGS, A, "create", other)
    pending = responses.before_write(world.informer, create, None)
    responses.on_response(world.informer, pending, create, encoded(stamped(other, world.now)))

    assert not world.relister.skipped


async def test_states_that_the_watch_has_told_are_not_kept():
    world = started(A)
    write(world)
    for _ in range(10):
        write(world)
        world.event(bookmark=False)

    assert len(world.informer.store.assumed_states(A)) == 1
    world.teardown()
