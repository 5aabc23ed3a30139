"""What the driver and the operators share: the contenders, and the parameters of a trial."""

import json
from collections.abc import Sequence
from typing import Self

import attrs

SIZES = ("tiny", "quick", "full")
RECONCILEKIT, FIFO, KOPF = CONTENDERS = ("reconcilekit", "fifo", "kopf")
RELEASED = "released"
TRACED = "traced"
ALL_CONTENDERS = (RECONCILEKIT, TRACED, RELEASED, FIFO, KOPF)


class TrialFailed(Exception):
    """The trial did not go as its scenario describes, so its figures mean nothing."""


@attrs.frozen(kw_only=True)
class Tenant:
    """A namespace with a weight and a pass time of its own."""

    namespace: str
    weight: float
    pass_seconds: float


@attrs.frozen(kw_only=True)
class Setup:
    """The parameters of a scenario at one size."""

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
    children: int = 0
    """How many each object owns."""
    members: int = 0
    """The clusters of a fleet."""
    joins: int = 0
    edits: int = 0
    """How many changes are timed in each state of a fleet."""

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
