"""Holds results against their targets."""

import statistics
from collections.abc import Sequence
from typing import Literal

import attrs

from benchmarks.parameters import RECONCILEKIT
from benchmarks.scenario import Ceiling, Result, Scenario, Target


@attrs.frozen
class Verdict:
    """Whether a figure met its target."""

    scenario: str
    figure: str
    target: str
    ratio: float | None
    outcome: Literal["met", "missed", "not measured"]


def median(result: Result | None, figure: str) -> float | None:
    samples = result.figures.get(figure) if result else None
    return statistics.median(samples) if samples else None


def results_by_contender(results: Sequence[Result], scenario: str) -> dict[str, Result]:
    return {result.contender: result for result in results if result.scenario == scenario}


def _judge_worst(result: Result, ceiling: Ceiling) -> Verdict:
    wording, samples = f"worst <= {ceiling.most:g}", result.figures.get(ceiling.figure)
    if not samples:
        return Verdict(result.scenario, ceiling.figure, wording, None, "not measured")
    is_met = max(samples) <= ceiling.most
    return Verdict(result.scenario, ceiling.figure, wording, None, "met" if is_met else "missed")


def judge(scenario: Scenario, target: Target | Ceiling, results: Sequence[Result]) -> Verdict:
    contenders = results_by_contender(results, scenario.name)
    if isinstance(target, Ceiling):
        return _judge_worst(contenders[RECONCILEKIT], target)
    ours = median(contenders[RECONCILEKIT], target.figure)
    if target.ideal:
        baseline: float | None = target.ideal(contenders[RECONCILEKIT].setup)
        baseline_name = f"{baseline:,g}"
    else:
        baseline = median(contenders.get(target.against), target.figure)
        baseline_name = target.against
    times = "" if target.factor == 1 else f"{target.factor:.3g} x "
    wording = f"{'>=' if target.at_least else '<='} {times}{baseline_name}"
    if ours is None or not baseline:
        return Verdict(scenario.name, target.figure, wording, None, "not measured")
    ratio = ours / baseline
    is_met = ratio >= target.factor if target.at_least else ratio <= target.factor
    return Verdict(scenario.name, target.figure, wording, ratio, "met" if is_met else "missed")


def judge_all(scenarios: Sequence[Scenario], results: Sequence[Result]) -> list[Verdict]:
    """Leaves out the scenarios in which reconcilekit's trial has not ended."""
    ended = {result.scenario for result in results if result.contender == RECONCILEKIT}
    judged = [each for each in scenarios if each.name in ended]
    return [judge(each, target, results) for each in judged for target in each.targets]
