"""What a trial leaves."""

from typing import Literal

import attrs

from benchmarks.scenario import Figures, Setup


@attrs.define
class Result:
    scenario: str
    contender: str
    setup: Setup
    outcome: Literal["ok", "failed", "timed out"] = "ok"
    reason: str = ""
    figures: Figures = attrs.Factory(dict)
    backlog_at_probes: list[int] = attrs.Factory(list)
    most_passes_at_once: int = 0
