"""What a scenario declares (its sizes, script and targets), and the result of a trial."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal

import attrs

from benchmarks.parameters import FIFO, RECONCILEKIT, Setup
from benchmarks.trials.base import Trial

# The samples of each figure, by its name.
Figures = dict[str, list[float]]
LATENCY = "latency (s)"
DRAIN = "drain (s)"


@attrs.frozen(kw_only=True)
class Target:
    """Bounds reconcilekit's median, as a multiple of `ideal` or else of another's median."""

    figure: str
    factor: float
    at_least: bool = False
    against: str = FIFO
    ideal: Callable[[Setup], float] | None = None


@attrs.frozen(kw_only=True)
class Ceiling:
    """Bounds reconcilekit's worst sample."""

    figure: str
    most: float


@attrs.frozen(kw_only=True)
class Scenario:
    """One benchmark: a script that each contender goes through, and targets for its figures."""

    name: str
    sizes: Mapping[str, Setup]
    trial_class: type[Trial] | None
    """None if it needs no API server."""
    script: Callable[[Any], Awaitable[Figures]]
    """Is given an instance of `trial_class`, or without one the `Setup`."""
    targets: Sequence[Target | Ceiling]
    contenders: Sequence[str] = (RECONCILEKIT, FIFO)
    overlaps: bool = False
    """Whether other scenarios' passes may sleep beside it, on one control plane."""
    counts_requests: bool = False
    """Whether it reads the API server's counts, so that no trial may ever run beside another."""


PROMPT_LATENCY = Target(figure=LATENCY, factor=1.15, ideal=lambda setup: setup.ideal_latency)
PROMPT_DRAIN = Target(figure=DRAIN, factor=1.15)


@attrs.define
class Result:
    """The outcome and the figures of one contender in one scenario."""

    scenario: str
    contender: str
    setup: Setup
    outcome: Literal["ok", "failed", "timed out"] = "ok"
    reason: str = ""
    figures: Figures = attrs.Factory(dict)
    backlog_at_probes: list[int] = attrs.Factory(list)
    most_passes_at_once: int = 0
