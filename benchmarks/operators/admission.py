"""reconcilekit in `admission`: `python -m benchmarks.operators.admission ARGUMENTS`.

They are GROUP WORKERS COUNTS_FILE PORT CERTIFICATES_FOLDER. Its passes do nothing.
"""

import sys
from pathlib import Path
from typing import Any

import reconcilekit as rk
from benchmarks.ipc.pass_counts import PassCounts
from benchmarks.ipc.pipes import exit_with_driver
from benchmarks.kinds.widgets import widget_class


def main(group: str, workers: int, pass_counts: PassCounts, port: int, folder: str) -> None:
    widget_type = widget_class(group)

    class WidgetReconciler(rk.Reconciler[widget_type]):  # type: ignore[valid-type]
        async def reconcile(self, widget: Any, ctx: rk.Context) -> None:
            pass_counts.note_pass(widget.metadata.name)

    class WidgetWebhook(rk.Webhook[widget_type]):  # type: ignore[valid-type]
        async def mutate(self, widget: Any, request: rk.Admission[Any]) -> None:
            widget.spec.edit = widget.spec.edit or 1

        async def validate(self, widget: Any, request: rk.Admission[Any]) -> None:
            if widget.spec.edit < 0:
                raise rk.Denied("is negative")

    exit_with_driver()
    manager = rk.Manager(webhook_address=f"127.0.0.1:{port}", webhook_cert_dir=folder)
    manager.add(WidgetReconciler(), workers=workers)
    manager.add_webhook(WidgetWebhook())
    manager.run()


if __name__ == "__main__":
    group, workers, counts_file, port, folder = sys.argv[1:]
    main(group, int(workers), PassCounts(Path(counts_file)), int(port), folder)
