"""Random schedules of faults. Each is a function of its seed."""

import random

from reconcilekit.coordination.assigners import Balanced, LoadAware, Ordinal, Pinned
from tests.coordination.simulation.world import DURATION, NAME, TABLE, World

# The margin of a third of the duration covers this, and the cancelling of passes.
DRIFT = 0.15
_SPELLS = ["cut_until", "lossy_until", "lossy_until", "stale_until", "silent_until"]
_ASSIGNERS = [Balanced(), Balanced(), Ordinal(), LoadAware(), Pinned({"tenant": "replica-1"})]


def shard_schedule(seed):
    rng = random.Random(seed)
    world = World.sharded(seed=seed, slots=rng.randint(1, 8), assigner=rng.choice(_ASSIGNERS))
    return Schedule(world).play(replicas=rng.randint(2, 3), faults=rng.randint(4, 12))


def election_schedule(seed):
    rng = random.Random(seed)
    return Schedule(World(seed=seed)).play(replicas=rng.randint(2, 3), faults=rng.randint(4, 12))


class Schedule:
    def __init__(self, world):
        self.world, self.rng = world, world.rng
        rng = self.rng
        world.longest_drain = rng.choice([0.1, 2, 20])
        world.longest_load = rng.choice([0.1, 2, 10])
        world.unmarked_drains = 0.2
        self.durations = rng.choice([[DURATION], [DURATION], [6, DURATION, 30]])
        self.deletable = ["table", "member"] if world.sharding else ["election"]
        if len(self.durations) > 1:
            # Once every record of a long duration is deleted, nobody can know to wait it out.
            self.deletable = [rng.choice(self.deletable)] if world.sharding else []
        self.identities = 0

    def play(self, *, replicas, faults):
        world, rng = self.world, self.rng
        self.identities = replicas + 2
        for number in range(replicas):
            self.join(number)
        world.run(rng.uniform(0.8, 1.5) * DURATION)
        for _ in range(faults):
            self.strike()
            # Some faults come within a handover, and some after a Lease has run out.
            world.run(rng.uniform(0, rng.choice([0.03, 0.5, 5, DURATION])))
        self.recover()
        return world

    def join(self, number=None):
        rng = self.rng
        self.world.start(
            f"replica-{rng.randrange(self.identities) if number is None else number}",
            duration=rng.choice(self.durations),
            offset=rng.uniform(-1e6, 1e6),
            rate=1 + DRIFT * rng.choice([-1, 0, 1]),
        )

    def strike(self):
        world, rng = self.world, self.rng
        fault = rng.choice(
            ["join", "join", "leave", "crash", "pause", "outage", "delete", "delete", *_SPELLS]
        )
        seconds = rng.uniform(0, rng.choice([0.5, 2.5])) * DURATION
        if fault == "join" or not world.running:
            self.join()
            return
        owners = [process for process in world.running if process.life.workers.busy]
        victim = rng.choice(rng.choice([owners or world.running, world.running]))
        if fault == "leave":
            victim.leave(rng.choice([0, 10]))
        elif fault == "crash":
            victim.crash()
        elif fault == "pause":
            victim.pause(seconds)
        elif fault == "delete":
            self.delete()
        else:
            spell = rng.choice(_SPELLS) if fault == "outage" else fault
            for process in world.running if fault == "outage" else [victim]:
                setattr(process, spell, max(getattr(process, spell), world.now + seconds))

    def delete(self):
        store, rng = self.world.store, self.rng
        kinds = {TABLE: "table", NAME: "election"}
        names = [name for name in store.leases if kinds.get(name, "member") in self.deletable]
        for name in rng.sample(names, rng.choice([min(1, len(names)), len(names)])):
            store.delete(name)

    def recover(self):
        """Once the faults are over, every slot gets an owner, and then nothing more happens."""
        world = self.world
        if all(one.is_leaving or one.paused_until > world.now for one in world.running):
            self.join()
        longest = max(self.durations)
        spells = [*_SPELLS, "paused_until"]
        over_at = max(getattr(one, spell) for one in world.running for spell in spells)
        world.run(max(over_at - world.now, 0))
        world.run(max(world.last_landing - world.now, 0))
        # The longest probation of a replica that has flapped is 40 durations.
        deadline = world.now + 8 * longest
        while sum(world.shares().values()) < world.slots:
            assert world.now < deadline, f"Slots have no owner: {world.shares()}"
            world.run(1)
        world.settle(within=50 * longest)
        # A change of members may be on its way to the planner, and its next review is yet to come.
        for _ in range(3):
            before = world.writes_to(TABLE), world.moves
            world.run(1.2 * longest)
            if (world.writes_to(TABLE), world.moves) == before and world.is_settled():
                break
            world.settle(within=50 * longest)
        else:
            raise AssertionError("It does not come to rest.")
        assert not any(process.error for process in world.processes)
