"""The operator in `grow`: `python -m benchmarks.operators.growth GROUP COUNTS_FILE ADDRESS RESYNC`.

Its passes do nothing, but mark a probe done.
"""

import asyncio
import functools
import sys
import time
from pathlib import Path
from typing import Any

import reconcilekit as rk
from benchmarks.ipc.pass_counts import PassCounts
from benchmarks.ipc.pipes import exit_with_driver, report
from benchmarks.kinds.widgets import widget_class
from reconcilekit.runtime.manager import run_with_flags
from reconcilekit.runtime.settings import Settings

END_PHASE, RELIST = b"e", b"r"
_TICK_SECONDS = 0.005


class Stalls:
    """The longest gap between the ticks of a timer. In CPU time, a busy machine adds less."""

    def __init__(self) -> None:
        self._longest = self._longest_cpu = 0.0
        self._last, self._last_cpu = time.monotonic(), time.thread_time()
        self._tick()

    def _tick(self) -> None:
        now, cpu = time.monotonic(), time.thread_time()
        self._longest = max(self._longest, now - self._last)
        self._longest_cpu = max(self._longest_cpu, cpu - self._last_cpu)
        self._last, self._last_cpu = now, cpu
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    async def take(self) -> dict[str, float]:
        await asyncio.sleep(_TICK_SECONDS)  # So that the gap under way counts.
        longest = {"stall": self._longest, "stall_cpu": self._longest_cpu}
        self._longest = self._longest_cpu = 0.0
        return longest


async def obey(manager: rk.Manager) -> None:
    """Answers each order with one report."""
    stalls, orders = Stalls(), asyncio.Queue[bytes]()
    note = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, orders.put_nowait)
    exit_with_driver({order: functools.partial(note, order) for order in (END_PHASE, RELIST)})
    while True:
        if await orders.get() == RELIST:
            await manager.wait_settled()
            report()
        else:
            report(**await stalls.take())


def main(group: str, pass_counts: PassCounts, address: str, resync: float) -> None:
    class WidgetReconciler(rk.Reconciler[widget_class(group)]):  # type: ignore[misc]
        async def reconcile(self, widget: Any, ctx: rk.Context) -> None:
            if widget.metadata.name.startswith("probe-"):
                widget.status.observed_generation = widget.metadata.generation
                widget.status.done = True
            else:
                pass_counts.note_pass(widget.metadata.name)

    manager = rk.Manager(http=address)
    manager.add(WidgetReconciler(), resync=resync)
    # As `manager.run()`, which has no way to start the timer before the first list.
    run_with_flags(manager, Settings(), alongside=lambda: obey(manager))


if __name__ == "__main__":
    main(sys.argv[1], PassCounts(Path(sys.argv[2])), sys.argv[3], float(sys.argv[4]))
