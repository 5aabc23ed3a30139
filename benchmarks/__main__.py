"""The command: `python -m benchmarks`."""

import asyncio
import datetime
import random
import time
from pathlib import Path

import attrs
import click

from benchmarks.chart import draw
from benchmarks.parameters import ALL_CONTENDERS, SIZES
from benchmarks.report.output import describe_machine, output_option, save
from benchmarks.report.table import render
from benchmarks.report.verdicts import judge_all
from benchmarks.runner import Runner
from benchmarks.scenario import Result
from benchmarks.scenarios import SCENARIOS
from reconcilekit import SetupError


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--full", is_flag=True, help="The sizes that the targets are set for.")
@click.option("--size", type=click.Choice(SIZES), default="quick", help="Unless --full is given.")
@click.option(
    "--jobs", type=click.IntRange(min=1), default=1, help="More is faster, and bends the figures."
)
@click.option("--seed", type=int, help="Repeats the probe moments of an earlier run.")
@click.option(
    "--contender",
    "contenders",
    type=click.Choice(ALL_CONTENDERS),
    multiple=True,
    help="Runs only this one. Can be repeated.",
)
@output_option
def main(
    names: tuple[str, ...],
    full: bool,
    size: str,
    jobs: int,
    seed: int | None,
    contenders: tuple[str, ...],
    output: Path,
) -> None:
    """Runs scenarios (by default all) for reconcilekit, its release, FIFO order and kopf.

    Exits with 1 if a trial fails or times out. A missed target is only reported.
    """
    scenarios = [each for name in dict.fromkeys(names or SCENARIOS) for each in SCENARIOS[name]]
    if contenders:
        scenarios = [
            attrs.evolve(each, contenders=chosen)
            for each in scenarios
            if (chosen := [name for name in each.contenders if name in contenders])
        ]
        if not scenarios:
            raise click.UsageError("None of these scenarios has that contender. Leave it out.")
    size = "full" if full else size
    seed = random.randrange(2**32) if seed is None else seed
    began, since = datetime.datetime.now(datetime.UTC), time.monotonic()
    heading = {"size": size, "jobs": jobs, "seed": seed, "machine": describe_machine()}
    order = [(each.name, contender) for each in scenarios for contender in each.contenders]
    results: list[Result] = []

    def save_so_far() -> Path:
        record = heading | {
            "seconds": round(time.monotonic() - since),
            "trials": [attrs.asdict(result) for result in results],
            "targets": [attrs.asdict(verdict) for verdict in judge_all(scenarios, results)],
        }
        return save(record, output, began=began, name=size)

    def keep(result: Result) -> None:
        results.append(result)
        results.sort(key=lambda each: order.index((each.scenario, each.contender)))
        save_so_far()

    path = save_so_far()
    click.echo(f"Size {size}, seed {seed}. Each trial is saved to {path} as it ends.", err=True)
    try:
        asyncio.run(Runner(size=size, jobs=jobs, seed=seed, on_result=keep).run(scenarios))
    except* SetupError as errors:
        raise click.ClickException(str(errors.exceptions[0])) from None
    finally:
        if results:
            click.echo(render(results, judge_all(scenarios, results)))
            if size != "full":
                click.echo("The targets are set for --full: a smaller size can miss them.")
            click.echo(f"Saved {path}")
            if draw([path], chart := path.with_suffix(".svg")):
                click.echo(f"Saved {chart}")
    if any(result.outcome != "ok" for result in results):
        raise SystemExit(1)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
