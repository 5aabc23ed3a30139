import io

import pytest
from rich.console import Console, Group

from reconcilekit.cli.top import draw
from reconcilekit.runtime.debug import reports

LANES = {"change": 12345, "catch_up": 0, "background": 100000}
LONG = "a-name-as-long-as-people-make-them-" * 2


def snapshot(uptime, passes):
    common = {"controller": "app"}
    return reports.Snapshot(
        identity="pod-0",
        uptime=uptime,
        controllers=[
            reports.ControllerReport(
                name=name,
                objects=9,
                workers=16,
                running=16,
                depth=LANES,
                passes=passes,
                failing=1,
            )
            for name in ("app", "package")
        ],
        groups=[
            reports.GroupReport(
                **common, name=LONG, running=1, depth=LANES, longest_wait=LANES, held_by="rate"
            )
        ]
        * 20,
        running=[reports.RunReport(**common, key=LONG, cause="poll", lane="change", seconds=1)]
        * 20,
        failures=[reports.FailureReport(**common, key=LONG, error=LONG * 9)] * 20,
        lease=reports.LeaseReport(
            name="apps",
            is_election=True,
            is_fresh=True,
            slots=1,
            held=0,
            served=0,
            unowned=0,
            holders={"b": 1},
        ),
    )


@pytest.mark.parametrize("height", [24, 50])
def test_a_busy_operator_fits_the_screen_with_its_figures_whole(height):
    screen = Console(file=io.StringIO(), width=80)
    screen.print(Group(*draw(snapshot(12, 150), snapshot(10, 100), height=height)))
    lines = screen.file.getvalue().splitlines()
    assert len(lines) == height
    assert max(map(len, lines)) <= 80
    assert lines[1] == "Election apps: standing by for b"
    assert lines[4].split() == ["app", "9", "16/16", "12345", "0", "100000", "25.0", "1"]
    assert lines[8].split()[2:] == ["1", "12345", "0", "100000", "27.8", "h", "quota"]
    assert {"GROUP", "RUNNING", "FAILING"} <= {line.partition(" ")[0] for line in lines}
