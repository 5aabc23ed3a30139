"""Replicas go from one to four to two, and one is killed, while objects are edited steadily."""

import asyncio
import functools
import time

from benchmarks.ipc.replica_log import Replica, count_moves, count_overlaps, served_again_at
from benchmarks.parameters import RECONCILEKIT, Setup
from benchmarks.scenario import Ceiling, Figures, Scenario, Target
from benchmarks.trials.base import numbered_keys
from benchmarks.trials.replicas import SLOTS, ReplicasTrial

RATE_OF_ONE = "passes a second, 1 replica"
RATE_OF_ALL = "passes a second, 4 replicas"
SPEED_UP = "speed-up"
OVERLAPS = "overlapping passes"
MOVES = "slots a join moves, in 1/N"
WRITES = "unedited objects written to"
STORED = "objects a replica stores (%)"
STOP_GAP = "unserved after a stop (s)"
CRASH_GAP = "unserved after a crash, past the Lease (s)"
EDIT_RATE = "edits a second"

_UNEDITED_ONE_IN = 5


async def script(trial: ReplicasTrial) -> Figures:
    keys = numbered_keys("default", "old", trial.setup.objects)
    await trial.create_up_to_date(keys)
    trial.rng.shuffle(keys)
    cut = len(keys) // _UNEDITED_ONE_IN
    unedited, edited = keys[:cut], keys[cut:]
    before = await trial.cluster.read_all()

    async with trial.replica_processes():
        await trial.wait_shared([await trial.start(by="object")])
        began = time.monotonic()
        async with trial.kept_edited(edited):
            figures = await _scale_up(trial)
            figures[STOP_GAP] = await _stop(trial, trial.members[2:], trial.members[:2])
            figures[CRASH_GAP] = [await _crash(trial, trial.members[0], trial.members[1])]
        figures[EDIT_RATE] = [len(trial.edited) / (time.monotonic() - began)]
        await trial.finish_backlog(trial.members[1])
        after = await trial.cluster.read_all()
    return figures | {
        OVERLAPS: [count_overlaps(trial.members)],
        WRITES: [sum(before[key] != after[key] for key in unedited)],
    }


async def _scale_up(trial: ReplicasTrial) -> Figures:
    members, moves = trial.members, []
    rate_of_one = await _passes_a_second(trial)
    while len(members) < trial.setup.replicas:
        began = time.monotonic()
        await trial.start(by="object")
        await trial.wait_shared(members)
        moves.append(count_moves(members, since=began) / (SLOTS / len(members)))
    rate_of_all = await _passes_a_second(trial)
    return {
        RATE_OF_ONE: [rate_of_one],
        RATE_OF_ALL: [rate_of_all],
        SPEED_UP: [rate_of_all / rate_of_one],
        MOVES: moves,
        STORED: [100 * one.stored / trial.setup.objects for one in await trial.usages(members)],
    }


async def _passes_a_second(trial: ReplicasTrial) -> float:
    setup, members = trial.setup, trial.members
    trial.say(f"measuring {len(members)} replicas")
    # Until the first passes have ended, the workers are not all under way.
    await trial.wait("the first passes", lambda: sum(not one.pass_log.ends for one in members))
    since = time.monotonic()
    until = since + setup.window_seconds
    await asyncio.sleep(setup.window_seconds)
    await trial.usages(members)  # Each answer comes after all earlier reports.
    await trial.wait("the last passes", lambda: sum(one.count_running(until) for one in members))
    return sum(one.count_passes(since, until) for one in members) / setup.window_seconds


async def _stop(
    trial: ReplicasTrial, leaving: list[Replica], staying: list[Replica]
) -> list[float]:
    began, slots = time.monotonic(), {one: set(one.slots) for one in leaving}
    for one in leaving:
        one.process.stop()
    await trial.wait("stopping", lambda: sum(not one.process.has_ended for one in leaving))
    await trial.wait_shared(staying)
    return [
        served_again_at(slots[one], staying, since=began) - one.last_pass_ended_at
        for one in leaving
    ]


async def _crash(trial: ReplicasTrial, victim: Replica, survivor: Replica) -> float:
    killed_at = await trial.kill_after_a_renewal(victim)
    await trial.wait_shared([survivor])
    served_at = served_again_at(victim.slots, [survivor], since=killed_at)
    return served_at - killed_at - trial.setup.lease_duration


_setup = functools.partial(Setup, probes=0, replicas=4)
_real_setup = functools.partial(_setup, workers=16, pass_seconds=1, edits_a_second=80)

SCENARIO = Scenario(
    name="scale-out",
    sizes={
        "tiny": _setup(
            objects=60,
            workers=2,
            pass_seconds=0.2,
            edits_a_second=20,
            lease_duration=5,
            window_seconds=1,
        ),
        "quick": _real_setup(objects=1000, window_seconds=3, lease_duration=5),
        "full": _real_setup(objects=5000, window_seconds=30, lease_duration=15),
    },
    trial_class=ReplicasTrial,
    script=script,
    targets=(
        Target(figure=SPEED_UP, factor=1, at_least=True, ideal=lambda _: 3.6),
        Ceiling(figure=OVERLAPS, most=0),
        Ceiling(figure=MOVES, most=1.1),
        Ceiling(figure=WRITES, most=0),
        Ceiling(figure=STORED, most=30),
        Ceiling(figure=STOP_GAP, most=1),
        Ceiling(figure=CRASH_GAP, most=2),
    ),
    contenders=(RECONCILEKIT,),
    overlaps=True,
)
