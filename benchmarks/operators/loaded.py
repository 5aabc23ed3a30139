"""The operator in `computing` and `fan-out`: `python -m benchmarks.operators.loaded ...`.

Its arguments are CONTENDER GROUP SETUP_JSON NAMESPACE... A pass over an old Widget computes and
writes nothing. A new one gets three children. A Secret wakes every Widget in its namespace.
It runs on the released library too, so it uses only that one's API.
"""

import functools
import sys
import time
from typing import Any

import reconcilekit as rk
from benchmarks.ipc.pipes import exit_with_driver, report
from benchmarks.kinds.widgets import widget_class
from benchmarks.parameters import FIFO, Setup

ConfigMap, Secret = rk.Untyped.of("v1", "ConfigMap"), rk.Untyped.of("v1", "Secret")


def main(contender: str, group: str, setup: Setup, namespaces: list[str]) -> None:
    exit_with_driver()
    widget_type = widget_class(group)

    def neighbours(secret: Any, cache: rk.Cache) -> list[rk.Key]:
        return cache.keys(widget_type, namespace=secret["metadata"]["namespace"])

    class WidgetReconciler(rk.Reconciler[widget_type]):  # type: ignore[valid-type]
        owns = (ConfigMap,)
        watches = (rk.Watch(Secret, to=neighbours, metadata_only=True),)

        async def reconcile(self, widget: Any, ctx: rk.Context) -> None:
            meta = widget.metadata
            note = functools.partial(
                report, namespace=meta.namespace, name=meta.name, lane=str(ctx.lane)
            )
            note(event="start")
            if meta.name.startswith("old"):
                end = time.thread_time() + setup.pass_seconds
                while time.thread_time() < end:
                    pass
            else:
                for number in range(setup.children):
                    await ctx.apply(ConfigMap(metadata={"name": f"{meta.name}-{number}"}))
            widget.status.observed_generation, widget.status.done = meta.generation, True
            note(event="end")

    manager = rk.Manager(namespaces=namespaces)
    manager.add(WidgetReconciler(), workers=setup.workers)
    if contender == FIFO:
        from benchmarks.operators.fifo import use_fifo

        use_fifo(manager)
    manager.run()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Setup.from_json(sys.argv[3]), sys.argv[4:])
