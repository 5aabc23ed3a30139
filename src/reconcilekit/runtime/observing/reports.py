"""What the debug routes answer, and `--json` prints. Times are seconds."""

import msgspec


class _Report(msgspec.Struct, kw_only=True, rename="camel"):
    pass


class PassReport(_Report):
    ended_ago: float
    took: float
    waited: float
    cause: str
    lane: str
    result: str


class Explanation(_Report):
    """Where one object stands with one controller."""

    controller: str
    kind: str
    key: str
    state: str
    detail: str = ""
    """Why it is out of scope or not ready, or which quota holds it."""
    replica: str | None = None
    cause: str | None = None
    lane: str | None = None
    group: str | None = None
    seconds: float | None = None
    """How long it has run or waited, or how long until its timer."""
    ahead_in_group: int = 0
    ahead_in_other_groups: int = 0
    rival_groups: int = 0
    failures: int = 0
    last_error: str | None = None
    passes: list[PassReport] = msgspec.field(default_factory=list)
    """The newest first."""


class ControllerReport(_Report):
    name: str
    objects: int
    workers: int
    running: int
    depth: dict[str, int]
    passes: int
    failing: int


class GroupReport(_Report):
    controller: str
    name: str
    running: int
    depth: dict[str, int]
    longest_wait: dict[str, float]
    held_by: str | None


class RunReport(_Report):
    controller: str
    key: str
    cause: str
    lane: str
    seconds: float


class FailureReport(_Report):
    controller: str
    key: str
    error: str


class LeaseReport(_Report):
    name: str
    is_election: bool
    is_fresh: bool
    slots: int
    held: int
    served: int
    unowned: int
    holders: dict[str, int]


class Snapshot(_Report):
    """A whole process. The lists hold only the busiest, longest or first few."""

    identity: str
    uptime: float
    controllers: list[ControllerReport]
    groups: list[GroupReport]
    running: list[RunReport]
    failures: list[FailureReport]
    lease: LeaseReport | None
