"""kopf in `cost`, with the arguments and the behaviour of `benchmarks.operators.cost`."""

import asyncio
import sys
from pathlib import Path

from benchmarks.ipc.pass_counts import PassCounts
from benchmarks.kopf.lightest import Body, run


def main(group: str, workers: int, pass_counts: PassCounts, stamp: int) -> None:
    room = asyncio.Semaphore(workers)

    async def handle(body: Body, patch: Body) -> None:
        async with room:
            meta = body["metadata"]
            pass_counts.note_pass(meta["name"])
            if stamp and body.get("status", {}).get("stamp") != stamp:
                generation = meta["generation"]
                patch["status"] = {"observedGeneration": generation, "done": True, "stamp": stamp}

    run(group, handle)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), PassCounts(Path(sys.argv[3])), int(sys.argv[4]))
