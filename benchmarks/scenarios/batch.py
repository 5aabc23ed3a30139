"""Services share load balancers that take one slow update at a time."""

import functools

import attrs

from benchmarks.kinds.services import NAMESPACE_SUFFIX
from benchmarks.parameters import RECONCILEKIT, Setup
from benchmarks.scenario import LATENCY, Ceiling, Figures, Scenario
from benchmarks.trials.base import numbered_keys
from benchmarks.trials.services import ServiceTrial

RESTART_CALLS = "calls a balancer for a restart"
CALLS_WAITED = "calls a new Service waits"
CALLS_ONCE_ACCEPTED = "of those, after its create was answered"


async def script(trial: ServiceTrial) -> Figures:
    namespace = await trial.cluster.create_namespace(NAMESPACE_SUFFIX)
    old = numbered_keys(namespace, "old", trial.setup.objects)
    await trial.create(old)
    async with trial.operator(namespace, attrs.evolve(trial.setup, pass_seconds=0)):
        await trial.wait_done("the earlier run", old)

    async with trial.operator(namespace) as log:
        await trial.wait("starting", lambda: int(log.most_at_once == 0))
        trial.turn.give_up()  # Its targets count calls, which last far longer than any delay.
        await trial.wait_until_quiet("restarting", old)
        restart_calls: list[float] = [len(calls) for calls in log.by_balancer.values()]

        async with trial.kept_busy(old):
            probes = await trial.send_probes(namespace, trial.count_pending_edits)
            latencies = await trial.latencies(probes)
        await trial.wait("the last edits", lambda: len(trial.lacking_rules()))
        sent, accepted = trial.cluster.created_at, trial.cluster.accepted_at
        return {
            RESTART_CALLS: restart_calls,
            CALLS_WAITED: [trial.count_calls_waited(one, since=sent[one]) for one in probes],
            CALLS_ONCE_ACCEPTED: [
                trial.count_calls_waited(one, since=accepted[one]) for one in probes
            ],
            LATENCY: latencies,
        }


def _scenario(balancers: int) -> Scenario:
    setup = functools.partial(Setup, workers=16, balancers=balancers)
    return Scenario(
        name=f"batch-{balancers}",
        sizes={
            "tiny": setup(objects=20, pass_seconds=0.3, probes=2),
            "quick": setup(objects=100, pass_seconds=5, probes=2),
            "full": setup(objects=500, pass_seconds=5, probes=10),
        },
        trial_class=ServiceTrial,
        script=script,
        targets=(Ceiling(figure=RESTART_CALLS, most=2), Ceiling(figure=CALLS_WAITED, most=2)),
        contenders=(RECONCILEKIT,),
        overlaps=True,
    )


ONE_BALANCER = _scenario(1)
FIVE_BALANCERS = _scenario(5)
