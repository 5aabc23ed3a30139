"""Lays results out as a Markdown table, which reads well in a terminal too."""

from collections.abc import Sequence

from benchmarks.result import Result
from benchmarks.scenario import CONTENDERS, FIFO, KOPF, RECONCILEKIT
from benchmarks.verdicts import Verdict, median, results_by_contender

_HEADINGS = ("scenario", "figure", *CONTENDERS, "/ fifo", "/ kopf", "target", "ratio", "verdict")


def lay_out(rows: Sequence[tuple[str, ...]]) -> str:
    """The first row holds the headings."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], tuple("-" * width for width in widths), *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)


def render(results: Sequence[Result], verdicts: Sequence[Verdict]) -> str:
    judged = {(verdict.scenario, verdict.figure): verdict for verdict in verdicts}
    rows: list[tuple[str, ...]] = [_HEADINGS]
    measured = [(result.scenario, figure) for result in results for figure in result.figures]
    for scenario, figure in sorted(dict.fromkeys([*judged, *measured]), key=lambda row: row[0]):
        verdict = judged.get((scenario, figure))
        rows.append((*_figure_cells(scenario, figure, results), *_verdict_cells(verdict)))
    lines = [lay_out(rows), "", "Several samples are shown as: median (least to most)."]
    lines += [
        f"{result.scenario}/{result.contender} {result.outcome}: {result.reason}"
        for result in results
        if result.outcome != "ok"
    ]
    return "\n".join(lines)


def _figure_cells(scenario: str, figure: str, results: Sequence[Result]) -> tuple[str, ...]:
    contenders = results_by_contender(results, scenario)
    ours, *others = (median(contenders.get(name), figure) for name in (RECONCILEKIT, FIFO, KOPF))
    return (
        scenario,
        figure,
        *(_summary(contenders.get(name), figure) for name in CONTENDERS),
        *(f"{ours / other:.3f}" if ours and other else "-" for other in others),
    )


def _verdict_cells(verdict: Verdict | None) -> tuple[str, ...]:
    if verdict is None:
        return "-", "-", "-"
    return verdict.target, "-" if verdict.ratio is None else f"{verdict.ratio:.3f}", verdict.outcome


def _summary(result: Result | None, figure: str) -> str:
    if result is None:
        return "-"
    if result.outcome != "ok":
        return result.outcome
    samples = result.figures[figure]
    spread = f" ({min(samples):.2f} to {max(samples):.2f})" if len(samples) > 1 else ""
    return f"{median(result, figure):.2f}{spread}"
