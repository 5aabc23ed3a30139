"""The command: `python -m benchmarks.apps`."""

import asyncio
import datetime
import random
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import aiohttp
import attrs
import click

from benchmarks.apps.replicas import REPLICAS
from benchmarks.apps.results import Record, latency_rows, process_rows
from benchmarks.apps.sizes import SIZES, Size
from benchmarks.apps.tenants import CONTROLLER, Apps, Tenants
from benchmarks.apps.turn import Turn
from benchmarks.parameters import RECONCILEKIT, Setup, TrialFailed
from benchmarks.report.output import describe_machine, output_option, save
from benchmarks.report.table import lay_out
from benchmarks.trials.cluster import watched_cluster
from examples.app_controller.resources import App, Package, PackageRepository, TenantQuota
from reconcilekit import SetupError
from reconcilekit.testing import ControlPlane

SET_UP = "set-up"


async def run(contenders: Sequence[str], size: Size, seed: int) -> dict[str, Record]:
    began = time.monotonic()

    async def take(name: str, contender: str, step: Callable[[Turn], Awaitable[None]]) -> Record:
        def say(text: str) -> None:
            print(f"{name} {time.monotonic() - began:4.0f} s  {text}", file=sys.stderr)

        since = time.monotonic()
        turn = Turn(contender, size, tenants, kubeconfig, random.Random(seed), say)
        try:
            async with asyncio.timeout(size.timeout):
                await step(turn)
        except TimeoutError:
            raise TrialFailed(f"{name} took over {size.timeout:.0f} s") from None
        return attrs.evolve(turn.record, seconds=time.monotonic() - since)

    setup = Setup(objects=size.apps, workers=0, pass_seconds=0, probes=size.probes)
    async with ControlPlane() as plane:
        await plane.install(App, Package, PackageRepository, TenantQuota)
        kubeconfig = plane.kubeconfig_for(CONTROLLER)
        async with watched_cluster(plane, Apps("apps", setup)) as cluster:
            tenants = Tenants(cluster, size)
            records = {SET_UP: await take(SET_UP, RECONCILEKIT, Turn.set_up)}
            return records | {name: await take(name, name, Turn.measure) for name in contenders}


@click.command(context_settings={"show_default": True})
@click.argument("contenders", nargs=-1, type=click.Choice(list(REPLICAS)))
@click.option(
    "--size", type=click.Choice(list(SIZES)), default="full", help="Targets are for full."
)
@click.option("--seed", type=int, help="Repeats the gaps between probes of an earlier run.")
@output_option
def main(contenders: tuple[str, ...], size: str, seed: int | None, output: Path) -> None:
    """Measures the App controller, by default as every contender.

    Exits with 1 if work was not done, or a turn times out. A missed target is only reported.
    """
    seed = random.randrange(2**32) if seed is None else seed
    began, machine = datetime.datetime.now(datetime.UTC), describe_machine()
    click.echo(f"Size {size}, seed {seed}. Starting the control plane.", err=True)
    try:
        records = asyncio.run(run(list(dict.fromkeys(contenders or REPLICAS)), SIZES[size], seed))
    except* (SetupError, TrialFailed, aiohttp.ClientError) as errors:
        raise click.ClickException(str(errors.exceptions[0])) from None
    for rows in (latency_rows(records), process_rows(records)):
        click.echo(lay_out(list(rows)) + "\n")
    turns = {name: attrs.asdict(record) for name, record in records.items()}
    record = {"size": size, "seed": seed, "machine": machine, "turns": turns}
    path = save(record, output, began=began, name=f"apps-{size}")
    click.echo(f"Saved {path}")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.apps")
