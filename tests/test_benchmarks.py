"""The benchmarks measure what they claim to. Nothing here depends on how fast they run."""

import asyncio
import json
import math
import random
from pathlib import Path

import attrs
import pytest
from click.testing import CliRunner

from benchmarks import chart
from benchmarks.__main__ import main
from benchmarks.ipc.call_log import CallLog
from benchmarks.ipc.pass_log import PassLog
from benchmarks.ipc.replica_log import Replica, count_moves, count_overlaps, served_again_at
from benchmarks.kinds.services import Services
from benchmarks.kinds.site_children import children_of, status_of
from benchmarks.kinds.sites import Sites
from benchmarks.kinds.widgets import Widgets
from benchmarks.operators.fifo import FifoQueue
from benchmarks.parameters import FIFO, KOPF, RECONCILEKIT, RELEASED, Setup, TrialFailed
from benchmarks.report.table import render
from benchmarks.report.verdicts import judge, judge_all
from benchmarks.runner import Runner, stages
from benchmarks.scenario import LATENCY, Ceiling, Figures, Result, Scenario, Target
from benchmarks.scenarios import (
    SCENARIOS,
    admission,
    cost,
    dispatch,
    fleet,
    scale_out,
    split,
    usual,
)
from benchmarks.scenarios.shares import BacklogCheck
from benchmarks.trials.cluster import Cluster
from benchmarks.trials.services import ServiceTrial
from benchmarks.trials.sites import check_children
from benchmarks.trials.turns import turn_on
from benchmarks.trials.widgets import WidgetTrial
from reconcilekit import Cause, Key, Lane, Requeue

SETUP = Setup(objects=1, workers=1, pass_seconds=0.01, probes=1)
KEY = Key("default", "neglected")
USUAL = ("usual", "usual-large")
# Only passes that sleep are sure to fill every worker.
SLEEPING = ("noisy", "polling", "restart", "shares")


@pytest.fixture
def trial() -> WidgetTrial:
    cluster = Cluster(None, Widgets("unused", SETUP))
    return WidgetTrial(FIFO, SETUP, cluster, Path(), random.Random(0), print, turn=None, plane=None)


def note_pass(pass_log: PassLog, key: Key, start: float, end: float | None = None) -> None:
    fields = {"namespace": key.namespace, "name": key.name, "lane": "change"}
    pass_log.record(start, event="start", **fields)
    if end is not None:
        pass_log.record(end, event="end", **fields)


def note_call(log: CallLog, balancer: str, start: float, due: list[str], port: int = 80) -> None:
    log.record(start, event="start", balancer=balancer, due=due)
    log.record(start + 5, event="end", balancer=balancer, rules={name: [port] for name in due})


