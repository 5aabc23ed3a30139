"""Random faults. The simulation itself checks, at every step, that no slot has two owners."""

import contextlib
import math

import attrs
import pytest

from reconcilekit.coordination import election, participant, planner
from reconcilekit.coordination.formats import NOBODY
from reconcilekit.coordination.member import SlotClaims
from reconcilekit.coordination.participant import Timings
from tests.coordination.simulation.schedules import Schedule, election_schedule, shard_schedule
from tests.coordination.simulation.store import Store
from tests.coordination.simulation.workers import StaleCache, TwoOwners
from tests.coordination.simulation.world import DURATION, World

BATCH = 250


def play(schedule, seeds):
    for seed in seeds:
        try:
            schedule(seed)
        except AssertionError as error:
            error.add_note(f"To see it again: {schedule.__name__}({seed})")
            raise


@pytest.mark.parametrize("first", range(0, 1250, BATCH))
def test_a_shard_group_has_one_owner_a_slot_and_recovers(first):
    play(shard_schedule, range(first, first + BATCH))


@pytest.mark.parametrize("first", range(0, 1750, BATCH))
def test_an_election_has_one_leader_and_recovers(first):
    play(election_schedule, range(first, first + BATCH))


def test_a_seed_decides_the_whole_schedule():
    assert shard_schedule(1).store.log == shard_schedule(1).store.log
    assert shard_schedule(1).store.log != shard_schedule(2).store.log


def test_a_hundred_replicas():
    world = World.sharded()
    world.watch_lag = 0.5
    schedule = Schedule(world)
    schedule.durations = [DURATION]
    world.longest_drain = world.longest_load = 1
    for number in range(100):
        schedule.join(number)
    schedule.identities = 1000
    world.settle()
    assert set(world.shares().values()) == {10, 11}

    for _ in range(30):
        schedule.strike()
        world.run(0.3)
    schedule.recover()
    shares = [len(process.life.workers.serving) for process in world.running]
    assert sum(shares) == 1024
    assert max(shares) - min(shares) <= 1


def without_fencing(patch):
    """The planner takes an expired replica for dead, and does not swap its Lease to make sure."""

    def assume_dead(self, member):
        self._cache.leases[member.lease.name] = attrs.evolve(member.lease, holder="")
        yield from ()

    patch.setattr(planner.Planner, "_fence", assume_dead)


def without_self_fencing(patch):
    """A replica that cannot renew goes on working."""
    patch.setattr(Timings, "valid_for", 10 * DURATION)


def counting_from_the_reply(patch):
    renewed = participant.RenewDeadline.renewed
    patch.setattr(
        participant.RenewDeadline,
        "renewed",
        lambda self, sent_at: renewed(self, sent_at=self._clock()),
    )


def without_compare_and_swap(patch):
    patch.setattr(Store, "is_unchanged", lambda *_: True)


def without_draining(patch):
    def release_at_once(self, is_time):
        drain_where(self, is_time)
        self.drained(self.draining, {})

    drain_where = SlotClaims.drain_where
    patch.setattr(SlotClaims, "drain_where", release_at_once)


def without_waiting_out_a_missing_lease(patch):
    def assume_gone(self, table, members):
        missing = set(table.holders) - {NOBODY, *(member.incarnation for member in members)}
        self._gone_at = dict.fromkeys(missing, -math.inf)
        yield from ()

    patch.setattr(planner.Planner, "_look_for_missing", assume_gone)


def opening_a_new_table_at_once(patch):
    def open_now(self, lease, table, members):
        self._opens_at[lease.uid] = -math.inf
        return open_table(self, lease, table, members)

    open_table = planner.Planner._open
    patch.setattr(planner.Planner, "_open", open_now)


def acting_on_a_new_lease_at_once(patch):
    def lead_now(self, own):
        self._acts_at = -math.inf
        return lead(self, own)

    lead = election.LeaderElector._lead
    patch.setattr(election.LeaderElector, "_lead", lead_now)


@pytest.mark.parametrize(
    ("schedule", "sabotage"),
    [
        (shard_schedule, without_fencing),
        (shard_schedule, without_self_fencing),
        (shard_schedule, without_draining),
        (shard_schedule, without_waiting_out_a_missing_lease),
        (shard_schedule, opening_a_new_table_at_once),
        (election_schedule, without_self_fencing),
        (election_schedule, counting_from_the_reply),
        (election_schedule, without_compare_and_swap),
        (election_schedule, acting_on_a_new_lease_at_once),
    ],
)
def test_the_schedules_find_two_owners_once_a_safeguard_is_gone(schedule, sabotage, monkeypatch):
    sabotage(monkeypatch)
    # Two owners must be the finding, and not the lesser faults that come with it.
    monkeypatch.setattr(Schedule, "recover", lambda self: self.world.run(3 * DURATION))
    with pytest.raises(TwoOwners):  # noqa: PT012
        for seed in range(5000):
            with contextlib.suppress(StaleCache):
                schedule(seed)
