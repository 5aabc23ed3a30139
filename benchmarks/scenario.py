"""What a scenario declares: its sizes, its script and its targets."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from benchmarks.trial import Trial

SIZES = ("tiny", "quick", "full")
RECONCILEKIT, FIFO = CONTENDERS = ("reconcilekit", "fifo")

# The samples of each figure, by its name.
Figures = dict[str, list[float]]
LATENCY = "latency (s)"
DRAIN = "drain (s)"


class TrialFailed(Exception):
    """The trial did not go as its scenario describes, so its figures mean nothing."""


@attrs.frozen(kw_only=True)
class Setup:
    objects: int
    workers: int
    pass_seconds: float
    probes: int
    passes_needed: int = 1
    poll_seconds: float | None = None

    @property
    def ideal_latency(self) -> float:
        return self.passes_needed * self.pass_seconds

    @property
    def ideal_drain(self) -> float:
        return self.objects * self.ideal_latency / self.workers


@attrs.frozen(kw_only=True)
class Target:
    """Bounds reconcilekit's median, as a multiple of `ideal` or else of FIFO's median."""

    figure: str
    factor: float
    at_least: bool = False
    ideal: Callable[[Setup], float] | None = None


@attrs.frozen(kw_only=True)
class Scenario:
    name: str
    sizes: Mapping[str, Setup]
    script: Callable[["Trial"], Awaitable[Figures]]
    targets: Sequence[Target]
    contenders: Sequence[str] = CONTENDERS


PROMPT_LATENCY = Target(figure=LATENCY, factor=1.15, ideal=lambda setup: setup.ideal_latency)
PROMPT_DRAIN = Target(figure=DRAIN, factor=1.15)
