"""Real operator processes, on the real API server, never work against each other."""

import anyio

from tests.support.processes import ALONE, ELECTED
from tests.support.waiting import eventually


async def test_scaling_up_a_rolling_restart_and_scaling_down(fleet):
    async with fleet.steady_edits():
        live = [fleet.start("old-0")]
        joining = [fleet.prepare("old-1"), fleet.prepare("old-2")]
        replacements = [fleet.prepare(f"new-{number}") for number in range(3)]
        await fleet.wait_shared(*live)

        for process in joining:
            process.order("start")
        live += joining
        await fleet.wait_shared(*live)

        # As a Deployment does it: the old pod is stopped once the new one is ready, not settled.
        for new in replacements:
            new.order("start")
            await new.wait_running()
            await live.pop(0).stop()
        await fleet.wait_shared(*replacements)

        survivor, *leaving = replacements
        async with anyio.create_task_group() as stops:
            for process in leaving:
                stops.start_soon(process.stop)
    await fleet.wait_shared(survivor, since=0)
    await fleet.check()
    assert await fleet.holders() == ["new-0"]


async def test_the_planner_is_killed_in_the_middle_of_a_handover(fleet):
    async with fleet.steady_edits():
        planner, others = fleet.start("a"), [fleet.prepare("b"), fleet.prepare("c")]
        await fleet.wait_shared(planner)
        planner.order("hold")
        await eventually(lambda: planner.open_keys() == fleet.keys)
        for process in others:
            process.order("start")

        async def is_stuck_handing_over():
            table = await fleet.table()
            held = fleet.keys_of("a", table, table.holders) & planner.open_keys()
            is_owed = all(held & fleet.keys_of(name, table, table.wanted) for name in "bc")
            return is_owed and planner.has_logged("giving up")

        await eventually(is_stuck_handing_over, every=0.05)
        assert (await fleet.holders())[0] == "a"
        planner.kill()
        await fleet.wait_shared(*others)

        # And one that does not plan.
        youngest = (await fleet.holders())[-1]
        survivor, victim = sorted(others, key=lambda one: one.identity == youngest)
        victim.kill()
    await fleet.wait_shared(survivor, since=0)
    await fleet.check()


async def test_a_frozen_replica_writes_nothing_on_waking_and_joins_again(fleet):
    async with fleet.steady_edits():
        sleeper, other = fleet.start("a"), fleet.start("b")
        await fleet.wait_shared(sleeper, other)
        await sleeper.freeze()
        await fleet.wait_shared(other)
        sleeper.wake()
        await fleet.wait_shared(sleeper, other)
    await fleet.check()
    assert sleeper.has_logged("lost the Lease")


async def test_a_replica_that_is_cut_off_ends_its_passes_in_time_and_joins_again(fleet, proxy):
    async with fleet.steady_edits():
        cut_off, other = fleet.start("a", kubeconfig=proxy.kubeconfig), fleet.start("b")
        await fleet.wait_shared(cut_off, other)
        # Nothing but the loss of its Lease can end these.
        cut_off.order("hold")
        await eventually(lambda: len(cut_off.open_keys()) > 1)
        proxy.refuse()
        await fleet.wait_shared(other)
        cut_off.order("release")
        proxy.heal()
        await fleet.wait_shared(cut_off, other)
    await fleet.check()


async def test_a_restart_inside_the_lease_duration_gets_its_share_without_an_edit(fleet):
    first, other, second = fleet.start("a"), fleet.start("b"), fleet.prepare("a")
    await fleet.wait_shared(first, other, since=0)
    await fleet.wait_reconciled()
    first.kill()
    second.order("start")

    async def has_met_its_own_lease():
        return (await fleet.holders()).count("a") == 2

    await eventually(has_met_its_own_lease)
    await fleet.wait_shared(second, other, since=0)
    await fleet.check()
    assert len(second.keys_since(0)) >= len(fleet.keys) / 2


async def test_a_standby_takes_over_from_a_leader_that_is_killed(fleet):
    async with fleet.steady_edits():
        candidates = [fleet.start(name, ELECTED) for name in "ab"]
        for process in candidates:
            await process.wait_running()
        [leader] = await eventually(lambda: [one for one in candidates if one.open_keys()])
        [standby] = [one for one in candidates if one is not leader]
        leader.order("hold")
        await eventually(lambda: leader.open_keys() == fleet.keys)
        leader.kill()
    await fleet.check()
    assert standby.keys_since(0) == fleet.keys


async def test_the_journals_expose_two_processes_that_do_not_coordinate(fleet):
    async with fleet.steady_edits():
        for process in [fleet.start(name, ALONE) for name in "ab"]:
            await process.wait_running()
        await eventually(lambda: any(line.startswith("overlap") for line in fleet.violations()))
