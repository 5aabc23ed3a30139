"""Tenants with unlike weights and pass times are all backlogged in one lane."""

import asyncio
import collections
import time

import attrs

from benchmarks.ipc.pass_log import PassLog
from benchmarks.parameters import Setup, Tenant, TrialFailed
from benchmarks.scenario import Ceiling, Figures, Scenario
from benchmarks.trials.base import numbered_keys
from benchmarks.trials.widgets import WidgetTrial
from reconcilekit import Key

SHARE_ERROR = "error of a group's share (%)"
_POLL_SECONDS = 0.01
_CHECK_SECONDS = 0.25
# A driver that was held up reads many reports at once: every pass seems just to have ended.
_MOST_EMPTY_LOOKS = 3


@attrs.define
class BacklogCheck:
    """A group that has nothing waiting is owed nothing, so its share would say nothing."""

    pass_log: PassLog
    groups: list[list[Key]]
    _empty_looks: collections.Counter[str] = attrs.Factory(collections.Counter)

    def look(self, now: float) -> None:
        pass_log, rested = self.pass_log, now - 2 * _POLL_SECONDS
        for keys in self.groups:
            name = keys[0].namespace
            waiting = pass_log.count_unstarted(keys) + pass_log.count_idle_since(rested, keys)
            self._empty_looks[name] = 0 if waiting else self._empty_looks[name] + 1
            if self._empty_looks[name] > _MOST_EMPTY_LOOKS:
                raise TrialFailed(f"{name} had nothing waiting")


async def script(trial: WidgetTrial) -> Figures:
    setup = trial.setup
    tenants = [
        attrs.evolve(tenant, namespace=await trial.cluster.create_namespace(tenant.namespace))
        for tenant in setup.tenants
    ]
    size = setup.objects // len(tenants)
    groups = [numbered_keys(tenant.namespace, "poller", size) for tenant in tenants]
    everything = [key for keys in groups for key in keys]
    # Up-to-date objects start in the background lane, and their polls keep them there.
    await trial.create_up_to_date(everything)

    async with trial.operator(attrs.evolve(setup, tenants=tenants)) as pass_log:
        await trial.wait("starting", lambda: int(pass_log.most_at_once == 0))
        trial.turn.give_up()
        trial.say(f"measuring for {setup.window_seconds:g} s")
        since = time.monotonic()
        check = BacklogCheck(pass_log, groups)
        while (until := time.monotonic()) < since + setup.window_seconds:
            check.look(until)
            await asyncio.sleep(_CHECK_SECONDS)
        await trial.wait_passes("until all have had a pass", 1, everything)
    if len(pass_log.lanes) > 1:
        raise TrialFailed(f"passes ran in several lanes: {sorted(pass_log.lanes)}")
    return _compare(setup, [pass_log.worker_seconds(keys, since, until) for keys in groups])


def _compare(setup: Setup, seconds: list[float]) -> Figures:
    figures: Figures = {SHARE_ERROR: []}
    weights = sum(tenant.weight for tenant in setup.tenants)
    for tenant, used in zip(setup.tenants, seconds, strict=True):
        share, owed = used / sum(seconds), tenant.weight / weights
        figures[SHARE_ERROR].append(100 * abs(share / owed - 1))
        figures[f"worker time of {tenant.namespace}, owed {100 * owed:g} (%)"] = [100 * share]
    return figures


def _setup(*, objects: int, workers: int, longest_pass: float, window_seconds: float) -> Setup:
    return Setup(
        objects=objects,
        workers=workers,
        pass_seconds=longest_pass,
        probes=0,
        poll_seconds=_POLL_SECONDS,
        window_seconds=window_seconds,
        # Slow passes at both ends of the weights, so that neither can stand in for the other.
        tenants=(
            Tenant(namespace="slow-light", weight=1, pass_seconds=longest_pass),
            Tenant(namespace="fast", weight=2, pass_seconds=longest_pass / 100),
            Tenant(namespace="medium", weight=3, pass_seconds=longest_pass / 10),
            Tenant(namespace="slow-heavy", weight=4, pass_seconds=longest_pass),
        ),
    )


SCENARIO = Scenario(
    name="shares",
    sizes={
        "tiny": _setup(objects=64, workers=4, longest_pass=0.2, window_seconds=1),
        "quick": _setup(objects=72, workers=16, longest_pass=3, window_seconds=30),
        "full": _setup(objects=120, workers=16, longest_pass=5, window_seconds=120),
    },
    trial_class=WidgetTrial,
    script=script,
    targets=(Ceiling(figure=SHARE_ERROR, most=5),),
    overlaps=True,
)
