"""Replicas of different releases read each other's Leases, so format 1 and the hash are fixed."""

import collections
import random

import pytest

from reconcilekit.coordination import formats
from reconcilekit.coordination.formats import (
    HASH_NAME,
    Heartbeat,
    StepDownRecord,
    Table,
    lease_name,
    slot_of,
    table_name,
)
from reconcilekit.coordination.sharding import by_object, key_name
from reconcilekit.model.errors import SetupError
from reconcilekit.scheduling.fairness import by_label, by_namespace
from tests.coordination.simulation.world import DURATION, NAME, World

ANNOTATION_LIMIT = 256 * 1024
MOST_SLOTS = 8192

TABLE = (
    '{"v":1,"slots":4,"hash":"blake2b-64","key":"namespace","names":["","aa","bb"],'
    '"wanted":[1,1,2,2],"holders":[1,1,1,0],"open":true,"epoch":3,"takeovers":2,'
    '"marks":{"widgets":41},"members":{"aa":"web-0","bb":"web-1"},"longestDuration":15,'
    '"departures":{"web-2":1}}'
)
HEARTBEAT = (
    '{"v":1,"identity":"web-0","scope":"5c0","up":60,"table":"a-uid","loaded":3,"leaving":true,'
    '"loads":{"0":0.25,"1":0.0}}'
)
PARTING = '{"v":1,"transitions":7,"marks":{"widgets":41}}'


def test_the_table():
    table = Table(
        hash=HASH_NAME,
        key="namespace",
        wanted=("aa", "aa", "bb", "bb"),
        holders=("aa", "aa", "aa", ""),
        is_open=True,
        epoch=3,
        takeovers=2,
        watermarks={"widgets": 41},
        members={"aa": "web-0", "bb": "web-1"},
        longest_duration=15,
        departures={"web-2": 1},
    )
    assert formats.encode_table(table) == TABLE
    assert formats.decode_table(TABLE, "name") == table


def test_the_heartbeat():
    heartbeat = Heartbeat(
        identity="web-0",
        scope="5c0",
        up=60,
        table="a-uid",
        loaded=3,
        leaving=True,
        loads={0: 0.25, 1: 0.0},
    )
    assert formats.encode(heartbeat) == HEARTBEAT
    assert formats.decode(HEARTBEAT, Heartbeat) == heartbeat


def test_the_parting_note():
    record = StepDownRecord(transitions=7, watermarks={"widgets": 41})
    assert formats.encode(record) == PARTING
    assert formats.decode(PARTING, StepDownRecord) == record


def test_the_names():
    def by_region(metadata):
        return metadata.name[:2]

    assert (table_name("g"), lease_name("g", "aa")) == ("g.shards", "g.replica-aa")
    keys = map(key_name, [by_namespace, by_object, by_label("team"), by_region])
    assert list(keys) == ["namespace", "object", "label team", "function by_region"]


@pytest.mark.parametrize(
    ("decode", "annotation"),
    [
        (lambda annotation: formats.decode_table(annotation, "name"), TABLE),
        (lambda annotation: formats.decode(annotation, Heartbeat), HEARTBEAT),
        (lambda annotation: formats.decode(annotation, StepDownRecord), PARTING),
    ],
)
def test_a_later_release_may_add_fields(decode, annotation):
    assert decode(annotation.replace("{", '{"later":1,', 1)) == decode(annotation)


def test_notes_of_another_version_are_not_guessed_at():
    assert formats.decode(HEARTBEAT.replace('"v":1', '"v":2'), Heartbeat) is None
    assert formats.decode(PARTING.replace('"v":1', '"v":2'), StepDownRecord) is None


@pytest.mark.parametrize("holders", ["[1,1,1]", "[1,1,1,3]", "[1,1,1,-1]", "null"])
def test_a_damaged_table_is_refused(holders):
    with pytest.raises(SetupError, match="Lease name does not hold a shard table"):
        formats.decode_table(TABLE.replace("[1,1,1,0]", holders), "name")


# From `printf %s KEY | b2sum --length 64`.
@pytest.mark.parametrize(
    ("key", "digest"),
    [
        ("", 0xE4A6A0577479B2B4),
        ("default", 0xFE98B07B1BA6B3A2),
        ("tenant-0", 0x4D25689A7893ED92),
        ("default/web", 0x8A761021F891EEDC),
        ("größe", 0xF4F8E155C9329AE9),
    ],
)
def test_the_hash(key, digest):
    assert [slot_of(key, slots) for slots in (1000, 1024)] == [digest % 1000, digest % 1024]


def test_similar_keys_are_spread_out():
    slots = collections.Counter(slot_of(f"tenant-{number}", 1024) for number in range(200))
    assert len(slots) > 170


def test_the_table_of_300_replicas_with_the_longest_names_fits_in_a_lease():
    incarnations = [f"{number:012x}" for number in range(300)]
    column = (incarnations[-1],) * (MOST_SLOTS - 300) + tuple(incarnations)
    watermarks = {}
    while formats.can_store(more := watermarks | {f"{len(watermarks):0253}": 2**63}):
        watermarks = more
    table = Table(
        hash=HASH_NAME,
        key="label " + "k" * 317,
        wanted=column,
        holders=column,
        watermarks=watermarks,
        members={one: one.ljust(253, "x") for one in incarnations},
        departures={f"{number:0253}": 100 for number in range(64)},
    )
    assert len(formats.encode_table(table)) < ANNOTATION_LIMIT - 1024


def test_the_heartbeat_of_a_replica_with_every_slot_fits_in_a_lease():
    world, rng = World.sharded(slots=MOST_SLOTS), random.Random(0)
    replica = world.start("r" * 253)
    world.settle()
    loads = {slot: rng.uniform(100, 1000) for slot in range(MOST_SLOTS)}
    replica.life.participant.measured(loads)
    world.run(DURATION)
    lease = world.store.leases[lease_name(NAME, replica.life.workers.assignment.incarnation)]
    assert lease.heartbeat.loads == pytest.approx(loads)
    assert len(lease.annotation) < ANNOTATION_LIMIT * 0.6


@pytest.mark.parametrize("new_world", [World, lambda: World.sharded(slots=1)])
def test_marks_that_would_not_fit_give_way_to_a_new_list(new_world):
    world = new_world()
    world.idle_marks = {f"watch-{number}": 2**60 for number in range(10_000)}
    first = world.start("first")
    world.settle()
    second = world.start("second")
    world.settle()
    takeover = second.life.workers.assignment.takeover
    first.leave()
    world.settle(within=2)
    assert second.life.workers.assignment.takeover != takeover
    assert max(len(lease.annotation) for lease, _ in world.store.log) < 1024
