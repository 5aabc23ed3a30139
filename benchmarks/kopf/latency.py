"""kopf with passes that sleep: `python -m benchmarks.kopf.latency GROUP SETUP_JSON`.

It does and reports what `benchmarks.operators.latency` does.
"""

import asyncio
import functools
import sys

from benchmarks.ipc.pipes import report
from benchmarks.kopf.lightest import Body, run
from benchmarks.parameters import Setup


class SleepingPasses:
    """Passes that sleep for the set time, and report their start and end."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._room = asyncio.Semaphore(setup.workers)
        self._settled: dict[str, int] = {}
        """The generation at which each object needed no further pass."""
        self._pollers: dict[str, asyncio.Task[None]] = {}

    async def handle(self, body: Body, patch: Body) -> None:
        setup, meta, status = self._setup, body["metadata"], body.get("status", {})
        uid, generation = meta["uid"], meta["generation"]
        if self._settled.get(uid) == generation:
            return  # The echo of its last write. Earlier echoes bring the next pass.
        await self._sleep(meta)

        steps = min(status.get("steps", 0) + 1, setup.passes_needed)
        done = steps == setup.passes_needed
        wanted = {"observedGeneration": generation, "steps": steps, "done": done}
        if not wanted.items() <= status.items():
            patch["status"] = wanted
        if done:
            self._settled[uid] = generation
            # Lighter than kopf's own timer, which also adds a finalizer.
            if setup.poll_seconds and uid not in self._pollers:
                self._pollers[uid] = asyncio.create_task(self._poll(meta, setup.poll_seconds))

    async def _poll(self, meta: Body, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            await self._sleep(meta)

    async def _sleep(self, meta: Body) -> None:
        note = functools.partial(report, namespace=meta["namespace"], name=meta["name"], lane="")
        async with self._room:
            note(event="start")
            await asyncio.sleep(self._setup.pass_seconds)
            note(event="end")


if __name__ == "__main__":
    run(sys.argv[1], SleepingPasses(Setup.from_json(sys.argv[2])).handle)
