"""What an idle watch costs: an operator with one namespace, and then one with many."""

import asyncio
import functools

from benchmarks.kinds.widgets import Widgets
from benchmarks.parameters import RECONCILEKIT, RELEASED, Setup
from benchmarks.scenario import Ceiling, Figures, Scenario
from benchmarks.trials.portable import PortableTrial
from reconcilekit import Key

MEMORY = "memory for a further watch (KB)"


async def script(trial: PortableTrial) -> Figures:
    cluster, count = trial.cluster, trial.setup.namespaces
    namespaces = [await cluster.create_namespace(str(number)) for number in range(count)]
    assert isinstance(cluster.kind, Widgets)
    labels = {"group": cluster.kind.group, "scope": "namespace", "verb": "WATCH"}

    async def wait_for_watches(wanted: int) -> None:
        trial.say(f"waiting for {wanted} watches")
        while await cluster.sum_metric("apiserver_longrunning_requests", **labels) != wanted:
            await asyncio.sleep(0.5)

    async def megabytes_with(watched: list[str]) -> float:
        await wait_for_watches(0)
        async with trial.portable_operator(namespaces=watched) as process:
            await wait_for_watches(len(watched))
            # Both processes have then served an object, and loaded what that takes.
            await cluster.create(key := Key(watched[0], f"among-{len(watched)}"))
            await trial.wait_done("serving an object", [key])
            return await process.resident_megabytes()

    one, many = await megabytes_with(namespaces[:1]), await megabytes_with(namespaces)
    return {MEMORY: [1000 * (many - one) / (count - 1)]}


_setup = functools.partial(Setup, objects=2, workers=1, pass_seconds=0, probes=0)

SCENARIO = Scenario(
    name="watches",
    sizes={
        "tiny": _setup(namespaces=5),
        "quick": _setup(namespaces=200),
        "full": _setup(namespaces=500),
    },
    trial_class=PortableTrial,
    script=script,
    targets=(Ceiling(figure=MEMORY, most=100),),
    contenders=(RECONCILEKIT, RELEASED),
)