@pytest.mark.timeout(400)
def test_every_scenario_without_children_runs_for_every_contender(tmp_path: Path) -> None:
    names = [name for name in SCENARIOS if name not in USUAL]
    run = CliRunner().invoke(main, [*names, "--size=tiny", "--jobs=6", f"--output={tmp_path}"])

    assert run.exit_code == 0, run.output
    [path] = tmp_path.glob("*.json")
    record = json.loads(path.read_text())
    assert record["jobs"] == 6
    assert [(each["scenario"], each["contender"]) for each in record["trials"]] == [
        (scenario.name, contender)
        for name in names
        for scenario in SCENARIOS[name]
        for contender in scenario.contenders
    ]
    for each in record["trials"]:
        assert len(each["figures"].get(LATENCY, [])) == each["setup"]["probes"]
        if each["contender"] != RECONCILEKIT and each["scenario"] in SLEEPING:
            assert each["most_passes_at_once"] == each["setup"]["workers"]
    assert {target["outcome"] for target in record["targets"]} <= {"met", "missed"}

    ours, kopf = (
        {
            each["scenario"]: each["figures"]
            for each in record["trials"]
            if each["contender"] == name
        }
        for name in (RECONCILEKIT, KOPF)
    )
    assert list(kopf) == ["admission", "cost", "noisy", "polling", "restart"]
    assert ours["cost"][cost.STAMP_PASSES] == [1]
    assert kopf["cost"][cost.STAMP_PASSES][0] > 1
    for measured in (ours["cost"], kopf["cost"]):
        assert measured[cost.STAMP_CPU][0] >= measured[cost.STAMP_LEAD][0] > 0
        assert measured[cost.UPDATE_CPU][0] > 0
    for measured in (ours["admission"], kopf["admission"]):
        assert min(measured[admission.REVIEW_CPU] + measured[admission.REVIEW_P99]) > 0

    redrawn = tmp_path / "redrawn.svg"
    assert CliRunner().invoke(chart.main, [str(path), f"--output={redrawn}"]).exit_code == 0
    assert redrawn.read_text() == path.with_suffix(".svg").read_text()

    assert ours["scale-out"][scale_out.OVERLAPS] == ours["scale-out"][scale_out.WRITES] == [0]
    assert min(ours["scale-out"][scale_out.MOVES]) > 0.99
    stored = {kind: ours["split"][f"{split.STORED}, {kind}"] for kind in split.KINDS}
    assert (stored[split.SCOPED], stored[split.WHOLE]) == ([50], [100])
    assert len(stored[split.SHARD]) == 2

    assert (ours["fleet"][fleet.CACHED], ours["fleet"][fleet.DISTINCT]) == ([40], [25])
    assert min(ours["fleet"][fleet.EDIT_BYTES]) > 0
    assert ours["fleet"][fleet.rise("series")][0] <= 5
    assert ours["fleet-million"][f"large: {fleet.CACHED}"] == [100]


@pytest.mark.timeout(400)
def test_the_usual_operator_runs_for_every_contender(tmp_path: Path) -> None:
    run = CliRunner().invoke(main, [*USUAL, "--size=tiny", "--jobs=6", f"--output={tmp_path}"])

    assert run.exit_code == 0, run.output
    [path] = tmp_path.glob("*.json")
    record = json.loads(path.read_text())
    assert {target["outcome"] for target in record["targets"]} <= {"met", "missed"}
    figures = {(each["scenario"], each["contender"]): each["figures"] for each in record["trials"]}

    def writes(scenario, contender, phases=usual.PHASES):
        measured = figures[scenario, contender]
        return [measured[usual.figure(phase, usual.WRITES)][0] for phase in phases]

    # The release sends every apply, and kopf's operator only those that change something.
    first_run, *idle = writes("usual", RELEASED)
    assert first_run >= 3
    assert idle == [3, 3]
    assert writes("usual-large", RELEASED, [usual.RESTART]) == [3]
    assert writes("usual", KOPF) == [3, 0, 0]
    assert writes("usual", RECONCILEKIT) == [3, 0, 0]

    drawn = path.with_suffix(".svg").read_text()
    assert all(text in drawn for text in (">released<", "Restart over 5:", "Restart over 10:"))
    assert "How long a new object waits" not in drawn


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ('"cpu": "500m"', '"cpu": "5"', "deployments/neglected is missing or wrong"),
        ('"controller": true', '"controller": false', "configmaps/neglected is missing or wrong"),
        ('[{"port": 80}]', "[]", "services/neglected is missing or wrong"),
        ('"observedGeneration": 1', '"observedGeneration": 0', "has a wrong status"),
        ('"status": "True"', '"status": "False"', "has a wrong status"),
    ],
)
def test_the_work_check_wants_every_child_and_status(right, wrong, complaint):
    site = Sites("unused", SETUP).manifest(KEY)
    site["metadata"] |= {"uid": "1", "generation": 1}
    site["status"] = status_of(site, since="2026-01-01T00:00:00Z")
    children = {plural: [child] for plural, child in children_of(site).items()}
    stored = json.dumps([[site], children]).replace('"0.5"', '"500m"').replace("1024Mi", "1Gi")
    check_children(*json.loads(stored))

    with pytest.raises(TrialFailed, match=complaint):
        check_children(*json.loads(stored.replace(right, wrong)))
    with pytest.raises(TrialFailed, match="no Site wants"):
        check_children([], children)


