"""The App benchmark measures what it claims to. Nothing here depends on how fast it runs."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from benchmarks.apps.__main__ import SET_UP, main
from benchmarks.apps.replicas import REPLICAS, Replicas
from benchmarks.apps.results import AT_REST, CHANGE, RESTART, Probe, Record, latency_rows, p99
from benchmarks.apps.sizes import SIZES
from benchmarks.apps.tenants import BUSY, QUIET, Apps, Tenants
from benchmarks.parameters import RECONCILEKIT, TrialFailed
from benchmarks.trials.cluster import watched_cluster
from benchmarks.trials.replicas import SLOTS
from examples.app_controller.resources import App
from reconcilekit import Key
from reconcilekit.coordination.formats import slot_of

TINY = SIZES["tiny"]


def test_every_contender_is_probed_in_every_phase(tmp_path: Path) -> None:
    run = CliRunner().invoke(main, ["--size=tiny", f"--output={tmp_path}"])

    assert run.exit_code == 0, run.output
    [path] = tmp_path.iterdir()
    turns = json.loads(path.read_text())["turns"]
    assert list(turns) == [SET_UP, *REPLICAS]
    assert turns[SET_UP]["idle_writes"] == 0
    for contender, replicas in REPLICAS.items():
        turn = turns[contender]
        assert len(turn["peak_megabytes"]) >= replicas
        assert min(turn["peak_megabytes"]) > 10
        for phase, least in {
            AT_REST: 0,
            RESTART: TINY.apps / 10,
            CHANGE: TINY.changed / 10,
        }.items():
            probes = turn["probes"][phase]
            assert len(probes) == TINY.probes
            assert all(probe["backlog"] >= least and probe["seconds"] > 0 for probe in probes)


async def test_the_work_check_wants_the_content_and_the_status(control_plane) -> None:
    await control_plane.install(App)
    key, path = Key(QUIET, "app-0"), f"/api/v1/namespaces/{QUIET}/configmaps"
    async with watched_cluster(control_plane, Apps("unused", None)) as cluster:
        tenants = Tenants(cluster, TINY)

        async def complaint(*keys: Key) -> str:
            with pytest.raises(TrialFailed) as failure:
                await tenants.check(keys, namespace=QUIET)
            return str(failure.value)

        await cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": QUIET}})
        assert "1 ConfigMaps" in await complaint(key)

        data = tenants._data_of(key) | {"release": "r9"}
        await cluster.request("POST", path, {"metadata": {"name": key.name}, "data": data})
        assert "1 ConfigMaps" in await complaint(key)
        assert "1 ConfigMaps" in await complaint()

        await cluster.request("PATCH", f"{path}/{key.name}", {"data": {"release": "r0"}})
        assert "1 Apps do not say Deployed" in await complaint(key)


def test_the_backlog_is_that_of_the_quiet_tenants_replica() -> None:
    due = {Key(BUSY, "begun"), Key(BUSY, "waiting"), Key("elsewhere", "waiting")}
    replicas = Replicas([set(), set()])
    replicas.record(0, 0, event="start", key=[BUSY, "begun"])
    assert replicas.count_waiting(due, beside=QUIET) == 2

    replicas.record(1, 0, event="opened", slots=[slot_of(QUIET, SLOTS)])
    assert replicas.count_waiting(due, beside=QUIET) == 1


@pytest.mark.parametrize(("count", "rank"), [(1, 1), (99, 99), (100, 99), (101, 100), (200, 198)])
def test_p99_is_by_nearest_rank(count: int, rank: int) -> None:
    assert p99(range(count, 0, -1)) == rank


@pytest.mark.parametrize(
    ("samples", "verdict"),
    [([1] * 98 + [2, 9], "met"), ([1] * 98 + [2.1, 9], "missed"), ([1.1] * 100, "missed")],
)
def test_a_phase_must_meet_both_targets(samples: list[float], verdict: str) -> None:
    record = Record({RESTART: [Probe(backlog=1, load=0, seconds=one) for one in samples]})
    _, row = latency_rows({RECONCILEKIT: record})
    assert row[-1] == verdict
