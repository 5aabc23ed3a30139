"""The benchmarks measure what they claim to. Nothing here depends on how fast they run."""

import json
import random
from pathlib import Path

import attrs
import pytest
from click.testing import CliRunner

from benchmarks.__main__ import main
from benchmarks.cluster import Cluster
from benchmarks.fifo import FifoQueue
from benchmarks.runner import Result, run_trials
from benchmarks.scenario import (
    CONTENDERS,
    FIFO,
    LATENCY,
    RECONCILEKIT,
    Figures,
    Scenario,
    Setup,
    Target,
    TrialFailed,
)
from benchmarks.scenarios import SCENARIOS
from benchmarks.table import render
from benchmarks.trial import Trial
from benchmarks.verdicts import judge
from reconcilekit import Key, Lane, Requeue

SETUP = Setup(objects=1, workers=1, pass_seconds=0.01, probes=1)
KEY = Key("default", "neglected")


@pytest.fixture
def trial() -> Trial:
    return Trial(FIFO, SETUP, Cluster(None, "unused"), Path(), random.Random(0), print)


def test_every_scenario_runs_for_every_contender(tmp_path: Path) -> None:
    run = CliRunner().invoke(main, ["--size=tiny", "--jobs=6", f"--output={tmp_path}"])

    assert run.exit_code == 0, run.output
    [path] = tmp_path.iterdir()
    record = json.loads(path.read_text())
    assert record["jobs"] == 6
    assert [(each["scenario"], each["contender"]) for each in record["trials"]] == [
        (name, contender) for name in SCENARIOS for contender in SCENARIOS[name].contenders
    ]
    for each in record["trials"]:
        assert len(each["figures"][LATENCY]) == each["setup"]["probes"]
        if each["contender"] == FIFO:
            assert each["most_passes_at_once"] == each["setup"]["workers"]
    assert {target["outcome"] for target in record["targets"]} <= {"met", "missed"}


async def test_undone_work_and_a_time_out_give_no_figures() -> None:
    async def without_an_operator(trial: Trial) -> Figures:
        await trial.create([KEY])
        if trial.contender == FIFO:
            await trial.wait_done("waiting in vain", [KEY])
        return {LATENCY: [0.0]}

    target = Target(figure=LATENCY, factor=1)
    scenario = Scenario(
        name="idle", sizes={"tiny": SETUP}, script=without_an_operator, targets=[target]
    )
    results = await run_trials([scenario], "tiny", jobs=2, seed=0, timeout=6)

    verdict = judge(scenario, target, results)
    assert verdict.outcome == "not measured"
    table = render(results, [verdict])
    assert "idle/reconcilekit failed: 1 of 1 objects lack a pass" in table
    assert "idle/fifo timed out: after 6 s, at 'waiting in vain: 1 left'" in table


def test_the_work_check_wants_a_status_and_the_worker_cap(trial: Trial) -> None:
    trial.cluster.created_at[KEY] = 0
    for event in ("start", "end"):
        trial.ledger.record(event, KEY, 1)
    with pytest.raises(TrialFailed, match="do not say done"):
        trial.check_work()

    trial.cluster.done_at[KEY] = 2
    trial.check_work()

    for name in "ab":
        trial.ledger.record("start", Key("default", name), 3)
    with pytest.raises(TrialFailed, match="2 passes ran on 1 workers"):
        trial.check_work()


async def test_a_probe_needs_a_backlog(trial: Trial) -> None:
    with pytest.raises(TrialFailed, match="backlog was down to 0"):
        await trial.send_probes("default", lambda: 0)


def test_fifo_has_one_line_and_requeues_to_the_back() -> None:
    queue = FifoQueue(workers=1)
    keys = [Key("a", "1"), Key("a", "2"), Key("b", "3")]
    for key, lane in zip(keys, reversed(Lane), strict=True):
        queue.add(key, lane=lane, group=key.namespace)

    order = []
    for _ in range(6):
        job = queue.take()
        order.append(job.key)
        queue.finish(job, Requeue())
    assert order == keys * 2


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        ({}, "met"),
        ({"factor": 0.4}, "missed"),
        ({"at_least": True}, "missed"),
        ({"ideal": lambda setup: setup.ideal_latency}, "missed"),
    ],
)
def test_targets_compare_medians(change: dict[str, object], outcome: str) -> None:
    samples = {RECONCILEKIT: [1.0, 2.0, 90.0], FIFO: [4.0]}
    results = [
        Result("noisy", name, SETUP, figures={LATENCY: samples[name]}) for name in CONTENDERS
    ]
    target = attrs.evolve(Target(figure=LATENCY, factor=0.6), **change)
    assert judge(SCENARIOS["noisy"], target, results).outcome == outcome
