"""The command: `python -m benchmarks`."""

import asyncio
import datetime
import random
from pathlib import Path

import attrs
import click

from benchmarks.output import describe_machine, output_option, save
from benchmarks.runner import run_trials
from benchmarks.scenario import SIZES
from benchmarks.scenarios import SCENARIOS
from benchmarks.table import render
from benchmarks.verdicts import judge
from reconcilekit import SetupError


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--size", type=click.Choice(SIZES), default="quick", help="Targets are for full.")
@click.option("--jobs", type=click.IntRange(min=1), default=1, help="Trials to run side by side.")
@click.option("--seed", type=int, help="Repeats the probe moments of an earlier run.")
@output_option
def main(names: tuple[str, ...], size: str, jobs: int, seed: int | None, output: Path) -> None:
    """Runs scenarios (by default all) for reconcilekit and for FIFO order.

    Exits with 1 if a trial fails or times out. A missed target is only reported.
    """
    scenarios = [each for name in dict.fromkeys(names or SCENARIOS) for each in SCENARIOS[name]]
    seed = random.randrange(2**32) if seed is None else seed
    began, machine = datetime.datetime.now(datetime.UTC), describe_machine()
    click.echo(f"Size {size}, seed {seed}. Starting the control plane.", err=True)
    try:
        results = asyncio.run(run_trials(scenarios, size, jobs=jobs, seed=seed))
    except* SetupError as errors:
        raise click.ClickException(str(errors.exceptions[0])) from None
    verdicts = [judge(each, target, results) for each in scenarios for target in each.targets]
    click.echo(render(results, verdicts))

    record = {
        "size": size,
        "jobs": jobs,
        "seed": seed,
        "machine": machine,
        "trials": [attrs.asdict(result) for result in results],
        "targets": [attrs.asdict(verdict) for verdict in verdicts],
    }
    save(record, output, began=began, name=size)
    if any(result.outcome != "ok" for result in results):
        raise SystemExit(1)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
