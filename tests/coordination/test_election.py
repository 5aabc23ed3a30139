"""Leader election, on simulated time."""

import pytest

from reconcilekit.coordination.leases import CompareAndSwap, Create, Edit
from tests.coordination.simulation.world import DURATION, NAME, World

SEEDS = range(8)


def election(seed=0):
    world = World(seed=seed)
    leader = world.start("leader")
    world.run(1)
    standby = world.start("standby")
    world.settle()
    world.run(world.rng.uniform(0, DURATION))
    assert world.owners() == {0: "leader"}
    return world, leader, standby


def rewrite(world, **fields):
    world.store.handle(CompareAndSwap(world.store.leases[NAME], Edit(**fields)))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_clean_stop_hands_over_at_once_with_no_new_list(seed):
    world, leader, standby = election(seed)
    takeover = standby.life.workers.assignment.takeover
    world.measure_gaps()
    leader.leave()
    world.settle(within=1)
    assert 0 < world.longest_gap <= 0.3
    assert standby.life.workers.assignment.takeover == takeover
    assert world.store.leases[NAME].transitions == 1


@pytest.mark.parametrize("seed", SEEDS)
def test_a_crash_hands_over_within_the_duration(seed):
    world, leader, _ = election(seed)
    world.measure_gaps()
    leader.crash()
    world.settle()
    assert DURATION * 2 / 3 < world.longest_gap <= DURATION + 0.1


def test_a_leader_keeps_the_lease_until_its_last_pass_has_ended():
    world, leader, _ = election()
    world.drain_time = lambda: 3 * DURATION
    leader.leave()
    world.run(3 * DURATION - 0.1)
    assert not world.owners()
    world.settle(within=1)


def test_a_standby_that_stops_writes_nothing():
    world, _, standby = election()
    standby.leave()
    world.run(0.1)
    assert not standby.is_running
    assert all(lease.holder.startswith("leader_") for lease, _ in world.store.log)


def test_one_that_is_stopped_as_it_wins_gives_the_lease_back():
    world, leader, standby = election()
    leader.leave()
    assert world.run(1, until=lambda: world.store.leases[NAME].holder.startswith("standby_"))
    standby.leave()
    world.run(0.1)
    assert not standby.is_running
    assert world.store.leases[NAME].holder == ""


def test_a_leader_that_loses_the_lease_becomes_a_standby():
    world, leader, standby = election()
    leader.cut_until = world.now + 2 * DURATION
    world.run(3 * DURATION)
    assert world.owners() == {0: "standby"}
    standby.leave()
    world.settle(within=1)
    assert world.owners() == {0: "leader"}


def test_a_swallowed_renewal_costs_nothing():
    world, leader, _ = election()
    leader.writes_to_swallow = 1
    assert not world.run(2 * DURATION, until=lambda: world.owners() != {0: "leader"})
    assert leader.writes_to_swallow == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_an_outage_of_the_server_leaves_the_leader_in_place(seed):
    world, leader, standby = election(seed)
    leader.cut_until = standby.cut_until = world.now + 4 * DURATION
    world.run(6 * DURATION)
    assert world.owners() == {0: "leader"}


@pytest.mark.parametrize("duration", [4, 60])
def test_a_foreign_holder_is_given_its_own_duration(duration):
    world = World()
    world.store.handle(Create(NAME, Edit(holder="go_1", duration=duration, transitions=7)))
    world.start("candidate", offset=1e9)
    for _ in range(5):
        world.run(duration - 1)
        assert world.store.leases[NAME].holder == "go_1"
        rewrite(world, renew=True)
    world.run(duration - 0.1)
    assert not world.owners()
    world.run(0.2)
    assert world.owners() == {0: "candidate"}
    lease = world.store.leases[NAME]
    assert (lease.duration, lease.transitions) == (DURATION, 8)


def test_a_foreign_holder_that_has_led_since_voids_the_marks():
    world, leader, standby = election()
    standby.leave()
    leader.leave()
    world.run(1)
    assert world.store.leases[NAME].annotation
    rewrite(world, holder="go_1", transitions=1)
    rewrite(world, holder="")
    successor = world.start("successor")
    world.settle(within=1)
    assert successor.life.workers.assignment.takeover is not None


def test_a_leader_stops_when_somebody_takes_its_lease_and_does_not_release_theirs():
    world, leader, _ = election()
    rewrite(world, holder="go_1", transitions=1)
    leader.leave()
    world.run(1)
    assert not world.owners()
    assert world.store.leases[NAME].holder == "go_1"


def test_twins_do_not_both_lead():
    world, _, _ = election()
    world.start("leader")
    world.run(2 * DURATION)
    assert world.shares() == {"leader": 1, "standby": 0}


def test_a_deleted_lease_is_waited_out():
    world, leader, _ = election()
    leader.cut_until = world.now + 2 * DURATION
    world.store.delete(NAME)
    world.run(DURATION - 0.1)
    assert world.shares()["standby"] == 0
    world.run(0.5)
    assert world.owners() == {0: "standby"}


def test_an_election_recovers_when_etcd_is_restored():
    world, leader, standby = election()
    backup = dict(world.store.leases), world.store.version
    world.run(20 * DURATION)
    leader.cut_until = standby.cut_until = world.now + 2 * DURATION
    world.run(DURATION)
    world.store.leases, world.store.version = backup
    world.settle()
    assert len(world.owners()) == 1
