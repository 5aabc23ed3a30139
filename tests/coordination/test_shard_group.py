"""What a shard group does in ordinary days and with bad input, on simulated time."""

import itertools

import attrs
import pytest

from reconcilekit.coordination.assigners import Ordinal, Pinned
from reconcilekit.coordination.formats import lease_name, slot_of
from reconcilekit.coordination.leases import CompareAndSwap, Create, Edit
from reconcilekit.coordination.sharding import by_object
from tests.coordination.simulation.world import DURATION, NAME, TABLE, World

SEEDS = range(8)


def group_of(size, *, slots=64, **options):
    """A settled group, oldest first, at some moment between heartbeats."""
    world = World.sharded(slots=slots, **options)
    for number in range(size):
        world.start(f"replica-{number}")
        world.run(1)
    world.settle()
    world.run(world.rng.uniform(0, DURATION))
    return world, world.running


def own_lease(process):
    return lease_name(NAME, process.life.workers.assignment.incarnation)


@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_a_join_moves_only_the_newcomers_share(size):
    world, _ = group_of(size - 1, slots=1024)
    moves = world.moves
    world.start("newcomer")
    world.settle(within=2)
    assert world.moves - moves == world.shares()["newcomer"] == 1024 // size
    assert world.moves - moves <= 1.1 * 1024 / size


def test_slots_are_served_until_the_newcomer_has_their_objects():
    world, _ = group_of(1)
    world.load_time = lambda: 30
    world.measure_gaps()
    world.start("newcomer")
    world.run(29)
    assert world.shares() == {"replica-0": 64, "newcomer": 0}
    world.settle(within=3)
    assert 0 < world.longest_gap <= 1


def test_a_long_pass_holds_its_slot_for_longer_than_the_lease():
    world, _ = group_of(1)
    world.drain_time = lambda: 3 * DURATION
    world.start("newcomer")
    world.run(3 * DURATION - 1)
    assert world.shares() == {"replica-0": 32, "newcomer": 0}
    world.settle(within=3)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_clean_stop_leaves_slots_unserved_for_at_most_a_second(seed):
    world, replicas = group_of(4, seed=seed)
    leaver, moves = replicas[seed % 4], world.moves
    world.measure_gaps()
    leaver.leave()
    world.settle(within=2)
    assert 0 < world.longest_gap <= 1
    assert world.moves - moves == 16
    assert not leaver.is_running


@pytest.mark.parametrize("seed", SEEDS)
def test_a_crash_leaves_slots_unserved_for_at_most_the_duration_and_two_seconds(seed):
    world, replicas = group_of(4, seed=seed)
    moves = world.moves
    world.measure_gaps()
    replicas[seed % 4].crash()
    world.settle()
    assert DURATION * 2 / 3 < world.longest_gap <= DURATION + 2
    assert world.moves - moves == 16


@pytest.mark.parametrize("seed", SEEDS)
def test_the_slots_of_one_overdue_holder_are_loaded_ahead(seed):
    world, (survivor, *others) = group_of(4, seed=seed)
    workers = survivor.life.workers
    own = workers.assignment.serve
    assert workers.assignment.keep == own
    at_risk = [other.life.workers.assignment.serve for other in others[:2]]
    for other in others[:2]:
        other.pause(DURATION * 0.7)
    world.run(DURATION * 0.68)
    assert workers.assignment.keep - own in at_risk
    assert workers.assignment.serve == own
    world.run(DURATION)
    assert workers.assignment.keep == own


@pytest.mark.parametrize("seed", SEEDS)
def test_slots_that_were_loaded_ahead_are_kept_through_the_fencing(seed):
    world, (victim, survivor) = group_of(2, seed=seed)
    workers = survivor.life.workers
    victim.crash()
    world.run(DURATION * 0.68)
    world.run(DURATION, until=lambda: len(workers.assignment.keep) < 64)
    assert len(workers.assignment.keep) == len(workers.assignment.serve) == 64


@pytest.mark.parametrize("seed", SEEDS)
def test_a_rolling_restart_leaves_no_slot_unserved_for_long(seed):
    world, replicas = group_of(3, seed=seed)
    world.measure_gaps()
    for old in replicas:
        world.start(f"new-{old.identity}")
        world.run(world.rng.uniform(0, 1))
        old.leave()
    world.settle(within=3)
    assert 0 < world.longest_gap <= 1


def test_a_leaver_does_not_wait_for_ever_for_a_successor_that_cannot_load():
    world, (leaver, _) = group_of(2)
    world.load_time = lambda: 1000
    leaver.leave(patience=5)
    world.run(4.9)
    assert world.shares()[leaver.identity] == 32
    world.run(1)
    assert not leaver.is_running


def test_all_can_stop_at_once_and_the_next_start_need_not_wait():
    world, replicas = group_of(3)
    for replica in replicas:
        replica.leave()
    world.run(2)
    assert not world.running
    assert list(world.store.leases) == [TABLE]
    world.start("next")
    world.settle(within=1)


