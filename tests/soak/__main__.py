"""The long soak: `nox -s soak`."""

import collections
import functools
import random
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path

import anyio
import click

from reconcilekit.testing import ControlPlane
from tests.soak import checks
from tests.soak.faults import rounds
from tests.soak.plants import PLANTS
from tests.soak.soak import home_plane, soaking

_LEASE_DURATION = 10
# A shorter run is still warming up in its second half.
_MINUTES_TO_JUDGE_LEVELS = 8
_FINDINGS_OF_A_KIND = 5


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=int, default=lambda: secrets.randbelow(10**6), help="Or a new one.")
@click.option("--minutes", type=click.FloatRange(0, 600), default=20.0)
@click.option("--objects", type=click.IntRange(50, 20_000), default=2000)
@click.option(
    "--by", type=click.Choice(["cluster", "object"]), default="cluster", help="Shard key."
)
@click.option("--plant", type=click.Choice(list(PLANTS)), help="A bug that it must find.")
def main(seed, minutes, objects, by, plant):
    """Puts three sharded replicas through random changes and faults, and checks their work."""
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    click.echo(f"Seed {seed}, {minutes:g} minutes, {objects} objects. Logs are in {folder}.")
    found = anyio.run(
        functools.partial(run, folder, seed, minutes, objects, by, [plant] if plant else [])
    )
    by_kind = collections.defaultdict(list)
    for line in found:
        by_kind[line.partition(":")[0]].append(line)
    for kind, lines in by_kind.items():
        click.echo("\n".join([f"{len(lines)} x {kind}", *lines[:_FINDINGS_OF_A_KIND]]))
    click.echo(f"{'FAILED' if found else 'Passed'} with seed {seed}.")
    sys.exit(bool(found))


async def run(folder, seed, minutes, objects, by, plants):
    options = {"seed": seed, "objects": objects, "by": by, "plants": plants}
    async with (
        home_plane() as plane,
        ControlPlane() as member_plane,
        soaking(plane, member_plane, folder, lease_duration=_LEASE_DURATION, **options) as soak,
    ):
        found = await soak.settle() or await soak.probe()
        found = found or await play_rounds(soak, random.Random(seed), minutes)
        found += await soak.finish()
    passes = sum(len(journal.passes()) for journal in soak.journals)
    changes = sum(workload.changes for workload in soak.workloads.values())
    click.echo(f"{changes} changes, {passes} passes, {len(soak.journals)} processes.")
    return found


async def play_rounds(soak, rng, minutes):
    """Stops at the first finding, since the next fault might heal it."""
    began, samples, recoveries = time.monotonic(), [], []

    def now():
        return time.monotonic() - began

    async def measure():
        if usage := await soak.replicas[0].ask("usage"):
            samples.append((now(), usage))
        return usage

    def owed():
        # Enough to keep ahead, also through a long recovery. On an idle machine, often just one.
        return (now() / 60 + 2) * (checks.FAULTS_A_MINUTE + 0.5) - soak.struck.total()

    for names in rounds(random.Random(rng.random()), owed):
        if now() >= 60 * minutes:
            break
        click.echo(f"{now():5.0f} s  {', '.join(names)}")
        await soak.disturb(names, rng)
        ended = now()
        if found := await soak.settle():
            return found
        recoveries.append(now() - ended)
        await measure()
        if found := await soak.probe():
            return found
        click.echo(f"         right after {recoveries[-1]:.0f} s, {await measure()}")

    click.echo(f"{soak.struck.total()} faults in {now():.0f} s: {dict(soak.struck.most_common())}")
    if recoveries:
        median, longest = statistics.median(recoveries), max(recoveries)
        click.echo(
            f"{len(recoveries)} rounds, right after {median:.0f} s, at most {longest:.0f} s."
        )
    found = list(checks.shortfall(soak.struck.total(), minutes))
    if minutes < _MINUTES_TO_JUDGE_LEVELS:
        click.echo(f"Levels are not judged in less than {_MINUTES_TO_JUDGE_LEVELS} minutes.")
        return found
    levels = checks.levels(samples, now())
    click.echo(f"Third and fourth quarter: {levels}")
    return [*found, *checks.growth(levels)]


if __name__ == "__main__":
    main()
