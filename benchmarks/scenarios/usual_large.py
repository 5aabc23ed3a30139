"""The restart of `usual`, over ten times the objects."""

from benchmarks.parameters import RECONCILEKIT, RELEASED
from benchmarks.scenario import Ceiling, Figures, Scenario
from benchmarks.scenarios import usual
from benchmarks.trials.sites import SharedSiteTrial


async def script(trial: SharedSiteTrial) -> Figures:
    figures: Figures = {}
    await trial.create_settled_sites()
    settled = await trial.checked_versions()
    async with trial.started_operator(usual.RESTART) as (_, usage):
        usual.note(figures, usual.RESTART, usage)
    # An apply would change a child that the driver had not made just as the operator does.
    await trial.check_unchanged(settled)
    return figures


SCENARIO = Scenario(
    name="usual-large",
    sizes={
        "tiny": usual.site_setup(objects=10, window_seconds=0.3),
        "quick": usual.site_setup(objects=100),
        "full": usual.site_setup(objects=10_000),
    },
    trial_class=SharedSiteTrial,
    script=script,
    targets=(
        Ceiling(figure=usual.figure(usual.RESTART, usual.WRITES), most=0),
        usual.against_released(usual.RESTART, usual.CPU, 0.25),
        usual.against_released(usual.RESTART, usual.MEMORY, 1.1),
    ),
    contenders=(RECONCILEKIT, RELEASED),
    counts_requests=True,
)