@pytest.mark.parametrize("writes", range(1, 8))
def test_the_planner_can_die_at_any_point_of_a_handover(writes):
    world, (planner, _) = group_of(2)
    world.start("newcomer")
    enough = len(world.store.log) + writes
    assert world.run(2, until=lambda: len(world.store.log) >= enough)
    assert not world.is_settled()
    planner.crash()
    world.settle(within=DURATION + 2)
    assert world.shares() == {"replica-1": 32, "newcomer": 32}


def test_a_replica_restarted_within_its_lease_gets_its_share_again():
    world, replicas = group_of(3, slots=60)
    replicas[1].crash()
    world.start("replica-1")
    world.settle(within=DURATION + 2)
    assert set(world.shares().values()) == {20}


@pytest.mark.parametrize("fault", ["paused_until", "cut_until"])
def test_a_replica_that_was_away_too_long_joins_again_without_a_restart(fault):
    world, (away, _) = group_of(2)
    setattr(away, fault, world.now + 2 * DURATION)
    world.run(DURATION + 2)
    assert world.shares() == {"replica-0": 0, "replica-1": 64}
    world.settle()
    assert world.shares() == {"replica-0": 32, "replica-1": 32}
    assert away.incarnations == 2


def test_a_swallowed_renewal_costs_nothing():
    world, (replica, _) = group_of(2)
    replica.writes_to_swallow = 1
    assert not world.run(2 * DURATION, until=lambda: not world.is_settled())
    assert replica.writes_to_swallow == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_an_outage_of_the_server_moves_nothing(seed):
    world, replicas = group_of(4, seed=seed)
    writes = world.writes_to(TABLE)
    for replica in replicas:
        replica.cut_until = world.now + 4 * DURATION
    world.run(6 * DURATION)
    assert world.is_settled()
    assert world.writes_to(TABLE) == writes


def test_a_silent_watch_gets_nobody_fenced():
    world, replicas = group_of(3)
    for replica in replicas:
        replica.silent_until = world.now + 4 * DURATION
    assert not world.run(5 * DURATION, until=lambda: not world.is_settled())


@pytest.mark.parametrize("stop", ["crash", "leave"])
def test_a_flapping_replica_does_not_keep_the_others_rebalancing(stop):
    world, _ = group_of(3)

    def flap(times):
        for _ in range(times):
            flapper = world.start("flapper")
            world.run(20)
            getattr(flapper, stop)()
            world.run(20)

    flap(3)
    writes = world.writes_to(TABLE)
    flap(10)
    assert world.writes_to(TABLE) == writes

    world.start("flapper")
    world.settle(within=5 * DURATION)
    assert world.shares()["flapper"] == 16


def test_a_replica_that_has_flapped_serves_at_once_if_nobody_else_can():
    world = World.sharded(slots=4)
    other = world.start("other")
    for _ in range(3):
        flapper = world.start("flapper")
        world.settle()
        flapper.leave()
        world.settle()
    world.start("flapper")
    world.run(2)
    assert world.shares()["flapper"] == 0
    other.leave()
    world.settle(within=2)


def test_at_rest_each_replica_makes_one_write_a_heartbeat():
    world, replicas = group_of(4, slots=1024)
    start, requests = len(world.store.log), world.requests
    world.run(20 * DURATION)
    written = [lease.name for lease, _ in world.store.log[start:]]
    assert set(written) == set(map(own_lease, replicas))
    assert all(99 <= written.count(name) <= 100 for name in set(written))
    # Beside those, each reads the table once in a duration.
    assert world.requests - requests <= 4 * (100 + 20)


def test_a_deleted_table_is_made_anew():
    world, _ = group_of(3)
    world.store.delete(TABLE)
    world.run(1)
    assert not world.owners()
    world.settle(within=DURATION + 2)


def test_a_new_table_waits_for_a_replica_that_has_not_heard_of_it():
    world, (_, deaf) = group_of(2)
    deaf.silent_until = world.now + 10 * DURATION
    world.drain_time = lambda: 3 * DURATION
    world.store.delete(TABLE)
    world.run(4 * DURATION - 1)
    assert not world.table.is_open
    world.settle(within=8 * DURATION)


def test_a_replica_whose_lease_is_deleted_is_waited_out():
    world, (_, replica) = group_of(2)
    replica.cut_until = world.now + 2 * DURATION
    world.store.delete(own_lease(replica))
    world.run(DURATION - 1)
    assert world.shares()["replica-0"] == 32
    world.run(2)
    assert world.shares()["replica-0"] == 64


