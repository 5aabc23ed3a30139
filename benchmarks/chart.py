"""Draws the headline figures of saved runs: `python -m benchmarks.chart RUN.json...`."""

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import click
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.parameters import FIFO, KOPF, RECONCILEKIT, RELEASED
from benchmarks.report.table import number
from benchmarks.scenario import LATENCY
from benchmarks.scenarios import cost, usual

# Mid tones on no background, which show on a white page and on a dark one.
_INK = "#747d89"
_COLOURS = {RECONCILEKIT: "#2f81f7", RELEASED: "#8fb4e3", FIFO: "#8b949e", KOPF: "#d9822b"}
_LABELS = {RECONCILEKIT: "reconcilekit", RELEASED: "released", FIFO: "FIFO", KOPF: "kopf"}
_STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "text.color": _INK,
    "ytick.color": _INK,
    "svg.fonttype": "none",
    "svg.hashsalt": "chart",  # The same figures give the same file.
}
_COLUMNS = 3
_WIDTH, _HEADING_HEIGHT, _TITLE_HEIGHT, _BAR_HEIGHT = 8.6, 0.4, 0.45, 0.2  # In inches.

Trial = dict[str, Any]


@attrs.frozen
class Panel:
    """One small bar chart: a figure of a scenario, for each contender."""

    scenario: str
    figure: str
    unit: str
    title: str
    """May name fields of the scenario's `Setup`."""


def _usual(phase: str, measure: str, unit: str, title: str, scenario: str = "usual") -> Panel:
    return Panel(scenario, usual.figure(phase, measure), unit, title)


_SECTIONS = {
    "An operator that owns a ConfigMap, a Service and a Deployment": (
        _usual(usual.FIRST_RUN, usual.WRITES, "", "First run: writes of children an object"),
        _usual(usual.FIRST_RUN, usual.TIME, "s", "First run over {objects:,}: time"),
        _usual(usual.FIRST_RUN, usual.CPU, "s", "First run over {objects:,}: CPU"),
        _usual(usual.RESTART, usual.WRITES, "", "Restart: writes of children an object"),
        _usual(usual.RESTART, usual.TIME, "s", "Restart over {objects:,}: time"),
        _usual(usual.RESTART, usual.CPU, "s", "Restart over {objects:,}: CPU"),
        _usual(usual.RESTART, usual.MEMORY, "MB", "Memory with {objects:,} objects"),
        _usual(usual.RESTART, usual.TIME, "s", "Restart over {objects:,}: time", "usual-large"),
        _usual(usual.RESTART, usual.CPU, "s", "Restart over {objects:,}: CPU", "usual-large"),
    ),
    "How long a new object waits": (
        Panel("restart", LATENCY, "s", "After a restart over {objects:,} objects"),
        Panel("noisy", LATENCY, "s", "Behind another tenant's {objects:,}"),
        Panel("polling", LATENCY, "s", "Among {objects:,} that poll ({passes_needed} passes)"),
    ),
    "What the operator costs": (
        Panel("cost", cost.START, "s", "Start over {objects:,} objects"),
        Panel("cost", cost.MEMORY, "MB", "Memory with {objects:,} objects"),
        Panel("cost", cost.FURTHER_MEMORY, "KB", "Memory for a further object"),
        Panel("cost", cost.UPDATE_CPU, "ms", "CPU for an update"),
        Panel("cost", cost.STAMP_CPU, "ms", "Stamping {stamped:,} statuses: CPU each"),
        Panel("cost", cost.STAMP_PASSES, "", "Stamping {stamped:,} statuses: passes each"),
    ),
}


def draw(runs: Sequence[Path], path: Path) -> bool:
    """Says whether there was anything to draw. A later run's trial replaces an earlier one's."""
    trials = {
        (trial["scenario"], trial["contender"]): trial
        for run in runs
        for trial in json.loads(run.read_text())["trials"]
    }

    def measured(panels: Sequence[Panel]) -> Iterator[tuple[Panel, list[Trial]]]:
        for panel in panels:
            found = (trials.get((panel.scenario, name)) for name in _COLOURS)
            if bars := [trial for trial in found if trial]:
                yield panel, bars

    sections = {name: found for name, panels in _SECTIONS.items() if (found := [*measured(panels)])}
    if not sections:
        return False
    rows = [-(-len(panels) // _COLUMNS) for panels in sections.values()]
    heights = [
        _HEADING_HEIGHT + count * (_TITLE_HEIGHT + _BAR_HEIGHT * len(panels[0][1]))
        for count, panels in zip(rows, sections.values(), strict=True)
    ]
    with matplotlib.rc_context(_STYLE):
        chart = Figure(figsize=(_WIDTH, sum(heights)), layout="constrained")
        chart.get_layout_engine().set(h_pad=0.07)
        parts = chart.subfigures(len(sections), height_ratios=heights, squeeze=False).flat
        for part, count, (heading, panels) in zip(parts, rows, sections.items(), strict=True):
            part.suptitle(heading, x=0.005, ha="left", size=11, weight="bold")
            for place, (panel, bars) in enumerate(panels, 1):
                _draw_panel(part.add_subplot(count, _COLUMNS, place), panel, bars)
        chart.supxlabel("Medians. Shorter is better.", x=0.995, ha="right", size=8)
        chart.savefig(path, transparent=True, dpi=150, metadata={"Date": None})
    return True


def _draw_panel(axes: Axes, panel: Panel, trials: Sequence[Trial]) -> None:
    names = [trial["contender"] for trial in trials]
    values = [statistics.median(trial["figures"].get(panel.figure, [0])) for trial in trials]
    labels = [
        f"{number(value)} {panel.unit}" if trial["outcome"] == "ok" else trial["outcome"]
        for trial, value in zip(trials, values, strict=True)
    ]
    colours = [_COLOURS[name] for name in names]
    # The edge keeps a bar in sight that is a three-hundredth of its neighbour.
    bars = axes.barh([_LABELS[name] for name in names], values, 0.66, color=colours, ec=colours)
    for name, text in zip(names, axes.bar_label(bars, labels, padding=4), strict=True):
        if name == RECONCILEKIT:
            text.set(color=_COLOURS[name], weight="bold")
    axes.set_title(panel.title.format(**trials[0]["setup"]), loc="left", size=9, x=-0.385)
    longest = max(*values, 1e-9)
    axes.set(xlim=(-0.01 * longest, 1.6 * longest), ylim=(len(names) - 0.5, -0.5), xticks=[])
    axes.set_frame_on(False)
    axes.tick_params(length=0)


@click.command()
@click.argument(
    "runs", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="An .svg or .png file. The default is an SVG beside the last run.",
)
def main(runs: tuple[Path, ...], output: Path | None) -> None:
    """Draws the chart from the JSON of runs. A later run's trial replaces an earlier one's."""
    path = output or runs[-1].with_suffix(".svg")
    try:
        is_drawn = draw(runs, path)
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise click.ClickException(
            f"Give JSON that `python -m benchmarks` saved: {error}"
        ) from None
    except (OSError, ValueError) as error:
        raise click.ClickException(f"Cannot draw {path}: {error}") from None
    if not is_drawn:
        raise click.ClickException("Nothing to draw. Run usual, restart, noisy, polling or cost.")
    click.echo(f"Saved {path}")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.chart")
