"""Periodic checks fill the queue, and a new object needs several passes."""

import functools
import time

from benchmarks.parameters import CONTENDERS, Setup
from benchmarks.scenario import LATENCY, PROMPT_LATENCY, Figures, Scenario, Target
from benchmarks.trials.base import numbered_keys
from benchmarks.trials.widgets import WidgetTrial

POLL_RATE = "polls a second"
# A poll is due up to a tenth later than it asked for.
_MOST_JITTER = 1.1


async def script(trial: WidgetTrial) -> Figures:
    setup = trial.setup
    assert setup.poll_seconds is not None
    longest_rest = setup.poll_seconds * _MOST_JITTER
    pollers = numbered_keys("default", "poller", setup.objects)
    async with trial.operator() as pass_log:
        await trial.warm_up()
        await trial.create(pollers)
        trial.turn.give_up()
        await trial.wait_passes("until all have polled", setup.passes_needed + 1, pollers)

        await trial.turn.take()
        since = time.monotonic()
        probes = await trial.send_probes(
            "default", lambda _: pass_log.count_idle_since(time.monotonic() - longest_rest, pollers)
        )
        rate = pass_log.passes_a_second(pollers, since, time.monotonic())
        trial.turn.give_up()
        return {LATENCY: await trial.latencies(probes), POLL_RATE: [rate]}


_setup = functools.partial(Setup, passes_needed=3)

SCENARIO = Scenario(
    name="polling",
    sizes={
        "tiny": _setup(objects=16, workers=4, pass_seconds=0.1, poll_seconds=0.05, probes=2),
        "quick": _setup(objects=120, workers=20, pass_seconds=0.5, poll_seconds=0.5, probes=2),
        "full": _setup(objects=500, workers=50, pass_seconds=1, poll_seconds=1, probes=9),
    },
    trial_class=WidgetTrial,
    script=script,
    targets=(PROMPT_LATENCY, Target(figure=POLL_RATE, factor=0.8, at_least=True)),
    contenders=CONTENDERS,
    overlaps=True,
)