def test_what_counts_requests_never_shares_a_control_plane() -> None:
    chosen = [SCENARIOS[name][0] for name in ("cost", "noisy", *USUAL)]
    names = [[each.name for each in stage] for stage in stages(chosen, jobs=6)]
    assert names == [["cost", "noisy"], ["usual"], ["usual-large"]]


def test_only_the_chosen_contender_runs(tmp_path: Path) -> None:
    arguments = ["dispatch", "--size=tiny", f"--output={tmp_path}"]
    refused = CliRunner().invoke(main, [*arguments, "--contender=kopf"])
    assert (refused.exit_code, "has that contender" in refused.output) == (2, True)
    assert CliRunner().invoke(main, [*arguments, "--contender=reconcilekit"]).exit_code == 0


def member_with(*passes: tuple[float, float | None], killed_at: float = math.inf) -> Replica:
    member = Replica("unused", killed_at=killed_at)
    for start, end in passes:
        note_pass(member.pass_log, KEY, start, end)
    return member


@pytest.mark.parametrize(("killed_at", "overlaps"), [(3.5, 0), (4.5, 1), (math.inf, 2)])
def test_an_unended_pass_overlaps_others_until_its_process_is_killed(killed_at, overlaps):
    members = [member_with((0, 1), (3, None), killed_at=killed_at)]
    members.append(member_with((1, 2), (4, 5), (6, 7)))
    assert count_overlaps(members) == overlaps


def test_a_pass_that_crosses_an_edge_counts_in_part() -> None:
    assert member_with((0, 2), (9, 11), (12, 14), (19, 23)).count_passes(10, 20) == 1.75


def test_slots_are_served_again_when_the_last_is_first_taken_up() -> None:
    one, two = Replica("one"), Replica("two")
    for member, at, slots in [(one, 1, [1, 2]), (one, 6, [1]), (two, 7, [2]), (two, 9, [1, 3])]:
        member.record(0, event="opened", at=at, slots=slots)
    assert served_again_at({1, 2}, [one, two], since=5) == 7
    assert count_moves([one, two], since=5) == 4


@pytest.mark.parametrize(("samples", "outcome"), [([0], "met"), ([1], "missed")])
def test_a_ceiling_of_zero_allows_none(samples: list[float], outcome: str) -> None:
    results = [Result("noisy", RECONCILEKIT, SETUP, figures={"calls": samples})]
    assert judge(SCENARIOS["noisy"][0], Ceiling(figure="calls", most=0), results).outcome == outcome


async def test_undone_work_and_a_time_out_give_no_figures() -> None:
    async def without_an_operator(trial: WidgetTrial) -> Figures:
        await trial.create([KEY])
        if trial.contender == FIFO:
            await trial.wait_done("waiting in vain", [KEY])
        return {LATENCY: [0.0]}

    target = Target(figure=LATENCY, factor=1)
    scenario = Scenario(
        name="idle",
        sizes={"tiny": SETUP},
        trial_class=WidgetTrial,
        script=without_an_operator,
        targets=[target],
    )
    results = []
    await Runner(size="tiny", jobs=2, seed=0, timeout=6, on_result=results.append).run([scenario])

    verdict = judge(scenario, target, results)
    assert verdict.outcome == "not measured"
    table = render(results, [verdict])
    assert "idle/reconcilekit failed: 1 of 1 objects lack a pass" in table
    assert "idle/fifo timed out: after 6 s, at 'waiting in vain: 1 left'" in table


def test_the_work_check_wants_a_status_and_the_worker_cap(trial: WidgetTrial) -> None:
    trial.cluster.created_at[KEY] = 0
    note_pass(trial.pass_log, KEY, 1, 1)
    with pytest.raises(TrialFailed, match="do not say done"):
        trial.check_work()

    trial.cluster.done_at[KEY] = 2
    trial.check_work()

    for name in "ab":
        note_pass(trial.pass_log, Key("default", name), 3)
    with pytest.raises(TrialFailed, match="2 passes ran on 1 workers"):
        trial.check_work()


