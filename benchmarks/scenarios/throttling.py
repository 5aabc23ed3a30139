"""An operator has a backlog of writes, and priority and fairness gives it only a few seats."""

import asyncio
import time

from benchmarks.parameters import RECONCILEKIT, RELEASED, Setup, TrialFailed
from benchmarks.scenario import DRAIN, LATENCY, Ceiling, Figures, Scenario, Target
from benchmarks.trials.base import numbered_keys
from benchmarks.trials.cluster import Cluster
from benchmarks.trials.portable import PortableTrial

REFUSED = "requests refused (%)"
_FLOW_CONTROL = "/apis/flowcontrol.apiserver.k8s.io/v1"
_MOST_JITTER = 0.2


async def confine(cluster: Cluster, user: str) -> None:
    """Gives the user all rights, and the least share of seats, with no queue and no borrowing."""
    rbac, name = "rbac.authorization.k8s.io", {"metadata": {"name": user}}
    binding = {
        "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"apiGroup": rbac, "kind": "User", "name": user}],
    }
    await cluster.request("POST", f"/apis/{rbac}/v1/clusterrolebindings", name | binding)
    limited = {
        "nominalConcurrencyShares": 1,
        "borrowingLimitPercent": 0,
        "limitResponse": {"type": "Reject"},
    }
    level = {"spec": {"type": "Limited", "limited": limited}}
    await cluster.request("POST", f"{_FLOW_CONTROL}/prioritylevelconfigurations", name | level)
    everything = {key: ["*"] for key in ("verbs", "apiGroups", "resources", "namespaces")}
    rule = {
        "subjects": [{"kind": "User", "user": {"name": user}}],
        "resourceRules": [everything | {"clusterScope": True}],
    }
    schema = {"priorityLevelConfiguration": {"name": user}, "rules": [rule]}
    await cluster.request("POST", f"{_FLOW_CONTROL}/flowschemas", name | {"spec": schema})
    # The server sets a condition once it has taken the schema in.
    path = f"{_FLOW_CONTROL}/flowschemas/{user}"
    while not (await cluster.request("GET", path)).get("status"):
        await asyncio.sleep(0.05)


async def script(trial: PortableTrial) -> Figures:
    setup, cluster, user = trial.setup, trial.cluster, trial.cluster.kind.trial_name
    old = numbered_keys("default", "old", setup.objects)
    probes = numbered_keys("default", "probe", setup.probes)
    await confine(cluster, user)
    await trial.create(old)

    def count_backlog() -> int:
        return sum(key not in cluster.done_at for key in old)

    async with trial.portable_operator(user=user):
        await trial.wait("starting", lambda: int(trial.pass_log.most_at_once == 0))
        began = time.monotonic()
        trial.say("draining, with probes")
        # By progress, so that they are spread over the first two thirds of any contender's drain.
        for number, probe in enumerate(probes):
            while count_backlog() > len(old) * (1 - number / len(probes) * 2 / 3):
                await asyncio.sleep(0.05)
            await asyncio.sleep(trial.rng.uniform(0, _MOST_JITTER))
            trial.check_backlog(probe, backlog := count_backlog())
            trial.backlog_at_probes.append(backlog)
            await cluster.create(probe)
        await trial.wait_done("draining", old)
        latencies = await trial.latencies(probes)

    refused, served = [
        await cluster.sum_metric(f"apiserver_flowcontrol_{what}_requests_total", flow_schema=user)
        for what in ("rejected", "dispatched")
    ]
    if served < len(old):
        raise TrialFailed(f"only {served:g} requests came under the operator's flow schema")
    return {
        LATENCY: latencies,
        DRAIN: [max(cluster.done_at[key] for key in old) - began],
        REFUSED: [100 * refused / (refused + served)],
    }


SCENARIO = Scenario(
    name="throttling",
    sizes={
        "tiny": Setup(objects=48, workers=6, pass_seconds=0.4, probes=1),
        "quick": Setup(objects=1000, workers=64, pass_seconds=0.05, probes=5),
        "full": Setup(objects=3000, workers=64, pass_seconds=0.05, probes=15),
    },
    trial_class=PortableTrial,
    script=script,
    targets=(
        Ceiling(figure=REFUSED, most=3),
        Ceiling(figure=LATENCY, most=0.5),
        Target(figure=DRAIN, factor=1.15, against=RELEASED),
    ),
    contenders=(RECONCILEKIT, RELEASED),
)
