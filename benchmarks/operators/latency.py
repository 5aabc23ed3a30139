"""The operator under test: `python -m benchmarks.operators.latency CONTENDER GROUP SETUP_JSON`.

Its passes sleep. It reports each one's start and end, because a pass over an object that is up to
date leaves no trace in the cluster.
"""

import functools
import sys
from typing import Any

import anyio

import reconcilekit as rk
from benchmarks.ipc.pipes import exit_with_driver, report
from benchmarks.kinds.widgets import widget_class
from benchmarks.operators.fifo import require_fifo, use_fifo
from benchmarks.parameters import FIFO, Setup


class SleepingPasses:
    """Passes that sleep for the set time, and report their start and end."""

    def __init__(self, contender: str, setup: Setup) -> None:
        self._contender = contender
        self._setup = setup
        self._seconds = {tenant.namespace: tenant.pass_seconds for tenant in setup.tenants}

    async def reconcile(self, widget: Any, ctx: rk.Context) -> rk.Result | None:
        if self._contender == FIFO:
            require_fifo(ctx.lane)
        setup, meta, status = self._setup, widget.metadata, widget.status
        note = functools.partial(
            report, namespace=meta.namespace, name=meta.name, lane=str(ctx.lane)
        )
        note(event="start")
        await anyio.sleep(self._seconds.get(meta.namespace, setup.pass_seconds))
        note(event="end")

        status.observed_generation = meta.generation
        status.steps = min(status.steps + 1, setup.passes_needed)
        status.done = status.steps == setup.passes_needed
        if not status.done:
            return rk.Requeue()
        return rk.Poll(after=setup.poll_seconds) if setup.poll_seconds else None


def main(contender: str, group: str, setup: Setup) -> None:
    exit_with_driver()

    class WidgetReconciler(SleepingPasses, rk.Reconciler[widget_class(group)]):  # type: ignore[misc]
        pass

    quotas = {tenant.namespace: rk.Quota(weight=tenant.weight) for tenant in setup.tenants}
    fairness = rk.Fairness(quotas=quotas) if quotas else None
    manager = rk.Manager()
    manager.add(WidgetReconciler(contender, setup), workers=setup.workers, fairness=fairness)
    if contender == FIFO:
        use_fifo(manager)
    manager.run()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Setup.from_json(sys.argv[3]))
