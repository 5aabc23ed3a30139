"""A flood of like lines becomes a few, and a count."""

import json

from reconcilekit.telemetry import logs, repeats
from tests.support.waiting import eventually

FAILING = "cannot list or watch; retrying"


async def test_failing_watches_are_summarised_for_each_kind_until_it_is_quiet(monkeypatch):
    lines = []
    monkeypatch.setattr(repeats, "SUMMARY_SECONDS", 0.01)
    monkeypatch.setattr(logs.STDERR, "write_line", lambda line: lines.append(json.loads(line)))
    for number in range(100):
        logs.get_logger(kind="Secret", namespace=number).warning(FAILING, error="down")
    logs.get_logger(kind="Pod").warning(FAILING, error="down")
    assert [line["kind"] for line in lines] == ["Secret"] * 3 + ["Pod"]

    await eventually(lambda: not repeats.repeats_of_loop()._runs)
    [summary] = lines[4:]
    assert (summary["event"], summary["error"], summary["repeats"]) == (FAILING, "down", 97)

    logs.get_logger(kind="Secret").warning(FAILING, error="again")
    assert lines[-1]["error"] == "again"
