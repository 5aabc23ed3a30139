"""The operator under test: `python -m benchmarks.sleeper CONTENDER GROUP SETUP_JSON`.

Its passes sleep. It prints each one's start and end, because a pass over an object that is up to
date leaves no trace in the cluster.
"""

import json
import os
import sys
import threading
from typing import Any
from unittest import mock

import anyio

import reconcilekit as rk
from benchmarks.fifo import ONLY_LANE, FifoQueue
from benchmarks.scenario import FIFO, Setup
from benchmarks.widget import widget_class


class Sleeper:
    def __init__(self, contender: str, setup: Setup) -> None:
        self._contender = contender
        self._setup = setup

    async def reconcile(self, widget: Any, ctx: rk.Context) -> rk.Result | None:
        if self._contender == FIFO and ctx.lane is not ONLY_LANE:
            print("The runtime does not use FifoQueue. Mend its substitution.", file=sys.stderr)
            os._exit(1)
        setup, meta, status = self._setup, widget.metadata, widget.status
        print("start", meta.namespace, meta.name, flush=True)
        await anyio.sleep(setup.pass_seconds)
        print("end", meta.namespace, meta.name, flush=True)

        status.observed_generation = meta.generation
        status.steps = min(status.steps + 1, setup.passes_needed)
        status.done = status.steps == setup.passes_needed
        if not status.done:
            return rk.Requeue()
        return rk.Poll(after=setup.poll_seconds) if setup.poll_seconds else None


def _exit_with_driver() -> None:
    """Stdin ends when the driver does, even if that is killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(contender: str, group: str, setup: Setup) -> None:
    threading.Thread(target=_exit_with_driver, daemon=True).start()
    if contender == FIFO:
        mock.patch("reconcilekit.runtime.objects.Workqueue", FifoQueue).start()

    class WidgetSleeper(Sleeper, rk.Reconciler[widget_class(group)]):  # type: ignore[misc]
        pass

    manager = rk.Manager()
    manager.add(WidgetSleeper(contender, setup), workers=setup.workers)
    manager.run()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Setup(**json.loads(sys.argv[3])))