def test_a_group_recovers_when_etcd_is_restored():
    world, replicas = group_of(3)
    backup = dict(world.store.leases), world.store.version
    replicas[2].leave()
    world.run(20 * DURATION)
    for replica in replicas:
        replica.cut_until = world.now + 2 * DURATION
    world.run(DURATION)
    world.store.leases, world.store.version = backup
    world.settle()
    assert world.shares() == {"replica-0": 32, "replica-1": 32}


@pytest.mark.parametrize(
    ("change", "words"),
    [({"slots": 32}, "has 32 by namespace"), ({"by": by_object}, "has 64 by object")],
)
def test_a_replica_that_disagrees_is_refused_before_it_writes(change, words):
    world, replicas = group_of(2)
    start = len(world.store.log)
    stranger = world.start("stranger", sharding=attrs.evolve(world.sharding, **change))
    world.run(1)
    assert "widgets has 64 slots by namespace" in str(stranger.error)
    assert words in str(stranger.error)
    assert {lease.name for lease, _ in world.store.log[start:]} <= set(map(own_lease, replicas))


@pytest.mark.parametrize("seed", SEEDS)
def test_of_two_that_disagree_and_start_together_one_is_refused(seed):
    world = World.sharded(seed=seed, slots=64)
    both = world.start("a"), world.start("b", sharding=attrs.evolve(world.sharding, by=by_object))
    world.settle()
    assert sum(bool(one.error) for one in both) == 1


@pytest.mark.parametrize(
    ("annotation", "words"),
    [('{"v":2}', "has format 2"), ("", "Delete it"), ('{"v":1}', "Delete it")],
)
def test_a_table_that_cannot_be_read_is_refused_and_left_alone(annotation, words):
    world = World.sharded(slots=4)
    world.store.handle(Create(TABLE, Edit(annotation=annotation)))
    replica = world.start("a")
    world.run(1)
    assert words in str(replica.error)
    assert len(world.store.log) == 1


def test_running_replicas_stop_when_the_table_takes_an_unknown_format():
    world, replicas = group_of(2)
    world.store.handle(CompareAndSwap(world.store.leases[TABLE], Edit(annotation='{"v":2}')))
    world.run(1)
    assert all("has format 2" in str(replica.error) for replica in replicas)


def test_a_member_whose_heartbeat_cannot_be_read_gets_no_slots_and_is_cleared_away():
    world, _ = group_of(2)
    name = lease_name(NAME, "stranger")
    world.store.handle(Create(name, Edit(holder="x", duration=DURATION, annotation='{"v":2}')))
    writes = world.writes_to(TABLE)
    world.run(DURATION + 1)
    assert name not in world.store.leases
    assert world.writes_to(TABLE) == writes


@attrs.frozen
class Custom:
    assign: object


def spoil(layout):
    layout.current[0] = "stranger"


@pytest.mark.parametrize(
    ("assign", "words"),
    [
        (lambda layout: 1 / 0, "Custom.assign failed, so slots are shared evenly. ZeroDivision"),
        (lambda layout: None, "Custom.assign failed"),
        (lambda layout: list(layout.members), "Custom.assign failed"),
        (lambda layout: {slot: [] for slot in layout.slots}, "Custom.assign failed"),
        (spoil, "Custom.assign failed"),
        (lambda layout: {}, "no live member for 60 slots, such as 0"),
        (lambda layout: dict.fromkeys(layout.slots, "stranger"), "no live member for 60 slots"),
        (
            lambda layout: dict(zip(range(6), itertools.cycle(layout.members))),
            "54 slots, such as 6",
        ),
    ],
)
def test_a_faulty_assigner_is_named_and_slots_are_shared_evenly(assign, words):
    world, _ = group_of(2, slots=60, assigner=Custom(assign))
    world.start("newcomer")
    world.settle(within=2)
    assert set(world.shares().values()) == {20}
    assert all(words in complaint for complaint in world.complaints)
    assert world.complaints
    writes = world.writes_to(TABLE)
    world.run(3 * DURATION)
    assert world.writes_to(TABLE) == writes


def test_twins_both_work_and_are_told_of():
    world, (older, _) = group_of(2, slots=60, assigner=Pinned({"tenant": "replica-0"}))
    twin = world.start("replica-0")
    world.settle(within=2)
    world.run(DURATION)
    assert len(twin.life.workers.serving) >= 19
    assert slot_of("tenant", 60) in older.life.workers.serving
    assert "Two replicas have the identity replica-0" in world.complaints[0]


def test_replicas_of_different_scopes_are_told_of():
    world, _ = group_of(2)
    assert not world.complaints
    world.start("other", scope="another")
    world.run(DURATION)
    assert "Replica other has other controllers" in world.complaints[0]


def test_an_ordinal_replica_gets_its_own_slots_back():
    world, replicas = group_of(3, assigner=Ordinal())
    by_number = {slot: f"replica-{slot % 3}" for slot in range(64)}
    assert world.owners() == by_number
    replicas[1].leave()
    world.settle()
    world.start("replica-1")
    world.settle()
    assert world.owners() == by_number