async def test_a_probe_needs_a_backlog(trial: WidgetTrial) -> None:
    with pytest.raises(TrialFailed, match="backlog was down to 0"):
        await trial.send_probes("default", lambda _: 0)


def test_worker_time_is_cut_at_the_edges_of_the_window() -> None:
    pass_log = PassLog()
    for start, end in [(0, 5), (8, 12), (13, 14), (18, None)]:
        note_pass(pass_log, KEY, start, end)
    assert pass_log.worker_seconds([KEY], 10, 20) == 2 + 1 + 2


def test_a_share_needs_a_backlog_but_not_at_every_look() -> None:
    pass_log = PassLog()
    check = BacklogCheck(pass_log, [[KEY]])
    for second in range(10):
        note_pass(pass_log, KEY, second, second + 0.5)
        check.look(second + 0.5)
        check.look(second + 0.9)

    note_pass(pass_log, KEY, 10)
    for second in (11, 12, 13):
        check.look(second)
    with pytest.raises(TrialFailed, match="default had nothing waiting"):
        check.look(14)


@pytest.mark.parametrize(("done_at", "calls"), [(14.9, 2), (15.1, 2), (20.1, 3)])
def test_a_wait_counts_the_call_under_way_and_all_until_done(done_at: float, calls: int) -> None:
    log = CallLog()
    for start in range(0, 25, 5):
        note_call(log, "ours", start, ["probe"] if start == 10 else ["old"])
        note_call(log, "other", start, ["stranger"])
    assert log.count_waited("ours", "probe", created_at=7, done_at=done_at) == calls


def test_the_work_check_wants_the_last_edit_in_the_cloud() -> None:
    setup, key = attrs.evolve(SETUP, balancers=1), Key("default", "old-0")
    cluster = Cluster(None, Services("unused", setup))
    trial = ServiceTrial(
        RECONCILEKIT, setup, cluster, Path(), random.Random(0), print, turn=None, plane=None
    )
    cluster.created_at[key], cluster.done_at[key], trial.edited_ports[key] = 0, 1, 81
    note_call(trial.calls, "balancer-0", 0, [key.name], port=80)
    with pytest.raises(TrialFailed, match="lack their rule"):
        trial.check_work()

    note_call(trial.calls, "balancer-0", 5, [key.name], port=81)
    trial.check_work()


@pytest.mark.parametrize(
    ("samples", "outcome"), [([1, 2, 2], "met"), ([1, 1, 3], "missed"), ([], "not measured")]
)
def test_a_ceiling_bounds_the_worst_sample(samples: list[float], outcome: str) -> None:
    results = [Result("noisy", RECONCILEKIT, SETUP, figures={"calls": samples})]
    assert judge(SCENARIOS["noisy"][0], Ceiling(figure="calls", most=2), results).outcome == outcome


def test_fifo_has_one_line_and_requeues_to_the_back() -> None:
    queue = FifoQueue(workers=1)
    keys = [Key("a", "1"), Key("a", "2"), Key("b", "3")]
    for key, lane in zip(keys, reversed(Lane), strict=True):
        queue.add(key, Cause.EXTERNAL, lane, key.namespace, 0.0)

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
        ({"against": KOPF}, "missed"),
        ({"ideal": lambda setup: setup.ideal_latency}, "missed"),
    ],
)
def test_targets_compare_medians(change: dict[str, object], outcome: str) -> None:
    samples = {RECONCILEKIT: [1.0, 2.0, 90.0], FIFO: [4.0], KOPF: [3.0]}
    results = [Result("noisy", name, SETUP, figures={LATENCY: samples[name]}) for name in samples]
    target = attrs.evolve(Target(figure=LATENCY, factor=0.6), **change)
    assert judge(SCENARIOS["noisy"][0], target, results).outcome == outcome


