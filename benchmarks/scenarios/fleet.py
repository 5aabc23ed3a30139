"""Replicas share a fleet by cluster, while members fail, join and leave."""

import asyncio
import functools
import time

from benchmarks.kinds.fleet_widgets import PROBE
from benchmarks.parameters import RECONCILEKIT, Setup
from benchmarks.scenario import Ceiling, Figures, Scenario
from benchmarks.trials.fleet import OWN_NAMES, FleetTrial
from benchmarks.trials.fleet_replicas import FleetReplicas
from benchmarks.trials.relay import Relay

CACHED, DISTINCT = "objects cached", "objects on the server"
BYTES = "bytes a replica receives, of one alone (%)"
EDIT_BYTES = "the same, for the edits only (%)"
AT_REST = "a change, all members live (x its work)"
TURNING = "a change, as others fail at work (x its work)"
DOWN = "a change, with others down (x its work)"
FROM_THE_START = "a change, with others down from the start (x its work)"
JOIN = "serving a new member (s)"
IDLE = "an idle member (MB)"
IDLE_SOCKETS = "an idle member's sockets"
MEMORY_RISE = "joins and leaves: rise in memory (%)"
COUNTS = ("tasks", "sockets", "series")

_SHARED_EDITS = 20
_NEW_MEMBERS = 5
_BAD_ONE_IN = 10
_WAVE = 10


def rise(count: str) -> str:
    return f"joins and leaves: rise in {count}"


def names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}-{number}" for number in range(count)]


