"""reconcilekit in `cost`: `python -m benchmarks.idler GROUP WORKERS TALLY_FILE STAMP`.

Its passes do nothing, unless there is a stamp (not 0) to put in each status.
"""

import sys
from pathlib import Path
from typing import Any

import reconcilekit as rk
from benchmarks.tally import Tally
from benchmarks.tether import exit_with_driver
from benchmarks.widget import widget_class


def main(group: str, workers: int, tally: Tally, stamp: int) -> None:
    class WidgetIdler(rk.Reconciler[widget_class(group)]):  # type: ignore[misc]
        async def reconcile(self, widget: Any, ctx: rk.Context) -> None:
            tally.note_pass(widget.metadata.name)
            if stamp:
                widget.status.observed_generation = widget.metadata.generation
                widget.status.done = True
                widget.status.stamp = stamp

    exit_with_driver()
    manager = rk.Manager()
    manager.add(WidgetIdler(), workers=workers)
    manager.run()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Tally(Path(sys.argv[3])), int(sys.argv[4]))
