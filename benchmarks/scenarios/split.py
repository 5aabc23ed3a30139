"""Two ways to serve a quarter of the namespaces: as a shard, or by watching only those."""

import functools

from benchmarks.parameters import RECONCILEKIT, Setup
from benchmarks.scenario import Figures, Scenario
from benchmarks.trials.base import numbered_keys
from benchmarks.trials.replicas import ReplicasTrial

SHARD, SCOPED, WHOLE = KINDS = ("shard", "scoped", "whole")
CPU, MEMORY, STORED = "CPU an update (µs)", "resident memory (MB)", "objects stored (%)"


async def script(trial: ReplicasTrial) -> Figures:
    setup = trial.setup
    namespaces = [await trial.cluster.create_namespace(str(n)) for n in range(setup.namespaces)]
    each = setup.objects // setup.namespaces
    keys = [key for namespace in namespaces for key in numbered_keys(namespace, "old", each)]
    await trial.create(keys)
    trial.rng.shuffle(keys)
    part = namespaces[:: setup.replicas]

    # All run side by side, so that they meet the same updates and the same noise.
    async with trial.replica_processes():
        kinds = {
            SHARD: [await trial.start(by="namespace") for _ in range(setup.replicas)],
            SCOPED: [await trial.start(namespaces=part)],
            WHOLE: [await trial.start()],
        }
        await trial.wait_shared(kinds[SHARD])
        await trial.wait_counted(kinds[SCOPED], len(part) * each)
        for members in (kinds[SHARD], kinds[WHOLE]):
            await trial.wait_counted(members, len(keys))
        before = dict(zip(trial.members, await trial.usages(trial.members), strict=True))

        edited = keys[: round(setup.window_seconds * setup.edits_a_second)]
        trial.say(f"editing {len(edited)} objects")
        await trial.edit(edited, count=len(edited))

        figures: Figures = {}
        for kind, members in kinds.items():
            due = sum(kind != SCOPED or key.namespace in part for key in edited)
            await trial.wait_counted(members, due + sum(before[one].passes for one in members))
            usages = await trial.usages(members)
            figures[f"{CPU}, {kind}"] = [
                1e6 * (usage.cpu_seconds - before[one].cpu_seconds) / len(edited)
                for one, usage in zip(members, usages, strict=True)
            ]
            figures[f"{MEMORY}, {kind}"] = [
                await one.process.resident_megabytes() for one in members
            ]
            figures[f"{STORED}, {kind}"] = [100 * usage.stored / len(keys) for usage in usages]
        return dict(sorted(figures.items()))


_setup = functools.partial(Setup, workers=16, pass_seconds=0, probes=0)
_real_setup = functools.partial(_setup, replicas=4, lease_duration=15, edits_a_second=100)

SCENARIO = Scenario(
    name="split",
    sizes={
        "tiny": _setup(
            objects=24,
            namespaces=8,
            replicas=2,
            lease_duration=5,
            edits_a_second=50,
            window_seconds=0.4,
        ),
        "quick": _real_setup(objects=600, namespaces=40, window_seconds=3),
        "full": _real_setup(objects=10_000, namespaces=200, window_seconds=60),
    },
    trial_class=ReplicasTrial,
    script=script,
    targets=(),
    contenders=(RECONCILEKIT,),
)