async def script(trial: FleetTrial) -> Figures:
    setup = trial.setup
    members, newcomers = (
        names("member", setup.members),
        names("new", min(_NEW_MEMBERS, setup.edits)),
    )
    await trial.prepare([*members, *newcomers])
    async with trial.replicas(1) as alone:
        figures = await _come_and_go(trial, alone, members) | await _idle(trial, alone)

    await trial.grow_to(setup.objects)
    await trial.join(members)
    figures[CACHED] = [setup.members * trial.objects_of_a_member]
    figures[DISTINCT] = [len(trial.shared) + len(trial.own_keys(members))]
    async with trial.replicas(1) as alone:
        figures["serving all, one alone (s)"] = [await trial.wait_all_served(alone, members)]
        [(in_all, for_edits)] = await _received(trial, alone)
    figures["bytes one alone receives (MB)"] = [in_all / 1e6]

    bad = max(1, setup.members // _BAD_ONE_IN)
    refused, silenced, live = members[:bad], members[bad : 2 * bad], members[2 * bad :]
    async with Relay(trial.plane.url) as refusing, Relay(trial.plane.url) as silent:
        await trial.join(refused, server=refusing.url)
        await trial.join(silenced, server=silent.url)
        async with trial.replicas(setup.replicas) as replicas:
            figures["serving all (s)"] = [await trial.wait_all_served(replicas, members)]
            received = await _received(trial, replicas)
            figures[BYTES] = [100 * one / in_all for one, _ in received]
            figures[EDIT_BYTES] = [100 * one / for_edits for _, one in received]
            figures[AT_REST] = await trial.probe(live)
            figures |= await _fail_at_work(
                trial, replicas, refusing, silent, members[: 2 * bad], live
            )
            figures[JOIN] = [await _join(trial, replicas, name) for name in newcomers]
            await trial.leave(newcomers)

        refusing.refuse()
        silent.go_silent()
        async with trial.replicas(setup.replicas) as replicas:
            figures["serving the live, with others down (s)"] = [
                await trial.wait_all_served(replicas, live)
            ]
            figures[FROM_THE_START] = await trial.probe(live)
            await replicas.wait_down([*refused, *silenced])
    return figures


async def _received(trial: FleetTrial, replicas: FleetReplicas) -> list[tuple[int, int]]:
    """Each replica's bytes since it started, and those of some edits that every member sees."""
    before, edited = await replicas.progress(), trial.shared[:_SHARED_EDITS]
    await trial.edit(edited)
    passes = len(edited) * trial.setup.members
    after = await replicas.until(lambda reports: sum(one.shared_edits for one in reports) >= passes)
    return [
        (new.received_bytes, new.received_bytes - old.received_bytes)
        for old, new in zip(before, after, strict=True)
    ]


async def _fail_at_work(
    trial: FleetTrial,
    replicas: FleetReplicas,
    refusing: Relay,
    silent: Relay,
    failing: list[str],
    live: list[str],
) -> Figures:
    """The worst moment: they have just been given changes, and the writes for those hang."""
    work = [key for key in trial.own_keys(failing) if key.name != PROBE]
    refusing.hold_requests()
    silent.hold_requests()
    edit = await trial.edit(work)
    refusing.refuse()
    silent.go_silent()
    figures = {TURNING: await trial.probe(live)}
    await replicas.wait_down(failing)
    figures[DOWN] = await trial.probe(live)
    healed_at = time.monotonic()
    await refusing.heal()
    await silent.heal()
    return figures | {
        "their work, once back (s)": [await trial.wait_edited(work, edit) - healed_at]
    }


async def _join(trial: FleetTrial, replicas: FleetReplicas, member: str) -> float:
    began = time.monotonic()
    await trial.join([member])
    return await replicas.wait_served([member], trial.objects_of_a_member) - began


async def _come_and_go(trial: FleetTrial, alone: FleetReplicas, members: list[str]) -> Figures:
    """Each has a name never used before, and the Widgets of one of `members`."""
    joins, wave = trial.setup.joins, members[:_WAVE]

    async def levels_after(count: int) -> dict[str, float]:
        trial.say(f"{count} members join and leave")
        for _ in range(0, count, len(wave)):
            passing = {f"passing-{trial.rng.getrandbits(48):x}": member for member in wave}
            await asyncio.gather(*(trial.join([one], sees=[passing[one]]) for one in passing))
            await alone.wait_served(passing, len(OWN_NAMES))
            await trial.edit([key for key in trial.own_keys(wave) if key.name == OWN_NAMES[1]])
            await trial.leave(passing)
            await alone.wait_left(passing)
        return await alone.each[0].levels()

    before, after = await levels_after(joins // 5), await levels_after(joins)
    figures = {rise(count): [after[count] - before[count]] for count in COUNTS}
    return figures | {MEMORY_RISE: [100 * (after["memory"] / before["memory"] - 1)]}


async def _idle(trial: FleetTrial, alone: FleetReplicas) -> Figures:
    """Members with no objects. The first few use up what those before them have left free."""
    count = trial.setup.members
    first, further = names("first", min(count, 2 * _WAVE)), names("idle", count)

    async def levels_with(members: list[str]) -> dict[str, float]:
        trial.say(f"{len(members)} idle members join")
        await trial.join(members, sees=["empty"])
        await alone.wait_served(members, 0)
        # A member's next probe opens one more connection, which then stays.
        await asyncio.sleep(trial.setup.window_seconds)
        return await alone.each[0].levels()

    before, after = await levels_with(first), await levels_with(further)
    await trial.leave([*first, *further])
    return {
        IDLE: [(after["memory"] - before["memory"]) / count],
        IDLE_SOCKETS: [(after["sockets"] - before["sockets"]) / count],
    }


setup = functools.partial(
    Setup, workers=16, pass_seconds=1, probes=0, replicas=4, lease_duration=15
)
TINY = setup(
    objects=40, members=4, replicas=2, pass_seconds=0.1, edits=1, joins=5, lease_duration=5
)

SCENARIO = Scenario(
    name="fleet",
    sizes={
        "tiny": TINY,
        "quick": setup(objects=4000, members=40, edits=8, joins=100, window_seconds=11),
        "full": setup(objects=100_000, members=200, edits=16, joins=500, window_seconds=11),
    },
    trial_class=FleetTrial,
    script=script,
    targets=(
        Ceiling(figure=BYTES, most=30),
        *(Ceiling(figure=figure, most=1.15) for figure in (TURNING, DOWN, FROM_THE_START)),
        Ceiling(figure=JOIN, most=2),
        Ceiling(figure=IDLE, most=0.5),
        # The history that `why` shows is still filling, up to its 10,000 objects.
        Ceiling(figure=MEMORY_RISE, most=5),
        Ceiling(figure=rise("tasks"), most=0),
        Ceiling(figure=rise("sockets"), most=0),
        # The first reply with some HTTP status adds one.
        Ceiling(figure=rise("series"), most=5),
    ),
    contenders=(RECONCILEKIT,),
)
