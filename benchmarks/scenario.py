"""What a scenario declares: its sizes, its script and its targets."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import attrs

if TYPE_CHECKING:
    from benchmarks.trial import Trial

SIZES = ("tiny", "quick", "full")
RECONCILEKIT, FIFO, KOPF = CONTENDERS = ("reconcilekit", "fifo", "kopf")

# The samples of each figure, by its name.
Figures = dict[str, list[float]]
LATENCY = "latency (s)"
DRAIN = "drain (s)"


class TrialFailed(Exception):
    """The trial did not go as its scenario describes, so its figures mean nothing."""


@attrs.frozen(kw_only=True)
class Tenant:
    namespace: str
    weight: float
    pass_seconds: float


@attrs.frozen(kw_only=True)
class Setup:
    objects: int
    workers: int
    pass_seconds: float
    probes: int
    passes_needed: int = 1
    poll_seconds: float | None = None
    balancers: int = 0
    tenants: Sequence[Tenant] = ()
    window_seconds: float = 0.0
    """How long to measure, where no probes set that."""
    replicas: int = 1
    lease_duration: int = 0
    namespaces: int = 1
    edits_a_second: float = 0.0
    stamped: int = 0
    rounds: int = 1

    def to_json(self) -> str:
        return json.dumps(attrs.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"tenants": [Tenant(**each) for each in fields["tenants"]]})

    @property
    def ideal_latency(self) -> float:
        return self.passes_needed * self.pass_seconds

    @property
    def ideal_drain(self) -> float:
        return self.objects * self.ideal_latency / self.workers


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
    name: str
    sizes: Mapping[str, Setup]
    trial_class: type["Trial"] | None
    """None if it needs no API server."""
    script: Callable[[Any], Awaitable[Figures]]
    """Is given an instance of `trial_class`, or without one the `Setup`."""
    targets: Sequence[Target | Ceiling]
    contenders: Sequence[str] = (RECONCILEKIT, FIFO)
    overlaps: bool = False
    """Whether other scenarios' passes may sleep beside it, on one control plane."""


PROMPT_LATENCY = Target(figure=LATENCY, factor=1.15, ideal=lambda setup: setup.ideal_latency)
PROMPT_DRAIN = Target(figure=DRAIN, factor=1.15)
