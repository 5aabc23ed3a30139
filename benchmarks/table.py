"""Lays results out as a Markdown table, which reads well in a terminal too."""

from collections.abc import Sequence

from benchmarks.runner import Result
from benchmarks.scenario import CONTENDERS, FIFO, RECONCILEKIT
from benchmarks.verdicts import Verdict, median, results_by_contender

_HEADINGS = ("scenario", "figure", *CONTENDERS, "ratio to fifo", "target", "ratio", "verdict")


def render(results: Sequence[Result], verdicts: Sequence[Verdict]) -> str:
    rows = [_HEADINGS, *(_row(verdict, results) for verdict in verdicts)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    lines += ["", "Several samples are shown as: median (least to most)."]
    lines += [
        f"{result.scenario}/{result.contender} {result.outcome}: {result.reason}"
        for result in results
        if result.outcome != "ok"
    ]
    return "\n".join(lines)


def _row(verdict: Verdict, results: Sequence[Result]) -> tuple[str, ...]:
    contenders, figure = results_by_contender(results, verdict.scenario), verdict.figure
    ours, fifo = (median(contenders.get(name), figure) for name in (RECONCILEKIT, FIFO))
    return (
        verdict.scenario,
        figure,
        *(_summary(contenders.get(name), figure) for name in CONTENDERS),
        f"{ours / fifo:.3f}" if ours and fifo else "-",
        verdict.target,
        "-" if verdict.ratio is None else f"{verdict.ratio:.3f}",
        verdict.outcome,
    )


def _summary(result: Result | None, figure: str) -> str:
    if result is None:
        return "-"
    if result.outcome != "ok":
        return result.outcome
    samples = result.figures[figure]
    spread = f" ({min(samples):.2f} to {max(samples):.2f})" if len(samples) > 1 else ""
    return f"{median(result, figure):.2f}{spread}"
