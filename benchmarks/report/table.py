"""Lays results out as Markdown tables, which read well in a terminal too."""

import collections
from collections.abc import Sequence

from benchmarks.parameters import ALL_CONTENDERS, RECONCILEKIT
from benchmarks.report.verdicts import Verdict, median, results_by_contender
from benchmarks.scenario import Result

_NOTHING = "-"
_PEERS = ALL_CONTENDERS[1:]
_HEADINGS = (*ALL_CONTENDERS, *(f"ratio to {peer}" for peer in _PEERS), "target", "verdict")


def lay_out(rows: Sequence[tuple[str, ...]]) -> str:
    """The first row holds the headings."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], tuple("-" * width for width in widths), *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)


def number(value: float) -> str:
    """Three significant digits, but never an exponent for a large value."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def render(results: Sequence[Result], verdicts: Sequence[Verdict]) -> str:
    scenarios = dict.fromkeys(result.scenario for result in results)
    lines = [_table(scenario, results, verdicts) + "\n" for scenario in scenarios]
    lines.append("Several samples are shown as: median (least to most).")
    if outcomes := collections.Counter(verdict.outcome for verdict in verdicts):
        lines.append(f"Targets: {', '.join(f'{n} {outcome}' for outcome, n in outcomes.items())}.")
    lines += [
        f"{result.scenario}/{result.contender} {result.outcome}: {result.reason}"
        for result in results
        if result.outcome != "ok"
    ]
    return "\n".join(lines)


def _table(scenario: str, results: Sequence[Result], verdicts: Sequence[Verdict]) -> str:
    contenders = results_by_contender(results, scenario)
    judged = {verdict.figure: verdict for verdict in verdicts if verdict.scenario == scenario}
    measured = [figure for result in contenders.values() for figure in result.figures]
    rows = [
        (figure, *_figure_cells(figure, contenders), *_verdict_cells(judged.get(figure)))
        for figure in dict.fromkeys([*measured, *judged]) or ["no figures"]
    ]
    columns = zip((scenario, *_HEADINGS), *rows, strict=True)
    used = [column for column in columns if set(column[1:]) != {_NOTHING}]
    return lay_out(list(zip(*used, strict=True)))


def _figure_cells(figure: str, contenders: dict[str, Result]) -> tuple[str, ...]:
    ours = median(contenders.get(RECONCILEKIT), figure)
    theirs = [median(contenders.get(peer), figure) for peer in _PEERS]
    return (
        *(_summary(contenders.get(name), figure) for name in ALL_CONTENDERS),
        *(number(ours / other) if ours and other else _NOTHING for other in theirs),
    )


def _verdict_cells(verdict: Verdict | None) -> tuple[str, ...]:
    if verdict is None:
        return _NOTHING, _NOTHING
    ratio = "" if verdict.ratio is None else f" ({verdict.ratio:.3f} x)"
    return verdict.target, verdict.outcome + ratio


def _summary(result: Result | None, figure: str) -> str:
    if result is None:
        return _NOTHING
    if result.outcome != "ok":
        return result.outcome
    samples, middle = result.figures[figure], median(result, figure)
    assert middle is not None
    least, most = min(samples), max(samples)
    return number(middle) + (f" ({number(least)} to {number(most)})" if least != most else "")
