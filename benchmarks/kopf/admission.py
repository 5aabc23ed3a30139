"""kopf in `admission`, with the arguments and the behaviour of `benchmarks.operators.admission`."""

import asyncio
import sys
from pathlib import Path

from benchmarks.ipc.pass_counts import PassCounts
from benchmarks.kopf.lightest import Body, import_kopf, run


def main(group: str, workers: int, pass_counts: PassCounts, port: int, folder: str) -> None:
    kopf, room = import_kopf(), asyncio.Semaphore(workers)

    async def handle(body: Body, patch: Body) -> None:
        async with room:
            pass_counts.note_pass(body["metadata"]["name"])

    @kopf.on.mutate(group, "v1", "widgets", id="mutate-widget")
    async def mutate(spec: Body, patch: Body, **_: object) -> None:
        if not spec.get("edit"):
            patch["spec"] = {"edit": 1}

    @kopf.on.validate(group, "v1", "widgets", id="validate-widget")
    async def validate(spec: Body, **_: object) -> None:
        if spec["edit"] < 0:
            raise kopf.AdmissionError("is negative")

    server = kopf.WebhookServer(
        addr="127.0.0.1", port=port, certfile=f"{folder}/tls.crt", pkeyfile=f"{folder}/tls.key"
    )
    run(group, handle, webhook_server=server)


if __name__ == "__main__":
    group, workers, counts_file, port, folder = sys.argv[1:]
    main(group, int(workers), PassCounts(Path(counts_file)), int(port), folder)
