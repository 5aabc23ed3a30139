"""reconcilekit in `cost`: `python -m benchmarks.operators.cost GROUP WORKERS COUNTS_FILE STAMP`.

Its passes do nothing, unless there is a stamp (not 0) to put in each status.
"""

import sys
from pathlib import Path
from typing import Any

import reconcilekit as rk
from benchmarks.ipc.pass_counts import PassCounts
from benchmarks.ipc.pipes import exit_with_driver
from benchmarks.kinds.widgets import widget_class


def main(group: str, workers: int, pass_counts: PassCounts, stamp: int) -> None:
    class WidgetReconciler(rk.Reconciler[widget_class(group)]):  # type: ignore[misc]
        async def reconcile(self, widget: Any, ctx: rk.Context) -> None:
            pass_counts.note_pass(widget.metadata.name)
            if stamp:
                widget.status.observed_generation = widget.metadata.generation
                widget.status.done = True
                widget.status.stamp = stamp

    exit_with_driver()
    manager = rk.Manager()
    manager.add(WidgetReconciler(), workers=workers)
    manager.run()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), PassCounts(Path(sys.argv[3])), int(sys.argv[4]))