def test_the_dispatch_benchmark_keeps_its_backlog() -> None:
    scheduler = dispatch.backlogged(attrs.evolve(SETUP, objects=500), 50)
    dispatch.cycles_a_second(scheduler, 500)
    assert (scheduler.depth(), len(scheduler._queue.key_queue.groups)) == (500, 50)


def test_what_measures_cpu_has_a_stage_to_itself() -> None:
    chosen = [SCENARIOS[name][0] for name in ("cost", "dispatch", "noisy", "restart", "split")]
    names = [[each.name for each in stage] for stage in stages(chosen, jobs=1)]
    assert names == [["noisy", "restart"], ["cost"], ["split"]]


async def test_turns_alternate_and_never_meet() -> None:
    machine, steps = asyncio.Semaphore(1), []

    async def take_rounds(name: str) -> None:
        async with turn_on(machine, timeout=60) as turn:
            for _ in range(2):
                steps.append(name)
                await asyncio.sleep(0)
                steps.append(name)
                await turn.let_others_go()

    await asyncio.gather(take_rounds("a"), take_rounds("b"))
    assert "".join(steps) == "aabbaabb"


async def test_a_deadline_stands_still_while_the_trial_waits_in_line() -> None:
    machine, ran = asyncio.Semaphore(1), []

    async def hang(timeout: float) -> None:
        async with turn_on(machine, timeout=timeout):
            ran.append(timeout)
            await asyncio.Event().wait()

    outcomes = await asyncio.gather(hang(0.2), hang(0.1), return_exceptions=True)
    assert ran == [0.2, 0.1]
    assert [type(each) for each in outcomes] == [TimeoutError, TimeoutError]


def test_a_run_that_breaks_off_keeps_the_trials_that_ended(tmp_path, monkeypatch) -> None:
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path / "missing"))
    run = CliRunner().invoke(main, ["dispatch", "noisy", "--size=tiny", f"--output={tmp_path}"])

    assert run.exit_code == 1
    assert dispatch.COST_RATIO in run.output
    [path] = tmp_path.iterdir()
    assert [each["scenario"] for each in json.loads(path.read_text())["trials"]] == ["dispatch"]


def test_a_target_is_not_measured_until_its_peer_has_ended() -> None:
    results = [Result("cost", RECONCILEKIT, SETUP, figures={cost.START: [1]})]
    verdicts = judge_all([cost.SCENARIO, split.SCENARIO], results)
    assert {(each.scenario, each.outcome) for each in verdicts} == {("cost", "not measured")}


def save_run(path: Path, *results: Result) -> str:
    path.write_text(json.dumps({"trials": [attrs.asdict(each) for each in results]}))
    return str(path)


def test_the_chart_shows_medians_time_outs_and_the_later_run(tmp_path: Path) -> None:
    first = save_run(
        tmp_path / "first.json",
        Result("noisy", RECONCILEKIT, SETUP, figures={LATENCY: [0.5, 0.75, 90]}),
        Result("noisy", FIFO, SETUP, figures={LATENCY: [11]}),
        Result("noisy", KOPF, SETUP, outcome="timed out"),
    )
    again = save_run(tmp_path / "again.json", Result("noisy", FIFO, SETUP, figures={LATENCY: [72]}))
    assert CliRunner().invoke(chart.main, [first, again]).exit_code == 0
    drawn = (tmp_path / "again.svg").read_text()
    assert all(f">{label}<" in drawn for label in ("0.75 s", "72 s", "timed out"))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("", "Give JSON"), ("[]", "Give JSON"), ("{}", "Give JSON"), ('{"trials": []}', "Nothing")],
)
def test_the_chart_refuses_what_is_no_run(tmp_path: Path, text: str, complaint: str) -> None:
    (path := tmp_path / "run.json").write_text(text)
    run = CliRunner().invoke(chart.main, [str(path)])
    assert (run.exit_code, complaint in run.output) == (1, True)
