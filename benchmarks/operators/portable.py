"""`python -m benchmarks.operators.portable GROUP SETUP_JSON [NAMESPACE...]`.

Its passes sleep, and then save a status. It runs on the released library too.
"""

import functools
import sys
from typing import Any

import anyio

import reconcilekit as rk
from benchmarks.ipc.pipes import exit_with_driver, report
from benchmarks.kinds.widgets import widget_class
from benchmarks.parameters import Setup


def main(group: str, setup: Setup, namespaces: list[str]) -> None:
    class WidgetReconciler(rk.Reconciler[widget_class(group)]):  # type: ignore[misc]
        async def reconcile(self, widget: Any, ctx: rk.Context) -> None:
            meta = widget.metadata
            note = functools.partial(
                report, namespace=meta.namespace, name=meta.name, lane=str(ctx.lane)
            )
            note(event="start")
            await anyio.sleep(setup.pass_seconds)
            note(event="end")
            widget.status.observed_generation, widget.status.done = meta.generation, True

    exit_with_driver()
    report(library=rk.__file__)
    manager = rk.Manager(namespaces=namespaces) if namespaces else rk.Manager()
    manager.add(WidgetReconciler(), workers=setup.workers)
    manager.run()


if __name__ == "__main__":
    main(sys.argv[1], Setup.from_json(sys.argv[2]), sys.argv[3:])
